# Compiled by mypyc.
"""The replay cache, which makes a handler run once per caller, action and transaction.

    running --the handler ends--> answered --its deadline--> gone
                                     `--the caller releases it--> one bit in a block --its deadline--> gone

Nothing leaves early. When the cache is full, it is new requests that are turned away.
"""

from __future__ import annotations

from typing import Any, Final

from taskreg.cluster.counts import HandlerCounts
from taskreg.core.timers import NS_PER_TICK, Entry, TimerHeap

_RECORD_OVERHEAD: Final = 256
_BLOCK_BYTES: Final = 512
_BLOCK_COST: Final = _BLOCK_BYTES + 448
# How long after its deadline a copy of a released request may still turn up.
_BLOCK_GRACE_NS: Final = 60_000_000_000
# Expiry times are rounded up to this many ticks, which keeps the heap's buckets few.
_COARSE: Final = 32
_HIGH_HALVES: Final = [bytes([half]) for half in range(16)]


class Kept(Entry):
    def __init__(self, key: bytes, expires: int) -> None:
        self._earlier = None
        self._later = None
        self.key = key
        self.expires = expires


class Record(Kept):
    """One transaction. Its key is the caller's name, the action and the ID."""

    def __init__(self, key: bytes, expires: int) -> None:
        super().__init__(key, expires)
        # Empty while the handler runs.
        self.answer = b""
        self.run: Any = None


class Block(Kept):
    """A bit for each of the 4,096 released transactions whose keys differ only in their last 12 bits."""

    def __init__(self, key: bytes, expires: int) -> None:
        super().__init__(key, expires)
        self.bits = bytearray(_BLOCK_BYTES)
        self._stem = key[:-1]

    def covers(self, key: bytes) -> bool:
        end = len(self._stem)
        return len(key) == end + 2 and key[end] >> 4 == self.key[end] and key.startswith(self._stem)


class ReplayCache:
    def __init__(self, limit: int, counts: HandlerCounts) -> None:
        self.records: dict[bytes, Record] = {}
        self._blocks: dict[bytes, Block] = {}
        # A caller counts up, so the block last found is usually the next.
        self._recent: Block | None = None
        self._heap = TimerHeap()
        self._limit = limit
        self._counts = counts

    def is_full(self) -> bool:
        return self._counts.replay_bytes >= self._limit

    def begin(self, key: bytes, expires: int) -> Record:
        record = self.records[key] = Record(key, expires)
        self._counts.replay_bytes += _RECORD_OVERHEAD + len(key)
        return record

    def finish(self, record: Record, answer: bytes) -> None:
        record.answer = answer
        record.run = None
        self._counts.replay_bytes += len(answer)
        self._schedule(record)

    def discard(self, record: Record) -> None:
        self._heap.remove(record)
        del self.records[record.key]
        self._counts.replay_bytes -= _RECORD_OVERHEAD + len(record.key) + len(record.answer)

    def release(self, key: bytes) -> None:
        """The caller has its answer: keep only the fact that the handler ran."""
        record = self.records.get(key)
        if record is None or not record.answer:
            return
        self.discard(record)
        expires = record.expires + _BLOCK_GRACE_NS
        block = self._block_of(key)
        if block is None:
            block = Block(_block_key(key), expires)
            self._blocks[block.key] = block
            self._counts.replay_bytes += _BLOCK_COST
            self._schedule(block)
        elif expires > block.expires:
            block.expires = expires
        bit = _bit(key)
        block.bits[bit >> 3] = block.bits[bit >> 3] | 1 << (bit & 7)

    def was_released(self, key: bytes) -> bool:
        block = self._block_of(key)
        if block is None:
            return False
        bit = _bit(key)
        return block.bits[bit >> 3] & 1 << (bit & 7) != 0

    def expire(self, now: int) -> None:
        while True:
            kept = self._heap.pop_due(now // NS_PER_TICK)
            if not isinstance(kept, Kept):
                return
            if kept.expires > now:
                self._schedule(kept)
            elif isinstance(kept, Record):
                self.discard(kept)
            else:
                del self._blocks[kept.key]
                self._recent = None
                self._counts.replay_bytes -= _BLOCK_COST

    def clear(self) -> None:
        self.records = {}
        self._blocks = {}
        self._recent = None
        self._counts.replay_bytes = 0
        for entry in self._heap.entries():
            self._heap.remove(entry)

    def _block_of(self, key: bytes) -> Block | None:
        if self._recent is None or not self._recent.covers(key):
            self._recent = self._blocks.get(_block_key(key))
        return self._recent

    def _schedule(self, kept: Kept) -> None:
        self._heap.add(kept, (kept.expires // (NS_PER_TICK * _COARSE) + 1) * _COARSE)


def _block_key(key: bytes) -> bytes:
    end = len(key) - 2
    return key[:end] + _HIGH_HALVES[key[end] >> 4]


def _bit(key: bytes) -> int:
    end = len(key) - 2
    return (key[end] & 15) << 8 | key[end + 1]
