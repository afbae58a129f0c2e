"""A definition's stored forms: MessagePack for the arguments, and canonical JSON for the rest. Never code."""

from __future__ import annotations

import json
from datetime import UTC, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

from taskreg.core.backoff import RetryPolicy
from taskreg.errors import ProtocolError
from taskreg.jobs.calendars import to_datetime
from taskreg.jobs.errors import InvalidSchedule, describe
from taskreg.jobs.options import DEFAULTS, UNSET, JobOptions, one_of, parse_options
from taskreg.wire.payload import pack, unpack

# In bytes. Names and needs are index keys, which PostgreSQL limits.
MAX_NAME = 512
MAX_NEEDS = 1024
MAX_PAYLOAD = 16 * 1024 * 1024
MISFIRES = ("once", "skip", "all")

to_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode
_NO_ARGUMENTS = pack([[], {}])


def checked_name(name: object, what: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a str, not {type(name).__name__}")
    if not is_name(name):
        raise ValueError(f"{what} must be 1 to {MAX_NAME} bytes of UTF-8 with no NUL, not {name[:40]!r}")
    return name


def is_name(name: str) -> bool:
    try:
        return 0 < len(name.encode()) <= MAX_NAME and "\0" not in name
    except UnicodeError:
        return False


def pack_arguments(args: tuple[object, ...], kwargs: dict[str, object] | None) -> bytes:
    if not args and not kwargs:
        return _NO_ARGUMENTS
    try:
        packed = pack([args, kwargs or {}])
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("send this body", "store these arguments")) from None
    if len(packed) > MAX_PAYLOAD:
        raise ValueError(f"cannot store these arguments: they take {len(packed):,} bytes, over {MAX_PAYLOAD:,}")
    return packed


def unpack_arguments(packed: object) -> tuple[list[Any], dict[str, Any]]:
    """ValueError if they cannot be read."""
    if packed == _NO_ARGUMENTS:
        return [], {}
    try:
        args, kwargs = unpack(packed)
    except (ProtocolError, TypeError) as error:
        raise ValueError(str(error)) from None
    if not isinstance(args, list) or not isinstance(kwargs, dict):
        raise ValueError("they are not a list and a map")
    return args, kwargs


def same_arguments(first: bytes, second: bytes) -> bool:
    """Equal but for the order of dict keys, which may differ between processes that declare one job."""
    try:
        return first == second or _canonical(unpack(first)) == _canonical(unpack(second))
    except (ProtocolError, TypeError):
        return False


def _canonical(value: object) -> object:
    if isinstance(value, dict):
        return {pack(key): _canonical(item) for key, item in value.items()}
    return [_canonical(item) for item in value] if isinstance(value, list) else pack(value)


def pack_result(value: object) -> bytes | None:
    try:
        packed = pack(value)
    except Exception:
        return None
    return packed if len(packed) <= MAX_PAYLOAD else None


def type_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def write_options(terms: JobOptions, misfire: object) -> str:
    """Defaults are left out, so that an option added later changes no stored definition."""
    if terms is DEFAULTS and misfire == "once":
        return "{}"
    spans = {"deadline": terms.deadline, "delay": terms.delay, "every": terms.every}
    options: dict[str, object] = {name: span / 1e9 for name, span in spans.items() if span != UNSET}
    if terms.at is not None:
        options["at"] = terms.at
    if terms.cron is not None:
        options |= {"cron": terms.cron.line, "tz": _write_zone(terms.cron.zone)}
    if terms.retry is not None:
        options["retry"] = _write_retry(terms.retry)
    if terms.needs and not (len(to_json(terms.needs).encode()) <= MAX_NEEDS):
        raise ValueError(f"needs must take at most {MAX_NEEDS} bytes as JSON")
    rest = {"priority": terms.priority, "needs": terms.needs, "isolate": terms.isolate}
    options |= {name: value for name, value in rest.items() if value}
    if (misfire := one_of(misfire, "misfire", MISFIRES)) != "once":
        options["misfire"] = misfire
    return to_json(options)


def _write_zone(zone: tzinfo) -> str | float:
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    if isinstance(zone, timezone):
        return zone.utcoffset(None).total_seconds() or "UTC"
    raise InvalidSchedule(f"tz={zone!r} cannot be stored: give a name such as 'Europe/Oslo'")


def _write_retry(policy: RetryPolicy) -> dict[str, object]:
    if policy.budget is not None:
        raise ValueError("a RetryBudget belongs to one process, and cannot be stored")
    kinds = policy.on if isinstance(policy.on, tuple) else (policy.on,)
    numbers = {name: float(getattr(policy, name)) for name in ("initial", "multiplier", "maximum", "jitter")}
    return {**numbers, "attempts": policy.attempts, "on": sorted({_shared_name(type_name(kind)) for kind in kinds})}


def _shared_name(name: str) -> str:
    return name.replace("__mp_main__:", "__main__:")


class Options:
    """Stored options, read back. Ones that cannot be read have a `problem`, and the defaults."""

    def __init__(self, text: str) -> None:
        self.fields: dict[str, Any] = {}
        self.terms = DEFAULTS
        self.misfire = "once"
        self.problem: str | None = None
        self._retry_on: list[str] = []
        try:
            self._read(json.loads(text))
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            self.problem = describe(error)
        # What is left for a scheduler to apply to one claim: the store sees to the schedule and the retries.
        self.attempt_terms = JobOptions()
        for name in ("priority", "deadline", "needs", "isolate"):
            setattr(self.attempt_terms, name, getattr(self.terms, name))

    def retries(self, error_types: tuple[str, ...]) -> bool:
        """Whether the policy covers an exception with these classes. A script may be `__main__` on one side only."""
        for wanted in self._retry_on:
            wanted_module, _, wanted_name = wanted.partition(":")
            for module, _, name in (_shared_name(each).partition(":") for each in error_types):
                if name == wanted_name and (module == wanted_module or "__main__" in (module, wanted_module)):
                    return True
        return False

    def _read(self, fields: dict[str, Any]) -> None:
        take = (rest := dict(fields)).pop
        at, zone, retry = take("at", None), take("tz", None), take("retry", None)
        if isinstance(zone, int | float):
            zone = timezone(timedelta(seconds=zone)) if zone else UTC
        if retry is not None:
            self._retry_on = [str(name) for name in retry["on"]]
            retry = RetryPolicy(**{name: value for name, value in retry.items() if name != "on"})
        terms = parse_options(
            take("priority", 0),
            take("deadline", None),
            take("delay", None),
            None if at is None else to_datetime(at),
            take("every", None),
            take("cron", None),
            zone,
            take("needs", None),
            retry,
            take("isolate", False),
        )
        misfire = one_of(take("misfire", "once"), "misfire", MISFIRES)
        if rest:
            raise ValueError(f"unknown options: {', '.join(rest)}")
        self.fields, self.terms, self.misfire = fields, terms, misfire


read_options = lru_cache(maxsize=4096)(Options)


@lru_cache(maxsize=4096)
def write_lane(handler: str, options: str, is_suspect: bool) -> str:
    """Jobs in one lane can run in the same places, so a process passes over a whole lane at one step."""
    return to_json([handler, read_options(options).terms.needs or {}, is_suspect])


@lru_cache(maxsize=4096)
def read_lane(lane: str) -> tuple[str, dict[str, int], bool]:
    try:
        handler, needs, is_suspect = json.loads(lane)
        return str(handler), {name: int(amount) for name, amount in needs.items()}, bool(is_suspect)
    except (ValueError, TypeError, AttributeError):
        return str(lane), {}, False
