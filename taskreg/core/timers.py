# Compiled by mypyc.
"""The one timer heap: a heap of millisecond ticks, each with a ring of entries in the order scheduled.

An entry is its own ring node, so adding and cancelling are O(1) and allocate nothing. Buckets that cancelling
leaves empty are swept once they outnumber the entries. The caller holds the reactor's lock throughout.
"""

from __future__ import annotations

from heapq import heapify, heappop, heappush
from typing import Any, Final

from mypy_extensions import mypyc_attr

NS_PER_TICK: Final = 1_000_000
NEVER: Final = 1 << 61
_SPARE_BUCKETS: Final = 256
_heappush: Final[Any] = heappush
_heappop: Final[Any] = heappop


@mypyc_attr(weakrefs=True)
class Entry:
    """Something that waits for a tick. `_expire` and `_shut_down` say whether the caller must call `_run`."""

    _earlier: Entry | None = None
    _later: Entry | None = None

    def _expire(self) -> bool:
        """Its tick has come and it is off the heap. The lock is held."""
        raise NotImplementedError

    def _shut_down(self) -> bool:
        """The registry is closing and it is off the heap. The lock is held."""
        return False

    def _run(self) -> None:
        """Run the callbacks that are owed. The lock is not held."""
        raise NotImplementedError


def tick_after(now: int, delay: int) -> int:
    """The first tick that is not early. No delay at all is due in the current tick."""
    if delay == 0:
        return now // NS_PER_TICK
    return (now + delay + (NS_PER_TICK - 1)) // NS_PER_TICK


class TimerHeap:
    def __init__(self) -> None:
        self.size = 0
        self._ticks: list[int] = []
        # A bucket is the head of its ring: a bare Entry that never fires.
        self._buckets: dict[int, Entry] = {}
        # Equal timeouts land in one bucket, so the last one used is usually the next.
        self._recent_tick = -1
        self._recent = Entry()
        # Likewise the bucket that is firing.
        self._front_tick = -1
        self._front = self._recent

    def add(self, entry: Entry, tick: int) -> None:
        if tick != self._recent_tick:
            self._recent = self._bucket(tick)
            self._recent_tick = tick
        head = self._recent
        last = head._earlier
        assert last is not None
        entry._earlier = last
        entry._later = head
        last._later = entry
        head._earlier = entry
        self.size += 1

    def remove(self, entry: Entry) -> bool:
        """Take `entry` off the heap; False if it was not on it."""
        earlier = entry._earlier
        later = entry._later
        if earlier is None or later is None:
            return False
        earlier._later = later
        later._earlier = earlier
        entry._earlier = None
        entry._later = None
        self.size -= 1
        if earlier is later and len(self._ticks) > 2 * self.size + _SPARE_BUCKETS:
            self._sweep()
        return True

    def next_tick(self) -> int:
        ticks = self._ticks
        while ticks:
            tick = ticks[0]
            if tick != self._front_tick:
                self._front = self._buckets[tick]
                self._front_tick = tick
            head = self._front
            if head._later is not head:
                return tick
            _heappop(ticks)
            del self._buckets[tick]
            self._retire(head)
        return NEVER

    def pop_due(self, tick: int) -> Entry | None:
        first = self.next_tick()
        if first > tick:
            return None
        entry = self._front._later
        assert entry is not None
        self.remove(entry)
        return entry

    def entries(self) -> list[Entry]:
        """Everything on the heap, in firing order."""
        found: list[Entry] = []
        for tick in sorted(self._ticks):
            head = self._buckets[tick]
            entry = head._later
            while entry is not head and entry is not None:
                found.append(entry)
                entry = entry._later
        return found

    def _bucket(self, tick: int) -> Entry:
        head = self._buckets.get(tick)
        if head is None:
            head = Entry()
            head._earlier = head
            head._later = head
            self._buckets[tick] = head
            _heappush(self._ticks, tick)
        return head

    def _retire(self, head: Entry) -> None:
        # An empty ring is a cycle of one; break it so that it needs no collector.
        head._earlier = None
        head._later = None
        if head is self._recent:
            self._recent_tick = -1
        if head is self._front:
            self._front_tick = -1

    def _sweep(self) -> None:
        occupied: dict[int, Entry] = {}
        for tick, head in self._buckets.items():
            if head._later is head:
                self._retire(head)
            else:
                occupied[tick] = head
        self._buckets = occupied
        self._ticks = list(occupied)
        heapify(self._ticks)
