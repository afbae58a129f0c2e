import itertools
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from wire.strategies import seeded

from taskreg.errors import ProtocolError
from taskreg.wire import FrameReader, size_prefixed

MIB = 1024 * 1024


def test_the_size_comes_first_in_little_endian():
    assert size_prefixed(bytearray(258)) == b"\x02\x01\x00\x00" + bytes(258)


@seeded
@given(st.lists(st.binary(max_size=20)), st.lists(st.integers(1, 50), min_size=1))
def test_each_frame_is_given_with_its_last_byte_however_the_stream_is_chunked(frames, steps):
    stream = b"".join(map(size_prefixed, frames))
    ends = list(itertools.accumulate((4 + len(frame) for frame in frames), initial=0))
    reader = FrameReader(limit=20)
    received = []
    fed = 0
    for step in itertools.cycle(steps):
        received += reader.feed(stream[fed : fed + step])
        fed = min(fed + step, len(stream))
        assert received == [frame for frame, end in zip(frames, ends[1:], strict=True) if end <= fed]
        assert reader.buffered == fed - ends[len(received)]
        if fed == len(stream):
            break


def test_the_default_limit_is_16_mib_and_is_checked_on_the_size_alone():
    assert FrameReader().feed((16 * MIB).to_bytes(4, "little")) == []
    with pytest.raises(ProtocolError, match="16777217 bytes is past the limit of 16777216"):
        FrameReader().feed((16 * MIB + 1).to_bytes(4, "little"))


def test_a_size_reserves_no_memory_until_its_bytes_arrive():
    tracemalloc.start()
    try:
        FrameReader().feed((16 * MIB).to_bytes(4, "little") + b"x")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100_000


def test_frames_before_a_bad_size_are_kept_and_nothing_after_it_is():
    reader = FrameReader(limit=4)
    assert reader.feed(b"".join(map(size_prefixed, [b"a", b"bcde", b"too long", b"f"]))) == [b"a", b"bcde"]
    assert isinstance(reader.error, ProtocolError)
    assert reader.buffered == 0
    for data in (b"", size_prefixed(b"g")):
        with pytest.raises(ProtocolError, match="8 bytes is past the limit of 4"):
            reader.feed(data)


def test_a_large_frame_arrives_in_small_pieces():
    # Copying the buffer for each piece would move 500 GiB, and meet the suite's timeout.
    frame = bytes(range(256)) * (16 * MIB // 256)
    stream = size_prefixed(frame)
    reader = FrameReader()
    assert [out for at in range(0, len(stream), 256) for out in reader.feed(stream[at : at + 256])] == [frame]


def test_the_caller_may_reuse_its_buffer():
    reader = FrameReader()
    buffer = bytearray(size_prefixed(b"one") + size_prefixed(b"two")[:-1])
    frames = reader.feed(memoryview(buffer))
    buffer[:] = b"o"
    frames += reader.feed(buffer)
    assert [(frame, type(frame)) for frame in frames] == [(b"one", bytes), (b"two", bytes)]


@pytest.mark.parametrize(("limit", "error"), [(0, ValueError), (1e6, TypeError), (None, TypeError)])
def test_a_bad_limit_is_refused(limit, error):
    with pytest.raises(error, match=r"^limit must be"):
        FrameReader(limit)


def test_text_is_refused_and_the_stream_goes_on():
    reader = FrameReader()
    reader.feed(b"\x01\x00")
    with pytest.raises(TypeError, match="data must be bytes-like, not str"):
        reader.feed("\0\0x")
    assert reader.feed(b"\0\0x") == [b"x"]


def test_a_frame_that_comes_in_large_and_small_parts_is_whole():
    frame = random.randbytes(40_000)
    stream, reader, at = size_prefixed(frame) + size_prefixed(b"next"), FrameReader(), 0
    for size in (5000, 1, 2, 9000, 4096, 4095, 7):
        assert reader.feed(stream[at : at + size]) == []
        at += size
        assert reader.buffered == at
    assert reader.feed(stream[at:]) == [frame, b"next"]
