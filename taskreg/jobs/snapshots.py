"""A look at the jobs in memory."""

from __future__ import annotations

from taskreg.jobs.calendars import LAST_INSTANT, to_datetime
from taskreg.jobs.engine import Engine
from taskreg.jobs.journal import seconds
from taskreg.jobs.record import QUEUED, SCHEDULED, JobRecord
from taskreg.jobs.reports import JobSnapshot
from taskreg.jobs.states import Urgency

# The lock is also the registry's, so it is let go between batches.
_BATCH = 256


def snapshot(engine: Engine) -> list[JobSnapshot]:
    with engine.reactor.lock:
        jobs = list(engine.jobs.values())
    found: list[JobSnapshot] = []
    for start in range(0, len(jobs), _BATCH):
        with engine.reactor.lock:
            offset = engine.reactor.wall_instant() - engine.reactor.now_ns() // 1000
            found += [_of(job, offset) for job in jobs[start : start + _BATCH] if job.lease is None]
    return found


def _of(job: JobRecord, offset: int) -> JobSnapshot:
    options = job.options
    next_run = None
    if job.state is SCHEDULED:
        is_exact = job.attempts == 0 and (options.cron is not None or job.due_instant == options.at)
        next_run = to_datetime(job.due_instant if is_exact else min(job.ready_at // 1000 + offset, LAST_INSTANT))
    needs = options.needs if job.state is QUEUED else None
    return JobSnapshot(
        id=job.id,
        name=job.name,
        state=job.state,
        priority=options.priority,
        urgency=Urgency(job.urgency),
        attempts=job.attempts,
        next_run=next_run,
        waiting_for=tuple((job.attempts == 0 and job.unmet) or ()),
        waiting_on=tuple(needs or ()),
        lateness=seconds(job.lateness),
        last_error=job.last_error,
    )
