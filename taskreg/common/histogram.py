# Compiled by mypyc.
"""Durations, counted by the least of some bounds that they do not pass."""

from itertools import accumulate

from taskreg.common.durations import NS_PER_SECOND


class Histogram:
    """Durations and bounds are in nanoseconds. What it reports is in seconds."""

    def __init__(self, bounds: list[int]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._total = 0

    def add(self, duration: int, times: int = 1) -> None:
        bucket = 0
        for bound in self._bounds:
            if duration <= bound:
                break
            bucket += 1
        self._counts[bucket] = self._counts[bucket] + times
        self._total += duration * times

    def total(self) -> float:
        return self._total / NS_PER_SECOND

    def buckets(self) -> tuple[tuple[float, int], ...]:
        """Each bound, and then infinity, with how many were at most that long."""
        bounds = [bound / NS_PER_SECOND for bound in self._bounds] + [float("inf")]
        return tuple(zip(bounds, accumulate(self._counts), strict=True))
