# Compiled by mypyc.
"""A message's body, or a durable job's arguments, to and from MessagePack.

Whatever packs also unpacks: the sender is held to the same limits as the receiver, so a mistake shows where it
was made. msgpack does the packing. This module keeps it within those limits, and adds the types that it lacks.
"""

import sys
from collections import deque
from collections.abc import Callable
from datetime import datetime
from functools import cache, partial
from importlib import import_module
from typing import Any, Final, final
from uuid import UUID

import msgpack
from mypy_extensions import i64

from taskreg.errors import ProtocolError
from taskreg.wire.codec import MAX_MESSAGE_SIZE, as_bytes
from taskreg.wire.collisions import MAX_COLLISIONS, checked_dict, checked_members
from taskreg.wire.scan import (
    FROZENSET_TAG,
    MAX_DEPTH,
    MAX_OBJECTS,
    MAX_SET_DEPTH,
    MAY_COLLIDE,
    OWN_EXTENSION,
    SET_TAG,
    TOO_DEEP,
    TOO_MANY,
    is_container,
    is_map,
    scan,
)

# msgpack interns the string keys of a map. Python 3.12 and the free-threaded builds never free an interned string.
_KEYS_WOULD_LEAK: Final = sys.version_info[:2] == (3, 12) or "free-threading" in sys.version
_KEPT_PACKER_SIZE: Final = 128 * 1024  # a packer's buffer never shrinks, so one that grew is let go
_COPIED_SIZE: Final = 4096  # below this, a copy costs less than a view
_LONG: Final = 64  # a container of this many items is measured once, however often a body holds it

_ExtType: Final = msgpack.ExtType
_Timestamp: Final = msgpack.Timestamp
_Unpacker: Final = msgpack.Unpacker
_unpackb: Final = msgpack.unpackb
_UUID: Final[Any] = UUID
_NATIVE: Final[Any] = (dict, list, tuple, str, bytes, int, float)
# Loaded on demand, since `decimal` is slow to import.
_values: Final[Callable[[], Any]] = cache(partial(import_module, "taskreg.wire.values"))


@final
class _Meter:
    """Measures one body at a time before msgpack packs it, and converts the values that msgpack does not know.

    msgpack cannot be stopped once it has begun, and a few lists that hold one another many times over would
    expand to gigabytes. Measuring stops as soon as a limit is passed.
    """

    def __init__(self, set_depth: i64 = 0) -> None:
        self._set_depth = set_depth
        self._objects: i64 = 0
        self._least_size: i64 = 0
        self._is_plain = True
        self._is_doubtful = False
        # By identity and depth: a long container, which is thereby kept alive, and its objects and size.
        self._measured: dict[int, tuple[object, int, int]] | None = None

    def new_packer(self) -> Any:
        return msgpack.Packer(default=self._convert, datetime=True, buf_size=1024)

    def pack(self, body: object, msgpack_pack: Callable[[object], bytes]) -> bytes:
        """`msgpack_pack` is a method of a packer that `new_packer` made."""
        self._objects = 0
        self._least_size = 0
        self._is_plain = True  # with only text keys and built-in types, measuring a body is check enough
        self._is_doubtful = False  # whether only unpacking it can show that it unpacks
        self._measure(body, 0)
        payload = msgpack_pack(body)
        self._measured = None
        if not self._is_plain:
            found = scan(payload, 0, len(payload))
            if self._is_doubtful or found & MAY_COLLIDE:
                _load(payload, 0, len(payload), found)
        return payload

    def _measure(self, value: Any, depth: i64) -> None:
        kind = type(value)
        if kind is str:
            text: str = value
            self._least_size += len(text)
        elif kind is int or kind is float or kind is bool or value is None:
            return
        elif kind is dict or kind is list or kind is tuple:
            self._measure_container(value, depth)
        elif kind is bytes:
            self._least_size += len(value)
        else:
            self._is_plain = False
            if isinstance(value, _ExtType):
                self._least_size += len(value.data)
                self._is_doubtful = True
            elif isinstance(value, _Timestamp) or (isinstance(value, datetime) and not 1 < value.year < 9999):
                self._is_doubtful = True
            elif isinstance(value, (dict, list, tuple)):
                self._measure_container(value, depth)
            elif isinstance(value, (str, bytes, bytearray, memoryview)):
                self._least_size += len(value)

    def _measure_container(self, value: Any, depth: i64) -> None:
        if depth == MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        length: i64 = len(value)
        objects, size = self._objects, self._least_size
        known = self._measured.get(id(value) * MAX_DEPTH + int(depth)) if length >= _LONG and self._measured else None
        if known is not None:
            self._objects += known[1]
            self._least_size += known[2]
        else:
            self._objects += 1
            self._least_size += length
            if isinstance(value, dict):
                for key, item in value.items():
                    if isinstance(key, str):
                        self._least_size += len(key)
                    else:
                        self._is_plain = False
                        self._measure(key, depth + 1)
                    if type(item) is not int:
                        self._measure(item, depth + 1)
            else:
                items: list[object] = value if isinstance(value, list) else list(value)
                for item in items:
                    if type(item) is not int:
                        self._measure(item, depth + 1)
            if length >= _LONG and depth:
                self._measured = self._measured or {}
                found = value, int(self._objects - objects), int(self._least_size - size)
                self._measured[id(value) * MAX_DEPTH + int(depth)] = found
        if self._objects > MAX_OBJECTS:
            raise ValueError(TOO_MANY)
        if self._least_size > MAX_MESSAGE_SIZE:
            raise ValueError("it would take more than 2 GiB")

    def _convert(self, value: Any) -> object:
        """Called by msgpack for a value that it has no form for."""
        if isinstance(value, (set, frozenset)):
            return self._convert_set(value)
        extension = _values().as_extension(value)
        if extension is not None:
            self._least_size += len(extension[1])
            return extension
        simple = _values().simplified(value)
        if not (simple is None or isinstance(simple, _NATIVE) or isinstance(value, datetime)):
            return self._convert(simple)  # such as an enum's value. msgpack asks only once.
        self._measure(simple, 0)
        return simple

    def _convert_set(self, value: Any) -> object:
        if self._set_depth == MAX_SET_DEPTH:
            raise ValueError(f"its sets nest deeper than {MAX_SET_DEPTH} levels")
        members = list(value)
        self._is_doubtful = True
        self._objects += len(members)
        self._measure(members, 0)
        # Sorted, so that equal sets give equal bytes in every process. A stored job is compared by them.
        packer = _Meter(self._set_depth + 1).new_packer()
        data = packer.pack_array_header(len(members)) + b"".join(sorted(map(packer.pack, members)))
        return _values().tagged(FROZENSET_TAG if isinstance(value, frozenset) else SET_TAG, data)


