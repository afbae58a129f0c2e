import struct
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta, timezone
from uuid import UUID

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st
from wire.strategies import seeded

from taskreg.errors import ProtocolError
from taskreg.wire.payload import MAX_COLLISIONS, MAX_DEPTH, MAX_OBJECTS, pack, unpack

zones = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(allow_nan=False),
    st.text(),
    st.binary(),
    st.uuids(),
    st.datetimes(datetime(1, 1, 2), datetime(9999, 12, 30), timezones=zones),
)
bodies = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(scalars, inner), max_leaves=20)


def nested(depth, wrap):
    body = 1
    for _ in range(depth):
        body = wrap(body)
    return body


def array_of(count):
    return struct.pack(">BI", 0xDD, count)


def colliding_uuids(count):
    return dict.fromkeys(UUID(int=number * sys.hash_info.modulus) for number in range(count))


@seeded
@given(bodies)
def test_a_body_round_trips(body):
    assert unpack(pack(body)) == body


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4, 8, 15, 16, 31, 32, 255, 256, 65535, 65536])
def test_every_width_of_length_round_trips(size):
    body = ["x" * size, bytes(size), [0] * size, dict.fromkeys(range(size)), msgpack.ExtType(7, bytes(size))]
    assert unpack(pack(body)) == body


def test_the_bytes_are_those_of_the_specification():
    assert pack(UUID(int=1)).hex() == "d802" + "00" * 15 + "01"
    assert pack(datetime(1970, 1, 1, 1, 0, 5, tzinfo=timezone(timedelta(hours=1)))).hex() == "d6ff00000005"
    assert (pack(None), unpack(b""), unpack(b"\xc0")) == (b"", None, None)
    assert unpack(bytearray.fromhex("ca3fc00000")) == 1.5


def test_a_subclass_of_datetime_is_sent_as_its_instant():
    class Moment(datetime):
        pass

    moment = Moment(1960, 1, 2, 3, 4, 5, 6, timezone(timedelta(hours=2)))
    assert unpack(pack(moment)) == moment


def test_string_keys_are_freed_with_their_body():
    # On Python 3.12, a key that msgpack has interned stays for ever.
    payloads = [pack([{f"key {number}": {f"inner {number}": 1}}]) for number in range(5000)]
    before = sys.getallocatedblocks()
    for payload in payloads:
        unpack(payload)
    assert sys.getallocatedblocks() - before < 1000


def test_tuples_come_back_as_lists_and_buffers_as_bytes():
    assert unpack(pack((1, (bytearray(b"a"), memoryview(b"b"))))) == [1, [b"a", b"b"]]


@pytest.mark.parametrize(
    ("body", "error", "text"),
    [
        ({(1, 2): 3}, ValueError, "key is a tuple"),
        ([{"a": {"b": 1, (): 2}}], ValueError, "key is a tuple"),
        (2**64, ValueError, "integer is outside"),
        ({-(2**63) - 1: 1}, ValueError, "integer is outside"),
        (datetime(2020, 1, 1), ValueError, "no time zone"),
        (datetime.min.replace(tzinfo=timezone(timedelta(hours=1))), ValueError, "cannot send"),
        (msgpack.Timestamp(2**62), ValueError, "cannot send"),
        (msgpack.ExtType(2, b"not a UUID"), ValueError, "cannot send"),
        ("\ud800", ValueError, "surrogate"),
        ([{1}], TypeError, "set"),
        (date(2020, 1, 1), TypeError, "date"),
        (colliding_uuids(MAX_COLLISIONS + 1), ValueError, "same hash"),
    ],
    ids=range(12),
)
def test_what_would_not_unpack_fails_at_the_sender(body, error, text):
    with pytest.raises(error, match=text):
        pack(body)
    assert pack([1]) == b"\x91\x01"


