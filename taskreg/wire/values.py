# Compiled by mypyc.
"""The types that a body may hold beyond MessagePack's own.

Decimals, dates, times and durations get a tag, and come back as they went. Enums and records go as the plain
data that they hold, because a tag for them would have to name a class, and nothing received may name code to
import. The receiver says which class it expects, through `taskreg.wire.typed`.
"""

import dataclasses
import enum
import struct
import sys
from datetime import date, datetime, time, timedelta
from decimal import Context, Decimal, InvalidOperation
from typing import Any, Final
from uuid import UUID

from msgpack import ExtType

from taskreg.wire.scan import OWN_EXTENSION

_DECIMAL_TAG: Final = 3
_DATE_TAG: Final = 4
_TIME_TAG: Final = 5
_DURATION_TAG: Final = 6
_DURATION: Final = struct.Struct(">iII")  # days, seconds, microseconds
_STRICT: Final = Context(traps=[InvalidOperation], capitals=1)  # whatever the program has made of its own context
_SENT_AS_THEY_ARE: Final[object] = (bytes, bytearray, memoryview, datetime, date, time, timedelta, UUID, Decimal)


def tagged(tag: int, content: bytes) -> ExtType:
    """An extension value of ours, which is never 16 bytes long: that is a UUID."""
    return own_extension((b"\0%c%b" if len(content) == 15 else b"%c%b") % (tag, content))


def own_extension(data: bytes) -> ExtType:
    return tuple.__new__(ExtType, (OWN_EXTENSION, data))  # its constructor's checks cost more than all the rest


def as_extension(value: object) -> ExtType | None:
    """`value` as an extension value, if it is one of the scalars that have that form."""
    if isinstance(value, UUID):
        return own_extension(value.bytes)
    if isinstance(value, Decimal):
        return tagged(_DECIMAL_TAG, _STRICT.to_sci_string(value).encode())
    if isinstance(value, date) and not isinstance(value, datetime):
        return tagged(_DATE_TAG, date.isoformat(value).encode())
    if isinstance(value, time):
        if value.tzinfo is not None and value.utcoffset() is None:
            raise ValueError(f"the time {value} is in {value.tzinfo}, whose offset depends on the date")
        return tagged(_TIME_TAG, time.isoformat(value).encode())
    if isinstance(value, timedelta):
        return tagged(_DURATION_TAG, _DURATION.pack(value.days, value.seconds, value.microseconds))
    return None


def simplified(value: Any) -> object:
    """The plainer value that is sent in place of this one. TypeError or ValueError if there is none."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, int):
        raise ValueError("an integer is outside -2**63 to 2**64 - 1")
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise ValueError(f"the datetime {value} has no time zone")
        return datetime.combine(value.date(), value.timetz())  # msgpack takes no subclass
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    if is_pydantic_model(kind):
        return value.model_dump(by_alias=False, round_trip=True)
    if is_struct(kind):
        return sys.modules["msgspec"].to_builtins(value, builtin_types=_SENT_AS_THEY_ARE, enc_hook=simplified)
    raise TypeError(f"cannot send this body: MessagePack has no form for type {kind.__name__}")


def from_tagged(tag: int, content: bytes) -> object:
    """The value that `as_extension` gave this tag and content. ValueError if there is none."""
    try:
        if tag == _DECIMAL_TAG:
            return Decimal(content.decode("ascii"), _STRICT)
        if tag == _DATE_TAG:
            return date.fromisoformat(content.decode("ascii"))
        if tag == _TIME_TAG:
            return time.fromisoformat(content.decode("ascii"))
        if tag == _DURATION_TAG:
            return timedelta(*_DURATION.unpack(content))
    except (ValueError, ArithmeticError, struct.error):
        raise ValueError(f"{content[:40]!r} is not a value of tag {tag}") from None
    raise ValueError(f"an extension value of code 2 has the unknown tag {tag}")


# A class of either library exists only once the program has imported it, so taskreg never has to.


def is_pydantic_model(kind: Any) -> bool:
    return issubclass(kind, getattr(sys.modules.get("pydantic"), "BaseModel", ()))


def is_struct(kind: Any) -> bool:
    return issubclass(kind, getattr(sys.modules.get("msgspec"), "Struct", ()))
