# Compiled by mypyc.
"""Chooses the best queued jobs that a process has room for, at a cost that does not depend on how many are stored.

One statement hops through the index from lane to lane, and gives each lane's best job. Only lanes that can run
here, and only the best of those, are then read. A lane that is short of a resource reserves it against the rest.
"""

from __future__ import annotations

from heapq import heapify, heappop, heappush
from typing import Any, Final

from taskreg.jobs.options import shortfall
from taskreg.jobs.rules import rank_of
from taskreg.jobs.stores.encoding import read_lane, unpack_arguments
from taskreg.jobs.stores.protocol import Change, Claim, Contender, Holder, Reply, Room
from taskreg.jobs.stores.row import COLUMNS, FAILED, Row
from taskreg.jobs.stores.schema import NEVER
from taskreg.jobs.stores.transaction import Transaction

_QUEUED: Final = "FROM taskreg_jobs WHERE state = 'queued'"
_BY_PRIORITY: Final = "ORDER BY priority DESC, deadline_at, seq"
_BY_DEADLINE: Final = f"AND deadline_at < {NEVER} ORDER BY deadline_at, priority DESC, seq"


def _heads(best: str) -> str:
    return (
        f"WITH RECURSIVE lanes (name) AS (SELECT (SELECT lane {_QUEUED} ORDER BY lane LIMIT 1) UNION ALL "
        f"SELECT (SELECT lane {_QUEUED} AND lane > name ORDER BY lane LIMIT 1) FROM lanes WHERE name IS NOT NULL) "
        "SELECT head.lane, head.deadline_at, head.priority, head.seq, head.id "
        f"FROM lanes CROSS JOIN taskreg_jobs AS head WHERE name IS NOT NULL AND head.seq = {best}"
    )


def _best(order: str) -> str:
    return f"(SELECT seq {_QUEUED} AND lane = name {order} LIMIT 1)"


def _front(order: str) -> str:
    return f"SELECT {COLUMNS}, arguments {_QUEUED} AND lane = ? {order} LIMIT ? " + "{skip}"


_HEADS_BY_PRIORITY: Final = _heads(_best(_BY_PRIORITY))
_HEADS_BY_DEADLINE: Final = _heads(f"coalesce({_best(_BY_DEADLINE)}, {_best(_BY_PRIORITY)})")
_FRONT_BY_PRIORITY: Final = _front(_BY_PRIORITY)
_FRONT_BY_DEADLINE: Final = _front(_BY_DEADLINE)


class _Lane:
    def __init__(self, name: str, needs: dict[str, int], is_suspect: bool, deadline_at: int, priority: int) -> None:
        self.name = name
        self.needs = needs
        self.is_suspect = is_suspect
        # Those of its best job.
        self.deadline_at = deadline_at
        self.priority = priority
        # Its best rows, last first, once they have been read.
        self.rows: list[Row] | None = None

    def read(self, transaction: Transaction, by_deadline: bool, count: int) -> list[Row]:
        rows: list[Row] = []
        if by_deadline and self.deadline_at != NEVER:
            rows = transaction.select(_FRONT_BY_DEADLINE, (self.name, count))
        if len(rows) < count:
            rows += [row for row in transaction.select(_FRONT_BY_PRIORITY, (self.name, count)) if row not in rows]
        rows.reverse()
        self.rows = rows
        return rows


def claim(transaction: Transaction, holder: Holder, room: Room, reply: Reply) -> bool:
    """Add claims to `reply`. True if it is worth asking again soon, though nothing else may say so."""
    workers = room.workers
    if workers <= 0:
        return False
    lanes = _runnable_lanes(transaction, room, reply.stranded)
    free = dict(room.free)
    takes_suspect = room.takes_suspect
    chosen: list[Row] = []
    again = False
    while lanes and workers:
        lane: _Lane = heappop(lanes)[2]
        if lane.is_suspect and not takes_suspect:
            continue
        if shortfall(lane.needs, free) is not None:
            _take(free, lane.needs)
            continue
        rows = lane.rows
        if rows is None:
            rows = lane.read(transaction, room.by_deadline, workers)
            # Another transaction has locked them, and may leave some.
            again = again or not rows
        else:
            chosen.append(rows.pop())
            _take(free, lane.needs)
            workers -= 1
            takes_suspect = takes_suspect and not lane.is_suspect
        if rows:
            row = rows[-1]
            heappush(lanes, (rank_of(room.by_deadline, row.deadline_at, row.priority, row.seq), lane.name, lane))
    if chosen:
        _grant(transaction, holder, chosen, reply)
    return again or len(reply.claims) < len(chosen)


def contenders(transaction: Transaction, room: Room, reply: Reply) -> list[Contender]:
    takes_suspect = room.takes_suspect and not any(each.is_suspect for each in reply.claims)
    best: dict[object, Contender] = {}
    for _, _, lane in sorted(_runnable_lanes(transaction, room, [])):
        if takes_suspect or not lane.is_suspect:
            needs = tuple(lane.needs.items())
            best.setdefault(needs, Contender(lane.deadline_at, lane.priority, needs))
    return list(best.values())


def _take(free: dict[str, int], needs: dict[str, int]) -> None:
    for resource, amount in needs.items():
        free[resource] = free.get(resource, 0) - amount


def _runnable_lanes(transaction: Transaction, room: Room, stranded: list[Change]) -> list[Any]:
    lanes: list[Any] = []
    for name, deadline_at, priority, seq, job_id in transaction.read(
        _HEADS_BY_DEADLINE if room.by_deadline else _HEADS_BY_PRIORITY
    ):
        handler, needs, is_suspect = read_lane(name)
        problem = shortfall(needs, dict(room.limits)) if needs else None
        if handler not in room.handlers:
            stranded.append(Change("unknown_handler", job_id, handler, 0, f"no handler is named {handler!r}", 0))
        elif problem is not None:
            stranded.append(Change("unmet_needs", job_id, handler, 0, problem, 0))
        else:
            lane = _Lane(name, needs, is_suspect, deadline_at, priority)
            lanes.append((rank_of(room.by_deadline, deadline_at, priority, seq), name, lane))
    heapify(lanes)
    return lanes


def _grant(transaction: Transaction, holder: Holder, rows: list[Row], reply: Reply) -> None:
    now = transaction.now
    for row, epoch in zip(rows, transaction.connection.take_epochs(len(rows)), strict=True):
        problem = row.options.problem
        try:
            args, kwargs = unpack_arguments(row.extra[0])
        except ValueError as error:
            problem = f"its arguments: {error}"
        if problem is not None:
            row.note_error(f"the stored job is unreadable: {problem}", now)
            transaction.note(FAILED, row, 0)
            transaction.end(row, FAILED)
            continue
        row.claim(epoch, holder.owner, now)
        row.renew(now + holder.lease, holder.clock_skew)
        transaction.save(row)
        is_suspect = read_lane(row.lane)[2]
        reply.claims.append(
            Claim(
                row.id, epoch, row.handler, args, kwargs, row.options_text, row.attempts, row.scheduled_for,
                row.next_run, row.deadline_at, is_suspect,
            )
        )  # fmt: skip
