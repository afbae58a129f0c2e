# Compiled by mypyc.
"""A message's fields to and from FlatBuffers bytes, for the one table in `protocol/schema.fbs`.

Google's Python runtime has no verifier, so `locate_fields` makes the C++ verifier's checks itself. librt's
`read_*` functions raise IndexError past the end of the buffer, and serve as its bounds checks.
"""

import math
import struct
from typing import Final

from librt.strings import BytesWriter, read_i32_le, read_u16_le, read_u32_le, write_u32_le
from mypy_extensions import i64

from taskreg.errors import ProtocolError

MAX_MESSAGE_SIZE: Final = 2**31 - 2  # FlatBuffers' own limit
MAX_TIMEOUT_MS: Final = 2**32 - 1

_IDENTIFIER: Final = 0x47455254  # "TREG", read as a little-endian number
_PADDING: Final = [b"", b"\0\0\0", b"\0\0", b"\0"]  # to a multiple of 4, by length % 4
_TERMINATOR: Final = [b"\0\0\0\0", b"\0\0\0", b"\0\0", b"\0"]  # the same, but at least one NUL
_BULK_SIZE: Final = 1024  # a payload past this size is copied once, not through the writer

# The optional fields, in the order that `encode` writes them.
_HAS_TIMEOUT: Final = 1
_HAS_SENDER: Final = 2
_HAS_ACTION: Final = 4
_HAS_TRACE: Final = 8
_HAS_PAYLOAD: Final = 16


def as_bytes(data: object, name: str) -> bytes:
    """Any bytes-like as plain `bytes`, which share no memory with a buffer that can change."""
    if type(data) is bytes:
        return data
    try:
        return memoryview(data).tobytes()  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be bytes-like, not {type(data).__name__}") from None


def clamp_timeout(milliseconds: float) -> int:
    """A request's time left as `timeout_ms`. Never 0, which would mean no limit."""
    if milliseconds >= MAX_TIMEOUT_MS:
        return MAX_TIMEOUT_MS
    return 1 if milliseconds <= 1 else math.ceil(milliseconds)


def _head(present: int) -> bytes:
    """All that precedes the transaction ID: root offset, identifier, vtable, and the table's link to it."""
    offsets = []
    table_size = 24  # link 4, ID 16, kind and status padded to 4
    for field in (_HAS_TIMEOUT, _HAS_SENDER, _HAS_ACTION, _HAS_TRACE, _HAS_PAYLOAD):
        offsets.append(table_size if present & field else 0)
        table_size += 4 if present & field else 0
    timeout, sender, action, trace, payload = offsets
    vtable = struct.pack("<10H", 20, table_size, 4, 20, 21, sender, action, payload, timeout, trace)
    return struct.pack("<II20si", 28, _IDENTIFIER, vtable, 20)


_HEADS: Final = tuple(_head(present) for present in range(32))


def encode(
    raw_id: bytes,
    kind: int = 0,
    status: int = 0,
    sender: str = "",
    action: str = "",
    payload: bytes = b"",
    timeout_ms: int = 0,
    traceparent: str = "",
    prefixed: bool = False,
) -> bytes:
    """Encode straight from fields of exactly these types; with `prefixed`, ready for a stream."""
    if len(raw_id) != 16:
        raise ValueError(f"a transaction ID has 16 bytes, not {len(raw_id)}")
    if not (0 <= kind <= 255 and 0 <= status <= 255 and 0 <= timeout_ms <= MAX_TIMEOUT_MS):
        raise ValueError(f"kind {kind}, status {status} or timeout_ms {timeout_ms} does not fit its field")

    # Each string or vector is a 4-byte offset in the table and, after the table, its length and padded data.
    present = links = sender_size = action_size = trace_size = payload_size = 0
    sender_utf8 = action_utf8 = trace_utf8 = b""
    if sender:
        sender_utf8 = sender.encode()
        sender_size = (len(sender_utf8) + 8) & -4
        present |= _HAS_SENDER
        links += 4
    if action:
        action_utf8 = action.encode()
        action_size = (len(action_utf8) + 8) & -4
        present |= _HAS_ACTION
        links += 4
    if traceparent:
        trace_utf8 = traceparent.encode()
        trace_size = (len(trace_utf8) + 8) & -4
        present |= _HAS_TRACE
        links += 4
    length = len(payload)
    if length:
        payload_size = (length + 7) & -4
        present |= _HAS_PAYLOAD
        links += 4
    size = 52 + links + sender_size + action_size + trace_size + payload_size
    if timeout_ms:
        present |= _HAS_TIMEOUT
        size += 4
    if size > MAX_MESSAGE_SIZE:
        raise ValueError(f"a message of {size} bytes is past FlatBuffers' limit of 2 GiB")

    out = BytesWriter()
    if prefixed:
        write_u32_le(out, size)
    out.write(_HEADS[present])
    out.write(raw_id)
    write_u32_le(out, kind | status << 8)
    if timeout_ms:
        write_u32_le(out, timeout_ms)
    distance = links  # from the next offset to its data
    if sender_size:
        write_u32_le(out, distance)
        distance += sender_size - 4
    if action_size:
        write_u32_le(out, distance)
        distance += action_size - 4
    if trace_size:
        write_u32_le(out, distance)
        distance += trace_size - 4
    if length:
        write_u32_le(out, distance)
    if sender_size:
        _write_string(out, sender_utf8)
    if action_size:
        _write_string(out, action_utf8)
    if trace_size:
        _write_string(out, trace_utf8)
    if length:
        write_u32_le(out, length)
        if length > _BULK_SIZE:
            return b"".join([out.getvalue(), payload, _PADDING[length & 3]])
        out.write(payload)
        out.write(_PADDING[length & 3])
    return out.getvalue()


