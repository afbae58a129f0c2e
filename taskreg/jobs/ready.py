# Compiled by mypyc.
"""The due jobs, in order, and the resources that they wait for. The caller holds the lock.

A job stands in the main line until it is the best there and finds a resource short. Then it moves to that
resource's line. The head of each such line reserves all that it needs against every job of a worse rank, so
small requests cannot starve it. Nothing is taken until all can be, so nothing deadlocks.

A rank is a tuple that ends in the job's number. Ranks of jobs that left are skipped, and swept when they are many.
"""

from __future__ import annotations

from collections import deque
from heapq import heapify, heappop, heappush
from typing import TYPE_CHECKING, Any, Final

if TYPE_CHECKING:
    from taskreg.jobs.job import Job

# How often better jobs may take resources that a waiting job is short of, before it goes first.
MAX_OVERTAKES: Final = 16
_FIRST: Final = float("-inf")
NO_DEADLINE: Final[Any] = float("inf")
_SPARE_RANKS: Final = 64
_MAIN: Final = ""


class ReadyQueue:
    def __init__(self, limits: dict[str, int]) -> None:
        self.limits = limits
        self.free = dict(limits)
        self.jobs: dict[int, Job[Any]] = {}
        # The main line has two parts: ranks that arrived in order need no heap.
        self._in_order: deque[Any] = deque()
        self._heap: list[Any] = []
        self._lines: dict[str, list[Any]] = {}
        self._stale = 0

    def add(self, job: Job[Any], rank: Any) -> None:
        job._rank = rank
        job._overtaken = 0
        self.jobs[job._number] = job
        in_order = self._in_order
        if not in_order or rank > in_order[-1]:
            in_order.append(rank)
        else:
            heappush(self._heap, rank)

    def remove(self, job: Job[Any]) -> None:
        del self.jobs[job._number]
        job._rank = None
        self._stale += 1
        if self._stale > len(self.jobs) + _SPARE_RANKS:
            self._sweep()

    def take(self) -> Job[Any] | None:
        """The best job that can start, with its resources taken."""
        if not self._lines:
            rank = self.best()
            if rank is None:
                return None
            job = self.jobs[rank[2]]
            needs = job._terms.needs
            if needs is None or not self._short_of(needs, None, _MAIN):
                self._pop_main(rank)
                return self._start(job)
        return self._take_contended()

    def give_back(self, needs: dict[str, int]) -> None:
        for resource, amount in needs.items():
            self.free[resource] += amount

    def best(self) -> Any:
        """The best rank in the main line, or None."""
        in_order = self._in_order
        heap = self._heap
        while True:
            if heap and not (in_order and in_order[0] < heap[0]):
                rank = heap[0]
            elif in_order:
                rank = in_order[0]
            else:
                return None
            if self._is_current(rank):
                return rank
            self._pop_main(rank)

    def _is_current(self, rank: Any) -> bool:
        job = self.jobs.get(rank[2])
        return job is not None and job._rank is rank

    def _pop_main(self, rank: Any) -> None:
        if self._heap and self._heap[0] is rank:
            heappop(self._heap)
        else:
            self._in_order.popleft()

    def _start(self, job: Job[Any]) -> Job[Any]:
        del self.jobs[job._number]
        job._rank = None
        needs = job._terms.needs
        if needs is not None:
            for resource, amount in needs.items():
                self.free[resource] -= amount
        return job

    def _head(self, name: str) -> Any:
        if name == _MAIN:
            return self.best()
        line = self._lines.get(name)
        while line:
            if self._is_current(line[0]):
                return line[0]
            heappop(line)
        self._lines.pop(name, None)
        return None

    def _short_of(self, needs: dict[str, int], reserved: dict[str, int] | None, preferred: str) -> str:
        short = _MAIN
        for resource, amount in needs.items():
            spare = self.free[resource] - (0 if reserved is None else reserved.get(resource, 0))
            if amount > spare and (not short or resource == preferred):
                short = resource
        return short

    def _take_contended(self) -> Job[Any] | None:
        heads: list[Any] = []
        for name in [_MAIN, *self._lines]:
            self._consider(heads, name)
        reserved: dict[str, int] = {}
        while heads:
            rank, name = heappop(heads)
            if self._head(name) is not rank:
                continue
            job = self.jobs[rank[2]]
            needs = job._terms.needs or {}
            short = self._short_of(needs, reserved, name)
            if not short or short != name:
                if name == _MAIN:
                    self._pop_main(rank)
                else:
                    heappop(self._lines[name])
                if not short:
                    self._note_overtaking(heads, needs)
                    return self._start(job)
                heappush(self._lines.setdefault(short, []), rank)
                self._consider(heads, name)
            if self._head(short) is rank:
                for resource, amount in needs.items():
                    reserved[resource] = reserved.get(resource, 0) + amount
        return None

    def _consider(self, heads: list[Any], name: str) -> None:
        rank = self._head(name)
        if rank is not None:
            heappush(heads, (rank, name))

    def _note_overtaking(self, heads: list[Any], taken: dict[str, int]) -> None:
        for rank, name in heads:
            job = self.jobs.get(rank[2])
            if name == _MAIN or job is None or job._rank is not rank:
                continue
            needs = job._terms.needs or {}
            # One that would have fitted lost to a better rank, not through its size.
            if not needs.keys().isdisjoint(taken) and self._short_of(needs, None, name):
                job._overtaken += 1
                if job._overtaken == MAX_OVERTAKES:
                    job._rank = (_FIRST, _FIRST, job._number)
                    heappush(self._lines[name], job._rank)
                    self._stale += 1

    def _sweep(self) -> None:
        self._stale = 0
        self._in_order = deque([rank for rank in self._in_order if self._is_current(rank)])
        for line in [self._heap, *self._lines.values()]:
            line[:] = [rank for rank in line if self._is_current(rank)]
            heapify(line)
