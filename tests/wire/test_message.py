import array
import copy
import enum
import math
import pickle
import subprocess
import sys
import uuid
from unittest.mock import ANY

import pytest
from hypothesis import given
from wire.strategies import messages, seeded

from taskreg.errors import ProtocolError
from taskreg.wire import FrameReader, Kind, Message, Status, decode, encode, size_prefixed
from taskreg.wire.codec import padding
from taskreg.wire.envelope import Envelope

TID = uuid.UUID("00112233-4455-6677-8899-aabbccddeeff")


def test_by_default_it_is_an_ok_response_with_no_body():
    message = decode(Message(TID).encode())
    assert (message.transaction_id, message.raw_id) == (TID, TID.bytes)
    assert message.kind is Kind.RESPONSE
    assert message.status is Status.OK
    assert (message.ok, message.is_response) == (True, True)
    assert (message.sender, message.action, message.traceparent) == ("", "", "")
    assert (message.payload, message.body, message.timeout_ms) == (b"", None, 0)


@pytest.mark.parametrize("status", [*list(Status)[1:], 200])
def test_only_ok_is_ok(status):
    message = decode(Message(TID, status=status).encode())
    assert message.status is status
    assert message.ok is False


@pytest.mark.parametrize("kind", [Kind.REQUEST, 200])
def test_only_a_response_is_a_response(kind):
    message = decode(Message(TID, kind=kind).encode())
    assert message.kind is kind
    assert (message.is_response, message.is_request) == (False, kind is Kind.REQUEST)


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview])
def test_a_uuid_and_its_bytes_are_the_same_id(form):
    message = Message(form(TID.bytes))
    assert message == Message(TID)
    assert (message.transaction_id, type(message.raw_id)) == (TID, bytes)


@pytest.mark.parametrize("body", [0, False, "", b"", [], {}])
def test_an_empty_body_is_still_a_body(body):
    received = decode(Message(TID, body=body).encode()).body
    assert (received, type(received)) == (body, type(body))


def test_the_sender_sees_the_body_that_the_receiver_will():
    body = {"range": (1, 2)}
    message = Message(TID, body=body)
    body.clear()
    assert message.body == {"range": [1, 2]}
    assert message.body is message.body


def test_a_payload_that_is_not_msgpack_fails_only_when_read_as_a_body():
    message = decode(Message(TID, payload=b"\xc1 mine").encode())
    assert message.payload == b"\xc1 mine"
    with pytest.raises(ProtocolError, match="MessagePack"):
        _ = message.body


def test_decode_takes_any_bytes_like():
    class Subclass(bytes):
        pass

    message = Message(TID, sender="a", payload=b"xyz")
    frame = message.encode()
    interleaved = bytes(byte for byte in frame for _ in range(2))
    views = [memoryview(b"..." + frame)[3:], memoryview(interleaved)[::2], array.array("I", frame)]
    for data in (bytearray(frame), Subclass(frame), *views):
        assert Message.decode(data) == message


def test_no_view_of_the_callers_buffer_is_kept():
    buffer = bytearray(Message(TID, payload=b"xyz").encode())
    received, sent = decode(buffer), Message(TID, payload=buffer)
    original = bytes(buffer)
    buffer.clear()  # a BufferError while any view is alive
    assert (received.payload, sent.payload) == (b"xyz", original)

    buffer += original[:-8]
    with pytest.raises(ProtocolError) as held:
        decode(buffer)
    buffer.clear()
    assert "cut short" in str(held.value)


@pytest.mark.parametrize("data", ["text", None, 52, [0] * 52])
def test_decoding_what_is_not_bytes_is_the_callers_mistake(data):
    with pytest.raises(TypeError, match=f"^a frame must be bytes-like, not {type(data).__name__}$"):
        Message.decode(data)


