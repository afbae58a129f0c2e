# Compiled by mypyc.
"""A task that waits for named nodes, and goes on listening for stragglers once it is decided.

    pending --won or lost--> listening --all have answered, the timeout, cancel() or close()--> settled

Any other ending settles it at once. The router and the heap hold a `Listener`, not the task.
"""

from __future__ import annotations

from typing import Any, Final

from mypy_extensions import mypyc_attr

from taskreg.common.checks import require_callable
from taskreg.common.durations import NS_PER_SECOND, Duration, nanoseconds, positive_nanoseconds, wait_seconds
from taskreg.core.backoff import RetryPolicy
from taskreg.core.ballot import Ballot
from taskreg.core.events import Call, Event, LoopWaiter, ThreadWaiter
from taskreg.core.fanout import Fanout, Sender
from taskreg.core.ids import id_key
from taskreg.core.listener import Listener
from taskreg.core.reactor import Reactor
from taskreg.core.router import MUST_RUN, NAMELESS, REPEAT, TAKEN
from taskreg.core.task import (
    CANCELLED,
    FAILED,
    PENDING,
    REFUSED,
    SHUTDOWN,
    SUCCESS,
    TIMED_OUT,
    UNREACHABLE,
    Task,
)
from taskreg.core.timers import tick_after
from taskreg.quorum import explain
from taskreg.quorum.rules import Quorum

# Shared by the tasks that do not hedge, and never changed.
_NOBODY: Final[dict[object, None]] = {}


