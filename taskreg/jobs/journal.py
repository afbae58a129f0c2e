# Compiled by mypyc.
"""Counts, the execution log, and events. They are noted under the lock, and events are delivered outside it."""

from __future__ import annotations

import logging
from _thread import get_ident
from collections import deque
from contextvars import Context
from datetime import UTC, datetime
from functools import partial
from typing import Any, Final, final

from taskreg.common.histogram import Histogram
from taskreg.core.bridge import keep_alive
from taskreg.core.reactor import Reactor
from taskreg.jobs.options import UNSET
from taskreg.jobs.record import BLOCKED, CANCELLED, FAILED, SUCCEEDED, JobRecord
from taskreg.jobs.reports import Execution, JobEvent, SchedulerStats
from taskreg.jobs.states import JobState, Urgency

MAX_HISTORY: Final = 1000
# Events that wait for a slow `on_event`. Past this, the oldest are dropped and counted.
MAX_EVENTS: Final = 262_144
_LATENESS_BOUNDS: Final = [1_000_000 * ms for ms in (1, 5, 10, 50, 100, 500, 1000, 5000, 30_000, 300_000)]

log: Final = logging.getLogger("taskreg.jobs")
_is_enabled: Final[Any] = log.isEnabledFor
_from_timestamp: Final[Any] = datetime.fromtimestamp
_event: Final[Any] = partial(tuple.__new__, JobEvent)
_URGENCIES: Final = list(Urgency)
_DEBUG: Final = logging.DEBUG
_LEVELS: Final = {
    "submitted": logging.DEBUG,
    "started": logging.DEBUG,
    "succeeded": logging.DEBUG,
    "urgency": logging.INFO,
    "cancelled": logging.INFO,
    "blocked": logging.INFO,
    "released": logging.INFO,
    "failed": logging.ERROR,
    "store_error": logging.ERROR,
}


