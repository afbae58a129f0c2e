"""The half of `Scheduler` that declares durable jobs. It only writes to the store, and runs nothing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime, tzinfo
from typing import Any, Literal, TypeVar, overload

from taskreg.common.durations import Duration
from taskreg.core.backoff import RetryPolicy
from taskreg.errors import CapacityExceeded
from taskreg.jobs.durable.handle import DurableJob
from taskreg.jobs.durable.handlers import Handler, registered_name
from taskreg.jobs.options import keywords, one_or_many, parse_options, positional, shortfall
from taskreg.jobs.reports import JobSnapshot
from taskreg.jobs.states import JobState
from taskreg.jobs.stores import Store
from taskreg.jobs.stores.encoding import checked_name, pack_arguments, write_options
from taskreg.jobs.stores.protocol import Definition

Function = TypeVar("Function", bound=Callable[..., object])

# A batch holds the store's write lock, and other processes' renewals wait for it.
MAX_BATCH = 100_000
_NOTEWORTHY = [state for state in JobState if state not in (JobState.SUCCEEDED, JobState.CANCELLED)]


class _Batch:
    def __init__(self) -> None:
        self.definitions: list[Definition] = []
        # A task that was started inside the block keeps its context, and may outlive it.
        self.is_open = True


class Declaring(ABC):
    def __init__(self, limits: dict[str, int]) -> None:
        self._limits = limits
        self._handlers: dict[str, Handler] = {}
        self._batch: ContextVar[_Batch | None] = ContextVar("taskreg.jobs.batch", default=None)

    @property
    @abstractmethod
    def store(self) -> Store | None:
        """Where durable jobs are kept. Ask each time: `taskreg.testing.virtual` puts another in its place."""

    @abstractmethod
    def _refuse_if_closed(self) -> None:
        """`SchedulerClosed` after a shutdown, except in a job that is still running."""

    @abstractmethod
    def _add_handler(self, handler: Handler) -> None:
        """Put it in `_handlers`, and start claiming its jobs."""

    @abstractmethod
    def _handle(self, job_id: str) -> DurableJob: ...

    @overload
    def handler(self, name: str | None = None) -> Callable[[Function], Function]: ...

    @overload
    def handler(self, name: Function) -> Function: ...

    def handler(self, name: object = None) -> Any:
        """A decorator: this process runs the durable jobs that name this handler. The default is the function's."""
        self._required_store()

        def register(function: Function) -> Function:
            self._add_handler(Handler(None if callable(name) else name, function, None, None))
            return function

        return register(name) if callable(name) else register

    def schedule_durable(
        self,
        id: str,
        handler: str | Callable[..., object],
        *,
        args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None,
        priority: int = 0,
        deadline: Duration | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        every: Duration | None = None,
        cron: str | None = None,
        tz: str | tzinfo | None = None,
        after: Iterable[str | DurableJob] | str | DurableJob | None = None,
        needs: Mapping[str, int] | None = None,
        retry: RetryPolicy | None = None,
        isolate: bool = False,
        misfire: Literal["once", "skip", "all"] = "once",
        replace: bool = False,
    ) -> DurableJob:
        """Store a job for any process that has its handler. It is committed when this returns, or its `batch()` ends.

        Declaring the same definition again changes nothing; another raises `JobConflict`, unless `replace` is true.
        `misfire` says what becomes of runs that came due while no scheduler was there.
        """
        store = self._required_store()
        self._refuse_if_closed()
        options = parse_options(priority, deadline, delay, at, every, cron, tz, needs, retry, isolate)
        job = Definition(
            checked_name(id, "id"),
            registered_name(self._handlers, handler) if callable(handler) else checked_name(handler, "handler"),
            pack_arguments(positional(args), keywords(kwargs)),
            write_options(options, misfire),
            () if after is None else _parent_ids(after),
            bool(replace),
        )
        # A process that only declares jobs need not have their resources.
        if options.needs and job.handler in self._handlers and (problem := shortfall(options.needs, self._limits)):
            raise ValueError(f"job {job.id!r} could never run: {problem}")
        batch = self._batch.get()
        if batch is None or not batch.is_open:
            store.declare([job])
        elif len(batch.definitions) < MAX_BATCH:
            batch.definitions.append(job)
        else:
            raise CapacityExceeded(f"a batch holds at most {MAX_BATCH:,} jobs")
        return self._handle(job.id)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """The `schedule_durable` calls in this `with` block are committed together as it ends, or not at all."""
        store = self._required_store()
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
            store.declare(batch.definitions)

    def _cancel_stored(self, job_id: str) -> bool:
        return self.store is not None and self._handle(job_id).cancel()

    def _snapshot_stored(self, limit: int) -> list[JobSnapshot]:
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
            for job in self._required_store().jobs(_NOTEWORTHY, limit=limit)
        ]

    def _required_store(self) -> Store:
        store = self.store
        if store is None:
            raise ValueError("durable jobs need a store, such as Scheduler(store='sqlite:///jobs.db')")
        return store


def _parent_ids(after: object) -> tuple[str, ...]:
    ids = (parent.id if isinstance(parent, DurableJob) else parent for parent in one_or_many(after))
    return tuple(sorted({checked_name(job_id, "a durable job's ID in after") for job_id in ids}))
