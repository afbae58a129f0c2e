# Compiled by mypyc.
"""A message's body to and from MessagePack.

Sender and receiver hold the bytes to the same `_check`, so whatever packs also unpacks, and a hostile payload
is refused before msgpack allocates what its headers claim.
"""

import sys
from datetime import datetime
from typing import Any, Final
from uuid import UUID

import msgpack
from librt.strings import read_u16_be, read_u32_be
from mypy_extensions import i64

from taskreg.errors import ProtocolError
from taskreg.wire.codec import as_bytes

MAX_DEPTH: Final = 100  # lists and dicts inside one another
MAX_OBJECTS: Final = 1_000_000  # lists, dicts and extension values: one byte can stand for 64 in memory
MAX_COLLISIONS: Final = 16  # UUID keys with one hash: a dict of many takes quadratic time to fill

_UUID_CODE: Final = 2
# msgpack interns the string keys of a map, and Python 3.12 alone never frees an interned string.
_KEYS_WOULD_LEAK: Final = sys.version_info[:2] == (3, 12)
_KEPT_PACKER_SIZE: Final = 128 * 1024  # a packer's buffer never shrinks, so one that grew is let go

# By first byte: the whole size of a number, constant or short string; 0 for every other kind of value.
_PLAIN_SIZE: Final = (
    b"\1" * 0x80  # positive integers
    + bytes(0x20)  # short maps and arrays
    + bytes(range(1, 33))  # short strings
    + bytes([1, 0, 1, 1, 0, 0, 0, 0, 0, 0, 5, 9, 2, 3, 5, 9, 2, 3, 5, 9]).ljust(0x20, b"\0")  # nil to int 64
    + b"\1" * 0x20  # negative integers
)
# By first byte, from 0xC0: how many bytes hold the length that follows it.
_LENGTH_SIZE: Final = bytes([0, 0, 0, 0, 1, 2, 4, 1, 2, 4] + [0] * 15 + [1, 2, 4, 2, 4, 2, 4])

_Packer: Final = msgpack.Packer
_Unpacker: Final = msgpack.Unpacker
_unpackb: Final = msgpack.unpackb
_idle_packers: Final[list[Any]] = []  # taking one out makes it the caller's own, across threads and re-entry


def pack(body: object) -> bytes:
    """The payload for a body; empty for None. TypeError or ValueError if it would not unpack."""
    if body is None:
        return b""
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = _Packer(default=_pack_other, datetime=True).pack
    try:
        payload: bytes = packer(body)
        if _check(payload):
            _load(payload, True)  # a datetime or a ready-made extension value may be out of range
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot send this body: {error}") from None
    if len(payload) <= _KEPT_PACKER_SIZE:
        _idle_packers.append(packer)
    return payload


def unpack(payload: object) -> Any:
    """The body in a payload; None if it is empty. ProtocolError unless it is MessagePack within limits."""
    data = as_bytes(payload, "payload")
    if not data:
        return None
    try:
        return _load(data, _check(data))
    except (ValueError, OverflowError) as error:
        raise ProtocolError(f"the payload is not a valid MessagePack body: {error}") from None


def _load(payload: bytes, has_extensions: bool) -> Any:
    """The value in a payload that has passed `_check`."""
    if not _KEYS_WOULD_LEAK:
        # Keywords are a large part of what a small body costs.
        if not has_extensions:
            return _unpackb(payload, strict_map_key=False)
        return _unpackb(payload, strict_map_key=False, timestamp=3, ext_hook=_unpack_extension)
    unpacker = _Unpacker(max_buffer_size=len(payload), timestamp=3, ext_hook=_unpack_extension)
    unpacker.feed(payload)
    return _load_next(payload, unpacker)


def _load_next(payload: bytes, unpacker: Any) -> object:
    """Build the containers here, so that msgpack never sees a string as a key."""
    at: int = unpacker.tell()
    first = payload[at]
    if not _is_container(first):
        return unpacker.unpack()
    if not _is_map(first):
        return [_load_next(payload, unpacker) for _ in range(unpacker.read_array_header())]
    return {unpacker.unpack(): _load_next(payload, unpacker) for _ in range(unpacker.read_map_header())}


