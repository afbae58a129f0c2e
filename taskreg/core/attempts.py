# Compiled by mypyc.
"""What retries and resends share: making one attempt, and waiting for the next."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from taskreg.common.durations import nanoseconds
from taskreg.core.awaitables import Ending, is_awaitable
from taskreg.core.events import Call, Waiter
from taskreg.core.task import Task
from taskreg.core.timers import Entry, tick_after
from taskreg.errors import TaskError


class Alarm(Entry):
    """Queues one of a task's own steps after a delay. It is not `pending`."""

    def __init__(self, task: Task[Any], step: Callable[[], None]) -> None:
        self._task = task
        self._step = step

    def set(self, seconds: float) -> None:
        """The lock is held, and the task is claimed, so the driver is woken when its queue has run."""
        reactor = self._task._reactor
        reactor.arm(self, tick_after(reactor.now_ns(), nanoseconds(seconds, "delay")))

    def _expire(self) -> bool:
        return self._task._post(Call(self._step, ()))

    def _run(self) -> None:
        self._task._run()


class _InnerTask(Waiter):
    def __init__(self, inner: Task[Any], ending: Ending) -> None:
        self.inner = inner
        self.ending = ending

    def handle(self) -> None:
        try:
            value = self.inner._outcome()
        except TaskError as error:
            self.ending(None, error)
        else:
            self.ending(value, None)


def follow(task: Task[Any], result: object, ending: Ending) -> Any:
    """If an attempt's `result` is still under way, have `task` run `ending(value, error)` when it ends.

    Returns something to `cancel()` it with, or None if `result` is a plain value. An awaitable with no loop to
    run on is a `TypeError`, which is reported as well as raised.
    """
    if isinstance(result, Task):
        result._after_end(_InnerTask(result, partial(_queue_ending, task, ending)))
        return result
    if not is_awaitable(result):
        return None
    try:
        return task._reactor.start(result, task._loop, task._own_context(), partial(_queue_ending, task, ending))
    except TypeError as error:
        task._reactor.record(error, task.id)
        raise


def _queue_ending(task: Task[Any], ending: Ending, value: object, error: BaseException | None) -> None:
    task._deliver(Call(ending, (value, error)))
