# Compiled by mypyc.
"""The arithmetic of backoff. It is apart from `RetryPolicy` to be compiled: each request with `retry=` asks for one."""

import random
from typing import Any, Final

_random: Final[Any] = random.random


def backoff_seconds(policy: Any, failures: int, chance: Any) -> float:
    """The wait after that many failures. Jitter comes from `chance`, or from the `random` module if that is None."""
    wait: float = policy.initial
    maximum: float = policy.maximum
    jitter = float(policy.jitter)
    if failures > 1 and wait:
        try:
            growth: Any = float(policy.multiplier)
            wait = min(maximum, wait * float(growth ** (failures - 1)))
        except OverflowError:
            wait = maximum
    if not jitter:
        return wait
    # The range is cut, not the sample, so that waits at the maximum stay spread out.
    least = wait * (1 - jitter)
    most = min(maximum, wait * (1 + jitter))
    share: float = _random() if chance is None else chance.random()
    return min(most, least + (most - least) * share)
