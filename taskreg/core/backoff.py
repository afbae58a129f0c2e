"""The one backoff: when to try again, and when not to."""

from __future__ import annotations

import math
import random
from _thread import allocate_lock
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

from taskreg.common.checks import whole_number
from taskreg.common.durations import Duration


def _number(value: object, name: str, least: float, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (least <= value <= most and math.isfinite(value)):
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
    return value


class RetryBudget:
    """Caps retries at a share of traffic, so that an outage does not multiply the load. Share it between calls.

    Each first attempt earns `ratio` of a retry. At most `burst` are saved up, and that many are there to begin with.
    """

    def __init__(self, ratio: float = 0.2, burst: int = 10) -> None:
        self.ratio = _number(ratio, "ratio", 0)
        self.burst = whole_number(burst, "burst", 1)
        self._saved = float(burst)
        self._lock = allocate_lock()

    def deposit(self) -> None:
        """Note a first attempt."""
        with self._lock:
            self._saved = min(self.burst, self._saved + self.ratio)

    def withdraw(self) -> bool:
        """Spend one retry, if there is one to spend."""
        with self._lock:
            # Ten tenths fall just short of one in floating point.
            if self._saved < 1 - 1e-9:
                return False
            self._saved -= 1
            return True


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """Exponential backoff. `attempts` includes the first, and None is no limit.

    `initial` and `maximum` read back as seconds. Each wait is spread by up to `jitter` of itself, either way.
    Only an exception that is an instance of `on` is retried.
    """

    attempts: int | None = 3
    initial: Duration = 0.1
    multiplier: float = 2
    maximum: Duration = 30
    jitter: float = 0.2
    on: type[BaseException] | tuple[type[BaseException], ...] = Exception
    budget: RetryBudget | None = None

    def __post_init__(self) -> None:
        if self.attempts is not None:
            whole_number(self.attempts, "attempts", 1)
        for name in ("initial", "maximum"):
            given = getattr(self, name)
            seconds = given.total_seconds() if isinstance(given, timedelta) else given
            object.__setattr__(self, name, float(_number(seconds, name, 0)))
        _number(self.multiplier, "multiplier", 1)
        _number(self.jitter, "jitter", 0, 1)
        kinds = self.on if isinstance(self.on, tuple) else (self.on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise TypeError(f"on must be an exception class or a tuple of them, not {self.on!r}")
        if not isinstance(self.budget, RetryBudget | None):
            raise TypeError(f"budget must be a RetryBudget, not {type(self.budget).__name__}")

    def delay(self, n: int, chance: random.Random | None = None) -> float:
        """Seconds to wait after the n-th failure, never above `maximum`. Jitter comes from `chance` if given."""
        initial, maximum = cast("float", self.initial), cast("float", self.maximum)
        try:
            wait = min(maximum, initial * float(self.multiplier) ** (whole_number(n, "n", 1) - 1))
        except OverflowError:
            wait = maximum if initial else 0.0
        if not self.jitter:
            return wait
        # The range is cut, not the sample, so that waits at the maximum stay spread out.
        return (chance or random).uniform(wait * (1 - self.jitter), min(maximum, wait * (1 + self.jitter)))

    def note_first_attempt(self) -> None:
        """Earn the budget its share."""
        if self.budget is not None:
            self.budget.deposit()

    def permits(self, made: int, failure: BaseException | None = None) -> bool:
        """Whether another attempt may follow `made` of them, budget aside."""
        return (self.attempts is None or made < self.attempts) and (failure is None or isinstance(failure, self.on))

    def spend_retry(self) -> bool:
        """Take a retry from the budget; False if it has none."""
        return self.budget is None or self.budget.withdraw()