@mypyc_attr(weakrefs=True)
class QuorumTask(Task[list[Any]]):
    """A `Task` that can also wait for its stragglers."""

    def __init__(self, reactor: Reactor, key: object, quorum: Quorum, on_completion: object) -> None:
        super().__init__(reactor, on_completion)
        self._ballot = Ballot(quorum)
        self._listener = Listener(reactor, key)
        self._fanout: Fanout | None = None
        self._unasked = _NOBODY
        self._accept: Any = None
        self._on_answer: Any = None
        self._failure: BaseException | None = None
        self._is_settled = False
        self._settle_waiters: list[Event] | None = None

    def cancel(self) -> bool:
        """End it with `CANCELLED`. If it was decided already, only stop its resends and its listening."""
        with self._reactor.lock:
            was_pending = self._state == PENDING
            must_run = self._end(CANCELLED) if was_pending else self._settle()
        if must_run:
            self._run()
        return was_pending

    async def settled(self) -> dict[Any, Any]:
        """Node -> message, once all that were asked have answered or the timeout has passed."""
        waiter = LoopWaiter(self._reactor)
        if self._watch_settling(waiter):
            try:
                await waiter
            except BaseException:
                self._unwatch_settling(waiter)
                raise
        return self._ballot.answers.copy()

    def wait_settled(self, timeout: Duration | None = None) -> dict[Any, Any]:
        """The blocking `settled()`. If `timeout` passes first, it raises a plain `TimeoutError`."""
        seconds = wait_seconds(timeout, "timeout")
        if not self._is_settled:
            self._refuse_to_deadlock()
            waiter = ThreadWaiter()
            if self._watch_settling(waiter):
                try:
                    waiter.wait(seconds)
                finally:
                    self._unwatch_settling(waiter)
            if not self._is_settled:
                raise TimeoutError(f"task {self.id} is still listening after {timeout} s")
        return self._ballot.answers.copy()

    def _watch_settling(self, waiter: Event) -> bool:
        with self._reactor.lock:
            if self._is_settled:
                return False
            if self._settle_waiters is None:
                self._settle_waiters = []
            self._settle_waiters.append(waiter)
            # A suspended coroutine is held by its waiter alone, so the task must be held too.
            self._listener.task = self
            return True

    def _unwatch_settling(self, waiter: Event) -> None:
        if self._is_settled:
            return
        with self._reactor.lock:
            if self._settle_waiters is not None:
                self._settle_waiters.remove(waiter)
            must_run = self._claim()
        if must_run:
            self._run()

    def _start(self, delay: int) -> None:
        reactor = self._reactor
        listener = self._listener
        now = self._time = reactor.now_ns()
        with reactor.lock:
            self.id = reactor.admit(True)
            listener.task = self
            reactor.router.add(listener.keys, listener)
            reactor.arm(listener, tick_after(now, delay))
            must_run = self._fanout is not None and self._post(self._fanout)
            if self._ballot.is_won() and self._end(SUCCESS):
                must_run = True
        if must_run:
            self._run()
        elif reactor.attention:
            reactor.attend()

    # Votes. The lock is held unless a method takes it.

    def _offer(self, key: object, message: object, sender: object, ok: bool) -> int:
        ballot = self._ballot
        if sender is None:
            return NAMELESS
        if sender not in ballot.quorum._members:
            return 0
        if ballot.has_voted(sender):
            if self._state == PENDING:
                ballot.repeats += 1
            return REPEAT
        ballot.answers[sender] = message
        if self._accept is None and self._on_answer is None:
            must_run = self._count(sender, ok)
        else:
            must_run = self._post(Vote(self, sender, message, ok))
        return TAKEN | MUST_RUN if must_run else TAKEN

    def _consider(self, node: object, message: object, ok: bool) -> None:
        """Put a vote through the caller's callbacks, outside the lock."""
        if self._state != PENDING and not self._is_decided():
            return
        if self._on_answer is not None:
            self._notify(self._on_answer, node, message)
        if ok and self._accept is not None and self._state == PENDING:
            try:
                ok = bool(self._decisive(self._own_context().run(self._accept, message), "accept"))
            except BaseException as error:
                self._failure = error
                self._try_end(FAILED)
                self._reactor.report(error, self.id)
                return
        with self._reactor.lock:
            self._count(node, ok)

    def _give_up_on(self, node: object, reason: object) -> None:
        """Count a member's uncast vote as no. `reason` is an exception or a few words. Takes the lock."""
        ballot = self._ballot
        with self._reactor.lock:
            if self._is_settled or node not in ballot.quorum._members or ballot.has_voted(node):
                return
            ballot.give_up_on(node, reason)
            must_run = self._count(node, False)
        if must_run:
            self._run()

    def _send_failed(self, node: object, error: BaseException) -> None:
        """The latest send to `node` turned out to be lost: a no, unless it will be sent again. Takes the lock."""
        fanout = self._fanout
        if fanout is None or fanout.retry is None:
            self._give_up_on(node, error)
        else:
            self._deliver(Call(fanout.latest_failed, (node, error)))

    def _count(self, node: object, yes: bool) -> bool:
        ballot = self._ballot
        if self._state != PENDING:
            return self._all_heard() and self._settle()
        if yes:
            ballot.count_yes(node)
            return ballot.is_won() and self._end(SUCCESS)
        ballot.count_no(node)
        if ballot.is_lost():
            return self._end(REFUSED if ballot.is_lost_by_refusals() else UNREACHABLE)
        fanout = self._fanout
        if fanout is not None and self._unasked and node not in self._unasked:
            return self._post(Call(fanout.ask_one_more, ()))
        return False

    def _all_heard(self) -> bool:
        ballot = self._ballot
        missing = len(ballot.quorum._members) - ballot.turnout()
        if missing > len(self._unasked):
            return False
        return missing == sum(1 for node in self._unasked if not ballot.has_voted(node))

    # Ending and settling. The lock is held.

    def _detach(self) -> None:
        fanout = self._fanout
        if fanout is not None:
            if self._code == SUCCESS:
                fanout.stop_hedging()
            else:
                fanout.stop()
        if not self._is_decided() or self._all_heard():
            self._stop_listening()

    def _is_decided(self) -> bool:
        """Whether it was the votes that ended it."""
        return self._code == SUCCESS or self._code == REFUSED or self._code == UNREACHABLE

    def _stop_listening(self) -> None:
        self._is_settled = True
        self._listener.task = self
        self._listener.leave()
        if self._fanout is not None:
            self._fanout.stop()
        for waiter in self._settle_waiters or []:
            self._enqueue(waiter)
        self._settle_waiters = None

    def _settle(self) -> bool:
        if self._is_settled:
            return False
        self._stop_listening()
        return self._claim()

    def _time_out(self) -> bool:
        return self._end(TIMED_OUT) if self._state == PENDING else self._settle()

    def _shut_down(self) -> bool:
        return self._end(SHUTDOWN) if self._state == PENDING else self._settle()

    def _rest(self) -> None:
        if self._state == PENDING:
            return
        reactor = self._reactor
        fanout = self._fanout
        if fanout is not None:
            if fanout.will_send_again():
                return
            if self._failure is None:
                self._failure = fanout.last_failure()
            fanout.stop()
            self._fanout = None
            reactor.discard(fanout)
        if self._is_settled:
            self._listener.task = None
            if self._accept is not None or self._on_answer is not None:
                reactor.discard((self._accept, self._on_answer))
                self._accept = None
                self._on_answer = None
        elif self._on_answer is None and not self._settle_waiters:
            self._listener.loosen(self)

    def _received(self) -> int:
        return len(self._ballot.agreed)

    def _responses(self) -> list[Any]:
        return self._ballot.responses()

    def _refused(self) -> dict[Any, Any]:
        return self._ballot.refused()

    def _silent(self) -> list[Any]:
        return self._ballot.silent()

    def _cause(self) -> BaseException | None:
        if self._code != FAILED:
            for reason in reversed(self._ballot.reasons().values()):
                if isinstance(reason, BaseException):
                    return reason
        fanout = self._fanout
        return fanout.last_failure() if self._failure is None and fanout is not None else self._failure

    def _explain(self) -> str:
        ballot = self._ballot
        clauses = ballot.clauses(list(self._unasked))
        return explain.account(ballot.quorum._score(ballot.agreed), self._time, self.error, clauses, ballot.repeats)


