"""What is fuzzed. Each target takes any bytes, and asserts against an independent judge."""

import json
import struct
import zlib
from datetime import UTC, datetime
from uuid import UUID

import msgpack
from wire.cpp_peer import PROTOCOL

import taskreg.wire.payload
from taskreg.errors import ProtocolError
from taskreg.wire import FrameReader, Message, size_prefixed
from taskreg.wire.payload import pack, unpack
from taskreg.wire.scan import MAX_DEPTH

JUDGED_SHARE = 8  # one frame in this many goes to the C++ verifier
FRAME_LIMIT = 40  # small, so that inputs often pass it


def codec(data, cpp):
    if zlib.crc32(data) % JUDGED_SHARE == 0:  # chosen by content, so that a finding can be replayed
        cpp.judge(data)
    try:
        message = Message.decode(data)
    except ProtocolError:
        return
    assert Message.decode(message.encode()) == message


def payload(data):
    taskreg.wire.payload._KEYS_WOULD_LEAK = zlib.crc32(data) % 2 == 0  # Python 3.12's way, on any version
    try:
        body = unpack(data)
    except ProtocolError as error:
        is_limit = "nests deeper" in str(error) or "same hash" in str(error)
        assert is_limit or _msgpack_reads(data) is None, f"refused a good payload: {error}"
        return
    assert _depth(body) <= MAX_DEPTH
    assert not data or repr(body) == _msgpack_reads(data)
    assert repr(unpack(pack(body))) == repr(body)  # repr, since NaN equals nothing


def framing(data):
    """The first four bytes are the sizes of the chunks, in rotation; the rest is the stream."""
    steps, stream = data[:4], data[4:]
    reader = FrameReader(FRAME_LIMIT)
    frames = []
    at = turn = 0
    while at < len(stream) and not reader.error:
        step = steps[turn % 4] + 1
        try:
            frames += reader.feed(stream[at : at + step])
        except ProtocolError:
            assert reader.error
        assert reader.buffered < 4 + FRAME_LIMIT
        at += step
        turn += 1
    assert (frames, None if reader.error else reader.buffered) == _split_whole(stream)


def seeds(target):
    """Inputs to start from."""
    if target == "codec":
        golden = json.loads((PROTOCOL / "golden.json").read_text("utf-8"))
        return [bytes.fromhex(case["frame"]) for case in golden["valid"] + golden["invalid"]]
    if target == "framing":
        return [b"\x00\x02\x09\x40" + b"".join(size_prefixed(bytes(size)) for size in (0, 3, 40, 41))]
    values = [1.5, -(2**40), "é" * 20, b"b", UUID(int=1), datetime(1901, 2, 3, 4, 5, 6, 7, UTC), True]
    deepest = b"\x91" * MAX_DEPTH + b"\x01"
    return [
        pack(values * 3),
        pack(dict.fromkeys(values, values[:2])),
        pack(msgpack.ExtType(9, b"abc")),
        deepest,
    ]


def _msgpack_reads(data):
    """The repr of what msgpack alone makes of these bytes, or None."""

    def extension(code, content):
        return UUID(bytes=content) if code == 2 else msgpack.ExtType(code, content)

    try:
        return repr(msgpack.unpackb(data, strict_map_key=False, timestamp=3, ext_hook=extension))
    except (ValueError, TypeError, OverflowError):
        return None


def _depth(body):
    if not isinstance(body, list | dict):
        return 0
    return 1 + max(map(_depth, body.values() if isinstance(body, dict) else body), default=0)


def _split_whole(stream):
    """The frames in a stream, and how many bytes are left over: None after a size past the limit."""
    frames = []
    while len(stream) >= 4:
        (size,) = struct.unpack_from("<I", stream)
        if size > FRAME_LIMIT:
            return frames, None
        if len(stream) < 4 + size:
            break
        frames.append(stream[4 : 4 + size])
        stream = stream[4 + size :]
    return frames, len(stream)
