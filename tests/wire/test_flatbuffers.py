"""The codec equals flatc's own bindings, in Python and in C++."""

import json
import struct
import subprocess
import uuid
from importlib import resources

import flatbuffers
import pytest
from hypothesis import given
from hypothesis import strategies as st
from wire.cpp_peer import SCHEMA, fields
from wire.strategies import message_arguments, messages, seeded

from taskreg import fbs
from taskreg.wire import FrameReader, Kind, Message, Status, encode, size_prefixed

TID = uuid.UUID("00112233-4455-6677-8899-aabbccddeeff")
NAMES = ["transaction_id", "kind", "status", "sender", "action", "payload", "timeout_ms", "traceparent"]
NAMES += ["cluster", "recipient", "sent_us", "tracestate"]


def read_with_bindings(frame):
    assert fbs.Message.MessageBufferHasIdentifier(frame, 0)
    message = fbs.Message.GetRootAs(frame)
    tid, sent = message.TransactionId(), message.SentUs()
    return (
        struct.pack("<4I", tid.A(), tid.B(), tid.C(), tid.D()),
        message.Kind(),
        message.Status(),
        message.Sender() or b"",
        message.Action() or b"",
        bytes(message.Payload(index) for index in range(message.PayloadLength())),
        message.TimeoutMs(),
        message.Traceparent() or b"",
        message.Cluster() or b"",
        message.Recipient() or b"",
        sent.High() << 32 | sent.Low() if sent else 0,
        message.Tracestate() or b"",
    )


def build_with_bindings(message, order, write_defaults):
    builder = flatbuffers.Builder()
    builder.ForceDefaults(write_defaults)
    values = dict(zip(NAMES, fields(message), strict=True))
    order = [NAMES[index] for index in order]
    for name in order:
        if name != "transaction_id" and isinstance(values[name], bytes) and (values[name] or write_defaults):
            values[name] = (builder.CreateByteVector if name == "payload" else builder.CreateString)(values[name])
    fbs.MessageStart(builder)
    for name in order:
        value = values[name]
        if name == "transaction_id":
            value = fbs.CreateUuid(builder, *struct.unpack("<4I", value))
        elif name == "sent_us":
            value = fbs.CreateMicros(builder, value % 2**32, value >> 32) if value or write_defaults else b""
        if value != b"":
            getattr(fbs, f"MessageAdd{name.title().replace('_', '')}")(builder, value)
    builder.Finish(fbs.MessageEnd(builder), b"TREG")
    return builder.Output()


@seeded
@given(message_arguments)
def test_the_python_bindings_read_what_we_write(arguments):
    values = [arguments[name] for name in NAMES]
    expected = tuple(value.encode() if isinstance(value, str) else value for value in values)
    assert read_with_bindings(Message(**arguments).encode()) == expected


@seeded
@given(messages, st.permutations(range(len(NAMES))), st.booleans())
def test_we_read_what_the_python_bindings_write_in_any_order(message, order, write_defaults):
    assert Message.decode(build_with_bindings(message, order, write_defaults)) == message


@seeded
@given(messages)
def test_cpp_verifies_and_reads_what_we_write(cpp, message):
    raw_id, kind, status, *_ = fields(message)
    rest = message.sender, message.action, message.payload, message.timeout_ms, message.traceparent
    later = {name: getattr(message, name) for name in NAMES[8:]}
    on_a_stream = encode(raw_id, kind, status, *rest, prefixed=True, **later)
    assert on_a_stream == size_prefixed(message.encode())
    assert cpp.read(message.encode()) == cpp.read(on_a_stream, prefixed=True) == fields(message)
    assert len(on_a_stream) % 4 == 0


@seeded
@given(messages)
def test_we_read_what_cpp_writes(cpp, message):
    assert Message.decode(cpp.build(message)) == message
    assert [Message.decode(frame) for frame in FrameReader().feed(cpp.build(message, True))] == [message]


@pytest.mark.parametrize("size", [1024, 1025, 1024 * 1024])
def test_the_official_readers_accept_large_payloads(cpp, size):
    message = Message(TID, sender="a", payload=(bytes(range(251)) * (size // 251 + 1))[:size])
    official = fbs.Message.GetRootAs(message.encode())
    assert (official.PayloadLength(), official.Payload(size - 1)) == (size, (size - 1) % 251)
    assert cpp.read(message.encode()) == fields(message)
    assert Message.decode(cpp.build(message)) == message


@pytest.mark.parametrize("prefixed", [False, True])
def test_we_read_a_later_schema(flatc, tmp_path, prefixed):
    more_fields = "term: ulong; route: [string]; cause: Cause; weight: double;\n}\n\nroot_type"
    later = SCHEMA.read_text().replace("}\n\nroot_type", more_fields)
    later = later.replace("table Message", "table Cause { text: string; }\ntable Message")
    later = later.replace("Request }", "Request, Event }").replace("UnknownAction }", "UnknownAction, Moved }")
    (tmp_path / "later.fbs").write_text(later)
    content = {
        "transaction_id": dict(zip("abcd", struct.unpack("<4I", TID.bytes), strict=True)),
        "kind": "Event",
        "status": "Moved",
        "sender": "b",
        "timeout_ms": 9,
        "term": 2**63,
        "route": ["x", "y"],
        "cause": {"text": "z"},
        "weight": 0.5,
    }
    (tmp_path / "frame.json").write_text(json.dumps(content))
    flags = ["--size-prefixed"] if prefixed else []
    subprocess.run([flatc, "--binary", *flags, "later.fbs", "frame.json"], cwd=tmp_path, check=True)
    data = (tmp_path / "frame.bin").read_bytes()

    message = Message.decode(FrameReader().feed(data)[0] if prefixed else data)

    assert message == Message(TID, kind=2, status=5, sender="b", timeout_ms=9)
    assert (type(message.kind), type(message.status)) == (int, int)
    assert not message.ok
    assert not message.is_response


def test_the_committed_bindings_match_the_schema(flatc, tmp_path):
    version = subprocess.run([flatc, "--version"], capture_output=True, text=True, check=True).stdout.split()[-1]
    if version != "2.0.8":
        pytest.skip(f"the bindings are flatc 2.0.8's, and {version} words them differently")
    subprocess.run([flatc, "--python", "--gen-onefile", "-o", tmp_path, SCHEMA], check=True)
    committed = resources.files("taskreg").joinpath("fbs.py").read_text()
    assert committed == (tmp_path / "schema_generated.py").read_text()


@pytest.mark.parametrize(("ours", "theirs"), [(Kind, fbs.Kind), (Status, fbs.Status)])
def test_the_enums_match_the_schema(ours, theirs):
    expected = {name.upper(): value for name, value in vars(theirs).items() if not name.startswith("_")}
    assert {member.name.replace("_", ""): member.value for member in ours} == expected
