"""Lets threads that write at the same time share one transaction, and so one wait for the disk.

Writers queue in order of arrival. The first runs everybody's operations and commits them; the others just wake to
their results. If one operation raises, the group is rolled back and each member runs alone, so none suffers for
another.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from taskreg.jobs.databases.protocol import Connection
from taskreg.jobs.errors import StoreUnavailable

T = TypeVar("T")
Operation = Callable[[Connection], Any]


class _Write:
    __slots__ = ("failure", "is_done", "must_run_alone", "operation", "result")

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.must_run_alone = False
        self.is_done = False
        self.result: Any = None
        self.failure: str | None = None


class GroupCommit:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._queue: list[_Write] = []
        self._process = os.getpid()

    def run(self, operation: Callable[[Connection], T], commit: Callable[[Sequence[Operation]], list[Any]]) -> T:
        """`commit` runs operations in one transaction, and gives their results."""
        if self._process != os.getpid():
            # The threads that were queued did not survive the fork.
            self._reset()
        write = _Write(operation)
        try:
            with self._changed:
                self._queue.append(write)
                while not write.is_done and self._queue[0] is not write:
                    self._changed.wait()
                group = [each for each in self._queue if not each.must_run_alone]
            if not (write.is_done or write.must_run_alone) and len(group) > 1:
                _commit_together(group, commit)
            if write.failure is not None:
                raise StoreUnavailable(write.failure)
            result: T = write.result if write.is_done else commit((operation,))[0]
            return result
        finally:
            with self._changed:
                self._queue = [each for each in self._queue if each is not write and not each.is_done]
                self._changed.notify_all()


def _commit_together(group: list[_Write], commit: Callable[[Sequence[Operation]], list[Any]]) -> None:
    try:
        results = commit([write.operation for write in group])
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, StoreUnavailable):
            for write in group:
                write.must_run_alone = True
            return
        # The commit may have happened, so nobody runs again.
        for write in reversed(group):
            write.failure = str(error) or "the thread that was committing this write was interrupted"
            write.is_done = True
        raise
    # The first is marked last, since nobody takes its place at the head of the queue until it is done.
    for write, result in zip(reversed(group), reversed(results), strict=True):
        write.result = result
        write.is_done = True
