# Compiled by mypyc.
"""The way back to one caller: a connection, or a reply subject."""

from __future__ import annotations

from collections.abc import Callable


class Replies:
    """Gathers answers, so that those of one loop turn are written together."""

    def __init__(self, write: Callable[[bytes], object], backlog: Callable[[], int], batch_limit: int) -> None:
        self.backlog = backlog
        # The names that the caller has proved, in lower case; None if it is trusted.
        self.names: frozenset[str] | None = None
        # While the transport sets this, no more requests are served.
        self.congested = False
        self.is_dirty = False
        self._write = write
        self._batch_limit = batch_limit
        self._frames: list[bytes] = []
        self._size = 0

    def add(self, frame: bytes) -> None:
        if self._size + len(frame) > self._batch_limit:
            self.flush()
        self._frames.append(frame)
        self._size += len(frame)

    def flush(self) -> None:
        frames = self._frames
        if frames:
            self._frames = []
            self._size = 0
            self._write(b"".join(frames))
