"""An asyncio loop on the virtual clock: instead of waiting, it moves time to whatever is due next."""

from __future__ import annotations

import asyncio
import selectors
from collections.abc import Callable
from typing import Any

from taskreg.common.durations import NS_PER_SECOND
from taskreg.testing.clock import VirtualClock


class _TimeTravel(selectors.SelectSelector):
    def __init__(self, clock: VirtualClock) -> None:
        super().__init__()
        self._clock = clock

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout == 0:
            return []
        now = self._clock.now_ns()
        waits = [
            (due - now) / NS_PER_SECOND
            for reactor in self._clock._reactors
            if (due := reactor.next_deadline()) is not None
        ]
        if timeout is not None:
            waits.append(timeout)
        if not waits:
            raise RuntimeError("deadlock: every task is waiting, and no timer is set")
        self._clock.advance(max(0.0, min(waits)))
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock: VirtualClock) -> None:
        self._virtual_clock = clock
        super().__init__(_TimeTravel(clock))
        # Coarser than the rounding of a float that counts years, so that a timer which is due is seen to be.
        self._clock_resolution = 1e-6

    def time(self) -> float:
        return self._virtual_clock.time()

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        """Threads would make runs differ, so the function is called here and now."""
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future
