"""What a scheduler with a store keeps between openings: its handlers, its name and the batch being gathered."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from taskreg.common.checks import require_callable
from taskreg.errors import CapacityExceeded
from taskreg.jobs.admission import is_async, name_of
from taskreg.jobs.durable.handle import DurableJob, Waiters
from taskreg.jobs.durable.runner import Runner
from taskreg.jobs.engine import Engine
from taskreg.jobs.pool import Pool
from taskreg.jobs.reports import JobSnapshot
from taskreg.jobs.states import JobState
from taskreg.jobs.stores import Store, open_store
from taskreg.jobs.stores.encoding import checked_name, pack_arguments, write_options
from taskreg.jobs.stores.protocol import Definition, Holder
from taskreg.jobs.terms import Terms, keywords, one_or_many, positional, shortfall

# A batch holds the store's write lock, and other processes' renewals wait for it.
MAX_BATCH = 100_000
_NOTEWORTHY = [state for state in JobState if state not in (JobState.SUCCEEDED, JobState.CANCELLED)]


class _Batch:
    def __init__(self) -> None:
        self.definitions: list[Definition] = []
        # A task that was started inside the block keeps its context, and may outlive it.
        self.is_open = True


class Client:
    def __init__(self, store: Any, owner: str | None, lease: int, clock_skew: int) -> None:
        self._owns_store = not hasattr(store, "exchange")
        self.store: Store = open_store(store) if self._owns_store else store
        self._given_owner = None if owner is None else checked_name(owner, "owner")
        self._lease = lease
        self._clock_skew = clock_skew
        self._handlers: dict[str, Callable[..., object]] = {}
        self._batch: ContextVar[_Batch | None] = ContextVar("taskreg.jobs.batch", default=None)
        self.forked()

    def forked(self) -> None:
        self.owner = self._given_owner or f"{socket.gethostname()}:{os.getpid()}:{os.urandom(3).hex()}"
        self._waiters = Waiters()

    def register(self, pool: Pool, name: object, function: Any) -> Any:
        require_callable(function, "a handler")
        name = checked_name(name_of(function) if name is None else name, "a handler's name")
        known = self._handlers.get(name, function)
        # A test or a reload may define the same handler again.
        if _origin(known) != _origin(function):
            raise ValueError(f"the handler {name!r} is already {name_of(known)}")
        runner = pool.runner
        if runner is not None:
            _refuse_without_loop(name, function, pool.engine.journal.loop)
        self._handlers[name] = function
        if runner is not None:
            runner.ring()
        return function

    def prepare(self, pool: Pool, loop: object) -> Callable[[], Runner]:
        """Fail now for what would stop every claim. Returns what starts the claiming."""
        for name, function in self._handlers.items():
            _refuse_without_loop(name, function, loop)
        self.store.open()
        holder = Holder(self.owner, self._lease, self._clock_skew)
        return partial(Runner, pool.engine, self.store, holder, self._handlers, self._waiters)

    def close(self) -> None:
        if self._owns_store:
            self.store.close()

    def schedule(
        self,
        engine: Engine,
        job_id: object,
        handler: object,
        args: object,
        kwargs: object,
        terms: Terms,
        after: object,
        misfire: object,
        replace: object,
    ) -> DurableJob:
        job = Definition(
            checked_name(job_id, "id"),
            self._name_of(handler) if callable(handler) else checked_name(handler, "handler"),
            pack_arguments(positional(args), keywords(kwargs)),
            write_options(terms, misfire),
            () if after is None else _parent_ids(after),
            bool(replace),
        )
        # A process that only declares jobs need not have their resources.
        if terms.needs and job.handler in self._handlers and (problem := shortfall(terms.needs, engine.ready.limits)):
            raise ValueError(f"job {job.id!r} could never run: {problem}")
        batch = self._batch.get()
        if batch is None or not batch.is_open:
            self.store.declare([job])
        elif len(batch.definitions) < MAX_BATCH:
            batch.definitions.append(job)
        else:
            raise CapacityExceeded(f"a batch holds at most {MAX_BATCH:,} jobs")
        return self.handle(engine, job.id)

    @contextmanager
    def batch(self) -> Iterator[None]:
        outer = self._batch.get()
        batch = _Batch()
        token = self._batch.set(batch)
        try:
            yield
        finally:
            batch.is_open = False
            self._batch.reset(token)
        if outer is not None and outer.is_open:
            outer.definitions += batch.definitions
        elif batch.definitions:
            self.store.declare(batch.definitions)

    def handle(self, engine: Engine, job_id: str) -> DurableJob:
        return DurableJob(job_id, self.store, self._waiters, engine.reactor)

    def snapshot(self, limit: int) -> list[JobSnapshot]:
        return [
            JobSnapshot(
                id=job.id,
                name=job.handler,
                state=job.state,
                priority=job.priority,
                urgency=job.urgency,
                attempts=job.attempts,
                next_run=job.next_run,
                waiting_for=job.waiting_for,
                waiting_on=tuple(job.options.get("needs", ())) if job.state is JobState.QUEUED else (),
                lateness=None,
                last_error=job.last_error,
            )
            for job in self.store.jobs(_NOTEWORTHY, limit=limit)
        ]

    def _name_of(self, handler: object) -> str:
        for name, function in self._handlers.items():
            if function == handler:
                return name
        raise ValueError(f"{name_of(handler)} is not a handler here: only a handler's name is stored, never code")


def _parent_ids(after: object) -> tuple[str, ...]:
    ids = (parent.id if isinstance(parent, DurableJob) else parent for parent in one_or_many(after))
    return tuple(sorted({checked_name(job_id, "a durable job's ID in after") for job_id in ids}))


def _origin(function: object) -> object:
    return getattr(function, "__module__", None), getattr(function, "__qualname__", function)


def _refuse_without_loop(name: str, function: object, loop: object) -> None:
    if loop is None and is_async(function):
        raise TypeError(f"the handler {name!r} is async and needs an event loop: enter the scheduler with `async with`")
