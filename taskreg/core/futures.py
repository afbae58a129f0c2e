# Compiled by mypyc.
"""A task's outcome as a standard future: asyncio's on a loop, and `concurrent.futures`' elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from taskreg.core.events import LoopWaiter, Waiter
from taskreg.core.reactor import Reactor
from taskreg.errors import TaskError


def _fill(future: Any, outcome: Callable[[], object]) -> None:
    try:
        future.set_result(outcome())
    except TaskError as error:
        future.set_exception(error)


class LoopFuture(LoopWaiter):
    def __init__(self, reactor: Reactor, outcome: Callable[[], object]) -> None:
        super().__init__(reactor)
        self.outcome = outcome

    def resolve(self) -> None:
        if not self.future.done():
            _fill(self.future, self.outcome)


class ThreadFuture(Waiter):
    def __init__(self, outcome: Callable[[], object]) -> None:
        self.future: Any = Future()
        self.outcome = outcome

    def handle(self) -> None:
        if self.future.set_running_or_notify_cancel():
            _fill(self.future, self.outcome)