def _pack_other(value: object) -> object:
    if isinstance(value, UUID):
        return msgpack.ExtType(_UUID_CODE, value.bytes)
    if isinstance(value, int):
        raise ValueError("an integer is outside -2**63 to 2**64 - 1")
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise ValueError(f"the datetime {value} has no time zone")
        return datetime.combine(value.date(), value.timetz())  # msgpack takes no subclass
    raise TypeError(f"cannot send this body: MessagePack has no form for type {type(value).__name__}")


def _unpack_extension(code: int, data: bytes) -> object:
    return UUID(bytes=data) if code == _UUID_CODE else msgpack.ExtType(code, data)


def _check(payload: bytes) -> bool:
    """Raise ValueError unless this is one whole value within the limits. True if it has extension values."""
    at: i64 = 0
    objects: i64 = 0
    depth: i64 = 0
    left: i64 = 1  # values still to come in the innermost container; a map counts keys and values
    in_map = has_extensions = False
    # For each container round that one which has more to come: its `left`, `depth` and `in_map`, in one number.
    outer: list[int] | None = None
    uuid_keys: dict[int, set[int]] | None = None
    try:
        while True:
            while left:
                size: i64 = _PLAIN_SIZE[payload[at]]
                if not size:
                    break
                at += size
                left -= 1
            if not left:
                if not outer:
                    break
                left = outer.pop()
                in_map = left & 1 == 1
                depth = left >> 1 & 255
                left >>= 9
                continue

            is_key = in_map and left & 1 == 0
            left -= 1
            first: i64 = payload[at]
            at, length = _read_header(payload, at, first)
            if _is_container(first):
                if is_key:
                    raise ValueError("a dict key is a tuple, list or dict")
                if depth == MAX_DEPTH:
                    raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
                if left:
                    if outer is None:
                        outer = []
                    outer.append(left << 9 | depth << 1 | (1 if in_map else 0))
                depth += 1
                in_map = _is_map(first)
                left = length * 2 if in_map else length
                objects += 1
            elif 0xC7 <= first <= 0xD8:  # an extension: its code, then its data
                if is_key and payload[at] == _UUID_CODE and length == 16:
                    uuid_keys = _note_uuid_key(uuid_keys or {}, payload[at + 1 : at + 17])
                at += 1 + length
                has_extensions = True
                objects += 1
            else:
                at += length
            if objects > MAX_OBJECTS:
                raise ValueError(f"it has more than {MAX_OBJECTS:,} lists, dicts and extension values")
        if at > len(payload):
            raise IndexError
    except IndexError:
        raise ValueError("it is cut short") from None
    if at < len(payload):
        raise ValueError("more bytes follow its end")
    return has_extensions


def _is_container(first: i64) -> bool:
    return 0x80 <= first < 0xA0 or 0xDC <= first <= 0xDF


def _is_map(first_of_container: i64) -> bool:
    return first_of_container < 0x90 or first_of_container >= 0xDE


def _read_header(payload: bytes, at: i64, first: i64) -> tuple[i64, i64]:
    """Where the header of a value that is not plain ends, and the length in items or bytes that it states."""
    if first < 0xA0:
        return at + 1, first & 15
    width: i64 = _LENGTH_SIZE[first - 0xC0]
    if width == 1:
        return at + 2, payload[at + 1]
    if width == 2:
        return at + 3, int(read_u16_be(payload, at + 1))
    if width == 4:
        return at + 5, int(read_u32_be(payload, at + 1))
    if first == 0xC1:
        raise ValueError("the byte 0xC1 starts no value")
    return at + 1, 1 << (first - 0xD4)  # an extension of fixed size


def _note_uuid_key(by_hash: dict[int, set[int]], data: bytes) -> dict[int, set[int]]:
    number = int.from_bytes(data)
    alike = by_hash.setdefault(hash(number), set())
    alike.add(number)
    if len(alike) > MAX_COLLISIONS:
        raise ValueError(f"more than {MAX_COLLISIONS} of its UUID keys have the same hash")
    return by_hash
