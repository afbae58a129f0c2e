# Compiled by mypyc.
"""Asking a quorum's members: first sends, resends to the silent, and hedging.

Every step here runs as an event of the task, so `send` never overlaps the task's other callbacks.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from taskreg.core.attempts import Alarm, follow
from taskreg.core.backoff import RetryPolicy
from taskreg.core.ballot import Ballot
from taskreg.core.events import Event
from taskreg.core.task import PENDING

if TYPE_CHECKING:
    from taskreg.core.voting import QuorumTask


class Sender:
    """A `send` of the library's own, which is called directly, in no context."""

    def send_to(self, node: Any) -> None:
        raise NotImplementedError


class Fanout(Event):
    """As an event, it makes the first sends."""

    def __init__(self, task: QuorumTask, send: Any, retry: RetryPolicy | None, hedge: float) -> None:
        self.task = task
        self.send = send
        self.retry = retry
        self.hedge = hedge
        self.stopped = False
        # Changed under the lock, since the task cancels these when it ends.
        self._alarms: list[Alarm] = []
        self._hedge_alarm: Alarm | None = None
        # Node -> why its latest send failed, and how many sends it has had.
        self._failures: dict[object, BaseException] = {}
        self._sends: dict[object, int] = {}

    def handle(self) -> None:
        task = self.task
        unasked = task._unasked
        members = list(task._ballot.quorum._members)
        self._ask([node for node in members if node not in unasked] if unasked else members, 1)
        self._set_hedge()

    def stop(self) -> None:
        """The lock is held."""
        self.stopped = True
        while self._alarms:
            self.task._reactor.timers.remove(self._alarms.pop())
        self._hedge_alarm = None

    def stop_hedging(self) -> None:
        """The lock is held."""
        alarm = self._hedge_alarm
        if alarm is not None:
            self._hedge_alarm = None
            self.task._reactor.timers.remove(alarm)

    def will_send_again(self) -> bool:
        """The lock is held."""
        return any(alarm._later is not None for alarm in self._alarms)

    def ask_one_more(self) -> None:
        task = self.task
        with task._reactor.lock:
            if task._state != PENDING:
                return
            node = _most_helpful(task._ballot, task._unasked)
            if node is None:
                return
            del task._unasked[node]
        self._ask([node], 1)

    def _hedge_due(self) -> None:
        self.ask_one_more()
        self._set_hedge()

    def _set_hedge(self) -> None:
        task = self.task
        if not self.hedge:
            return
        with task._reactor.lock:
            self.stop_hedging()
            if task._state == PENDING and task._unasked:
                self._hedge_alarm = self._set(Alarm(task, self._hedge_due), self.hedge)

    def _set(self, alarm: Alarm, seconds: float) -> Alarm:
        alarm.set(seconds)
        self._alarms = [other for other in self._alarms if other._later is not None]
        self._alarms.append(alarm)
        return alarm

    def _ask(self, nodes: list[object], attempt: int) -> None:
        task = self.task
        retry = self.retry
        asked: list[object] = []
        for node in nodes:
            if self.stopped:
                return
            if attempt > 1 and task._ballot.has_voted(node):
                continue
            if retry is not None:
                if attempt == 1:
                    retry.note_first_attempt()
                elif not retry.spend_retry():
                    self._no_more_attempts(node)
                    continue
                self._sends[node] = attempt
                self._failures.pop(node, None)
                asked.append(node)
            self._send_to(node, attempt)
        if retry is not None and asked and retry.permits(attempt):
            alarm = Alarm(task, partial(self._ask, asked, attempt + 1))
            wait = retry.delay(attempt, task._reactor.driver.chance)
            with task._reactor.lock:
                if not self.stopped:
                    self._set(alarm, wait)

    def _no_more_attempts(self, node: object) -> None:
        self._sends[node] = 0
        if node in self._failures:
            self.task._give_up_on(node, self._failures[node])

    def _send_to(self, node: object, attempt: int) -> None:
        task = self.task
        try:
            if isinstance(self.send, Sender):
                self.send.send_to(node)
                return
            result = task._own_context().run(self.send, node)
        except (KeyboardInterrupt, SystemExit):
            task.cancel()
            raise
        except BaseException as error:
            self._sent(node, attempt, None, error)
            return
        if result is not None:
            try:
                follow(task, result, partial(self._sent, node, attempt))
            except TypeError as error:
                task._give_up_on(node, error)

    def _sent(self, node: object, attempt: int, value: object, error: BaseException | None) -> None:
        if error is None:
            return
        retry = self.retry
        latest = self._sends.get(node, 0)
        if latest > attempt:
            # A slow send failed after the next had begun; that one decides.
            return
        if retry is not None and latest and retry.permits(attempt, error):
            self._failures[node] = error
        else:
            self.task._give_up_on(node, error)

    def latest_failed(self, node: object, error: BaseException) -> None:
        if self.stopped:
            self.task._give_up_on(node, error)
        else:
            self._sent(node, self._sends.get(node, 0), None, error)

    def last_failure(self) -> BaseException | None:
        return list(self._failures.values())[-1] if self._failures else None


def _most_helpful(ballot: Ballot, unasked: dict[object, None]) -> object:
    """The node to hedge with: one that makes a win possible if there is one, else from the neediest group."""
    quorum = ballot.quorum
    candidates = [node for node in unasked if not ballot.has_voted(node)]
    hoped = ballot.possible_sums.copy()
    for node in candidates:
        quorum._shift(hoped, node, -1)
    best: object = None
    best_rank: tuple[bool, float] | None = None
    for node in candidates:
        quorum._shift(hoped, node, 1)
        margins = [
            hoped[position] - group.weights[node] - group.needed
            for position, group in enumerate(quorum._groups)
            if group.weights.get(node, 0) and ballot.yes_sums[position] < group.needed <= ballot.possible_sums[position]
        ]
        rank = (not quorum._holds(hoped, 0), float(min(margins)) if margins else float("inf"))
        quorum._shift(hoped, node, -1)
        if best_rank is None or rank < best_rank:
            best, best_rank = node, rank
    return best
