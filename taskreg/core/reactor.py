# Compiled by mypyc.
"""The state that one registry's tasks and timers share, and the lock that guards it.

Under the lock, no callback runs, no driver is called and no user object is released. What has to happen
afterwards is noted in `attention`, and whoever changed the state calls `attend()` once it has let go.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, Final

from librt.threading import Lock
from mypy_extensions import mypyc_attr

from taskreg.core.awaitables import Background, Ending, Run, is_awaitable
from taskreg.core.driver import Driver
from taskreg.core.router import Route, Router
from taskreg.core.timers import NEVER, NS_PER_TICK, Entry, TimerHeap
from taskreg.errors import CapacityExceeded, RegistryClosed

_asyncgen_hooks: Final[Any] = sys.get_asyncgen_hooks
_copy_context: Final[Any] = copy_context
_CLOCK_STRIDE: Final = 16


def capture_context() -> Any:
    """The caller's context, or None if it is empty: one of those is cheaper to make again than to keep."""
    context = _copy_context()
    return context if len(context) else None


class Counts:
    def __init__(self) -> None:
        self.completed = 0
        self.timed_out = 0
        self.cancelled = 0
        self.failed = 0
        self.unmatched = 0
        self.duplicates = 0
        self.malformed = 0
        self.callback_errors = 0


class KnownLoop:
    """One run of a loop on one thread, known by the hook that it installed there for that run."""

    def __init__(self, hook: object, loop: Any) -> None:
        self.hook = hook
        self.loop = loop


_NO_LOOP: Final = KnownLoop(object(), None)


