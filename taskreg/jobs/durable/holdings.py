# Compiled by mypyc.
"""The claims that this process holds, each as a job in its engine."""

from __future__ import annotations

from contextvars import Context
from typing import Any, Final

from taskreg.jobs.admission import is_async
from taskreg.jobs.context import Lease, Work
from taskreg.jobs.engine import SHUT_DOWN, Engine
from taskreg.jobs.job import CANCELLED, QUEUED, SUCCEEDED, Job
from taskreg.jobs.options import UNSET
from taskreg.jobs.stores.encoding import pack_result, read_options, type_name
from taskreg.jobs.stores.protocol import Action, Claim, Report, Room
from taskreg.jobs.timing import EXCEEDED

# A claim's number is below that of every job in memory: among equals, it has waited longer.
_FIRST_NUMBER: Final = -(2**60)


class Holding:
    def __init__(self, claim: Claim, job: Job[Any], lease: Lease, asked_at: float) -> None:
        self.claim = claim
        self.job = job
        self.lease = lease
        # When the store was last asked for this lease, by `time.monotonic()`.
        self.asked_at = asked_at
        # Whether the store has heard all that counts, so that only the lease is left.
        self.is_spent = False

    def has_news(self) -> bool:
        job = self.job
        return job._is_over and (job._attempt is None or (job._state is not CANCELLED and not self.is_spent))

    def report(self, renew: bool, is_leaving: bool) -> Report:
        job = self.job
        failure = job._failure if job._is_over else None
        if job._is_over and job._state is not CANCELLED and not self.is_spent:
            if job._state is SUCCEEDED:
                return Report(self.claim, Action.SUCCEED, pack_result(job._value))
            is_expired = job._urgency == EXCEEDED
            kinds = tuple([type_name(kind) for kind in type(failure).__mro__])
            return Report(self.claim, Action.EXPIRE if is_expired else Action.FAIL, None, job._last_error, kinds)
        if is_leaving or (job._is_over and job._attempt is None):
            return Report(self.claim, Action.RELEASE)
        return Report(self.claim, Action.RENEW if renew else Action.CHECK)


def hold(engine: Engine, claim: Claim, function: Any, lease: Lease, asked_at: float, bell: Any) -> Holding:
    terms = read_options(claim.options).attempt_terms
    on_loop = not terms.isolate and is_async(function)
    work = Work(function, claim.args, claim.kwargs or None, Context(), engine.journal.loop, on_loop)
    job: Job[Any] = Job(engine, work, claim.handler, terms)
    job.id = claim.id
    job._number = _FIRST_NUMBER + claim.epoch
    job._attempts = claim.attempt - 1
    job._due_wall = claim.scheduled_for
    job._lease = lease
    job._custodian = bell
    job._is_traced = engine.journal.is_listening()
    return Holding(claim, job, lease, asked_at)


def start(engine: Engine, holdings: list[Holding], store_now: int, now: int) -> None:
    """Hand new claims to the engine, on its own clock. The lock is held."""
    for holding in holdings:
        job = holding.job
        if job._terms.deadline != UNSET:
            job._due = now + (holding.claim.deadline_at - store_now) * 1000 - job._terms.deadline
        job._ready_at = min(now, now - (store_now - holding.claim.ready_at) * 1000)
        engine.adopt(job, now)
        if engine.is_closed:
            engine.stop(job, SHUT_DOWN)
    engine.dispatch(now)
    for holding in holdings:
        if holding.job._state is QUEUED and len(engine.running) >= engine.workers:
            engine.stop(holding.job, "a job in memory took its worker")


def room_in(engine: Engine, holdings: list[Holding], handlers: Any, tickets: Any) -> Room:
    """What the engine could start now, with what the called tickets hold. The lock is held."""
    if engine.is_closed:
        return Room()
    free = dict(engine.ready.free)
    workers = engine.workers - len(engine.running) + len(tickets.called)
    for ticket in tickets.called:
        _add(free, ticket, 1)
    takes_suspect = True
    ours: int = len(tickets)
    for holding in holdings:
        takes_suspect = takes_suspect and not (holding.claim.is_suspect and not holding.has_news())
        if holding.job._state is QUEUED:
            ours += 1
            workers -= 1
            _add(free, holding.job, -1)
        elif holding.job._attempt is not None:
            ours += 1
    is_shared = len(engine.running) + len(engine.ready.jobs) > ours
    return Room(handlers, workers, free, engine.ready.limits, engine.by_deadline, is_shared, takes_suspect)


def _add(free: dict[str, int], job: Job[Any], sign: int) -> None:
    for resource, amount in (job._terms.needs or {}).items():
        free[resource] += sign * amount
