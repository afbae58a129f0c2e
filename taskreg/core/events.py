# Compiled by mypyc.
"""Things that happen to a task, one at a time, and the kinds of waiter that its end wakes."""

from __future__ import annotations

from _thread import allocate_lock
from collections.abc import Generator
from contextvars import Context
from typing import Any

from taskreg.core.reactor import Reactor


class Event:
    """A node in a task's queue. `handle` runs without the lock, on the thread that has claimed the task."""

    following: Event | None

    def handle(self) -> None:
        raise NotImplementedError


class Call(Event):
    """One of the library's own steps."""

    def __init__(self, function: Any, args: tuple[object, ...]) -> None:
        self.function = function
        self.args = args

    def handle(self) -> None:
        self.function(*self.args)


class DoneCallback(Event):
    def __init__(self, reactor: Reactor, callback: Any, task: Any, context: Context) -> None:
        self.reactor = reactor
        self.callback = callback
        self.task = task
        self.context = context
        self.loop = reactor.caller_loop()

    def handle(self) -> None:
        try:
            result = self.context.run(self.callback, self.task)
            self.reactor.keep_alive(result, self.loop, self.context, self.task.id)
        except BaseException as error:
            self.reactor.report(error, self.task.id)


class Waiter(Event):
    """Somebody who waits for the outcome. A task is cancelled when its last waiter is."""


class ThreadWaiter(Waiter):
    def __init__(self) -> None:
        self._gate = allocate_lock()
        self._gate.acquire()

    def handle(self) -> None:
        self._gate.release()

    def wait(self, seconds: float) -> bool:
        return self._gate.acquire(True, seconds)


class LoopWaiter(Waiter):
    """Resolves a future of the caller's loop, from any thread."""

    def __init__(self, reactor: Reactor) -> None:
        loop = reactor.caller_loop()
        if loop is None:
            raise RuntimeError("no event loop is running; in a thread, use the blocking call")
        self.reactor = reactor
        self.loop = loop
        self.future = loop.create_future()

    def suspension(self) -> Any:
        """What `await self.future` would yield. That would also cost an iterator, and warn when compiled."""
        self.future._asyncio_future_blocking = True
        return self.future

    def __await__(self) -> Generator[Any, None, None]:
        yield self.suspension()

    def handle(self) -> None:
        if self.reactor.caller_loop() is self.loop:
            self.resolve()
            return
        try:
            self.loop.call_soon_threadsafe(self.resolve)
        except RuntimeError:
            # The loop has closed, and its waiter with it.
            return

    def resolve(self) -> None:
        if not self.future.done():
            self.future.set_result(None)
