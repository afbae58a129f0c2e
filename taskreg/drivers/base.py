"""What all drivers have in common: the real clocks, and how long timers may hold a thread."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from random import Random

# How long one batch of timers may keep a loop, or the GIL, from everybody else.
BATCH_NS = 2_000_000
# No platform refuses a sleep this long; a later deadline takes several.
LONGEST_SLEEP_NS = 24 * 3600 * 10**9


class BaseDriver:
    def __init__(self) -> None:
        self.now_ns: Callable[[], int] = time.monotonic_ns
        self.running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
        self.chance: Random | None = None

    def wall_time(self) -> float:
        return time.time()

    def used_from(self, loop: asyncio.AbstractEventLoop) -> None:
        """Only a driver that runs timers on a loop cares."""

    def callback_failed(self, error: BaseException) -> None:
        """Only a simulation cares."""

    def seconds_until(self, deadline: int) -> float:
        return min(max(0, deadline - self.now_ns()), LONGEST_SLEEP_NS) / 1e9