@pytest.mark.parametrize(
    ("given_ms", "sent_ms"),
    [
        (0, 0),
        (0.0, 0),
        (0.01, 1),
        (1.2, 2),
        (-5, 1),
        (2**32, 2**32 - 1),
        (10**400, 2**32 - 1),
        (math.inf, 2**32 - 1),
    ],
    ids=lambda number: str(number)[:12],
)
def test_time_left_is_rounded_up_and_clamped(given_ms, sent_ms):
    assert decode(Message(TID, timeout_ms=given_ms).encode()).timeout_ms == sent_ms


def test_time_left_counts_down_by_the_receivers_clock():
    now = [5 * 10**9]
    request = decode(Message(TID, kind=Kind.REQUEST, timeout_ms=1500).encode())
    assert request.time_left() == 1.5
    request.set_deadline(6 * 10**9, lambda: now[0])
    assert request.time_left() == 1.0
    now[0] += 2 * 10**9
    assert request.time_left() == 0
    assert Message(TID, kind=Kind.REQUEST).time_left() is None


def test_an_enum_member_is_sent_as_its_text():
    action = enum.Enum("Action", {"PUT": "put"}, type=str).PUT
    message = Message(TID, action=action)
    assert (message.action, type(message.action)) == ("put", str)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"transaction_id": str(TID)}, TypeError, "transaction_id must be a UUID or its 16 bytes, not str"),
        ({"transaction_id": 16}, TypeError, "transaction_id must be a UUID or its 16 bytes, not int"),
        (
            {"transaction_id": b"abc"},
            ValueError,
            "transaction_id must be a UUID or its 16 bytes, not 3 bytes",
        ),
        ({"sender": None}, TypeError, "sender must be a str, not NoneType"),
        ({"action": b"put"}, TypeError, "action must be a str, not bytes"),
        ({"traceparent": 1}, TypeError, "traceparent must be a str, not int"),
        ({"tracestate": 1}, TypeError, "tracestate must be a str, not int"),
        ({"cluster": None}, TypeError, "cluster must be a str, not NoneType"),
        ({"recipient": b"b"}, TypeError, "recipient must be a str, not bytes"),
        ({"sent_us": 1.5}, TypeError, "sent_us must be an int, not float"),
        ({"sent_us": -1}, ValueError, "sent_us must be from 0 to 2**64 - 1, not -1"),
        ({"payload": "text"}, TypeError, "payload must be bytes-like, not str"),
        ({"payload": 5}, TypeError, "payload must be bytes-like, not int"),
        ({"payload": b"x", "body": 1}, ValueError, "give a message a body or a payload, not both"),
        ({"status": 256}, ValueError, "status must be a Status or an int from 0 to 255, not 256"),
        ({"status": True}, TypeError, "status must be a Status or an int from 0 to 255, not bool"),
        ({"status": Kind.REQUEST}, TypeError, "status must be a Status or an int from 0 to 255, not Kind"),
        ({"kind": -1}, ValueError, "kind must be a Kind or an int from 0 to 255, not -1"),
        ({"timeout_ms": "1"}, TypeError, "timeout_ms must be a number, not str"),
        ({"timeout_ms": math.nan}, ValueError, "timeout_ms must be a number, not NaN"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, text):
    with pytest.raises(error) as raised:
        Message(**{"transaction_id": TID, **arguments})
    assert str(raised.value) == text


def test_a_lone_surrogate_fails_at_the_sender():
    with pytest.raises(ValueError, match="surrogate"):
        Message(TID, sender="\ud800").encode()


@pytest.mark.parametrize(
    "fields",
    [{"raw_id": b"short"}, {"kind": 256}, {"status": -1}, {"timeout_ms": 2**32}, {"sent_us": -1}, {"sent_us": 2**64}],
)
def test_encoding_from_fields_refuses_what_does_not_fit(fields):
    with pytest.raises(ValueError, match=r"16 bytes|does not fit"):
        encode(**{"raw_id": TID.bytes, **fields})


@pytest.mark.parametrize("name", ["transaction_id", "kind", "status", "payload", "body", "misspelt"])
def test_fields_that_others_derive_from_cannot_be_set(name):
    with pytest.raises(AttributeError):
        setattr(Message(TID), name, 1)


