"""The sentences in which a failed task says who answered and who did not."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from taskreg.common.text import plain
from taskreg.errors import ErrorCode, ProtocolError
from taskreg.wire.message import Message, Status

_MOST_NAMES = 12
_ENDINGS = {
    ErrorCode.CANCELLED: "cancelled",
    ErrorCode.SHUTDOWN: "the registry closed",
    ErrorCode.FAILED: "a callback failed",
}


def account(score: str, elapsed_ns: int, code: ErrorCode | None, clauses: Sequence[str], repeats: int = 0) -> str:
    """For example `2 of 3 after 1.0 s: a ok, b ok, c refused (disk full), d and e silent`."""
    seconds = elapsed_ns / 1e9
    text = f"{score} after {round(seconds, 1 if seconds >= 1 else 3)} s"
    if clauses:
        text += ": " + ", ".join(clauses)
    if repeats:
        text += f"; {repeats} repeat{'s' if repeats > 1 else ''} ignored"
    if code in _ENDINGS:
        text += f"; {_ENDINGS[code]}"
    return text


def answers(agreed: Sequence[object], refused: dict[object, object]) -> list[str]:
    clauses = [f"{plain(name)} ok" for name in agreed] if len(agreed) <= _MOST_NAMES else together(agreed, "ok")
    shown = list(refused.items())[:_MOST_NAMES]
    clauses += [f"{plain(name)} refused{aside(_reason(message))}" for name, message in shown]
    if len(refused) > len(shown):
        clauses.append(f"{len(refused) - len(shown)} more refused")
    return clauses


def together(names: Sequence[object], state: str) -> list[str]:
    """One clause for all of `names`, or none if there are none."""
    words = [plain(name) for name in names[:_MOST_NAMES]]
    if len(names) > len(words):
        words.append(f"{len(names) - len(words)} more")
    return [f"{_listed(words)} {state}"] if words else []


def aside(reason: object) -> str:
    if isinstance(reason, BaseException):
        reason = f"{type(reason).__name__}: {reason}".removesuffix(": ")
    return f" ({plain(reason)})" if reason else ""


def _listed(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def _reason(message: object) -> str:
    body = message
    if isinstance(message, Message):
        # A refusal whose body is taken gives its reason on the action's second line.
        if reason := message.action.partition("\n")[2]:
            return reason
        try:
            body = message.body
        except ProtocolError:
            body = None
        if body is None and message.status not in (Status.OK, Status.REFUSED):
            body = str(getattr(message.status, "name", f"status {message.status}")).lower().replace("_", " ")
    if isinstance(body, dict):
        body = body.get("reason")
    return body if isinstance(body, str) else ""
