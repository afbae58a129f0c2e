# Compiled by mypyc.
"""Moves jobs from state to state, and gives the best due ones to free workers.

Lock order: a scheduler's lifecycle lock, then a store's, then the registry's lock, which is the only one here.
Sharing it makes a timer's firing and its job's change of state one step. Under it no user code runs and no user
object is released: what must happen afterwards is noted, and whoever changed the state calls `attend()`.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Final

from taskreg.common.durations import nanoseconds
from taskreg.core.reactor import Reactor
from taskreg.errors import CapacityExceeded, RegistryClosed
from taskreg.jobs.context import JobContext
from taskreg.jobs.dependencies import blockage, leave_dependants, leave_parents, link
from taskreg.jobs.errors import DeadlineExceeded, JobCancelled, SchedulerClosed, describe
from taskreg.jobs.job import BLOCKED, CANCELLED, FAILED, QUEUED, RUNNING, SCHEDULED, SUCCEEDED, WAITING, Job
from taskreg.jobs.journal import Journal
from taskreg.jobs.options import UNSET
from taskreg.jobs.ready import NO_DEADLINE, ReadyQueue
from taskreg.jobs.rules import rank_of
from taskreg.jobs.states import JobState
from taskreg.jobs.timing import EXCEEDED, Alarm, Timing, next_urgency_at

SHUT_DOWN: Final = "the scheduler shut down"
_REGISTRY_CLOSED: Final = "the scheduler's registry closed"


class Engine:
    is_closed: bool = False
    # Where attempts go to be run: the worker threads' queue, and the function that starts a coroutine.
    handoff: Any = None
    start_coroutine: Any = None
    # The `Tickets` that stand in the queue for stored jobs.
    tickets: Any = None
    # Called once, under the lock, when nothing is left.
    on_idle: Any = None
    _last_number: int = 0

    def __init__(
        self, reactor: Reactor, workers: int, by_deadline: bool, max_jobs: int, limits: dict[str, int], on_event: Any
    ) -> None:
        self.reactor = reactor
        self.workers = workers
        self.by_deadline = by_deadline
        self.jobs: dict[int, Job[Any]] = {}
        # Those that hold a worker, which a job that is over may still do.
        self.running: dict[int, Job[Any]] = {}
        self.ready = ReadyQueue(limits)
        self.journal = Journal(reactor, on_event)
        self._max_jobs = max_jobs
        self._timing = Timing(reactor)
        self._dispatcher = Alarm(reactor, self._dispatch_due, self.attend)
        self._owed: list[Any] = []
        self._garbage: list[object] = []

    def submit(self, job: Job[Any], parents: list[Job[Any]] | None) -> None:
        reactor = self.reactor
        with reactor.lock:
            if self.is_closed:
                raise SchedulerClosed("the scheduler is shut down")
            if reactor.is_closed:
                raise RegistryClosed("the scheduler's registry is closed")
            if len(self.jobs) >= self._max_jobs:
                self.journal.refused += 1
                raise CapacityExceeded(f"{len(self.jobs)} jobs are unfinished, which is max_jobs")
            now = reactor.now_ns()
            self._last_number += 1
            job.id = job._number = self._last_number
            self.jobs[job._number] = job
            if job._is_traced:
                self.journal.tell("submitted", job, None, None)
            if parents is None or self._wait_for(job, parents):
                self._timing.plan_first(job, now)
                self._advance(job, now)
                self._dispatch(now, False)
        self.attend()

    def adopt(self, job: Job[Any], now: int) -> None:
        """Queue a claimed job, whose number and times are set. The lock is held; `dispatch` must follow."""
        self.jobs[job._number] = job
        self._advance(job, now)

    def dispatch(self, now: int) -> None:
        self._dispatch(now, False)

    def cancel(self, job: Job[Any], reason: str) -> bool:
        with self.reactor.lock:
            was_live = self.stop(job, reason)
            self._dispatch(self.reactor.now_ns(), False)
        self.attend()
        return was_live

    def finish(self, run: JobContext, value: object, error: BaseException | None, handoff: object) -> JobContext | None:
        """An attempt has returned. A thread that serves `handoff` is given its next attempt, if there is one."""
        text = None if error is None else describe(error)
        with self.reactor.lock:
            job = run._job
            if job is None:
                return None
            run._job = None
            now = self.reactor.now_ns()
            self._returned(job, run, value, error, text, now)
            following = self._dispatch(now, handoff is self.handoff)
        run._work = None
        run._interrupt = None
        self.attend()
        return following

    def needs_attention(self) -> bool:
        return bool(self._owed or self._garbage) or self.journal.has_events or self.reactor.attention

    def attend(self) -> None:
        """Do what could not be done under the lock."""
        if self._owed or self._garbage or self.reactor.attention:
            self.attend_quietly()
        if self.journal.has_events and self.journal.deliver() and self.on_idle is not None:
            with self.reactor.lock:
                self.check_idle()

    def attend_quietly(self) -> None:
        """The same, but leave the events, whose callbacks may be slow."""
        if self._owed or self._garbage:
            with self.reactor.lock:
                owed, self._owed = self._owed, []
                garbage, self._garbage = self._garbage, []
            for call in owed:
                call()
            garbage.clear()
        if self.reactor.attention:
            self.reactor.attend()

    # The lock is held from here on.

    def on_timer(self, job: Job[Any]) -> None:
        now = self.reactor.now_ns()
        tick = job._tick
        self._timing.check_calendar(job, now)
        self._advance(job, now)
        if len(self.running) < self.workers and self.ready.jobs:
            # Last in this tick, so that jobs which come due together start in the order of their ranks.
            self._dispatcher.set(tick)
        self.check_idle()

    def on_registry_closed(self, job: Job[Any]) -> None:
        self.stop(job, _REGISTRY_CLOSED)
        self._dispatch(self.reactor.now_ns(), False)

    def stop(self, job: Job[Any], reason: str) -> bool:
        if job._is_over:
            return False
        self._set_outcome(job, JobCancelled(f"{job._label()} did not finish: {reason}"), reason)
        self._close(job, CANCELLED)
        return True

    def queue_ticket(self, ticket: Job[Any], deadline: object) -> None:
        self._last_number += 1
        ticket._number = self._last_number
        self.ready.add(ticket, rank_of(self.by_deadline, deadline, ticket._terms.priority, ticket._number))

    def drop_ticket(self, ticket: Job[Any]) -> None:
        if ticket._rank is not None:
            self.ready.remove(ticket)
        else:
            del self.running[ticket._number]
            self._give_back(ticket)

    def check_idle(self) -> None:
        on_idle = self.on_idle
        if on_idle is not None and not self.jobs and not self.running and not self.journal.has_events:
            self.on_idle = None
            on_idle()

    def _wait_for(self, job: Job[Any], parents: list[Job[Any]]) -> bool:
        for parent in parents:
            if not parent._is_over:
                link(parent, job)
            elif parent._state is not SUCCEEDED:
                self._block(job, parent)
                return False
        return True

    def _advance(self, job: Job[Any], now: int) -> None:
        """Take a job as far as the time and its dependencies allow."""
        if job._state is SCHEDULED and job._ready_at > now and job._attempts == 0:
            self._wait(job, now)
        elif job._terms.deadline == UNSET or self._is_in_time(job, now):
            if job._state is WAITING or (job._state is SCHEDULED and job._ready_at <= now):
                if job._parents is None:
                    self._enqueue(job)
                else:
                    job._state = WAITING
            if job._state is SCHEDULED or job._terms.deadline != UNSET:
                self._wait(job, now)

    def _wait(self, job: Job[Any], now: int) -> None:
        if self.reactor.is_closed:
            self.stop(job, _REGISTRY_CLOSED)
        else:
            self._timing.arm(job, now)

    def _enqueue(self, job: Job[Any]) -> None:
        terms = job._terms
        deadline: object = NO_DEADLINE if terms.deadline == UNSET else job._due + terms.deadline
        if len(self.running) + len(self.ready.jobs) >= self.workers:
            self.journal.saturated += 1
        job._state = QUEUED
        self.ready.add(job, rank_of(self.by_deadline, deadline, terms.priority, job._number))

    def _is_in_time(self, job: Job[Any], now: int) -> bool:
        """Raise the urgency to where it belongs. At the deadline, fail this run."""
        while job._urgency < EXCEEDED and now >= next_urgency_at(job):
            job._urgency += 1
            self.journal.tell("urgency", job, None, None)
            if job._urgency == EXCEEDED:
                self.journal.deadlines_exceeded += 1
                error = DeadlineExceeded(f"{job._label()} passed its deadline of {job._terms.deadline / 1e9:g} s")
                if job._attempts > (0 if job._attempt is None else 1):
                    error.__cause__ = job._failure
                self._set_outcome(job, error, describe(error))
                if job._attempt is None:
                    job._started = now
                self._conclude(job, FAILED, now)
                return False
        return job._urgency < EXCEEDED

    def _dispatch_due(self) -> bool:
        self._dispatch(self.reactor.now_ns(), False)
        return self.needs_attention()

    def _dispatch(self, now: int, keep_one: bool) -> JobContext | None:
        kept: JobContext | None = None
        while len(self.running) < self.workers and self.ready.jobs:
            job = self.ready.take()
            if job is None:
                break
            work = job._work
            if work is None:
                self.running[job._number] = job
                self.tickets.call(job, now)
                continue
            if job._terms.deadline != UNSET and not self._is_in_time(job, now):
                self._give_back(job)
                continue
            job._state = RUNNING
            job._attempts += 1
            job._started = now
            job._lateness = max(0, now - job._ready_at)
            run = job._attempt = JobContext(job.id, job._attempts, job._due_wall, job._lease)
            run._job = job
            run._work = work
            self.running[job._number] = job
            self.journal.note_start(job)
            if work.is_async:
                self._owed.append(partial(self.start_coroutine, run, None))
            elif keep_one and kept is None:
                kept = run
            else:
                self.handoff.put(run)
        if self.on_idle is not None:
            self.check_idle()
        return kept

    def _give_back(self, job: Job[Any]) -> None:
        if job._terms.needs is not None:
            self.ready.give_back(job._terms.needs)

    def _returned(
        self, job: Job[Any], run: JobContext, value: object, error: BaseException | None, text: str | None, now: int
    ) -> None:
        if job._terms.deadline != UNSET and not job._is_over:
            self._is_in_time(job, now)
        job._attempt = None
        del self.running[job._number]
        self._give_back(job)
        if job._is_over:
            if job._custodian is not None:
                self._owed.append(job._custodian.ring)
        elif job._urgency == EXCEEDED:
            self._recur(job, FAILED, now)
        elif run._is_stopped:
            self.stop(job, "its lease ran out")
        else:
            retry = job._terms.retry
            if retry is not None and job._attempts == 1:
                retry.note_first_attempt()
            self._set_outcome(job, error, text)
            if error is None:
                job._value = value
                self._conclude(job, SUCCEEDED, now)
            elif (
                retry is not None and not self.is_closed and retry.permits(job._attempts, error) and retry.spend_retry()
            ):
                self.journal.retried += 1
                self.journal.tell("retrying", job, text, None)
                job._state = SCHEDULED
                job._ready_at = now + nanoseconds(retry.delay(job._attempts, self.reactor.driver.chance), "delay")
                self._advance(job, now)
            else:
                self._conclude(job, FAILED, now)

    def _set_outcome(self, job: Job[Any], error: BaseException | None, text: str | None) -> None:
        if job._failure is not None or job._value is not None:
            self._garbage.append((job._failure, job._value))
            job._value = None
        job._failure = error
        if text is not None:
            job._last_error = text

    def _conclude(self, job: Job[Any], state: JobState, now: int) -> None:
        """One run is over."""
        if state is SUCCEEDED and job._dependants is not None:
            for child in leave_dependants(job):
                if child._state is WAITING and child._parents is None:
                    child._ready_at = now
                    self._enqueue(child)
        if not job._terms.recurs:
            self._close(job, state)
            return
        self.journal.note_ending(job, state)
        self._withdraw(job)
        # The next run waits for a thread that has outlived its deadline.
        if job._attempt is None:
            self._recur(job, state, now)

    def _recur(self, job: Job[Any], state: JobState, now: int) -> None:
        if self.is_closed:
            self.stop(job, SHUT_DOWN)
        elif self._timing.plan_next(job, now):
            job._state = SCHEDULED
            job._attempts = 0
            job._urgency = 0
            self._advance(job, now)
        else:
            self._end(job, state)
            self._block_dependants(job)

    def _withdraw(self, job: Job[Any]) -> None:
        """Take it off the heap and out of the queue, and tell its attempt to stop."""
        self._timing.forget(job)
        if job._rank is not None:
            self.ready.remove(job)
        run = job._attempt
        if run is not None:
            run._is_stopped = True
            if run._interrupt is not None:
                self._owed.append(run._interrupt)
                run._interrupt = None

    def _close(self, job: Job[Any], state: JobState) -> None:
        if job._custodian is None:
            self.journal.note_ending(job, state)
        self._end(job, state)
        if job._dependants is not None:
            self._block_dependants(job)

    def _block(self, job: Job[Any], parent: Job[Any]) -> None:
        error = blockage(parent)
        self._set_outcome(job, error, str(error))
        self.journal.note_ending(job, BLOCKED)
        self._end(job, BLOCKED)

    def _block_dependants(self, job: Job[Any]) -> None:
        ended = [job]
        while ended:
            parent = ended.pop()
            for child in leave_dependants(parent):
                self._block(child, parent)
                ended.append(child)

    def _end(self, job: Job[Any], state: JobState) -> None:
        """The one way that a job ends."""
        if job._state is not RUNNING or job._terms.recurs or job._terms.deadline != UNSET or job._attempt is not None:
            self._withdraw(job)
            leave_parents(job)
            self._garbage.append((job, job._work))
        job._work = None
        job._state = state
        job._is_over = True
        del self.jobs[job._number]
        waiters = job._waiters
        if waiters is not None:
            job._waiters = None
            for waiter in waiters:
                self._owed.append(waiter.handle)
        if job._custodian is not None:
            self._owed.append(job._custodian.ring)
