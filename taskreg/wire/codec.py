# Compiled by mypyc.
"""A message's fields to and from FlatBuffers bytes, for the one table in `protocol/schema.fbs`.

This is written by hand because Google's Python runtime is slow and has no verifier: it follows whatever offsets
a peer sends. `locate_fields` makes the C++ verifier's checks as it reads. librt's `read_*` functions raise
IndexError past the end of the buffer, and serve as its bounds checks. `protocol/README.md` explains the layout.
"""

import math
import struct
from typing import Final, final

from librt.strings import BytesWriter, read_i32_le, read_i64_le, read_u16_le, read_u32_le, read_u64_le, write_u32_le
from mypy_extensions import i64, mypyc_attr

from taskreg.errors import ProtocolError

MAX_MESSAGE_SIZE: Final = 2**31 - 2  # FlatBuffers' own limit
MAX_TIMEOUT_MS: Final = 2**32 - 1
MAX_SENT_US: Final = 2**64 - 1

_IDENTIFIER: Final = 0x47455254  # "TREG", read as a little-endian number
_PADDING: Final = [b"", b"\0\0\0", b"\0\0", b"\0"]  # to a multiple of 4, by length % 4
_TERMINATOR: Final = [b"\0\0\0\0", b"\0\0\0", b"\0\0", b"\0"]  # the same, but at least one NUL
_BULK_SIZE: Final = 1024  # a payload past this size is copied once, not through the writer

# A few names come again and again, so each is kept as it is written: its length, UTF-8 and terminator.
_name_data: Final[dict[str, bytes]] = {}
_MAX_NAMES: Final = 4096
_MAX_NAME_SIZE: Final = 64

# A bit for each optional field, in the order that `encode` writes them.
_HAS_TIMEOUT: Final = 1
_HAS_SENT: Final = 2
_HAS_SENDER: Final = 4
_HAS_ACTION: Final = 8
_HAS_TRACEPARENT: Final = 16
_HAS_CLUSTER: Final = 32  # then recipient and tracestate
_HAS_PAYLOAD: Final = 256


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Headers:
    """Whom a request is for, when it was sent, and its trace. They are kept apart because a plain ack has none."""

    __slots__ = ("cluster", "recipient", "sent_us", "traceparent", "tracestate")

    def __init__(self, traceparent: str, tracestate: str, cluster: str, recipient: str, sent_us: int) -> None:
        self.traceparent: Final = traceparent
        self.tracestate: Final = tracestate
        self.cluster: Final = cluster
        self.recipient: Final = recipient
        self.sent_us: Final = sent_us


NO_HEADERS: Final = Headers("", "", "", "", 0)

# ID, kind, status, sender, action, the payload's start and end, timeout_ms, and the rest. Compiled, such a tuple
# is a C struct and allocates nothing.
Fields = tuple[bytes, i64, i64, str, str, i64, i64, i64, Headers]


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


def _start_of_frame(present: int) -> bytes:
    """All that precedes the transaction ID: root offset, identifier, vtable, and the table's link to it."""
    offsets = []
    table_size = 24  # link 4, ID 16, kind and status padded to 4
    for bit in range(9):
        field = present & 1 << bit
        offsets.append(table_size if field else 0)
        table_size += 8 if field == _HAS_SENT else 4 if field else 0
    timeout, sent, sender, action, traceparent, cluster, recipient, tracestate, payload = offsets
    slots = [4, 20, 21, sender, action, payload, timeout, traceparent]
    if cluster or recipient or sent or tracestate:  # a plain ack keeps the short vtable
        slots += [0, 0, cluster, recipient, sent, tracestate]
    size = 4 + 2 * len(slots)
    return struct.pack(f"<II{2 + len(slots)}Hi", 8 + size, _IDENTIFIER, size, table_size, *slots, size)