class Vote(Event):
    def __init__(self, task: QuorumTask, node: object, message: object, ok: bool) -> None:
        self.task = task
        self.node = node
        self.message = message
        self.ok = ok

    def handle(self) -> None:
        self.task._consider(self.node, self.message, self.ok)


def prepare_quorum(
    reactor: Reactor,
    tid: object,
    quorum: object,
    send: object,
    retry: object,
    hedge: object,
    accept: object,
    on_answer: object,
    on_completion: object,
) -> QuorumTask:
    """A checked task, which `_start` registers."""
    task = QuorumTask(reactor, id_key(tid), checked_quorum(quorum), on_completion)
    equip(task, send, retry, hedge, accept, on_answer)
    return task


def checked_quorum(quorum: object) -> Quorum:
    if not isinstance(quorum, Quorum):
        raise TypeError(f"quorum must be a Quorum, such as majority(nodes), not {type(quorum).__name__}")
    return quorum


def equip(task: QuorumTask, send: object, retry: object, hedge: object, accept: object, on_answer: object) -> None:
    if accept is not None:
        require_callable(accept, "accept")
        task._accept = accept
    if on_answer is not None:
        require_callable(on_answer, "on_answer")
        task._on_answer = on_answer
    if send is None:
        if retry is not None or hedge is not None:
            raise ValueError("retry and hedge need send, which is what they call")
        return
    if not isinstance(send, Sender):
        require_callable(send, "send")
    if retry is not None and not isinstance(retry, RetryPolicy):
        raise TypeError(f"retry must be a RetryPolicy, not {type(retry).__name__}")
    interval = 0.0
    if hedge is not None:
        interval = positive_nanoseconds(hedge, "hedge") / NS_PER_SECOND
        quorum = task._ballot.quorum
        task._unasked = dict.fromkeys(quorum._members)
        for node in quorum._fewest_winners():
            del task._unasked[node]
    task._fanout = Fanout(task, send, retry, interval)


def start_quorum(task: QuorumTask, timeout: object) -> QuorumTask:
    task._start(nanoseconds(timeout, "timeout"))
    return task
