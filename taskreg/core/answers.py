# Compiled by mypyc.
"""Who has answered a counting task. The caller holds the reactor's lock.

A response is known by its ID and its sender, together its *mark*. A refusal does not use up that mark's OK.
"""

from __future__ import annotations

from typing import Any, Final

_NOBODY: Final = object()


class Answers:
    """Made at the first response, so that a task which waits stays small."""

    __slots__ = ("_further", "_refusals", "counted", "first", "repeats")

    def __init__(self) -> None:
        self.counted: list[Any] = []
        # Key -> the sender of its first response, if that was OK. Most tasks need nothing else.
        self.first: dict[object, object] = {}
        # Mark -> whether it was OK, for every other response.
        self._further: dict[object, bool] | None = None
        self._refusals: dict[object, object] | None = None
        self.repeats = 0

    def note(self, key: object, sender: object, ok: bool) -> bool:
        """Record a response; False if it is a repeat."""
        before = len(self.first)
        first_sender = self.first.setdefault(key, sender if ok else _NOBODY)
        if ok and len(self.first) > before:
            return True
        if first_sender == sender:
            return False
        if self._further is None:
            self._further = {}
        mark: object = (key, sender)
        was_ok = self._further.get(mark)
        if was_ok is None or (ok and not was_ok):
            self._further[mark] = ok
            return True
        return False

    def keep_refusal(self, key: object, sender: object, message: object) -> None:
        if self._refusals is None:
            self._refusals = {}
        self._refusals.setdefault((key, sender), message)

    def refusals(self) -> dict[Any, object]:
        return self._refusals or {}

    def agreed(self) -> list[Any]:
        """The marks that have said OK."""
        marks: list[Any] = [(key, sender) for key, sender in self.first.items() if sender is not _NOBODY]
        return marks + [mark for mark, ok in (self._further or {}).items() if ok]

    def changed_its_mind(self, mark: object) -> bool:
        return self._further is not None and self._further.get(mark, False)
