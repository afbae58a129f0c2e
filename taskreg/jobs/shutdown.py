"""The three phases of a shutdown, as the engine sees them."""

from __future__ import annotations

import time
from typing import Any

from taskreg.common.text import plain
from taskreg.core.events import ThreadWaiter
from taskreg.jobs.context import JobContext
from taskreg.jobs.engine import SHUT_DOWN, Engine
from taskreg.jobs.job import QUEUED, SCHEDULED, Job

# How long a cancelled coroutine or a killed process is given to be gone.
GRACE_SECONDS = 1.0


def close_admission(engine: Engine, cancel: bool) -> None:
    """Phase one. A claim that has not started goes back to the store, where another process may take it."""
    with engine.reactor.lock:
        engine.is_closed = True
        if engine.tickets is not None:
            engine.tickets.clear()
        jobs = list(engine.jobs.values())
        # Dependants first, so that they are cancelled in their own right and not blocked.
        for job in reversed(jobs):
            if cancel or job._state is SCHEDULED or (job._state is QUEUED and job._custodian is not None):
                engine.stop(job, SHUT_DOWN)
        engine.dispatch(engine.reactor.now_ns())
    engine.attend()


def wait_until_idle(engine: Engine, seconds: float) -> bool:
    """Phase two."""
    waiter = ThreadWaiter()
    with engine.reactor.lock:
        engine.on_idle = waiter.handle
        engine.check_idle()
    try:
        return waiter.wait(seconds)
    finally:
        engine.on_idle = None


def abandon(engine: Engine, loop: Any = None) -> bool:
    """Phase three: stop and report all that is left, or only what needs `loop`. True if there was nothing."""
    with engine.reactor.lock:
        left = [job for job in (engine.jobs | engine.running).values() if loop is None or _needs(job, loop)]
        attempts = [job._attempt for job in left if job._attempt is not None]
        for job in reversed(left):
            was = "running" if job._attempt is not None else job._state
            engine.journal.tell("abandoned", job, plain(f"it was still {was} when {SHUT_DOWN}"), None)
            engine.stop(job, SHUT_DOWN)
        engine.dispatch(engine.reactor.now_ns())
        is_killing = any(_can_be_stopped(run) for run in attempts)
    engine.attend()
    if loop is not None:
        # The loop is blocked by the caller, so these will not move again until the shutdown is over.
        for run in attempts:
            engine.finish(run, None, None, None)
    elif is_killing:
        wait_until_idle(engine, GRACE_SECONDS)
    return not left


def seconds_left(end: float) -> float:
    return max(0.0, end - time.monotonic())


def _needs(job: Job[Any], loop: Any) -> bool:
    work = job._work if job._attempt is None else job._attempt._work
    return work is not None and work.is_async and work.loop is loop


def _can_be_stopped(run: JobContext) -> bool:
    job, work = run._job, run._work
    return job is not None and work is not None and (work.is_async or job._terms.isolate)
