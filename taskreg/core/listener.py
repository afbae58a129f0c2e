# Compiled by mypyc.
"""What the router and the heap hold in a quorum task's place.

While a decided task has nothing left to do by itself, the hold on it is weak: if its owner drops it, it costs
nothing more.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from taskreg.core.reactor import Reactor
from taskreg.core.router import MUST_RUN, Route, Shared
from taskreg.core.task import PENDING

if TYPE_CHECKING:
    from taskreg.core.voting import QuorumTask


class Listener(Route):
    """Whatever reaches it holds the task until it rests."""

    def __init__(self, reactor: Reactor, key: object) -> None:
        self.reactor = reactor
        self.keys: tuple[object, ...] = (key,)
        self.task: QuorumTask | None = None
        self.weak: Any = None

    def leave(self) -> None:
        self.reactor.unroute(self, self.keys)
        self.weak = None

    def peek(self) -> QuorumTask | None:
        if self.task is None and self.weak is not None:
            task: QuorumTask | None = self.weak()
            return task
        return self.task

    def hold(self) -> QuorumTask | None:
        self.task = self.peek()
        return self.task

    def loosen(self, task: QuorumTask) -> None:
        if self.weak is None:
            self.weak = weakref.ref(task, self._task_dropped)
        self.task = None

    def _task_dropped(self, reference: object) -> None:
        self.reactor.abandon(self)

    def _offer(self, key: object, message: object, sender: object, ok: bool) -> int:
        was_loose = self.task is None
        task = self.hold()
        if task is None:
            return 0
        outcome = task._offer(key, message, sender, ok)
        return outcome | MUST_RUN if was_loose and task._claim() else outcome

    def _expire(self) -> bool:
        task = self.hold()
        if task is None:
            self.leave()
            return False
        return task._expire()

    def _shut_down(self) -> bool:
        task = self.hold()
        if task is None:
            self.leave()
            return False
        return task._shut_down()

    def _run(self) -> None:
        task = self.task
        assert task is not None
        task._run()


def listening(reactor: Reactor, key: object = None) -> list[QuorumTask]:
    """The quorums that still listen for `key`, or for any key."""
    with reactor.lock:
        entries: list[Any]
        if key is None:
            entries = reactor.timers.entries()
        else:
            found = reactor.router.table.get(key)
            entries = list(found.routes) if isinstance(found, Shared) else [found]
        tasks = [entry.peek() for entry in entries if isinstance(entry, Listener)]
    return [task for task in tasks if task is not None]


def node_down(reactor: Reactor, node: Hashable) -> None:
    hash(node)
    for task in listening(reactor):
        if task._state == PENDING:
            task._give_up_on(node, None)
