# Compiled by mypyc.
"""One calling process as the server sees it: its requests that wait their turn, and the ways back to it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Final, final

from taskreg.cluster.batching import Batched, Flusher
from taskreg.cluster.server.load import CallerClock
from taskreg.wire.message import Message


@final
class Caller:
    """A connection, or a process behind a broker. `on_drained` is called when its last waiting request is served."""

    def __init__(self, flusher: Flusher, names: frozenset[str] | None, on_drained: Callable[[], None] | None) -> None:
        self.flusher: Final = flusher
        self.clock: Final = CallerClock()
        # The names that it has proved, in lower case; None if it is trusted.
        self.names: Final = names
        self.queued_bytes = 0
        # While it does not read its replies, none of its requests are served.
        self.is_congested = False
        self._on_drained = on_drained
        self._batches: Final[deque[Batch]] = deque()

    def set_congested(self, is_congested: bool) -> None:
        self.is_congested = is_congested

    def push(self, batch: Batch) -> None:
        self._batches.append(batch)
        self.queued_bytes += batch.size

    def first(self) -> Batch:
        return self._batches[0]

    def pop(self) -> None:
        self.queued_bytes -= self._batches.popleft().size
        if not self.queued_bytes and self._on_drained is not None:
            self._on_drained()


@final
class Batch:
    """Messages that arrived together. `size` is what they cost to keep."""

    def __init__(self, messages: list[Message], replies: Replies, arrived: int, size: int) -> None:
        self.doubt: Final = replies.caller.clock.doubt
        self.replies: Final = replies
        self.arrived: Final = arrived
        self.size: Final = size
        self._messages: Final = messages
        self._taken = 0

    def is_done(self) -> bool:
        return self._taken == len(self._messages)

    def take(self) -> Message:
        self._taken += 1
        return self._messages[self._taken - 1]


@final
class Replies(Batched):
    """The way back to a caller: a connection, or a reply subject. `backlog()` gives the bytes not yet written."""

    def __init__(
        self, caller: Caller, write: Callable[[bytes], object], backlog: Callable[[], int], batch_limit: int
    ) -> None:
        Batched.__init__(self, caller.flusher)
        self.caller: Final = caller
        self.backlog: Final = backlog
        self._write: Final = write
        self._batch_limit: Final = batch_limit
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