def _write_string(out: BytesWriter, utf8: bytes) -> None:
    length = len(utf8)
    write_u32_le(out, length)
    out.write(utf8)
    out.write(_TERMINATOR[length & 3])


def read_fields(data: bytes) -> tuple[bytes, int, int, str, str, bytes, int, str]:
    """Verify a message and give its fields in slot order, as `encode` takes them."""
    raw_id, kind, status, sender, action, (start, end), timeout_ms, traceparent = locate_fields(data)
    return raw_id, kind, status, sender, action, data[start:end], timeout_ms, traceparent


def locate_fields(data: bytes) -> tuple[bytes, int, int, str, str, tuple[int, int], int, str]:
    """`read_fields`, with where the payload starts and ends in place of a copy of it."""
    # `i64` compiles to machine arithmetic, and `int()` is how a narrower type converts to it.
    size: i64 = len(data)
    try:
        if read_u32_le(data, 4) != _IDENTIFIER:
            raise ProtocolError("not a taskreg message: bytes 4 to 7 are not 'TREG'")
        if size > MAX_MESSAGE_SIZE:
            raise ProtocolError(f"a message of {size} bytes is past FlatBuffers' limit of 2 GiB")
        table: i64 = int(read_u32_le(data, 0))
        link: i64 = int(read_i32_le(data, table))
        vtable = table - link
        if vtable < 0:
            raise IndexError
        vtable_size: i64 = int(read_u16_le(data, vtable))
        if table & 3 or (vtable | vtable_size) & 1:
            raise ProtocolError("malformed message: its table or vtable is misaligned")
        if vtable + vtable_size > size:
            raise IndexError

        # A field's offset is 0 when it is absent, as are all those past the end of a short vtable.
        at: i64 = int(read_u16_le(data, vtable + 4)) if vtable_size > 4 else 0
        if not at or at & 3:
            raise ProtocolError("malformed message: its transaction ID is missing or misaligned")
        at += table
        if at + 16 > size:
            raise IndexError
        raw_id = data[at : at + 16]
        at = int(read_u16_le(data, vtable + 6)) if vtable_size > 6 else 0
        kind = data[table + at] if at else 0
        at = int(read_u16_le(data, vtable + 8)) if vtable_size > 8 else 0
        status = data[table + at] if at else 0
        at = int(read_u16_le(data, vtable + 10)) if vtable_size > 10 else 0
        sender = _read_string(data, table + at) if at else ""
        at = int(read_u16_le(data, vtable + 12)) if vtable_size > 12 else 0
        action = _read_string(data, table + at) if at else ""
        at = int(read_u16_le(data, vtable + 14)) if vtable_size > 14 else 0
        payload = _locate_vector(data, table + at) if at else (0, 0)
        at = int(read_u16_le(data, vtable + 16)) if vtable_size > 16 else 0
        if at & 3:
            raise ProtocolError("malformed message: timeout_ms is misaligned")
        timeout_ms: i64 = int(read_u32_le(data, table + at)) if at else 0
        at = int(read_u16_le(data, vtable + 18)) if vtable_size > 18 else 0
        traceparent = _read_string(data, table + at) if at else ""
    except IndexError:
        raise ProtocolError(f"malformed message: cut short, or points outside its {size} bytes") from None
    except UnicodeDecodeError:
        raise ProtocolError("malformed message: a string is not UTF-8") from None
    return raw_id, kind, status, sender, action, payload, timeout_ms, traceparent


def _locate_vector(data: bytes, field: i64) -> tuple[int, int]:
    """The start and end of the string or vector that the offset at `field` points to."""
    distance: i64 = int(read_u32_le(data, field))
    if not distance or (field | distance) & 3:
        raise ProtocolError("malformed message: an offset is zero or misaligned")
    start = field + distance + 4
    length: i64 = int(read_u32_le(data, start - 4))
    if start + length > len(data):
        raise IndexError
    return start, start + length


def _read_string(data: bytes, field: i64) -> str:
    start, end = _locate_vector(data, field)
    if data[end]:
        raise ProtocolError("malformed message: a string does not end in NUL")
    return data[start:end].decode()
