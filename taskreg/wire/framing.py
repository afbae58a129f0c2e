# Compiled by mypyc.
"""Messages on a byte stream: each follows its size, as 4 little-endian bytes."""

from typing import Any, Final, final

from librt.strings import read_u32_le

from taskreg.errors import ProtocolError
from taskreg.wire.codec import as_bytes

MAX_FRAME_SIZE: Final = 16 * 1024 * 1024
_SMALL_PART: Final = 4096


def size_prefixed(frame: object) -> bytes:
    """An encoded message, ready to be written to a stream."""
    data = as_bytes(frame, "frame")
    return len(data).to_bytes(4, "little") + data


def is_bare(data: bytes) -> bool:
    """Whether `data` starts with a frame, and not with a frame's size."""
    return data[4:8] == b"TREG"


@final
class FrameReader:
    """Splits one stream into frames, however it was chunked. It holds at most one unfinished frame.

    A size past `limit` ends the stream, since nothing after it can be trusted. The frames before it are
    still returned, with `error` set; a `feed` that has none to return raises that `ProtocolError`.
    """

    def __init__(self, limit: object = MAX_FRAME_SIZE) -> None:
        if not isinstance(limit, int) or isinstance(limit, bool):
            raise TypeError(f"limit must be an int, not {type(limit).__name__}")
        if limit < 1:
            raise ValueError(f"limit must be at least 1 byte, not {limit}")
        self.limit: Final[int] = limit
        self.error: ProtocolError | None = None
        self._prefix = b""  # the start of a size that was split between chunks
        self._parts: list[Any] = []  # the start of a frame that was split between chunks
        self._size = 0  # of that frame
        self._missing = 0  # how many bytes `_parts` still lacks

    @property
    def buffered(self) -> int:
        """How many bytes wait for the rest of their frame. Not 0 at the end of a stream that was cut."""
        return 4 + self._size - self._missing if self._missing else len(self._prefix)

    @property
    def awaited(self) -> int:
        """The size of the frame that has begun and not ended; 0 if there is none."""
        return self._size if self._missing else 0

    def feed(self, data: object) -> list[bytes]:
        """Take the stream's next bytes, and give the frames that they complete, without their sizes."""
        chunk = as_bytes(data, "data")
        frames: list[bytes] = []
        if self.error is None:
            self._split(chunk, frames)
        if self.error is not None and not frames:
            raise ProtocolError(*self.error.args)
        return frames

    def _split(self, chunk: bytes, frames: list[bytes]) -> None:
        at = self._missing
        if at:
            if len(chunk) < at:
                self._keep(chunk)
                self._missing = at - len(chunk)
                return
            frames.append(b"".join([*self._parts, memoryview(chunk)[:at]]))
            self._parts = []
            self._missing = 0
        elif self._prefix:
            chunk = self._prefix + chunk
        end = len(chunk)
        while end - at >= 4:
            size: int = read_u32_le(chunk, at)
            at += 4
            if size > self.limit:
                self.error = ProtocolError(f"a frame of {size} bytes is past the limit of {self.limit}")
                at = end
            elif size > end - at:
                self._keep(memoryview(chunk)[at:])
                self._size = size
                self._missing = size - (end - at)
                at = end
            else:
                frames.append(chunk[at : at + size])
                at += size
        self._prefix = chunk[at:]

    def _keep(self, part: Any) -> None:
        """A large part is not copied until its frame is whole. Small ones are, since each costs an object."""
        if len(part) >= _SMALL_PART:
            self._parts.append(part)
        elif self._parts and isinstance(self._parts[-1], bytearray):
            self._parts[-1] += part
        else:
            self._parts.append(bytearray(part))
