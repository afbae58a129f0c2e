# Compiled by mypyc.
"""The transaction IDs that a node makes up: for each action, a random prefix and a counter.

Nobody else holds such an ID, so once a peer has answered, the node can promise never to send it there again.
And a peer can remember any number of them at a bit each.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any, Final
from uuid import UUID

from taskreg.cluster.names import checked_action
from taskreg.wire.message import Message

_MOST_SERIES: Final = 1024


class Series:
    def __init__(self, action: str, suffix: bytes, noise: bytes) -> None:
        self.action = action
        self.suffix = suffix
        # A version 8 UUID, with a counter in its last five bytes.
        self.prefix = noise[:6] + bytes([0x80 | noise[6] & 15, noise[7], 0x80 | noise[8] & 63]) + noise[9:11]
        self._next: Any = count().__next__

    def fresh_id(self) -> bytes:
        number: int = self._next()
        return self.prefix + (number & 0xFF_FFFF_FFFF).to_bytes(5, "big")


class SeriesByAction:
    """A request is routed by its ID and a suffix, which keeps nodes and actions that share an ID apart."""

    def __init__(self, random_bytes: Callable[[int], bytes]) -> None:
        self._random_bytes = random_bytes
        self.tag = random_bytes(8)
        self.known: dict[object, Series] = {}

    def get(self, action: object) -> Series:
        series = self.known.get(action) if isinstance(action, str) else None
        if series is None:
            name = checked_action(action)
            if len(self.known) >= _MOST_SERIES:
                self.known.clear()
            series = self.known.setdefault(name, Series(name, self.suffix(name), self._random_bytes(11)))
        return series

    def suffix(self, action: str) -> bytes:
        return self.tag + action.encode()


def given_id(tid: object) -> bytes:
    if not isinstance(tid, (UUID, bytes, bytearray, memoryview)):
        raise TypeError(f"tid goes over the wire, so it must be a UUID or its 16 bytes, not {type(tid).__name__}")
    return Message(tid).raw_id
