# Compiled by mypyc.
"""The keywords that `submit` and `schedule_durable` share, checked once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Final

from taskreg.common.checks import whole_number
from taskreg.common.durations import nanoseconds, positive_nanoseconds
from taskreg.core.backoff import RetryPolicy
from taskreg.jobs.calendars import LAST_INSTANT, Cron, checked_instant, parse_cron, wall_clock
from taskreg.jobs.errors import InvalidSchedule

# What a store's integer column holds.
MAX_PRIORITY: Final = 2**63 - 1
UNSET: Final = -1


class JobOptions:
    """When a job runs and on what conditions. Durations are nanoseconds, or UNSET; `at` is an instant."""

    def __init__(self) -> None:
        self.priority = 0
        self.deadline = UNSET
        self.timeout = UNSET
        self.delay = UNSET
        self.every = UNSET
        self.at: int | None = None
        self.cron: Cron | None = None
        self.needs: dict[str, int] | None = None
        self.retry: RetryPolicy | None = None
        self.isolate = False
        self.recurs = False

    def for_one_process(self, shared: dict[str, int]) -> JobOptions:
        """What is left for the holder of a claim, when the store counts the `shared` resources."""
        options = JobOptions()
        options.priority, options.isolate = self.priority, self.isolate
        options.deadline, options.timeout = self.deadline, self.timeout
        options.needs = {name: amount for name, amount in (self.needs or {}).items() if name not in shared} or None
        return options

    def first_wait(self) -> int:
        """The time to the first run, for a job that follows no calendar."""
        return self.delay if self.delay != UNSET else max(self.every, 0)

    def first_run(self, wall: int) -> int:
        if self.at is not None:
            return self.at
        if self.cron is None:
            return wall + self.first_wait() // 1000
        instant = self.cron.after(wall)
        if instant is None:
            raise InvalidSchedule(f"cron={self.cron.line!r} has no next time that can be represented")
        return instant


DEFAULTS: Final = JobOptions()


def parse_options(
    priority: object = 0,
    deadline: object = None,
    delay: object = None,
    at: object = None,
    every: object = None,
    cron: object = None,
    tz: object = None,
    needs: object = None,
    retry: object = None,
    isolate: object = False,
    timeout: object = None,
) -> JobOptions:
    is_timed = not (delay is None and at is None and every is None and cron is None and tz is None)
    is_ranked = not (type(priority) is int and priority == 0 and deadline is None)
    if not (is_timed or is_ranked or isolate) and needs is None and retry is None and timeout is None:
        return DEFAULTS
    options = JobOptions()
    if is_timed:
        _set_schedule(options, delay, at, every, cron, tz)
    options.priority = whole_number(priority, "priority", -MAX_PRIORITY)
    if options.priority > MAX_PRIORITY:
        raise ValueError(f"priority must be at most {MAX_PRIORITY}, not {priority}")
    if deadline is not None:
        options.deadline = _span(deadline, "deadline")
    if timeout is not None:
        options.timeout = positive_nanoseconds(timeout, "timeout")
    if needs is not None:
        options.needs = amounts(needs, "needs") or None
    if retry is not None:
        if not isinstance(retry, RetryPolicy):
            raise TypeError(f"retry must be a RetryPolicy, not {type(retry).__name__}")
        options.retry = retry
    options.isolate = bool(isolate)
    return options


def _set_schedule(options: JobOptions, delay: object, at: object, every: object, cron: object, tz: object) -> None:
    if cron is not None:
        if not (delay is None and at is None and every is None):
            raise InvalidSchedule("cron cannot be combined with delay, at or every")
        options.cron = parse_cron(cron, tz)
    elif tz is not None:
        raise InvalidSchedule("tz goes with cron; at takes its time zone from the datetime")
    if at is not None:
        if delay is not None:
            raise InvalidSchedule("give delay or at, not both")
        options.at = checked_instant(at)
    if delay is not None:
        options.delay = _span(delay, "delay")
    if every is not None:
        options.every = _span(every, "every")
        if options.every < 1000:
            raise InvalidSchedule(f"every must be at least a microsecond, not {every!r}")
    options.recurs = every is not None or cron is not None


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
