"""The library's own coroutines. They are left uncompiled, since mypyc's `await` warns when it is cancelled on 3.12."""

from __future__ import annotations

import asyncio
import sys
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")
Waited = TypeVar("Waited", bound=Awaitable[object])
Ending = Callable[[Any, BaseException | None], object]
CancelledError = asyncio.CancelledError


def start_task(
    awaitable: Awaitable[object],
    ending: Ending,
    loop: Any,
    context: Context,
    eager: bool,
    may_start: Callable[[], bool] | None,
    contain_exit: bool,
) -> Any:
    """An asyncio task that awaits `awaitable` and then calls `ending(value, error)`.

    That saves a done-callback, and with it a turn of the loop.
    """
    coroutine = _drive(awaitable, ending, may_start, contain_exit)
    # A task that is cancelled before its first step never enters its coroutine, unless that has begun.
    coroutine.send(None)
    if sys.version_info >= (3, 12) and eager and loop.get_task_factory() is None:
        return asyncio.Task(coroutine, loop=loop, context=context, eager_start=True)
    return loop.create_task(coroutine, context=context)


def drop(awaitable: object) -> None:
    """Dispose of what will never be awaited. Its ending says so, in place of a "never awaited" warning."""
    if isinstance(awaitable, Coroutine):
        awaitable.close()
    elif asyncio.isfuture(awaitable):
        with suppress(RuntimeError):
            awaitable.cancel()


@types.coroutine
def _pause() -> Generator[None, None, None]:
    yield


async def _drive(
    awaitable: Awaitable[object], ending: Ending, may_start: Callable[[], bool] | None, contain_exit: bool
) -> None:
    try:
        await _pause()
        if may_start is not None and not may_start():
            raise CancelledError
        value = await awaitable
    except GeneratorExit:
        # Its loop closed. This is a finalizer, where no lock may be taken.
        raise
    except BaseException as error:
        drop(awaitable)
        ending(None, error)
        is_exit = isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and not contain_exit)
        if is_exit and (task := asyncio.current_task()):
            # The loop passes these on itself, so nobody need be told that they were never retrieved.
            task.add_done_callback(asyncio.Task.exception)
            raise
        if isinstance(error, CancelledError):
            raise
    else:
        ending(value, None)


class TrioEvent:
    """What a trio task waits on, and any thread may set. trio is never imported, since its user has done that."""

    def __init__(self) -> None:
        try:
            self._trio = sys.modules["trio"]
            self._token = self._trio.lowlevel.current_trio_token()
        except (KeyError, RuntimeError):
            raise RuntimeError("no event loop is running; in a thread, use the blocking call") from None
        self._event = self._trio.Event()
        self.was_cancelled = False

    def set(self) -> None:
        with suppress(self._trio.RunFinishedError):
            self._token.run_sync_soon(self._event.set)

    async def wait(self) -> None:
        try:
            await self._event.wait()
        except self._trio.Cancelled:
            self.was_cancelled = True
            raise


async def wait_then(begin: Callable[[], Waited], end: Callable[[Waited], object], value: Callable[[], T]) -> T:
    """Await what `begin` returns, give that to `end` whatever happens, and then return `value()`."""
    waited = begin()
    try:
        await waited
    finally:
        end(waited)
    return value()