@pytest.mark.parametrize(
    "change",
    [
        {"transaction_id": uuid.UUID(int=1)},
        {"kind": Kind.REQUEST},
        {"status": Status.FAILED},
        {"sender": "a"},
        {"action": "a"},
        {"payload": b"a"},
        {"timeout_ms": 1},
        {"traceparent": "a"},
        {"tracestate": "a"},
        {"cluster": "a"},
        {"recipient": "a"},
        {"sent_us": 1},
    ],
)
def test_every_field_counts_for_equality(change):
    assert Message(**{"transaction_id": TID, **change}) != Message(TID)


def test_comparing_with_another_type_is_left_to_that_type():
    assert Message(TID) != TID
    assert Message(TID) == ANY


@seeded
@given(messages)
def test_copies_are_equal(message):
    copies = [pickle.loads(pickle.dumps(message)), copy.copy(message), copy.deepcopy(message)]
    assert copies == [message] * 3
    assert {message, *copies} == {message}


@seeded
@given(messages)
def test_an_envelope_writes_the_same_frames(message):
    names = message.sender, message.action, message.cluster, message.recipient
    envelope = Envelope(message.kind_code, *names, message.traceparent, message.tracestate)
    numbers = message.raw_id, message.status_code, message.timeout_ms, message.sent_us
    size = message.payload_size
    assert envelope.size(size) == len(envelope.frame(message.raw_id, 0, 1, 1, message.payload)) - 4
    assert envelope.size(size, False) == len(envelope.frame(message.raw_id, 0, 0, 0, message.payload)) - 4
    expected = size_prefixed(message.encode())
    assert envelope.frame(*numbers, message.payload) == expected
    assert envelope.head(*numbers, size) + message.payload + padding(size) == expected
    reader = FrameReader()
    reader.feed(expected[:9])
    assert (reader.awaited, reader.buffered) == (decode(expected[4:]).frame_size, 9)


@pytest.mark.parametrize("size", [1, 5000])
def test_a_body_ends_where_its_payload_does(size):
    whole = Message(TID, body=[b"x" * size, 0])
    assert decode(whole.encode()).body == [b"x" * size, 0]
    with pytest.raises(ProtocolError, match="cut short"):
        _ = decode(Message(TID, payload=whole.payload[:-1]).encode() + bytes(4)).body


def test_names_that_differ_in_one_place_are_never_confused():
    names = ["a" * size for size in range(24)] + ["\0" * size for size in range(1, 24)]
    names += [name[:at] + "b" + name[at + 1 :] for name in names for at in range(len(name))]
    for name in names * 2:
        frame = encode(TID.bytes, sender=name)
        unpadded = frame[: 60 + len(name) + 1]
        assert decode(frame).sender == decode(unpadded).sender == name


def test_ever_new_names_are_not_kept():
    before = sys.getallocatedblocks()
    for number in range(20_000):
        assert decode(encode(TID.bytes, sender=f"node {number}")).sender == f"node {number}"
    assert sys.getallocatedblocks() - before < 20_000


def test_repr_shows_what_is_set_and_stays_short():
    assert repr(Message(TID)) == f"Message({TID!r})"
    refusal = Message(TID, sender="a", status=Status.REFUSED, kind=9, payload=b"no")
    assert repr(refusal) == f"Message({TID!r}, sender='a', payload=b'no', status=Status.REFUSED, kind=9)"
    assert repr(Message(TID, payload=bytes(5000))) == f"Message({TID!r}, payload=<5000 bytes>)"


def test_the_flatbuffers_package_loads_only_with_the_bindings(tmp_path):
    program = """
import sys, taskreg.wire
taskreg.wire.decode(taskreg.wire.Message(bytes(16), body=1).encode()).body
assert "flatbuffers" not in sys.modules
import taskreg.fbs
assert "flatbuffers" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
