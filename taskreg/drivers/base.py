"""What all drivers have in common."""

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
        self.chance: Random | None = None

    def wall_time(self) -> float:
        return time.time()

    def caller_loop(self) -> asyncio.AbstractEventLoop | None:
        return asyncio._get_running_loop()

    def seconds_until(self, deadline: int) -> float:
        return min(max(0, deadline - self.now_ns()), LONGEST_SLEEP_NS) / 1e9
