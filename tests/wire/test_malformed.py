"""Any bytes give a Message or ProtocolError, and the same one as the C++ verifier."""

import contextlib
import itertools
import random
import struct
import uuid

import pytest

from taskreg import TaskRegistry
from taskreg.errors import ProtocolError
from taskreg.testing import VirtualClock
from taskreg.wire import Kind, Message

FULL = Message(
    uuid.UUID(int=7),
    kind=Kind.REQUEST,
    sender="node",
    action="put",
    payload=b"12345",
    timeout_ms=9,
    traceparent="t",
    cluster="prod",
    recipient="b",
    sent_us=2**40 + 3,
    tracestate="k=v",
)


def mutations(frame):
    """Every truncation, every bit flipped, telling numbers at every position, and random damage."""
    for size in range(len(frame)):
        yield frame[:size]
    for at in range(len(frame)):
        for bit in range(8):
            yield frame[:at] + bytes([frame[at] ^ 1 << bit]) + frame[at + 1 :]
    for at in range(0, len(frame) - 3, 2):
        to_the_end = range(len(frame) - at - 9, len(frame) - at + 2)
        for number in (0, 1, 4, -1, -4, at, at + 2, len(frame), 2**31 - 1, -(2**31), *to_the_end):
            yield frame[:at] + struct.pack("<i", number) + frame[at + 4 :]
    rng = random.Random(1)
    for _ in range(3000):
        damaged = bytearray(frame)
        for _ in range(rng.randint(2, 4)):
            damaged[rng.randrange(len(frame))] = rng.choice([0, 4, rng.randrange(64), rng.randrange(256)])
        yield bytes(damaged)


def laid_out(table, vtable, vtable_size, id_offset, string_offset, distance):
    """A frame whose parts agree with each other wherever they are put, as damage alone rarely leaves them."""
    frame = bytearray(table + id_offset + 16)  # the ID comes last
    struct.pack_into("<I4s", frame, 0, table, b"TREG")
    struct.pack_into("<10H", frame, vtable, vtable_size, 0, id_offset, 0, 0, string_offset, 0, 0, 0, string_offset)
    struct.pack_into("<i", frame, table, table - vtable)
    struct.pack_into("<I", frame, table + string_offset, distance)
    struct.pack_into("<I2s", frame, table + string_offset + distance, 1, b"a")
    return bytes(frame)


def test_cpp_gives_the_same_verdict_wherever_the_parts_lie(cpp):
    places = itertools.product((32, 33, 34), (8, 9, 10, 60), (0, 4, 6, 10, 12, 18, 19, 20), (52, 54), (4, 6), (8, 10))
    frames = [laid_out(*place) for place in places]
    assert {cpp.judge(frame) for frame in frames} == {True, False}
    assert not any(cpp.judge(frame[:-1]) for frame in frames)


def test_a_mutated_frame_gives_a_message_or_protocol_error():
    survivors = []
    for frame in mutations(FULL.encode()):
        with contextlib.suppress(ProtocolError):
            survivors.append(Message.decode(frame))
    assert survivors
    assert [Message.decode(message.encode()) for message in survivors] == survivors


def test_cpp_gives_the_same_verdict_on_every_mutation(cpp):
    for frame in (FULL.encode(), cpp.build(FULL), Message(FULL.raw_id).encode()):
        assert {cpp.judge(mutated) for mutated in mutations(frame)} == {True, False}


def test_every_truncation_that_cuts_into_data_is_refused():
    frame = FULL.encode()
    for size in range(frame.rindex(b"12345") + 5):
        with pytest.raises(ProtocolError):
            Message.decode(frame[:size])


@pytest.mark.parametrize("size", [0, 4, 8, 12, 64, 4096])
def test_an_all_zero_buffer_is_refused(size):
    with pytest.raises(ProtocolError):
        Message.decode(bytes(size))


@pytest.mark.parametrize("link", [41, 44, 100, 2**31 - 1])
def test_a_vtable_before_the_start_is_refused(link):
    frame = bytearray(FULL.encode())
    struct.pack_into("<i", frame, 40, link)
    with pytest.raises(ProtocolError, match="points outside"):
        Message.decode(frame)


@pytest.mark.parametrize("text", [b"\xff\xff\xff\xff", b"\xed\xa0\x80x", b"\xc0\x80xx"])
def test_a_string_must_be_strict_utf8(text):
    with pytest.raises(ProtocolError, match="UTF-8"):
        Message.decode(FULL.encode().replace(b"node", text))


def test_a_malformed_frame_completes_no_task():
    frame = Message(FULL.raw_id, sender="a", payload=b"1234").encode()
    negative_offset = frame[:28] + struct.pack("<i", 32) + frame[32:]
    malformed = [bytes(len(frame)), negative_offset, *(frame[:size] for size in range(len(frame)))]
    with TaskRegistry(driver=VirtualClock()) as tasks:
        task = tasks.schedule_once(FULL.transaction_id, 1)
        assert not any(tasks.process_frame(data) for data in malformed)
        assert (task.done(), tasks.stats().malformed) == (False, len(malformed))
        assert tasks.process_frame(frame)
        assert task.done()