# By the fields that are present. Each is made on first use, since a program needs only a few.
_FRAME_STARTS: Final = [b""] * 512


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
    cluster: str = "",
    recipient: str = "",
    sent_us: int = 0,
    tracestate: str = "",
) -> bytes:
    """Encode straight from fields of exactly these types; with `prefixed`, ready for a stream."""
    # Each string or vector is a 4-byte offset in the table and, after the table, its length and padded data.
    present: i64 = 0
    links: i64 = 0
    size: i64 = 20  # the ID, kind and status
    sender_size: i64 = 0
    action_size: i64 = 0
    sender_data = action_data = traceparent_utf8 = b""
    if timeout_ms:
        present |= _HAS_TIMEOUT
        size += 4
    if sent_us:
        present |= _HAS_SENT
        size += 8
    if sender:
        sender_data = _name_data.get(sender) or _encode_name(sender)
        sender_size = len(sender_data)
        present |= _HAS_SENDER
        links += 4
    if action:
        action_data = _name_data.get(action) or _encode_name(action)
        action_size = len(action_data)
        present |= _HAS_ACTION
        links += 4
    if traceparent:
        traceparent_utf8 = traceparent.encode()
        size += (len(traceparent_utf8) + 8) & -4
        present |= _HAS_TRACEPARENT
        links += 4
    others: list[bytes] | None = None
    if cluster or recipient or tracestate:  # seldom: a node writes these through an `Envelope`
        others = []
        bit: i64 = _HAS_CLUSTER
        for text in (cluster, recipient, tracestate):
            if text:
                others.append(text.encode())
                size += (len(others[-1]) + 8) & -4
                present |= bit
                links += 4
            bit <<= 1
    length: i64 = len(payload)
    if length:
        size += (length + 7) & -4
        present |= _HAS_PAYLOAD
        links += 4
    start = _FRAME_STARTS[present]
    if not start:
        start = _FRAME_STARTS[present] = _start_of_frame(present)
    size += len(start) + links + sender_size + action_size
    if size > MAX_MESSAGE_SIZE:
        raise ValueError(f"a message of {size} bytes is past FlatBuffers' limit of 2 GiB")

    out = BytesWriter()
    if prefixed:
        write_u32_le(out, int(size))
    out.write(start)
    write_numbers(out, raw_id, kind, status, timeout_ms, sent_us)
    distance = links  # from the next offset to its data
    if sender_size:
        write_u32_le(out, int(distance))
        distance += sender_size - 4
    if action_size:
        write_u32_le(out, int(distance))
        distance += action_size - 4
    if present & _HAS_TRACEPARENT:
        write_u32_le(out, int(distance))
        distance += (len(traceparent_utf8) + 4) & -4
    if others is not None:
        for utf8 in others:
            write_u32_le(out, int(distance))
            distance += (len(utf8) + 4) & -4
    if length:
        write_u32_le(out, int(distance))
    if sender_size:
        out.write(sender_data)
    if action_size:
        out.write(action_data)
    if present & _HAS_TRACEPARENT:
        _write_string(out, traceparent_utf8)
    if others is not None:
        for utf8 in others:
            _write_string(out, utf8)
    if not length:
        return out.getvalue()
    write_u32_le(out, int(length))
    return write_payload(out, payload)


def padding(payload_size: int) -> bytes:
    """The zeros that end a frame with a payload of this size."""
    return _PADDING[payload_size & 3]


def write_payload(out: BytesWriter, payload: bytes) -> bytes:
    """End a frame that has been written up to its payload's first byte."""
    length = len(payload)
    if length > _BULK_SIZE:
        return b"".join([out.getvalue(), payload, _PADDING[length & 3]])
    out.write(payload)
    out.write(_PADDING[length & 3])
    return out.getvalue()


def write_numbers(out: BytesWriter, raw_id: bytes, kind: int, status: int, timeout_ms: int, sent_us: int) -> None:
    """Write the part of the table that holds values, not offsets."""
    if len(raw_id) != 16:
        raise ValueError(f"a transaction ID has 16 bytes, not {len(raw_id)}")
    if not (0 <= kind <= 255 and 0 <= status <= 255 and 0 <= timeout_ms <= MAX_TIMEOUT_MS):
        raise ValueError(f"kind {kind}, status {status} or timeout_ms {timeout_ms} does not fit its field")
    out.write(raw_id)
    write_u32_le(out, kind | status << 8)
    if timeout_ms:
        write_u32_le(out, timeout_ms)
    if sent_us:
        if not 0 <= sent_us >> 32 <= 0xFFFFFFFF:
            raise ValueError(f"sent_us {sent_us} does not fit its field")
        write_u32_le(out, sent_us & 0xFFFFFFFF)
        write_u32_le(out, sent_us >> 32)


def _encode_name(name: str) -> bytes:
    out = BytesWriter()
    _write_string(out, name.encode())
    data = out.getvalue()
    if len(name) <= _MAX_NAME_SIZE:
        if len(_name_data) >= _MAX_NAMES:
            _name_data.clear()
        _name_data[name] = data
    return data