@final
class Journal:
    saturated: int = 0
    refused: int = 0
    started: int = 0
    retried: int = 0
    succeeded: int = 0
    failed: int = 0
    blocked: int = 0
    cancelled: int = 0
    deadlines_exceeded: int = 0
    store_errors: int = 0
    fenced: int = 0
    _dropped: int = 0
    _lateness_max: int = 0
    # The thread that is delivering events, if one is.
    delivering: int = 0
    # The loop that the scheduler was entered from, which runs its coroutines.
    loop: Any = None

    def __init__(self, reactor: Reactor, on_event: Any) -> None:
        self._reactor = reactor
        self._on_event = on_event
        self._history: deque[Any] = deque(maxlen=MAX_HISTORY)
        self._lateness = Histogram(_LATENESS_BOUNDS)
        self._events: deque[Any] = deque()
        self.has_events = False

    def is_listening(self) -> bool:
        """Whether anybody hears of the routine events. The lock is not held."""
        return self._on_event is not None or bool(_is_enabled(_DEBUG))

    def note_start(self, job: JobRecord) -> None:
        lateness = job.lateness
        self.started += 1
        self._lateness.add(lateness)
        if lateness > self._lateness_max:
            self._lateness_max = lateness
        if job.is_traced:
            self.tell("started", job)

    def note_retry(self, job: JobRecord) -> None:
        self.retried += 1
        self.tell("retrying", job, job.last_error, job.failure)

    def note_ending(self, job: JobRecord, state: JobState) -> None:
        """A job, or one run of it, is over."""
        error = None if state is SUCCEEDED else job.last_error
        self.log_ending(job.id, job.name, state, job.attempts, job.lateness, error)
        if state is not SUCCEEDED or job.is_traced:
            self.tell(str(state), job, error, job.failure if state is FAILED else None)

    def log_ending(
        self, job_id: object, name: str, state: JobState, attempts: int, lateness: int, error: str | None
    ) -> None:
        if state is SUCCEEDED:
            self.succeeded += 1
        elif state is FAILED:
            self.failed += 1
        elif state is BLOCKED:
            self.blocked += 1
        elif state is CANCELLED:
            self.cancelled += 1
        self._history.append((job_id, name, state, attempts, lateness, error))

    def note_store(self, kind: str, failures: int, error: str | None) -> None:
        """An outage is one event, and then one at each doubling of the failures. The lock is not held."""
        with self._reactor.lock:
            if failures:
                self.store_errors += 1
            if failures.bit_count() <= 1:
                self.post(kind, (None, "", failures, 0, UNSET, error), None)

    def tell(self, kind: str, job: JobRecord, error: str | None = None, cause: BaseException | None = None) -> None:
        self.post(kind, (job.id, job.name, job.attempts, job.urgency, job.lateness, error), cause)

    def post(self, kind: str, details: Any, cause: BaseException | None) -> None:
        """Queue an event. `details` is its job's ID, name, attempts, urgency, lateness and error."""
        if len(self._events) == MAX_EVENTS:
            self._reactor.discard(self._events.popleft())
            self._dropped += 1
        # The wall clock is read later: interpreted code may lose the GIL here, and threads would queue for the lock.
        self._events.append((kind, self._reactor.now_ns(), details, cause))
        self.has_events = True

    def deliver(self) -> bool:
        """Hand out the queued events, in order and one at a time. False if another call is doing so."""
        with self._reactor.lock:
            if self.delivering:
                return False
            self.delivering = get_ident()
        try:
            # This may be a job's thread or task, whose context is none of the callback's business.
            Context().run(self._deliver_all)
        except BaseException:
            self.delivering = 0
            raise
        return True

    def _deliver_all(self) -> None:
        while self._deliver_one():
            pass

    def _deliver_one(self) -> bool:
        reactor = self._reactor
        with reactor.lock:
            if not self._events:
                self.has_events = False
                self.delivering = 0
                return False
            kind, posted, details, cause = self._events.popleft()
        level = _LEVELS.get(kind, logging.WARNING)
        is_logged = _is_enabled(level)
        if not is_logged and self._on_event is None:
            return True
        job_id, name, attempts, urgency, lateness, error = details
        moment = _from_timestamp(reactor.driver.wall_time() - (reactor.now_ns() - posted) / 1e9, UTC)
        event: Any = _event((kind, moment, job_id, name, attempts, _URGENCIES[urgency], seconds(lateness), error))
        if is_logged:
            traced = cause if cause is not None and cause.__traceback__ is not None else None
            log.log(level, "%s", event, exc_info=traced, extra={"job_event": event})
        if self._on_event is not None:
            try:
                result = self._on_event(event)
                if result is not None:
                    keep_alive(reactor, result, self.loop, Context(), 0)
            except (Exception, SystemExit):
                log.exception("on_event raised at: %s", event)
        return True

    def history(self) -> list[Execution]:
        with self._reactor.lock:
            lines = list(self._history)
        return [Execution(line[0], line[1], line[2], line[3], seconds(line[4]), line[5]) for line in lines]

    def stats(
        self, threads: int, jobs: int, queued: int, running: int, backlog: int | None, oldest_due_age: float | None
    ) -> SchedulerStats:
        return SchedulerStats(
            worker_thread_count=threads,
            job_count=jobs,
            queued_task_count=queued,
            running_task_count=running,
            queue_saturation_count=self.saturated + self.refused,
            refused=self.refused,
            started=self.started,
            retried=self.retried,
            succeeded=self.succeeded,
            failed=self.failed,
            blocked=self.blocked,
            cancelled=self.cancelled,
            deadlines_exceeded=self.deadlines_exceeded,
            store_errors=self.store_errors,
            fenced=self.fenced,
            events_dropped=self._dropped,
            lateness_total=self._lateness.total(),
            lateness_max=self._lateness_max / 1e9,
            lateness_buckets=self._lateness.buckets(),
            backlog=backlog,
            oldest_due_age=oldest_due_age,
        )


def seconds(lateness: int) -> float | None:
    return None if lateness == UNSET else lateness / 1e9
