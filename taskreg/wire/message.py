# Compiled by mypyc.
"""`Message`: one request or response, as a value that does not change."""

import enum
import math
from typing import Any, Final, final
from uuid import UUID

from mypy_extensions import mypyc_attr

from taskreg.wire.codec import MAX_TIMEOUT_MS, as_bytes, clamp_timeout, encode, locate_fields
from taskreg.wire.payload import pack, unpack


class Kind(enum.IntEnum):
    RESPONSE = 0
    REQUEST = 1


class Status(enum.IntEnum):
    OK = 0
    REFUSED = 1
    FAILED = 2
    OVERLOADED = 3
    UNKNOWN_ACTION = 4


_KINDS: Final[tuple[object, ...]] = tuple(Kind)
_STATUSES: Final[tuple[object, ...]] = tuple(Status)
_SHOWN_PAYLOAD_SIZE: Final = 40
# In place of an ID: take every field from the frame given as `payload`. A compiled class has only one way
# in, and fields that the codec has verified need no second check.
_FROM_FRAME: Final = object()


@final
@mypyc_attr(free_list_len=1)
class Message:
    """A request or response. Give it a `body` to be packed as MessagePack, or a `payload` of any bytes."""

    __slots__ = (
        "_body",
        "_end",
        "_kind",
        "_source",
        "_start",
        "_status",
        "_uuid",
        "action",
        "is_response",
        "ok",
        "raw_id",
        "sender",
        "timeout_ms",
        "traceparent",
    )

    # Arguments are typed `object` and checked here, so that both builds refuse them in the same words.
    def __init__(
        self,
        transaction_id: object,
        *,
        sender: object = "",
        body: object = None,
        payload: object = b"",
        status: object = Status.OK,
        kind: object = Kind.RESPONSE,
        action: object = "",
        timeout_ms: object = 0,
        traceparent: object = "",
    ) -> None:
        self._uuid: UUID | None = None
        self._body: object = None
        if transaction_id is _FROM_FRAME:
            source = payload if type(payload) is bytes else as_bytes(payload, "a frame")
            fields = locate_fields(source)
        else:
            source = _payload(body, payload)
            fields = (
                _id_bytes(transaction_id),
                _code(kind, Kind),
                _code(status, Status),
                sender if type(sender) is str else _text(sender, "sender"),
                action if type(action) is str else _text(action, "action"),
                (0, len(source)),
                _timeout(timeout_ms),
                traceparent if type(traceparent) is str else _text(traceparent, "traceparent"),
            )
        self.raw_id: Final[bytes] = fields[0]
        self._kind: int = fields[1]
        self._status: int = fields[2]
        self.sender: Final[str] = fields[3]
        self.action: Final[str] = fields[4]
        # The payload stays in its frame, which cannot change, until it is asked for: most acks are never read.
        self._source: Final[bytes] = source
        self._start: Final[int] = fields[5][0]
        self._end: Final[int] = fields[5][1]
        self.timeout_ms: Final[int] = fields[6]
        self.traceparent: Final[str] = fields[7]
        self.is_response: Final[bool] = self._kind == 0
        self.ok: Final[bool] = self._status == 0

    @property
    def transaction_id(self) -> UUID:
        if self._uuid is None:
            self._uuid = UUID(bytes=self.raw_id)
        return self._uuid

    # These two are typed Any because a compiled `int` would lose the enum member.
    @property
    def kind(self) -> Any:
        """A `Kind`, or a plain int that a later schema defines."""
        return _KINDS[self._kind] if self._kind < len(_KINDS) else self._kind

    @property
    def status(self) -> Any:
        """A `Status`, or a plain int that a later schema defines."""
        return _STATUSES[self._status] if self._status < len(_STATUSES) else self._status

    @property
    def payload(self) -> bytes:
        return self._source[self._start : self._end]

    @property
    def body(self) -> Any:
        """The payload, unpacked on first use; None if it is empty. ProtocolError if it is not MessagePack."""
        if self._body is None:
            self._body = unpack(self.payload)
        return self._body

    def encode(self) -> bytes:
        """This message as FlatBuffers bytes, with no size prefix."""
        return encode(
            self.raw_id,
            self._kind,
            self._status,
            self.sender,
            self.action,
            self.payload,
            self.timeout_ms,
            self.traceparent,
        )

    @staticmethod
    def decode(data: object) -> "Message":
        """Verify and read any bytes-like with no size prefix. ProtocolError if it is not a message."""
        return decode(data)

    def _fields(self) -> dict[str, Any]:
        return {
            "sender": self.sender,
            "payload": self.payload,
            "status": self.status,
            "kind": self.kind,
            "action": self.action,
            "timeout_ms": self.timeout_ms,
            "traceparent": self.traceparent,
        }

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Message):
            return NotImplemented
        return self.raw_id == other.raw_id and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash((self.raw_id, self.sender))

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return decode, (self.encode(),)

    def __repr__(self) -> str:
        shown = [f"{name}={_show(value)}" for name, value in self._fields().items() if value]
        return f"Message({', '.join([repr(self.transaction_id), *shown])})"


def decode(data: object) -> Message:
    """Verify and read any bytes-like with no size prefix. ProtocolError if it is not a message."""
    return Message(_FROM_FRAME, payload=data)


def _id_bytes(value: object) -> bytes:
    if type(value) is bytes:
        raw_id = value
    elif isinstance(value, UUID):
        return value.int.to_bytes(16, "big")
    elif isinstance(value, bytes | bytearray | memoryview):
        raw_id = as_bytes(value, "transaction_id")
    else:
        raise TypeError(f"transaction_id must be a UUID or its 16 bytes, not {type(value).__name__}")
    if len(raw_id) != 16:
        raise ValueError(f"transaction_id must be a UUID or its 16 bytes, not {len(raw_id)} bytes")
    return raw_id


def _payload(body: object, payload: object) -> bytes:
    data = payload if type(payload) is bytes else as_bytes(payload, "payload")
    if body is None:
        return data
    if data:
        raise ValueError("give a message a body or a payload, not both")
    return pack(body)


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    return str.__str__(value)  # the text of a subclass, such as an enum member, as the receiver will read it


def _code(value: object, expected: type) -> int:
    if type(value) is expected or (type(value) is int and 0 <= value <= 255):
        return value  # type: ignore[return-value]
    name = expected.__name__
    if type(value) is int:
        raise ValueError(f"{name.lower()} must be a {name} or an int from 0 to 255, not {value}")
    raise TypeError(f"{name.lower()} must be a {name} or an int from 0 to 255, not {type(value).__name__}")


def _timeout(value: object) -> int:
    if type(value) is int and 0 <= value <= MAX_TIMEOUT_MS:
        return value
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"timeout_ms must be a number, not {type(value).__name__}")
    if isinstance(value, int):
        value = float(max(-1, min(value, MAX_TIMEOUT_MS)))
    if math.isnan(value):
        raise ValueError("timeout_ms must be a number, not NaN")
    return clamp_timeout(value) if value else 0


def _show(value: object) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, bytes) and len(value) > _SHOWN_PAYLOAD_SIZE:
        return f"<{len(value)} bytes>"
    return repr(value)
