# Compiled by mypyc.
"""Who has answered a task that counts responses. The caller holds the reactor's lock.

A response is known by its ID and its sender, together its *mark*, and a mark counts once. A refusal does not use
up that mark's OK.
"""

from __future__ import annotations

from typing import Any, Final, final

from mypy_extensions import i64

_FIELDS: Final = 3
_MOST_RESERVED: Final = 16
_MOST_SEARCHED: Final = 8
_NOT_COUNTED: Final = object()


@final
class ResponseLog:
    """Made at the first response, so that a task which waits stays small."""

    __slots__ = ("_log", "_marks", "_size", "refusals", "repeats")

    def __init__(self, expected: int) -> None:
        # Each OK's key and sender, and its message if that counted. Room is made once for all that are expected.
        self._log: list[object] = [None] * (_FIELDS * max(1, min(expected, _MOST_RESERVED)))
        self._size: i64 = 0
        # The marks of the OKs, once there are too many to look through.
        self._marks: set[object] | None = None
        self.refusals: dict[Any, object] | None = None
        self.repeats = 0

    def is_new(self, key: object, sender: object, message: object, ok: bool) -> bool:
        """Note a response's mark; False if it is a repeat."""
        if not ok:
            return self._is_new_refusal((key, sender), message)
        if self._marks is None and self._size <= _FIELDS * _MOST_SEARCHED:
            log = self._log
            at: i64 = 0
            while at < self._size:
                if _is_same(log[at], key) and _is_same(log[at + 1], sender):
                    return False
                at += _FIELDS
            return True
        marks = self._ok_marks()
        size = len(marks)
        marks.add((key, sender))
        return len(marks) > size

    def note_repeat(self) -> None:
        self.repeats += 1

    def log(self, key: object, sender: object, message: object) -> None:
        """Keep an OK that has counted, or a response that `on_response` made count."""
        log = self._log
        at = self._size
        if at == len(log):
            log.extend([None] * at)
        log[at] = key
        log[at + 1] = sender
        log[at + 2] = message
        self._size = at + _FIELDS

    def log_mark(self, key: object, sender: object) -> None:
        """Keep an OK whose message is logged only if it turns out to count."""
        self.log(key, sender, _NOT_COUNTED)

    def log_message(self, message: object) -> None:
        self.log(_NOT_COUNTED, None, message)

    def counted(self) -> list[Any]:
        log = self._log
        return [log[at] for at in range(2, self._size, _FIELDS) if log[at] is not _NOT_COUNTED]

    def agreed(self) -> list[Any]:
        """The marks that have said OK, in arrival order."""
        log = self._log
        return [(log[at], log[at + 1]) for at in range(0, self._size, _FIELDS) if log[at] is not _NOT_COUNTED]

    def _ok_marks(self) -> set[object]:
        if self._marks is None:
            self._marks = set(self.agreed())
        return self._marks

    def _is_new_refusal(self, mark: object, message: object) -> bool:
        if self.refusals is None:
            self.refusals = {}
        if mark in self.refusals:
            return False
        if mark in self._ok_marks():
            return False
        self.refusals[mark] = message
        return True

    def keep_refusal(self, key: object, sender: object, message: object) -> None:
        """Keep a refusal that is passed on though its mark is not new."""
        assert self.refusals is not None
        self.refusals.setdefault((key, sender), message)


def _is_same(first: object, second: object) -> bool:
    """As a dict compares keys: NaN is not equal to itself, but is the same key."""
    return first is second or first == second