@mypyc_attr(weakrefs=True)
class Reactor:
    def __init__(self, driver: Driver, max_pending: int, on_error: Callable[[BaseException, int], None]) -> None:
        self.lock = Lock()
        self.driver = driver
        self.now_ns = driver.now_ns
        self.timers = TimerHeap()
        self.router = Router()
        self.counts = Counts()
        self.background = Background()
        self.max_pending = max_pending
        self.pending = 0
        # Tasks and timers whose callbacks some thread is running or is about to run.
        self.running = 0
        self.is_closed = False
        self.attention = False
        self._discarded: list[object] = []
        self.last_id = 0
        self._on_error = on_error
        self._known_loop = _NO_LOOP
        # The driver will look again by this tick, so only an earlier one has to wake it.
        self._wake_tick = NEVER
        self._must_wake = False
        self._idle_waiters: list[Callable[[], object]] = []
        self._abandoned: list[Entry] = []

    def admit(self, counted: bool) -> int:
        """Make room for a task or timer and give it an ID. The lock is held."""
        if self.is_closed:
            raise RegistryClosed("the registry is closed")
        if counted:
            if self.pending >= self.max_pending:
                raise CapacityExceeded(f"{self.pending} tasks and timers are pending, which is max_pending")
            self.pending += 1
        self.last_id += 1
        return self.last_id

    def arm(self, entry: Entry, tick: int) -> None:
        """Put `entry` on the heap. The lock is held."""
        self.timers.add(entry, tick)
        if tick < self._wake_tick:
            self._wake_tick = tick
            self._must_wake = True
            self.attention = True

    def unroute(self, route: Route, keys: tuple[object, ...]) -> None:
        """Take `route` off the heap and out of the router. The lock is held."""
        self.timers.remove(route)
        emptied = self.router.remove(keys, route)
        if emptied is not None:
            self.discard(emptied)

    def discard(self, garbage: object) -> None:
        """Keep what may hold a user's object until the lock, now held, is let go."""
        self._discarded.append(garbage)
        self.attention = True

    def wall_instant(self) -> int:
        """Microseconds since 1970."""
        return int(self.driver.wall_time() * 1e6 + 0.5)

    def caller_loop(self) -> Any:
        # Asking asyncio costs a system call on Python 3.11; the thread's hook tells when to ask again.
        hook = _asyncgen_hooks()[0]
        known = self._known_loop
        if hook is known.hook:
            return known.loop
        loop = self.driver.caller_loop()
        if hook is not None and loop is not None:
            self._known_loop = KnownLoop(hook, loop)
        return loop

    def is_driving(self) -> bool:
        """Whether blocking this thread would stop the timers. A loop that asks is using the registry."""
        self.caller_loop()
        return self.driver.is_driving()

    def forget_loop(self) -> None:
        self._known_loop = _NO_LOOP

    def attend(self) -> None:
        """Do what could not be done under the lock."""
        with self.lock:
            must_wake = self._must_wake
            self._must_wake = False
            garbage = self._discarded
            self._discarded = []
            woken = self._idle_waiters if self._is_idle() else []
            if woken:
                self._idle_waiters = []
            self.attention = len(self._idle_waiters) > 0
        if must_wake:
            self.driver.wake()
        for wake in woken:
            wake()
        if self._abandoned:
            self._drop_abandoned()
        garbage.clear()

    def abandon(self, entry: Entry) -> None:
        """Shut down an entry that nobody can see any more. The collector may call this under any lock."""
        self._abandoned.append(entry)
        if self.lock.locked():
            self.attention = True
        else:
            self._drop_abandoned()

    def _drop_abandoned(self) -> None:
        with self.lock:
            entries = self._abandoned
            self._abandoned = []
            for entry in entries:
                if self.timers.remove(entry):
                    entry._shut_down()
        entries.clear()

    def _is_idle(self) -> bool:
        return self.pending == 0 and self.running <= 0

    def when_idle(self, wake: Callable[[], object]) -> bool:
        """Call `wake` once nothing is pending or running. False, and no call, if that is so already."""
        with self.lock:
            if self._is_idle():
                return False
            self._idle_waiters.append(wake)
            self.attention = True
            return True

    def stop_waiting(self, wake: Callable[[], object]) -> None:
        # Only a waiter that has been woken can be collected, and the collector may run under the lock.
        if wake not in self._idle_waiters:
            return
        with self.lock:
            if wake in self._idle_waiters:
                self._idle_waiters.remove(wake)

    def next_deadline(self) -> int | None:
        """When `fire_due` next has work, in nanoseconds. Anything scheduled before that wakes the driver."""
        with self.lock:
            tick = self._wake_tick = self.timers.next_tick()
        return None if tick == NEVER else tick * NS_PER_TICK

    def fire_due(self, now: int, budget: int) -> bool:
        """Fire what is due at `now`, for about `budget` nanoseconds; True if it stopped for the budget.

        One thread fires at a time, and it asks for `next_deadline` afterwards.
        """
        tick = now // NS_PER_TICK
        stop = self.now_ns() + budget
        self._wake_tick = -1
        fired = 0
        while self._fire_one(tick):
            fired += 1
            if fired % _CLOCK_STRIDE == 0 and self.now_ns() >= stop:
                return True
        return False

    def _fire_one(self, tick: int) -> bool:
        with self.lock:
            entry = self.timers.pop_due(tick)
            if entry is None:
                return False
            must_run = entry._expire()
        if must_run:
            entry._run()
        return True

    def report(self, error: BaseException, owner: int) -> None:
        """Hand over a callback's exception. Ctrl-C and `sys.exit` are not errors, and go on up."""
        if isinstance(error, (KeyboardInterrupt, SystemExit)):
            raise error
        self.record(error, owner)

    def record(self, error: BaseException, owner: int) -> None:
        with self.lock:
            self.counts.callback_errors += 1
        self._on_error(error, owner)

    def start(self, awaitable: Any, loop: Any, context: Any, ending: Ending) -> Run:
        """Run an awaitable on the loop of its scheduling call; a `TypeError` if there is none."""
        return self.background.start(awaitable, loop, loop is self.caller_loop(), context, ending)

    def keep_alive(self, result: object, loop: Any, context: Any, owner: int) -> Run | None:
        """Run a callback's result if it is awaitable. A task or job is under way already, and needs no loop."""
        if not is_awaitable(result) or hasattr(result, "_runs_unawaited"):
            return None
        return self.start(result, loop, context, partial(self._background_ended, owner))

    def _background_ended(self, owner: int, value: object, error: BaseException | None) -> None:
        # Anything else is a cancellation, or an exit that the loop has passed on itself.
        if isinstance(error, Exception):
            self.record(error, owner)

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
            entries = self.timers.entries()
            owed = self._shut_down(entries)
        interrupt: BaseException | None = None
        for entry in owed:
            try:
                entry._run()
            except BaseException as error:
                interrupt = error
        entries.clear()
        self.forget_loop()
        self.attend()
        self.driver.closed()
        if interrupt is not None:
            raise interrupt

    def _shut_down(self, entries: list[Entry]) -> list[Entry]:
        self._wake_tick = NEVER
        return [entry for entry in entries if self.timers.remove(entry) and entry._shut_down()]

    def start_afresh(self, last_id: int) -> object:
        """Empty a forked child's copy without callbacks. Returns the parent's objects, which the child keeps."""
        inherited = (self.timers.entries(), self.background, self._idle_waiters)
        self._shut_down(inherited[0])
        self.counts = Counts()
        self.background = Background()
        self._idle_waiters = []
        self.running = 0
        self.last_id = last_id
        self.forget_loop()
        return inherited