def _write_string(out: BytesWriter, utf8: bytes) -> None:
    length = len(utf8)
    write_u32_le(out, length)
    out.write(utf8)
    out.write(_TERMINATOR[length & 3])


def locate_fields(data: bytes) -> Fields:
    """Verify a message and give its fields. The payload is located, not copied."""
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
        kind: i64 = data[table + at] if at else 0
        at = int(read_u16_le(data, vtable + 8)) if vtable_size > 8 else 0
        status: i64 = data[table + at] if at else 0
        at = int(read_u16_le(data, vtable + 10)) if vtable_size > 10 else 0
        sender = _read_name(data, table + at) if at else ""
        at = int(read_u16_le(data, vtable + 12)) if vtable_size > 12 else 0
        action = _read_name(data, table + at) if at else ""
        at = int(read_u16_le(data, vtable + 14)) if vtable_size > 14 else 0
        start: i64 = 0
        end: i64 = 0
        if at:
            start, end = _locate_vector(data, table + at)
        at = int(read_u16_le(data, vtable + 16)) if vtable_size > 16 else 0
        if at & 3:
            raise ProtocolError("malformed message: timeout_ms is misaligned")
        timeout_ms: i64 = int(read_u32_le(data, table + at)) if at else 0
        at = int(read_u16_le(data, vtable + 18)) if vtable_size > 18 else 0
        headers = _read_headers(data, table, vtable, vtable_size) if at or vtable_size > 24 else NO_HEADERS
    except IndexError:
        raise ProtocolError(f"malformed message: cut short, or points outside its {size} bytes") from None
    except UnicodeDecodeError:
        raise ProtocolError("malformed message: a string is not UTF-8") from None
    return raw_id, kind, status, sender, action, start, end, timeout_ms, headers


def _read_headers(data: bytes, table: i64, vtable: i64, vtable_size: i64) -> Headers:
    at: i64 = int(read_u16_le(data, vtable + 18))
    traceparent = _read_string(data, table + at) if at else ""
    at = int(read_u16_le(data, vtable + 24)) if vtable_size > 24 else 0
    cluster = _read_name(data, table + at) if at else ""
    at = int(read_u16_le(data, vtable + 26)) if vtable_size > 26 else 0
    recipient = _read_name(data, table + at) if at else ""
    at = int(read_u16_le(data, vtable + 28)) if vtable_size > 28 else 0
    if at & 3:
        raise ProtocolError("malformed message: sent_us is misaligned")
    sent_us = int(read_u64_le(data, table + at)) if at else 0
    at = int(read_u16_le(data, vtable + 30)) if vtable_size > 30 else 0
    tracestate = _read_string(data, table + at) if at else ""
    return Headers(traceparent, tracestate, cluster, recipient, sent_us)


def _locate_vector(data: bytes, field: i64) -> tuple[i64, i64]:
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
    return _string_at(data, start, end)


def _string_at(data: bytes, start: i64, end: i64) -> str:
    if data[end]:
        raise ProtocolError("malformed message: a string does not end in NUL")
    return data[start:end].decode()


@final
@mypyc_attr(acyclic=True)
class _SeenName:
    """A string that was read, and three 8-byte words that cover its length, its bytes and its terminator."""

    __slots__ = ("first", "last", "middle", "text")

    def __init__(self, first: i64, middle: i64, last: i64, text: str) -> None:
        self.first: Final = first
        self.middle: Final = middle
        self.last: Final = last
        self.text: Final = text


_SEEN_SLOTS: Final = 1021
_seen_names: Final = [_SeenName(0, 0, 0, "")] * _SEEN_SLOTS


def _read_name(data: bytes, field: i64) -> str:
    """A string that is likely to come again. Knowing it in place saves making, hashing and keeping each copy."""
    start, end = _locate_vector(data, field)
    if not 0 < end - start <= 19:
        return _string_at(data, start, end)
    last = read_i64_le(data, end - 7)
    # The terminator may be the frame's last byte, so a short name's first word must not reach past it.
    first = read_i64_le(data, start - 4) if end - start > 3 else last
    middle = read_i64_le(data, start + 4) if end - start > 11 else end - start
    seen = _seen_names[last % _SEEN_SLOTS]
    if seen.last != last or seen.first != first or seen.middle != middle:
        seen = _seen_names[last % _SEEN_SLOTS] = _SeenName(first, middle, last, _string_at(data, start, end))
    return seen.text
