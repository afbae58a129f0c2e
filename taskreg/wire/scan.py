# Compiled by mypyc.
"""Holds MessagePack bytes to the limits on a body, before anything is built from them.

msgpack allocates whatever a header claims, and one byte can stand for a 64-byte list. One pass over the headers
refuses a payload that is cut short, too deep or too costly, and notes what unpacking it will need.
"""

from typing import Final

from librt.strings import read_u16_be, read_u32_be
from mypy_extensions import i64

from taskreg.wire.collisions import MAX_COLLISIONS

MAX_DEPTH: Final = 100  # lists, dicts and sets inside one another
MAX_OBJECTS: Final = 1_000_000  # lists, dicts, extension values and members of sets
MAX_SET_DEPTH: Final = 2  # each level multiplies what comparing two colliding members costs

TOO_DEEP: Final = f"it nests deeper than {MAX_DEPTH} levels"
TOO_MANY: Final = f"it has more than {MAX_OBJECTS:,} lists, dicts, extension values and members of sets"

# Every other extension code is the user's. So this one holds a UUID if it has 16 bytes, and otherwise a tag and
# a value of the tag's type. A zero byte goes before a tag where the length would otherwise be 16.
OWN_EXTENSION: Final = 2
SET_TAG: Final = 1
FROZENSET_TAG: Final = 2

# What `scan` finds.
HAS_EXTENSIONS: Final = 1
MAY_COLLIDE: Final = 2  # a large map has a key that is not text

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

_ARRAY: Final = 0
_SMALL_MAP: Final = 1
_LARGE_MAP: Final = 2


def scan(data: bytes, start: i64, end: i64) -> i64:
    """Raise ValueError unless this part is one whole value within the limits. Gives what it found, as bits."""
    try:
        return _scan(data, start, end, 0, 0)[0]
    except IndexError:
        raise ValueError("it is cut short") from None


def _scan(payload: bytes, at: i64, end: i64, depth: i64, set_depth: i64) -> tuple[i64, i64]:
    """What the value from `at` to `end` holds, and how many objects."""
    found: i64 = 0
    objects: i64 = 0
    left: i64 = 1  # values still to come in the innermost container; a map counts keys and values
    container: i64 = _ARRAY
    # For each container round that one which has more to come: its `left`, `depth` and `container`, in one number.
    outer: list[int] | None = None
    size: i64
    first: i64
    while True:
        if container == _LARGE_MAP and not found & MAY_COLLIDE:
            while left:
                first = payload[at]
                if not left & 1 and not (0xA0 <= first < 0xC0 or 0xD9 <= first <= 0xDB):
                    found |= MAY_COLLIDE
                    break
                size = _PLAIN_SIZE[first]
                if not size:
                    break
                at += size
                left -= 1
        while left:
            size = _PLAIN_SIZE[payload[at]]
            if not size:
                break
            at += size
            left -= 1
        if not left:
            if not outer:
                break
            left = outer.pop()
            container = left & 3
            depth = left >> 2 & 255
            left >>= 10
            continue

        is_key = container != _ARRAY and left & 1 == 0
        left -= 1
        first = payload[at]
        at, length = _read_header(payload, at, first)
        if is_container(first):
            if is_key:
                raise ValueError("a dict key is a tuple, list or dict")
            if depth >= MAX_DEPTH:
                raise ValueError(TOO_DEEP)
            if left:
                if outer is None:
                    outer = []
                outer.append(left << 10 | depth << 2 | container)
            depth += 1
            objects += 1 + length if set_depth else 1
            if not is_map(first):
                container, left = _ARRAY, length
            elif set_depth:
                raise ValueError("a member of a set is, or holds, a dict or a record")
            else:
                container, left = _LARGE_MAP if length > MAX_COLLISIONS else _SMALL_MAP, length * 2
        elif 0xC7 <= first <= 0xD8:  # an extension: its code, then its data
            if payload[at] == OWN_EXTENSION and length != 16 and length > 1:
                objects += _scan_tagged(payload, at + 1, at + 1 + length, depth, set_depth + (1 if is_key else 0))
            at += 1 + length
            found |= HAS_EXTENSIONS
            objects += 1
        else:
            at += length
        if objects > MAX_OBJECTS:
            raise ValueError(TOO_MANY)
    if at > end:
        raise IndexError
    if at < end:
        raise ValueError("more bytes follow its end")
    return found, objects


def _scan_tagged(payload: bytes, at: i64, end: i64, depth: i64, set_depth: i64) -> i64:
    """The objects inside one of our own extension values. Only a set has any: its members, as an array."""
    if payload[at] == 0:
        at += 1
    tag: i64 = payload[at]
    if tag != SET_TAG and tag != FROZENSET_TAG:
        return 0
    if tag == SET_TAG and set_depth:
        raise ValueError("a dict key or a member of a set is a set that is not frozen")
    if set_depth >= MAX_SET_DEPTH:
        raise ValueError(f"its sets nest deeper than {MAX_SET_DEPTH} levels")
    if not is_container(payload[at + 1]):
        raise ValueError("the members of a set are not an array")
    return _scan(payload, at + 1, end, depth, set_depth + 1)[1] - 1


def is_container(first: i64) -> bool:
    return 0x80 <= first < 0xA0 or 0xDC <= first <= 0xDF


def is_map(first_of_container: i64) -> bool:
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
