"""Timers on a daemon thread, which starts when there is a deadline and leaves when there has long been none.

Lock order: `_firing`, then `_state`, then the reactor's lock. Callbacks run under `_firing` alone, which nobody
ever waits for.
"""

from __future__ import annotations

import threading

from taskreg.core.reactor import Reactor
from taskreg.drivers.base import BATCH_NS, BaseDriver
from taskreg.drivers.wakeup import Wakeup

_LINGER_NS = 1_000_000_000


class ThreadDriver(BaseDriver):
    """Fires timers on its own thread, even when the registry is used from an event loop. Serves one registry."""

    _reactor: Reactor

    def __init__(self) -> None:
        super().__init__()
        self.forked()

    def attach(self, reactor: Reactor) -> None:
        if hasattr(self, "_reactor"):
            raise ValueError(f"this {type(self).__name__} serves another registry: make one for each")
        self._reactor = reactor

    def forked(self) -> None:
        self._state = threading.Lock()
        self._firing = threading.Lock()
        self._bell = Wakeup()
        self._thread: threading.Thread | None = None
        # When the thread will look next; 0 while it is awake.
        self._asleep_until = 0
        self._lingers = True

    def is_driving(self) -> bool:
        return threading.current_thread() is self._thread

    def wake(self) -> None:
        with self._state:
            self._watch(self._reactor.next_deadline())

    def orphaned(self) -> None:
        self._lingers = False
        self._bell.ring()

    def closed(self) -> None:
        # A callback that is still running may be waiting for the caller, so only an idle thread is joined.
        idle = not self._firing.locked()
        with self._state:
            thread = self._thread
            if thread is None or self._reactor.next_deadline() is not None:
                return
            if not idle:
                self._bell.ring()
                return
            self._thread = None
            self._bell.ring()
            self._bell = Wakeup()
        if thread is not threading.current_thread():
            thread.join()

    def _watch(self, deadline: int | None) -> None:
        """See that the thread is awake by `deadline`. `_state` is held."""
        if deadline is None:
            return
        if self._thread is None:
            thread = threading.Thread(target=self._serve, args=(self._bell,), name="taskreg-timers", daemon=True)
            self._asleep_until = 0
            thread.start()
            self._thread = thread
        elif self._look_time(deadline) < self._asleep_until:
            self._asleep_until = 0
            self._bell.ring()

    def _look_time(self, deadline: int) -> int:
        """When the thread should look, if the next timer is due at `deadline`."""
        return deadline

    def _take_turn(self) -> None:
        self._fire()

    def _fire(self) -> bool:
        """Fire one batch; False if another thread is doing so."""
        if not self._firing.acquire(blocking=False):
            return False
        try:
            self._reactor.fire_due(self.now_ns(), BATCH_NS)
        finally:
            self._firing.release()
        return True

    def _serve(self, bell: Wakeup) -> None:
        leave_at = None
        while True:
            with self._state:
                if threading.current_thread() is not self._thread:
                    return
                deadline = self._reactor.next_deadline()
                if deadline is not None:
                    leave_at = None
                    until = self._look_time(deadline)
                else:
                    until = leave_at = leave_at or self.now_ns() + _LINGER_NS
                    if self._reactor.is_closed or not self._lingers or self.now_ns() >= leave_at:
                        self._thread = None
                        return
                self._asleep_until = until
            bell.wait(self.seconds_until(until))
            with self._state:
                if threading.current_thread() is not self._thread:
                    return
                self._asleep_until = 0
            try:
                self._take_turn()
            except (KeyboardInterrupt, SystemExit) as error:
                # There is no program to end from here, and the other timers must still fire.
                self._reactor.record(error, 0)
