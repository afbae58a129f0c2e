# Compiled by mypyc.
"""The counters behind `Node.stats()`. Only the node's loop changes them."""

from __future__ import annotations

from typing import Final

# From 100 microseconds to 10 seconds, in nanoseconds.
LATENCY_BOUNDS: Final[list[int]] = [step * 10**power for power in range(4, 9) for step in (10, 25, 50)] + [10**10]


class HandlerCounts:
    def __init__(self) -> None:
        self.ok = 0
        self.refused = 0
        self.failed = 0
        self.overloaded = 0
        self.unknown_action = 0
        self.replayed = 0
        self.expired = 0
        self.overdue = 0
        self.malformed = 0
        self.running = 0
        self.replay_bytes = 0


class PeerCounts:
    def __init__(self) -> None:
        self.up = False
        self.replies = 0
        self.silences = 0
        self.queued_bytes = 0
        self.latency_ns = 0
        self.latencies = [0] * (len(LATENCY_BOUNDS) + 1)

    def time_reply(self, elapsed: int) -> None:
        bucket = 0
        for bound in LATENCY_BOUNDS:
            if elapsed <= bound:
                break
            bucket += 1
        self.latencies[bucket] = self.latencies[bucket] + 1
        self.latency_ns += elapsed
