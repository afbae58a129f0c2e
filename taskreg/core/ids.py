# Compiled by mypyc.
"""Transaction IDs as routing keys.

Hashing a `UUID` runs Python code, so a UUID, or its 16 bytes, is keyed by its 128-bit integer. To keep that
apart from IDs that are numbers, the few on either side that could meet are tagged.
"""

from typing import Any, Final
from uuid import UUID

_UUID_FLOOR: Final[Any] = 1 << 64
_SMALL_UUID: Final = object()
_LARGE_NUMBER: Final = object()
_UUID: Final[Any] = UUID
_from_bytes: Final[Any] = int.from_bytes


def id_key(tid: Any) -> object:
    kind = type(tid)
    if kind is _UUID:
        number = tid.int
    elif kind is str:
        return tid
    elif isinstance(tid, (int, float)):
        large: Any = tid
        return (_LARGE_NUMBER, large) if large >= _UUID_FLOOR else large
    elif isinstance(tid, (bytes, bytearray, memoryview)):
        raw = tid if isinstance(tid, bytes) else bytes(tid)
        if len(raw) != 16:
            return raw
        number = _from_bytes(raw)
    elif isinstance(tid, _UUID):
        number = tid.int
    else:
        try:
            hash(tid)
        except TypeError:
            raise TypeError(f"a transaction ID must be hashable, and this {kind.__name__} is not") from None
        return tid
    return number if number >= _UUID_FLOOR else (_SMALL_UUID, number)


def id_list(tids: Any) -> list[Any]:
    """`tids` as a list, which may be the caller's own. Text, bytes and whatever is not iterable are one ID."""
    if isinstance(tids, list):
        return tids
    if isinstance(tids, (str, bytes, bytearray, memoryview)) or not hasattr(tids, "__iter__"):
        return [tids]
    return list(tids)


def id_of(key: Any, as_bytes: bool) -> object:
    """The ID that `key` came from."""
    if isinstance(key, tuple) and len(key) == 2 and (key[0] is _SMALL_UUID or key[0] is _LARGE_NUMBER):
        if key[0] is _LARGE_NUMBER:
            return key[1]
        uuid = UUID(int=key[1])
    elif isinstance(key, int) and key >= _UUID_FLOOR:
        uuid = UUID(int=key)
    else:
        return key
    return uuid.bytes if as_bytes else uuid
