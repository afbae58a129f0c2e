"""What the core needs from the outside world."""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from taskreg.core.reactor import Reactor


class Driver(Protocol):
    """Tells the time, and calls `Reactor.fire_due` when `Reactor.next_deadline` has come.

    The reactor never calls a driver with its lock held, so a driver may call the reactor under a lock of its own.
    """

    @property
    def now_ns(self) -> Callable[[], int]:
        """The monotonic clock, in nanoseconds."""

    @property
    def chance(self) -> Random | None:
        """Where jitter comes from; None for the `random` module."""

    def wall_time(self) -> float:
        """Seconds since 1970, by a clock that may jump."""

    def attach(self, reactor: Reactor) -> None:
        """Start serving `reactor`."""

    def wake(self) -> None:
        """The next deadline moved closer. Called from any thread."""

    def caller_loop(self) -> Any:
        """The event loop that is running in this thread, or None."""

    def is_driving(self) -> bool:
        """Whether timers would stop if this thread blocked."""

    def closed(self) -> None:
        """The reactor was closed, and has no timers until it is reopened."""

    def orphaned(self) -> None:
        """The registry object is gone, though work may be pending. Called from a finalizer: take no lock."""

    def forked(self) -> None:
        """This is a forked child: the parent's threads, locks and loops are not here."""
