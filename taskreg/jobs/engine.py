# Compiled by mypyc.
"""Decides when each job changes state, and gives the best due jobs to free workers.

It shares the registry's lock, which makes an alarm and its job's change of state one step. Under the lock no user code
runs and no user object is released: what must happen afterwards is noted, and whoever changed the state calls
`attend()` once it has let go.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Final, final

from taskreg.common.durations import nanoseconds
from taskreg.core.reactor import Reactor
from taskreg.core.timers import Entry
from taskreg.errors import CapacityExceeded, RegistryClosed
from taskreg.jobs.attempt import Attempt, Executor, retry_wait
from taskreg.jobs.errors import JobCancelled, SchedulerClosed, describe
from taskreg.jobs.journal import Journal
from taskreg.jobs.options import UNSET
from taskreg.jobs.ready import NO_DEADLINE, Placeholder, Queueable, ReadyQueue
from taskreg.jobs.record import BLOCKED, CANCELLED, FAILED, RUNNING, SCHEDULED, SUCCEEDED, WAITING, JobHandle, JobRecord
from taskreg.jobs.rules import EXCEEDED
from taskreg.jobs.states import JobState
from taskreg.jobs.timing import Alarm, Timing

SHUT_DOWN: Final = "the scheduler shut down"
LEASE_RAN_OUT: Final = "its lease ran out"
_REGISTRY_CLOSED: Final = "the scheduler's registry closed"


@final
class Engine:
    is_closed: bool = False
    executor: Executor | None = None
    # How many workers are held, by attempts and by placeholders.
    busy: int = 0
    _last_number: int = 0

    def __init__(self, reactor: Reactor, workers: int, max_jobs: int, ready: ReadyQueue, journal: Journal) -> None:
        self.reactor = reactor
        self.workers = workers
        self.ready = ready
        self.journal = journal
        self.jobs: dict[int, JobRecord] = {}
        # Jobs that have ended while their attempts go on.
        self.lingering: dict[int, JobRecord] = {}
        # Called under the lock whenever it comes to rest.
        self.on_rest: list[Callable[[], object]] = []
        self._max_jobs = max_jobs
        self.timing = Timing(reactor, self._on_alarm, self.attend)
        self._dispatcher = Alarm(reactor, self._dispatch_due, None, self.attend)
        self._calls: list[Callable[[], object]] = []
        # Handles whose waiters are yet to be told.
        self._ended: list[Entry] = []
        self._coroutines: list[Attempt] = []

    def submit(self, job: JobRecord, handle: JobHandle[Any], parents: list[JobRecord] | None) -> None:
        reactor = self.reactor
        instant = job.options.first_run(reactor.wall_instant())
        with reactor.lock:
            if self.is_closed:
                raise SchedulerClosed("the scheduler is shut down")
            if reactor.is_closed:
                raise RegistryClosed("the scheduler's registry is closed")
            if len(self.jobs) >= self._max_jobs:
                self.journal.refused += 1
                raise CapacityExceeded(f"{len(self.jobs)} jobs are unfinished, which is max_jobs")
            now = reactor.now_ns()
            number = self.next_number()
            job.admit(number, number, 0, handle)
            self.jobs[number] = job
            if job.is_traced:
                self.journal.tell("submitted", job)
            if parents is None or self._wait_for(job, parents):
                self.timing.plan_first(job, instant, now)
                self._advance(job, now)
                self.dispatch(now)
        self.attend()

    def cancel(self, job: JobRecord) -> bool:
        with self.reactor.lock:
            was_live = self.stop(job, "it was cancelled")
            self.dispatch(self.reactor.now_ns())
        self.attend()
        return was_live

    def finish(
        self, attempt: Attempt, value: object, error: BaseException | None, thread_of: Executor | None = None
    ) -> Attempt | None:
        """An attempt has returned. A thread of the current executor is given its next, if there is one."""
        span = attempt.span
        if span is not None:
            attempt.span = None
            span.end(JobCancelled("it was told to stop") if attempt.is_stopped() else error)
        following = self._report(attempt, value, error, True, thread_of is not None and thread_of is self.executor)
        attempt.let_go()
        self.attend()
        return following

    def job_of(self, attempt: Attempt) -> JobRecord | None:
        """None if the attempt has returned, or is another engine's."""
        job = self.jobs.get(attempt.job_number) or self.lingering.get(attempt.job_number)
        return job if job is not None and job.attempt is attempt else None

    def is_at_rest(self) -> bool:
        """Whether no worker is busy and no event is left to deliver."""
        with self.reactor.lock:
            return not (self.busy or self.journal.has_events)

    def attend(self) -> None:
        """Do what could not be done under the lock."""
        self.attend_quietly()
        try:
            if self._ended:
                with self.reactor.lock:
                    ended, self._ended = self._ended, []
                self.reactor.run_all(ended)
        finally:
            if self.journal.has_events and self.journal.deliver() and self.on_rest:
                with self.reactor.lock:
                    self._check_rest()

    def attend_quietly(self) -> None:
        """The same, but leave the user's callbacks, which may be slow."""
        if self._calls:
            with self.reactor.lock:
                calls, self._calls = self._calls, []
            for call in calls:
                call()
        if self._coroutines:
            with self.reactor.lock:
                coroutines, self._coroutines = self._coroutines, []
            if coroutines and self.executor is not None:
                self.executor.start_on_loop(coroutines)
        self.reactor.attend()

    def owes_callbacks(self) -> bool:
        return bool(self._ended) or (self.journal.has_events and not self.journal.delivering)

    def _time_out(self, attempt: Attempt, label: str) -> None:
        error = TimeoutError(f"attempt {attempt.count} of {label} took over {attempt.options.timeout / 1e9:g} s")
        self._report(attempt, None, error, False, False)
        self.attend_quietly()

    def _report(
        self, attempt: Attempt, value: object, error: BaseException | None, has_returned: bool, keep_one: bool
    ) -> Attempt | None:
        """Take an attempt's outcome, unless it was told to stop first."""
        text: str | None = None
        wait: float | None = None
        if not attempt.is_stopped():
            text = None if error is None else describe(error)
            if attempt.options.retry is not None and not self.is_closed:
                wait = retry_wait(attempt.options.retry, attempt.count, error, self.reactor)
            if attempt.lease is not None:
                value = attempt.lease.pack(value, error)
        with self.reactor.lock:
            job = self.job_of(attempt)
            if job is None:
                return None
            now = self.reactor.now_ns()
            if job.options.deadline != UNSET and not (job.is_over or job.is_run_over):
                self._is_in_time(job, now)
            counts = not attempt.is_stopped()
            if has_returned:
                job.note_return()
                self._free_worker(job)
            if counts:
                self._settle(job, value, error, text, wait, now)
            elif has_returned:
                self._resume(job, now)
            # This thread is about to run callbacks, which may wait for the very job that it would keep.
            return self.dispatch(now, keep_one and not self._ended)

    # The lock is held from here on.

    def next_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def close(self) -> None:
        self.is_closed = True

    def open(self, executor: Executor) -> None:
        self.is_closed = False
        self.executor = executor

    def resize(self, workers: int) -> None:
        self.workers = workers
        self.dispatch(self.reactor.now_ns())

    def adopt(self, job: JobRecord, now: int) -> None:
        """Queue a claimed job, whose number and times are set. `dispatch` must follow."""
        self.jobs[job.number] = job
        self._advance(job, now)

    def drop(self, placeholder: Placeholder) -> None:
        if placeholder.place is not None:
            self.ready.remove(placeholder)
        else:
            self._free_worker(placeholder)

    def stop(self, job: JobRecord, reason: str) -> bool:
        """End it as `CANCELLED`, unless it has ended. `dispatch` must follow."""
        if job.is_over:
            return False
        self._set_outcome(job, None, JobCancelled(f"{job.label()} did not finish: {reason}"), reason)
        self._close(job, CANCELLED)
        return True

    def dispatch(self, now: int, keep_one: bool = False) -> Attempt | None:
        """Start all that there is room for. With `keep_one`, the first attempt for a thread is the caller's to run."""
        kept: Attempt | None = None
        executor = self.executor
        while self.busy < self.workers and self.ready.size and executor is not None:
            job = self.ready.take()
            if job is None:
                break
            self.busy += 1
            if not isinstance(job, JobRecord):
                assert isinstance(job, Placeholder)
                job.on_turn(job, now)
            elif job.options.deadline != UNSET and not self._is_in_time(job, now):
                self._free_worker(job)
            else:
                attempt = job.start(now)
                self.journal.note_start(job)
                if job.options.timeout != UNSET:
                    self.timing.arm(job, now)
                if job.work is not None and job.work.is_async:
                    self._coroutines.append(attempt)
                elif keep_one and kept is None:
                    kept = attempt
                else:
                    executor.start_on_thread(attempt)
        self._check_rest()
        return kept

    def _check_rest(self) -> None:
        if self.on_rest and not self.busy and not self.journal.has_events:
            for watcher in self.on_rest.copy():
                watcher()

    def _free_worker(self, job: Queueable) -> None:
        self.busy -= 1
        self.ready.give_back(job)

    def _on_alarm(self, job: JobRecord, tick: int) -> None:
        now = self.reactor.now_ns()
        if self.reactor.is_closed:
            self.stop(job, _REGISTRY_CLOSED)
            self.dispatch(now)
            return
        self.timing.check_calendar(job, now)
        self._advance(job, now)
        timeout = job.options.timeout
        if job.state is RUNNING and job.attempt is not None and timeout != UNSET and now >= job.started + timeout:
            self._calls.append(partial(self._time_out, job.attempt, job.label()))
        if self.busy < self.workers and self.ready.size:
            # Last in this tick, so that jobs which come due together start in the order of their ranks.
            self._dispatcher.set(tick)
        self._check_rest()

    def _dispatch_due(self, subject: object, tick: int) -> None:
        self.dispatch(self.reactor.now_ns())

    def _wait_for(self, job: JobRecord, parents: list[JobRecord]) -> bool:
        for parent in parents:
            if not parent.is_over:
                job.depend_on(parent)
            elif parent.state is not SUCCEEDED:
                self._block(job, parent)
                return False
        return True

    def _advance(self, job: JobRecord, now: int) -> None:
        """Take a job as far as the time and its dependencies allow."""
        has_deadline = job.options.deadline != UNSET
        is_early = job.state is SCHEDULED and job.ready_at > now
        if has_deadline and not (is_early and job.attempts == 0) and not self._is_in_time(job, now):
            return
        if job.state is WAITING or (job.state is SCHEDULED and not is_early):
            if job.is_held_back():
                job.wait()
            else:
                if self.busy + self.ready.size >= self.workers:
                    self.journal.saturated += 1
                job.queue(now)
                self.ready.add(job, job.due + job.options.deadline if has_deadline else NO_DEADLINE)
        if is_early or has_deadline or job.state is RUNNING:
            if self.reactor.is_closed:
                self.stop(job, _REGISTRY_CLOSED)
            else:
                self.timing.arm(job, now)

    def _is_in_time(self, job: JobRecord, now: int) -> bool:
        """Raise the urgency to where it belongs. At the deadline, fail this run."""
        while job.urgency < EXCEEDED and now >= job.next_urgency_at():
            job.raise_urgency(now)
            self.journal.tell("urgency", job)
            if job.urgency == EXCEEDED:
                self.journal.deadlines_exceeded += 1
                error = job.deadline_error()
                self._set_outcome(job, None, error, describe(error))
                self._conclude(job, FAILED, now)
                return False
        return job.urgency < EXCEEDED

    def _settle(
        self, job: JobRecord, value: object, error: BaseException | None, text: str | None, wait: float | None, now: int
    ) -> None:
        self._set_outcome(job, value, error, text)
        if wait is None or self.is_closed:
            self._conclude(job, SUCCEEDED if error is None else FAILED, now)
        else:
            self.journal.note_retry(job)
            self._withdraw(job)
            job.back_off(now + nanoseconds(wait, "a retry's wait"))
            self._advance(job, now)

    def _resume(self, job: JobRecord, now: int) -> None:
        """An attempt that was told to stop has returned at last."""
        if job.is_over:
            self.reactor.discard(self.lingering.pop(job.number))
            if job.lease is not None:
                job.lease.notify()
        elif job.is_run_over:
            self._recur(job, FAILED, now)
        elif job.state is RUNNING:
            self.stop(job, LEASE_RAN_OUT)
        else:
            self._advance(job, now)

    def _set_outcome(self, job: JobRecord, value: object, error: BaseException | None, text: str | None) -> None:
        if job.failure is not None or job.value is not None:
            self.reactor.discard((job.failure, job.value))
        job.set_outcome(value, error, text)

    def _conclude(self, job: JobRecord, state: JobState, now: int) -> None:
        """One run is over."""
        if state is SUCCEEDED and job.dependants is not None:
            for child in job.meet_dependants():
                if child.state is WAITING and not child.is_run_over:
                    self._advance(child, now)
        if not job.options.recurs:
            self._close(job, state)
            return
        self.journal.note_ending(job, state)
        self._withdraw(job)
        job.end_run()
        if job.attempt is None:
            self._recur(job, state, now)

    def _recur(self, job: JobRecord, state: JobState, now: int) -> None:
        parent = job.lost_parent()
        if self.is_closed:
            self.stop(job, SHUT_DOWN)
        elif parent is None and self.timing.plan_next(job, now):
            job.begin_run()
            self._advance(job, now)
        else:
            if parent is None:
                self._end(job, state)
            else:
                self._block(job, parent)
            self._block_dependants(job)

    def _withdraw(self, job: JobRecord) -> None:
        """Take it off the heap and out of the queue, and tell its attempt to stop."""
        self.timing.forget(job)
        if job.place is not None:
            self.ready.remove(job)
        if job.attempt is not None:
            interrupt = job.attempt.stop()
            if interrupt is not None:
                self._calls.append(interrupt)

    def _close(self, job: JobRecord, state: JobState) -> None:
        # A durable job's ending counts when the store has it.
        if job.lease is None:
            self.journal.note_ending(job, state)
        self._end(job, state)
        if job.dependants is not None:
            self._block_dependants(job)

    def _block(self, job: JobRecord, parent: JobRecord) -> None:
        error = parent.blockage()
        self._set_outcome(job, None, error, str(error))
        self.journal.note_ending(job, BLOCKED)
        self._end(job, BLOCKED)

    def _block_dependants(self, job: JobRecord) -> None:
        ended = [job]
        while ended:
            parent = ended.pop()
            for child in parent.leave_dependants():
                self._block(child, parent)
                ended.append(child)

    def _end(self, job: JobRecord, state: JobState) -> None:
        """The one way that a job ends."""
        self._withdraw(job)
        handle = job.handle
        if job.attempt is not None:
            self.lingering[job.number] = job
        # After a success, the attempt and its caller still hold all that is the user's.
        if state is not SUCCEEDED or job.parents:
            self.reactor.discard((job, job.work, handle, job.parents))
        job.end(state)
        del self.jobs[job.number]
        if job.lease is not None:
            job.lease.notify()
        if handle is not None and handle._finish():
            self._ended.append(handle)
