# Compiled by mypyc.
"""Runs what callbacks return: each awaitable on the loop of its scheduling call, kept alive to its end."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from inspect import isawaitable
from types import CoroutineType, GeneratorType
from typing import Any, Final

from mypy_extensions import mypyc_attr

from taskreg.common.checks import attribute
from taskreg.core.coroutines import wait_for

Ending = Callable[[object, BaseException | None], None]
_COROUTINE: Final[Any] = CoroutineType
_GENERATOR: Final[Any] = GeneratorType


def is_awaitable(value: object) -> bool:
    """`inspect.isawaitable`, but quick for the usual answers."""
    kind = type(value)
    if value is None or kind is bool or kind is dict:
        return False
    if kind is _COROUTINE:
        return True
    return (kind is _GENERATOR or attribute(value, "__await__", None) is not None) and isawaitable(value)


def refusal(awaitable: object, reason: str) -> TypeError:
    """The error for an awaitable that cannot be run."""
    if type(awaitable) is _COROUTINE:
        # The error replaces the "never awaited" warning.
        awaitable.close()  # type: ignore[attr-defined]
    return TypeError(f"a callback returned an awaitable ({type(awaitable).__name__}), but {reason}")


class Background:
    """The awaitables of one registry, by loop."""

    def __init__(self) -> None:
        self._running: dict[Any, set[Any]] = {}

    def on(self, loop: Any) -> set[Any]:
        """The asyncio tasks under way on `loop`. Only that loop's thread may look inside."""
        running = self._running.get(loop)
        if running is not None:
            return running
        for other in list(self._running):
            if other.is_closed():
                self._running.pop(other, None)
        return self._running.setdefault(loop, set())

    def start(self, awaitable: Any, loop: Any, here: bool, context: Any, ending: Ending) -> Run:
        """Run `awaitable` on `loop`, which `here` says is this thread's, then call `ending(value, error)`."""
        if loop is None:
            raise refusal(awaitable, "no event loop was running when it was scheduled")
        if loop.is_closed():
            raise refusal(awaitable, _LOOP_CLOSED)
        run = Run(awaitable, loop, ending, self.on(loop))
        if here:
            run.begin(context.copy())
        else:
            # If the loop closes first, the handover says so as it is dropped.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(_Handover(run, context.copy()).arrive)
        return run


_LOOP_CLOSED = "the event loop that it was scheduled from has closed"


class Run:
    """One awaitable under way."""

    def __init__(self, awaitable: Awaitable[object], loop: Any, ending: Ending, running: set[Any]) -> None:
        self._running = running
        self.awaitable = awaitable
        self.loop = loop
        self.ending = ending
        self.task: Any = None
        self.done = False

    def cancel(self) -> None:
        """Safe from any thread: the loop sees the start before it sees this."""
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self._cancel_task)

    def _cancel_task(self) -> None:
        if self.task is not None:
            self.task.cancel()

    def begin(self, context: Context) -> None:
        coroutine = as_coroutine(self.awaitable)
        self.task = self.loop.create_task(coroutine, context=context)
        self._running.add(self.task)
        self.task.add_done_callback(self._finished)

    def _finished(self, task: Any) -> None:
        self._running.discard(task)
        self.done = True
        self.task = None
        try:
            value = task.result()
        except BaseException as error:
            self.ending(None, error)
        else:
            self.ending(value, None)


@mypyc_attr(native_class=False)
class _Handover:
    """Held only by the loop's queue, so that a loop which closes without running it is noticed."""

    def __init__(self, run: Run, context: Context) -> None:
        self._run: Run | None = run
        self._context = context

    def arrive(self) -> None:
        run, self._run = self._run, None
        assert run is not None
        run.begin(self._context)

    def __del__(self) -> None:
        if self._run is not None:
            self._run.done = True
            self._run.ending(None, refusal(self._run.awaitable, _LOOP_CLOSED))


def as_coroutine(awaitable: Any) -> Any:
    return awaitable if type(awaitable) is _COROUTINE else wait_for(awaitable)
