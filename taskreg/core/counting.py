# Compiled by mypyc.
"""Tasks that count responses to a set of IDs: `schedule_once` and `collect`."""

from __future__ import annotations

from typing import Any

from taskreg.common.checks import require_callable, whole_number
from taskreg.common.durations import nanoseconds
from taskreg.core.answers import Answers
from taskreg.core.events import Event
from taskreg.core.ids import id_key, id_list, id_of
from taskreg.core.reactor import Reactor
from taskreg.core.router import MUST_RUN, REPEAT, TAKEN
from taskreg.core.tally import Tally
from taskreg.core.task import FAILED, PENDING, SUCCESS, Task
from taskreg.core.timers import NEVER, tick_after
from taskreg.quorum import explain


class CountingTask(Task[list[Any]]):
    """With no callback to consult, a response is counted there and then, under the lock."""

    __slots__ = ("_answers", "_expected", "_keys")

    def __init__(
        self, reactor: Reactor, tids: list[Any], expected: int, on_completion: object, calls_back: bool
    ) -> None:
        Task.__init__(self, reactor, on_completion, calls_back)
        self._keys = tuple(id_key(tid) for tid in tids)
        self._ids_are_bytes = len(tids) > 0 and isinstance(tids[0], bytes)
        self._expected = expected
        self._answers: Answers | None = None

    def _start(self, delay: int, complete: bool) -> None:
        reactor = self._reactor
        now = self._time = reactor.now_ns()
        with reactor.lock:
            self.id = reactor.admit(True)
            reactor.router.add(self._keys, self)
            if complete:
                self._end(SUCCESS)
            else:
                reactor.arm(self, tick_after(now, delay))
        if complete:
            self._run()
        elif reactor.attention:
            reactor.attend()

    def _offer(self, key: object, message: object, sender: object, ok: bool) -> int:
        answers = self._answers
        if answers is None:
            answers = self._answers = Answers()
        if not answers.note(key, sender, ok) and not self._passes_repeat(sender):
            answers.repeats += 1
            return REPEAT
        if not ok:
            answers.keep_refusal(key, sender, message)
        return TAKEN | MUST_RUN if self._take(answers, message, ok) else TAKEN

    def _take(self, answers: Answers, message: object, ok: bool) -> bool:
        if not ok:
            return False
        answers.counted.append(message)
        return len(answers.counted) >= self._expected and self._end(SUCCESS)

    def _passes_repeat(self, sender: object) -> bool:
        return False

    def _detach(self) -> None:
        self._reactor.unroute(self, self._keys)

    def _received(self) -> int:
        return 0 if self._answers is None else len(self._answers.counted)

    def _responses(self) -> list[Any]:
        return [] if self._answers is None else self._answers.counted.copy()

    def _name(self, mark: Any) -> object:
        return id_of(mark[0], self._ids_are_bytes) if mark[1] is None else mark[1]

    def _refused(self) -> dict[Any, Any]:
        answers = self._answers or Answers()
        # An OK withdraws its sender's refusal, unless each response stands for itself.
        return {
            self._name(mark): message
            for mark, message in answers.refusals().items()
            if not answers.changed_its_mind(mark) or self._passes_repeat(mark[1])
        }

    def _silent(self) -> list[Any]:
        heard = (self._answers or Answers()).first
        return [id_of(key, self._ids_are_bytes) for key in dict.fromkeys(self._keys) if key not in heard]

    def _explain(self) -> str:
        answers = self._answers or Answers()
        clauses = explain.answers([self._name(mark) for mark in answers.agreed()], self._refused())
        clauses += explain.together(self._silent(), "silent")
        goal = "collected" if self._expected == NEVER else f"of {self._expected}"
        return explain.account(f"{self._received()} {goal}", self._time, self.error, clauses, answers.repeats)


class Collection(CountingTask):
    """The end of its window is a success."""

    def _time_out(self) -> bool:
        return self._end(SUCCESS)


class JudgedTask(CountingTask):
    """Each response goes through the caller's `on_response` and `condition`, outside the lock."""

    def __init__(
        self,
        reactor: Reactor,
        tids: list[Any],
        expected: int,
        on_completion: object,
        condition: Any,
        on_response: Any,
        repeats: bool,
    ) -> None:
        CountingTask.__init__(self, reactor, tids, expected, on_completion, True)
        if condition is not None:
            require_callable(condition, "condition")
        if on_response is not None:
            require_callable(on_response, "on_response")
        self._condition = condition
        self._on_response = on_response
        self._tally = None if on_response is None else Tally()
        self._count = 0
        self._failure: BaseException | None = None
        self._passes_all = repeats
        self._id_count = 0

    def _passes_repeat(self, sender: object) -> bool:
        if self._passes_all or sender is not None or self._tally is None:
            return self._passes_all
        # Whoever counts for themselves, and wants more than there are IDs, must see each nameless response.
        self._id_count = self._id_count or len(set(self._keys))
        return self._expected > self._id_count

    def _take(self, answers: Answers, message: object, ok: bool) -> bool:
        return self._post(Response(self, answers, message, ok))

    def _judge(self, answers: Answers, message: object, ok: bool) -> None:
        if self._state != PENDING:
            return
        context = self._own_context()
        tally = self._tally
        try:
            if tally is None:
                count = self._count + 1 if ok else self._count
            else:
                self._decisive(context.run(self._on_response, message, tally), "on_response")
                count = tally.value
            with self._reactor.lock:
                if self._state != PENDING:
                    return
                if count > self._count:
                    answers.counted.append(message)
                self._count = count
            if self._condition is None:
                complete = count >= self._expected
            else:
                complete = bool(self._decisive(context.run(self._condition, count, self._expected), "condition"))
        except BaseException as error:
            self._failure = error
            self._try_end(FAILED)
            self._reactor.report(error, self.id)
            return
        if complete:
            self._try_end(SUCCESS)

    def _received(self) -> int:
        return self._count

    def _cause(self) -> BaseException | None:
        return self._failure

    def _release(self) -> None:
        self._condition = None
        self._on_response = None


class Response(Event):
    def __init__(self, task: JudgedTask, answers: Answers, message: object, ok: bool) -> None:
        self.task = task
        self.answers = answers
        self.message = message
        self.ok = ok

    def handle(self) -> None:
        self.task._judge(self.answers, self.message, self.ok)


def schedule_once(
    reactor: Reactor,
    tids: object,
    expected: object,
    condition: object,
    on_response: object,
    on_completion: object,
    timeout: object,
    repeats: object,
) -> Task[list[Any]]:
    needed = whole_number(expected, "expected")
    delay = nanoseconds(timeout, "timeout")
    ids = id_list(tids)
    complete = needed == 0 and condition is None
    if not ids and not complete:
        raise ValueError("tids is empty, so no response could ever arrive")
    if condition is None and on_response is None and not repeats:
        task = CountingTask(reactor, ids, needed, on_completion, on_completion is not None)
    else:
        task = JudgedTask(reactor, ids, needed, on_completion, condition, on_response, bool(repeats))
    task._start(delay, complete)
    return task


def collect(reactor: Reactor, tid: object, window: object, limit: object) -> Task[list[Any]]:
    needed = NEVER if limit is None else whole_number(limit, "limit")
    task = Collection(reactor, [tid], needed, None, False)
    task._start(nanoseconds(window, "window"), needed == 0)
    return task
