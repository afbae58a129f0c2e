# Compiled by mypyc.
"""A message's body to and from MessagePack.

Sender and receiver hold the bytes to the same `_check`, so whatever packs also unpacks, and a hostile payload
is refused before msgpack allocates what its headers claim.
"""

from datetime import datetime
from typing import Any, Final
from uuid import UUID

import msgpack
from librt.strings import read_u16_be, read_u32_be

from taskreg.errors import ProtocolError
from taskreg.wire.codec import as_bytes

MAX_DEPTH: Final = 100  # lists and dicts inside one another
MAX_OBJECTS: Final = 1_000_000  # lists, dicts and extension values: one byte can stand for 64 in memory
MAX_COLLISIONS: Final = 16  # UUID keys with one hash: a dict of many takes quadratic time to fill

_UUID_CODE: Final = 2
_KEPT_PACKER_SIZE: Final = 128 * 1024  # a packer's buffer never shrinks, so one that grew is let go

# By first byte, from 0xC0: the whole size of a value that has a fixed one, else the size of its length.
_FIXED_SIZE: Final = bytes(
    [1, 0, 1, 1, 0, 0, 0, 0, 0, 0, 5, 9, 2, 3, 5, 9, 2, 3, 5, 9, 3, 4, 6, 10, 18] + [0] * 7
)
_LENGTH_SIZE: Final = bytes([0, 0, 0, 0, 1, 2, 4, 1, 2, 4] + [0] * 15 + [1, 2, 4, 2, 4, 2, 4])

_Packer: Final = msgpack.Packer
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
            _load(payload)  # a datetime or a ready-made extension value may be out of range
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
        _check(data)
        return _load(data)
    except (ValueError, OverflowError) as error:
        raise ProtocolError(f"the payload is not a valid MessagePack body: {error}") from None


def _load(payload: bytes) -> Any:
    return _unpackb(payload, strict_map_key=False, timestamp=3, ext_hook=_unpack_extension)


def _pack_other(value: object) -> object:
    if isinstance(value, UUID):
        return msgpack.ExtType(_UUID_CODE, value.bytes)
    if isinstance(value, int):
        raise ValueError("an integer is outside -2**63 to 2**64 - 1")
    if isinstance(value, datetime):
        raise ValueError(f"the datetime {value} has no time zone")
    raise TypeError(f"cannot send this body: MessagePack has no form for a {type(value).__name__}")


def _unpack_extension(code: int, data: bytes) -> object:
    return UUID(bytes=data) if code == _UUID_CODE else msgpack.ExtType(code, data)


def _check(payload: bytes) -> bool:
    """Raise ValueError unless this is one whole value within the limits. True if it has extension values."""
    at = objects = 0
    left = 1  # values still to come in the innermost container; in a map, a key comes when this is even
    in_map = has_extensions = False
    outer: list[int] = []  # for each container round that one: `left` * 2 + `in_map`
    uuid_keys: dict[int, set[int]] | None = None
    try:
        while left or outer:
            if not left:
                left = outer.pop()
                in_map = left & 1 == 1
                left >>= 1
                continue
            left -= 1
            first = payload[at]
            if first < 0x80 or first >= 0xE0:  # a small integer
                at += 1
                continue
            if 0xA0 <= first < 0xC0:  # a short string
                at += first - 0x9F
                continue
            is_key = in_map and left & 1 == 1
            if first < 0xA0:
                length = first & 15
                at += 1
            else:
                width = _LENGTH_SIZE[first - 0xC0]
                length = _read_length(payload, at + 1, width) if width else 0
                if first < 0xDC:  # not a container
                    if first == 0xC1:
                        raise ValueError("the byte 0xC1 starts no value")
                    is_extension = 0xC7 <= first <= 0xC9 or 0xD4 <= first <= 0xD8
                    start = at + 1 + width
                    at = start + length if width else at + _FIXED_SIZE[first - 0xC0]
                    if is_extension:
                        at += 1 if width else 0
                        has_extensions = True
                        objects = _count_object(objects)
                        if is_key and payload[start] == _UUID_CODE:
                            uuid_keys = _note_uuid_key(uuid_keys or {}, payload[start + 1 : at])
                    continue
                at += 1 + width
            if is_key:
                raise ValueError("a dict key is a tuple, list or dict")
            if len(outer) == MAX_DEPTH:
                raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
            objects = _count_object(objects)
            outer.append(left * 2 + 1 if in_map else left * 2)
            in_map = first < 0x90 or first >= 0xDE
            left = length * 2 if in_map else length
            if left > len(payload) - at:
                raise IndexError
        if at > len(payload):
            raise IndexError
    except IndexError:
        raise ValueError("it is cut short") from None
    if at < len(payload):
        raise ValueError("more bytes follow its end")
    return has_extensions


def _read_length(payload: bytes, at: int, width: int) -> int:
    if width == 1:
        return payload[at]
    if width == 2:
        return read_u16_be(payload, at)
    return read_u32_be(payload, at)


def _count_object(objects: int) -> int:
    if objects == MAX_OBJECTS:
        raise ValueError(f"it has more than {MAX_OBJECTS:,} lists, dicts and extension values")
    return objects + 1


def _note_uuid_key(by_hash: dict[int, set[int]], data: bytes) -> dict[int, set[int]]:
    number = int.from_bytes(data)
    alike = by_hash.setdefault(hash(number), set())
    alike.add(number)
    if len(alike) > MAX_COLLISIONS:
        raise ValueError(f"more than {MAX_COLLISIONS} of its UUID keys have the same hash")
    return by_hash
