# Compiled by mypyc.
"""Timers that call back once, or at every interval."""

from __future__ import annotations

from contextvars import Context
from typing import Any, Final

from taskreg.core.awaitables import Run
from taskreg.core.checks import require_callable
from taskreg.core.durations import Duration, nanoseconds, positive_nanoseconds
from taskreg.core.hub import Hub, capture_context
from taskreg.core.timers import Entry, tick_after

_Context: Final[Any] = Context


class Timer(Entry):
    """A handle on a delayed callback. It is pending exactly while it is on the heap."""

    __slots__ = (
        "_args", "_callback", "_cancelled", "_context", "_counted", "_earlier", "_hub", "_later", "_lone_arg",
        "_loop", "id",
    )  # fmt: skip

    def __init__(self, hub: Hub, callback: Any, args: tuple[object, ...], counted: bool) -> None:
        require_callable(callback, "callback")
        self._earlier = None
        self._later = None
        self.id = 0
        self._cancelled = False
        self._hub = hub
        self._callback = callback
        # Each object that a pending timer keeps is more work for the collector, so one argument goes unwrapped.
        self._lone_arg = len(args) == 1
        self._args: Any = args[0] if self._lone_arg else args
        # The library's own timers are not `pending`, and do not use up `max_pending`.
        self._counted = counted
        self._context = capture_context()
        self._loop = hub.caller_loop()

    def done(self) -> bool:
        """Whether it has fired or been cancelled. A repeating timer is done only when cancelled."""
        with self._hub.lock:
            return self._later is None

    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> bool:
        """True if it was pending, and so will not run."""
        hub = self._hub
        with hub.lock:
            if not hub.timers.remove(self):
                return False
            self._shut_down()
        if hub.attention:
            hub.attend()
        return True

    def reschedule(self, delay: Duration) -> bool:
        """Arm it for `delay` from now, whatever its state. True if it was still pending."""
        loop = self._hub.caller_loop()
        was_pending = self._arm(nanoseconds(delay, "delay"))
        if loop is not None and loop is not self._loop and (self._loop is None or self._loop.is_closed()):
            self._loop = loop
        return was_pending

    def __enter__(self) -> Timer:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.cancel()

    def __repr__(self) -> str:
        state = "cancelled" if self._cancelled else "pending" if self._later is not None else "done"
        return f"<Timer {self.id} {state}>"

    def _arm(self, delay: int) -> bool:
        hub = self._hub
        now = hub.now_ns()
        with hub.lock:
            was_pending = self._later is not None
            if was_pending:
                hub.timers.remove(self)
            else:
                fresh_id = hub.admit(self._counted)
                if self.id == 0:
                    self.id = fresh_id
                self._cancelled = False
            self._link(now, delay)
        if hub.attention:
            hub.attend()
        return was_pending

    def _link(self, now: int, delay: int) -> None:
        self._hub.arm(self, tick_after(now, delay))

    def _shut_down(self) -> bool:
        self._cancelled = True
        if self._counted:
            self._hub.pending -= 1
        return False

    def _expire(self) -> bool:
        if self._counted:
            self._hub.pending -= 1
        self._hub.running += 1
        return True

    def _run(self) -> None:
        hub = self._hub
        context = self._context
        if context is None:
            context = _Context()
        try:
            if self._lone_arg:
                result = context.run(self._callback, self._args)
            elif self._args:
                result = context.run(self._callback, *self._args)
            else:
                result = context.run(self._callback)
            if result is not None:
                self._started(hub.keep_alive(result, self._loop, context, self.id))
        except BaseException as error:
            hub.report(error, self.id)
        finally:
            with hub.lock:
                hub.running -= 1
            if hub.attention:
                hub.attend()

    def _started(self, run: Run | None) -> None:
        pass


class RepeatingTimer(Timer):
    """Beats are counted from the first, so they do not drift. Those that are missed merge into one."""

    _interval: int = 0
    _due: int = 0
    _last_run: Run | None = None

    def _link(self, now: int, delay: int) -> None:
        self._due = now + delay
        super()._link(now, delay)

    def _started(self, run: Run | None) -> None:
        self._last_run = run

    def _expire(self) -> bool:
        hub = self._hub
        missed = max(0, hub.now_ns() - self._due) // self._interval
        self._link(self._due, (missed + 1) * self._interval)
        run = self._last_run
        if run is not None and not run.done and not run.loop.is_closed():
            # A slow coroutine misses beats as a slow function does, instead of piling up.
            return False
        hub.running += 1
        return True


def start_timer(hub: Hub, delay: object, callback: object, args: tuple[object, ...], counted: bool) -> Timer:
    timer = Timer(hub, callback, args, counted)
    timer._arm(nanoseconds(delay, "delay"))
    return timer


def start_repeating(hub: Hub, interval: object, callback: object, args: tuple[object, ...], counted: bool) -> Timer:
    timer = RepeatingTimer(hub, callback, args, counted)
    timer._interval = positive_nanoseconds(interval, "interval")
    timer._arm(timer._interval)
    return timer
