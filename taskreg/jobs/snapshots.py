"""A look at the jobs in memory."""

from __future__ import annotations

from typing import Any

from taskreg.jobs.calendars import LAST_INSTANT, to_datetime
from taskreg.jobs.engine import Engine
from taskreg.jobs.job import QUEUED, SCHEDULED, Job
from taskreg.jobs.journal import seconds
from taskreg.jobs.reports import JobSnapshot

# The lock is also the registry's, so it is let go between batches.
_BATCH = 256


def snapshot(engine: Engine) -> list[JobSnapshot]:
    with engine.reactor.lock:
        jobs = list(engine.jobs.values())
    found: list[JobSnapshot] = []
    for start in range(0, len(jobs), _BATCH):
        with engine.reactor.lock:
            offset = engine.reactor.wall_instant() - engine.reactor.now_ns() // 1000
            found += [_of(job, offset) for job in jobs[start : start + _BATCH] if job._custodian is None]
    return found


def _of(job: Job[Any], offset: int) -> JobSnapshot:
    terms = job._terms
    next_run = None
    if job._state is SCHEDULED:
        is_exact = job._attempts == 0 and (terms.cron is not None or job._due_wall == terms.at)
        next_run = to_datetime(job._due_wall if is_exact else min(job._ready_at // 1000 + offset, LAST_INSTANT))
    needs = terms.needs if job._state is QUEUED else None
    return JobSnapshot(
        id=job.id,
        name=job.name,
        state=job._state,
        priority=terms.priority,
        urgency=job.urgency,
        attempts=job._attempts,
        next_run=next_run,
        waiting_for=tuple(job._parents or ()),
        waiting_on=tuple(needs or ()),
        lateness=seconds(job._lateness),
        last_error=job._last_error,
    )
