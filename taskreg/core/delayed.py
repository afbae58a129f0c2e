# Compiled by mypyc.
"""Timers that call back once, or at every interval."""

from __future__ import annotations

from contextvars import Context
from typing import Any, Final

from taskreg.common.checks import require_callable
from taskreg.common.durations import Duration, nanoseconds, positive_nanoseconds
from taskreg.core.awaitables import Run
from taskreg.core.reactor import Reactor, capture_context
from taskreg.core.timers import Entry, tick_after

_Context: Final[Any] = Context


class Timer(Entry):
    """A handle on a delayed callback. It is pending exactly while it is on the heap."""

    __slots__ = (
        "_args",
        "_callback",
        "_cancelled",
        "_context",
        "_counted",
        "_earlier",
        "_later",
        "_lone_arg",
        "_loop",
        "_reactor",
        "id",
    )  # fmt: skip

    def __init__(self, reactor: Reactor, callback: Any, args: tuple[object, ...], counted: bool) -> None:
        require_callable(callback, "callback")
        self._earlier = None
        self._later = None
        self.id = 0
        self._cancelled = False
        self._reactor = reactor
        self._callback = callback
        # Each object that a pending timer keeps is more work for the collector, so one argument goes unwrapped.
        self._lone_arg = len(args) == 1
        self._args: Any = args[0] if self._lone_arg else args
        # The library's own timers are not `pending`, and do not use up `max_pending`.
        self._counted = counted
        self._context = capture_context()
        self._loop = reactor.caller_loop()

    def done(self) -> bool:
        """Whether it has fired or been cancelled. A repeating timer is done only when cancelled."""
        with self._reactor.lock:
            return self._later is None

    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> bool:
        """True if it was pending, and so will not run."""
        reactor = self._reactor
        with reactor.lock:
            if not reactor.timers.remove(self):
                return False
            self._shut_down()
        if reactor.attention:
            reactor.attend()
        return True

    def reschedule(self, delay: Duration) -> bool:
        """Arm it for `delay` from now, whatever its state. True if it was still pending."""
        loop = self._reactor.caller_loop()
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
        reactor = self._reactor
        now = reactor.now_ns()
        with reactor.lock:
            was_pending = self._later is not None
            if was_pending:
                reactor.timers.remove(self)
            else:
                fresh_id = reactor.admit(self._counted)
                if self.id == 0:
                    self.id = fresh_id
                self._cancelled = False
            self._link(now, delay)
        if reactor.attention:
            reactor.attend()
        return was_pending

    def _link(self, now: int, delay: int) -> None:
        self._reactor.arm(self, tick_after(now, delay))

    def _shut_down(self) -> bool:
        self._cancelled = True
        if self._counted:
            self._reactor.pending -= 1
        return False

    def _expire(self) -> bool:
        if self._counted:
            self._reactor.pending -= 1
        self._reactor.running += 1
        return True

    def _run(self) -> None:
        reactor = self._reactor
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
                self._started(reactor.keep_alive(result, self._loop, context, self.id))
        except BaseException as error:
            reactor.report(error, self.id)
        finally:
            with reactor.lock:
                reactor.running -= 1
            if reactor.attention:
                reactor.attend()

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
        reactor = self._reactor
        missed = max(0, reactor.now_ns() - self._due) // self._interval
        self._link(self._due, (missed + 1) * self._interval)
        run = self._last_run
        if run is not None and not run.done and not run.loop.is_closed():
            # A slow coroutine misses beats as a slow function does, instead of piling up.
            return False
        reactor.running += 1
        return True


def start_timer(reactor: Reactor, delay: object, callback: object, args: tuple[object, ...], counted: bool) -> Timer:
    timer = Timer(reactor, callback, args, counted)
    timer._arm(nanoseconds(delay, "delay"))
    return timer


def start_repeating(
    reactor: Reactor, interval: object, callback: object, args: tuple[object, ...], counted: bool
) -> Timer:
    timer = RepeatingTimer(reactor, callback, args, counted)
    timer._interval = positive_nanoseconds(interval, "interval")
    timer._arm(timer._interval)
    return timer