def test_a_body_that_contains_itself_fails_at_the_sender():
    body = []
    body.append(body)
    with pytest.raises(ValueError, match="cannot send"):
        pack(body)


@pytest.mark.parametrize("wrap", [lambda inner: [0, inner], lambda inner: {"k": inner, "l": 0}])
def test_both_sides_have_the_same_nesting_limit(wrap):
    assert unpack(pack(nested(MAX_DEPTH, wrap))) == nested(MAX_DEPTH, wrap)
    with pytest.raises(ValueError, match="deeper than 100"):
        pack(nested(MAX_DEPTH + 1, wrap))
    with pytest.raises(ProtocolError, match="deeper than 100"):
        unpack(msgpack.packb(nested(MAX_DEPTH + 1, wrap)))


def test_both_sides_have_the_same_limit_on_objects():
    with pytest.raises(ValueError, match="more than 1,000,000"):
        pack([()] * MAX_OBJECTS)
    with pytest.raises(ProtocolError, match="more than 1,000,000"):
        unpack(array_of(MAX_OBJECTS) + b"\x80" * MAX_OBJECTS)
    assert len(pack([()] * (MAX_OBJECTS - 1))) == MAX_OBJECTS + 4


def test_many_uuid_keys_are_fine_unless_they_collide():
    body = [
        dict.fromkeys(UUID(int=number) for number in range(1000)),
        *[colliding_uuids(MAX_COLLISIONS)] * 20,
    ]
    assert unpack(pack(body)) == body


HOSTILE = {
    "an array that claims 4 billion items": array_of(2**32 - 1),
    "a map that claims 4 billion items": b"\xdf\xff\xff\xff\xff",
    "a string that claims 4 GiB": b"\xdb\xff\xff\xff\xffabc",
    "an extension that claims 4 GiB": b"\xc9\xff\xff\xff\xff\x02",
    "arrays that each claim the whole payload": array_of(2**20) * 90 + b"\xc6\x00\x10\x00\x00" + bytes(2**20),
    "a million opening brackets": b"\x91" * 10**6 + b"\x01",
    "keys that collide": b"\xde\x4e\x20"
    + b"".join(b"\xd8\x02" + (n * sys.hash_info.modulus).to_bytes(16) + b"\xc0" for n in range(20_000)),
    "a list as a key": b"\x81\x90\x01",
    "a map as a key": b"\x81\x80\x01",
    "a second value": b"\x01\x02",
    "the unused byte": b"\x91\xc1",
    "a string that is not UTF-8": b"\xa1\xff",
    "a short UUID": b"\xd4\x02\x00",
    "a reserved extension": b"\xd4\xfe\x00",
    "a timestamp of one byte": b"\xd4\xff\x00",
    "a timestamp past the year 9999": b"\xc7\x0c\xff" + struct.pack(">Iq", 0, 2**62),
    "a timestamp with too many nanoseconds": b"\xc7\x0c\xff" + struct.pack(">Iq", 10**9, 0),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_payload_is_refused_without_a_large_allocation(name):
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            unpack(HOSTILE[name])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100_000


def test_every_truncation_is_refused():
    payload = pack({"a": [1.5, 2**40, "x" * 40, b"y" * 300], UUID(int=1): datetime(1900, 1, 1, tzinfo=UTC)})
    for size in range(1, len(payload)):
        with pytest.raises(ProtocolError, match="cut short"):
            unpack(payload[:size])


def test_threads_do_not_mix_their_bodies():
    # A UUID runs Python code in the middle of packing, which lets another thread in.
    sent = [[number, *[UUID(int=number)] * 20] for number in range(1000)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda body: unpack(pack(body)), sent)) == sent
    finally:
        sys.setswitchinterval(interval)


def test_packing_may_happen_inside_packing():
    class Packs(dict):
        def items(self):
            return [("inner", pack([2]))]

    assert unpack(pack([1, Packs(inner=None)])) == [1, {"inner": b"\x91\x02"}]
