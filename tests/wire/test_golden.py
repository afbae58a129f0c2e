"""protocol/golden.json, which other implementations test against, holds for us and for C++."""

import json
import re
import uuid

import pytest
from wire.cpp_peer import PROTOCOL

from taskreg.errors import ProtocolError
from taskreg.wire import Message, size_prefixed

GOLDEN = json.loads((PROTOCOL / "golden.json").read_text("utf-8"))


def cases(group):
    return pytest.mark.parametrize("case", GOLDEN[group], ids=lambda case: case["name"])


@cases("valid")
def test_a_valid_frame_has_the_stated_fields(case):
    plain = {name: case[name] for name in ("kind", "status", "sender", "action", "timeout_ms", "traceparent")}
    plain |= {name: case[name] for name in ("cluster", "recipient", "sent_us", "tracestate") if name in case}
    message = Message(uuid.UUID(case["transaction_id"]), payload=bytes.fromhex(case["payload"]), **plain)
    assert Message.decode(bytes.fromhex(case["frame"])) == message
    assert (message.encode().hex() == case["frame"]) == case["reference_layout"]


@cases("invalid")
def test_an_invalid_frame_is_refused(case):
    with pytest.raises(ProtocolError):
        Message.decode(bytes.fromhex(case["frame"]))


def test_cpp_agrees_on_every_frame(cpp):
    for group in ("valid", "invalid"):
        for case in GOLDEN[group]:
            assert cpp.judge(bytes.fromhex(case["frame"])) == (group == "valid"), case["name"]


def test_the_example_in_the_specification_is_what_we_send():
    text = (PROTOCOL / "README.md").read_text("utf-8")
    rows = re.findall(r"^ *(?:-4|\d+)  ((?:[0-9a-f]{2} )+) ", text, re.MULTILINE)
    message = Message(uuid.UUID("00112233-4455-6677-8899-aabbccddeeff"), sender="b", body={"n": 1})
    assert bytes.fromhex("".join(rows)) == size_prefixed(message.encode())