@final
class _BodyPacker:
    """A meter and its msgpack packer, which are costly to make. Neither refers back, so they are freed at once."""

    def __init__(self) -> None:
        self.meter: Final = _Meter()
        self.msgpack_pack: Final[Callable[[object], bytes]] = self.meter.new_packer().pack


# Taking one out makes it the caller's, across threads and re-entry. A list would free its memory whenever it emptied.
_idle_packers: Final[deque[_BodyPacker]] = deque()
_take_packer: Final[Callable[[], _BodyPacker]] = _idle_packers.pop
_keep_packer: Final[Callable[[_BodyPacker], None]] = _idle_packers.append


def pack(body: object) -> bytes:
    """The payload for a body; empty for None. TypeError or ValueError if it would not unpack."""
    if body is None:
        return b""
    try:
        packer = _take_packer()
    except IndexError:
        packer = _BodyPacker()
    try:
        payload = packer.meter.pack(body, packer.msgpack_pack)
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot send this body: {error}") from None
    if len(payload) <= _KEPT_PACKER_SIZE:
        _keep_packer(packer)
    return payload


def unpack(payload: object) -> Any:
    """The body in a payload; None if it is empty. ProtocolError unless it is MessagePack within limits."""
    data = as_bytes(payload, "payload")
    return unpack_part(data, 0, len(data))


def unpack_part(data: bytes, start: i64, end: i64) -> Any:
    """`unpack(data[start:end])`, without a copy of a large payload."""
    if start == end:
        return None
    try:
        return _load(data, start, end, scan(data, start, end))
    except (ValueError, OverflowError) as error:
        raise ProtocolError(f"the payload is not a valid MessagePack body: {error}") from None


def _load(data: bytes, start: i64, end: i64, found: i64) -> Any:
    """The value in a part of `data` in which `scan` has found `found`."""
    payload: object = data
    if end - start < len(data):
        payload = data[start:end] if end - start < _COPIED_SIZE else memoryview(data)[start:end]
    try:
        if _KEYS_WOULD_LEAK:
            unpacker = _Unpacker(max_buffer_size=end - start, timestamp=3, ext_hook=_load_extension)
            unpacker.feed(payload)
            return _load_next(data, start, unpacker)
        if not found:  # keywords are a large part of what a small body costs
            return _unpackb(payload, strict_map_key=False)
        hook = checked_dict if found & MAY_COLLIDE else None
        return _unpackb(payload, strict_map_key=False, timestamp=3, ext_hook=_load_extension, object_pairs_hook=hook)
    except TypeError as error:  # a signalling NaN has no hash
        raise ValueError(f"a dict key or a member of a set cannot be used: {error}") from None


def _load_next(data: bytes, start: int, unpacker: Any) -> object:
    """Build the containers here, so that msgpack never sees a string as a key."""
    at: int = unpacker.tell()
    first = data[start + at]
    if not is_container(first):
        return unpacker.unpack()
    if not is_map(first):
        return [_load_next(data, start, unpacker) for _ in range(unpacker.read_array_header())]
    length: int = unpacker.read_map_header()
    if length <= MAX_COLLISIONS:
        return {unpacker.unpack(): _load_next(data, start, unpacker) for _ in range(length)}
    return checked_dict([(unpacker.unpack(), _load_next(data, start, unpacker)) for _ in range(length)])


def _load_extension(code: int, data: bytes) -> object:
    if code != OWN_EXTENSION:
        return _ExtType(code, data)
    if len(data) == 16:
        return _UUID(bytes=data)
    data = data.removeprefix(b"\0")
    if len(data) < 2:
        raise ValueError("an extension value of code 2 is too short")
    tag, content = data[0], data[1:]
    if tag == SET_TAG or tag == FROZENSET_TAG:
        # Members must be hashable, so here arrays are tuples.
        members = checked_members(list(_unpackb(content, use_list=False, timestamp=3, ext_hook=_load_extension)))
        return set(members) if tag == SET_TAG else frozenset(members)
    return _values().from_tagged(tag, content)
