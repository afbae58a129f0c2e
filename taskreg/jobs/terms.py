# Compiled by mypyc.
"""The keywords that `submit` and `schedule_durable` share, checked once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Final

from taskreg.common.checks import whole_number
from taskreg.common.durations import nanoseconds
from taskreg.core.backoff import RetryPolicy
from taskreg.jobs.calendars import LAST_INSTANT, Cron, checked_instant, parse_cron, wall_clock
from taskreg.jobs.errors import InvalidSchedule

# What a store's integer column holds.
MAX_PRIORITY: Final = 2**63 - 1
NONE: Final = -1


class Terms:
    """When a job runs and on what conditions. Durations are nanoseconds, or NONE; `at` is an instant."""

    def __init__(self) -> None:
        self.priority = 0
        self.deadline = NONE
        self.delay = NONE
        self.every = NONE
        self.at: int | None = None
        self.cron: Cron | None = None
        self.needs: dict[str, int] | None = None
        self.retry: RetryPolicy | None = None
        self.isolate = False
        self.recurs = False

    def first_wait(self) -> int:
        """The time to the first run, for a job that follows no calendar."""
        return self.delay if self.delay != NONE else max(self.every, 0)

    def first_run(self, wall: int) -> int:
        if self.at is not None:
            return self.at
        if self.cron is None:
            return wall + self.first_wait() // 1000
        instant = self.cron.after(wall)
        if instant is None:
            raise InvalidSchedule(f"cron={self.cron.line!r} has no next time that can be represented")
        return instant


PLAIN: Final = Terms()


def parse_terms(
    priority: object,
    deadline: object,
    delay: object,
    at: object,
    every: object,
    cron: object,
    tz: object,
    needs: object,
    retry: object,
    isolate: object,
) -> Terms:
    is_timed = not (delay is None and at is None and every is None and cron is None and tz is None)
    is_ranked = not (type(priority) is int and priority == 0 and deadline is None)
    if not (is_timed or is_ranked or isolate) and needs is None and retry is None:
        return PLAIN
    terms = Terms()
    if is_timed:
        _set_schedule(terms, delay, at, every, cron, tz)
    terms.priority = whole_number(priority, "priority", -MAX_PRIORITY)
    if terms.priority > MAX_PRIORITY:
        raise ValueError(f"priority must be at most {MAX_PRIORITY}, not {priority}")
    if deadline is not None:
        terms.deadline = _span(deadline, "deadline")
    if needs is not None:
        terms.needs = amounts(needs, "needs") or None
    if retry is not None:
        if not isinstance(retry, RetryPolicy):
            raise TypeError(f"retry must be a RetryPolicy, not {type(retry).__name__}")
        terms.retry = retry
    terms.isolate = bool(isolate)
    return terms


def _set_schedule(terms: Terms, delay: object, at: object, every: object, cron: object, tz: object) -> None:
    if cron is not None:
        if not (delay is None and at is None and every is None):
            raise InvalidSchedule("cron cannot be combined with delay, at or every")
        terms.cron = parse_cron(cron, tz)
    elif tz is not None:
        raise InvalidSchedule("tz goes with cron; at takes its time zone from the datetime")
    if at is not None:
        if delay is not None:
            raise InvalidSchedule("give delay or at, not both")
        terms.at = checked_instant(at)
    if delay is not None:
        terms.delay = _span(delay, "delay")
    if every is not None:
        terms.every = _span(every, "every")
        if terms.every < 1000:
            raise InvalidSchedule(f"every must be at least a microsecond, not {every!r}")
    terms.recurs = every is not None or cron is not None


def _span(value: Any, name: str) -> int:
    try:
        length = nanoseconds(value, name)
    except ValueError as error:
        raise InvalidSchedule(str(error)) from None
    if length > 10**18:
        seconds = value.total_seconds() if isinstance(value, timedelta) else value
        if seconds > (LAST_INSTANT - wall_clock()) // 1_000_000:
            raise InvalidSchedule(f"{name}={value!r} ends after the year 9999, which cannot be represented")
    return length


def amounts(given: object, name: str) -> dict[str, int]:
    """Resource names with whole amounts. Those of zero are left out."""
    if type(given) is not dict and not isinstance(given, Mapping):
        raise TypeError(f"{name} must map resource names to amounts, not be a {type(given).__name__}")
    found: dict[str, int] = {}
    for resource, amount in given.items():
        if not isinstance(resource, str) or not resource:
            raise TypeError(f"a resource's name must be a str that is not empty, not {resource!r}")
        if type(amount) is not int or amount < 0:
            amount = whole_number(amount, f"{name}[{resource!r}]", 0)
        if amount:
            found[resource] = amount
    return found


def shortfall(needs: dict[str, int], limits: dict[str, int]) -> str | None:
    """Why these needs can never be met, if that is so."""
    for resource, amount in needs.items():
        if amount > limits.get(resource, 0):
            return f"it needs {amount} of {resource!r}, and the scheduler's resources have {limits.get(resource, 0)}"
    return None


def one_of(given: object, name: str, choices: Any) -> str:
    word = given.strip().lower() if isinstance(given, str) else ""
    if word not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {given!r}")
    return word


def positional(args: Any) -> Any:
    if type(args) is tuple:
        return args
    if isinstance(args, (str, bytes, Mapping)) or not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple or list, such as args=(value,), not {type(args).__name__}")
    return tuple(args)


def keywords(kwargs: object) -> dict[str, object] | None:
    if kwargs is None:
        return None
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise TypeError("kwargs must be a mapping with str keys")
    return dict(kwargs)


def one_or_many(after: Any) -> list[Any]:
    if type(after) is not list and (isinstance(after, str) or not isinstance(after, Iterable)):
        return [after]
    return list(after)
