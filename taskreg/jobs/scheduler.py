"""`Scheduler`: the documented face of the engine, its workers and a store."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import datetime, tzinfo
from functools import partial
from typing import Any, Literal, Self, TypeVar, overload

from taskreg.common.checks import require_callable, whole_number
from taskreg.common.durations import Duration, nanoseconds, positive_nanoseconds, wait_seconds
from taskreg.core.backoff import RetryPolicy
from taskreg.drivers import ThreadDriver
from taskreg.jobs import shutdown, snapshots
from taskreg.jobs.admission import make_job, parents_of
from taskreg.jobs.durable.client import Client
from taskreg.jobs.durable.handle import DurableJob
from taskreg.jobs.engine import Engine
from taskreg.jobs.errors import SchedulerClosed
from taskreg.jobs.job import Job
from taskreg.jobs.pool import Pool
from taskreg.jobs.reports import Execution, JobEvent, JobSnapshot, SchedulerStats
from taskreg.jobs.stores import Store
from taskreg.jobs.terms import amounts, one_of, parse_terms
from taskreg.registry import TaskRegistry

T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[..., object])


class Scheduler:
    """Runs jobs on `workers` threads, best first. Every method is safe from any thread.

    Making one starts nothing and opens nothing. Leaving a `with` or `async with` block shuts it down, and entering
    again reopens it. It claims durable jobs only while it is entered. A forked child finds it empty and not entered.
    """

    def __init__(
        self,
        workers: int = 4,
        *,
        order: Literal["deadline", "priority"] = "deadline",
        max_jobs: int = 65_536,
        resources: Mapping[str, int] | None = None,
        registry: TaskRegistry | None = None,
        on_event: Callable[[JobEvent], object] | None = None,
        store: Store | str | None = None,
        owner: str | None = None,
        lease: Duration = 30,
        clock_skew: Duration = 1,
    ) -> None:
        if on_event is not None:
            require_callable(on_event, "on_event")
        if not isinstance(registry, TaskRegistry | None):
            raise TypeError(f"registry must be a TaskRegistry, not {type(registry).__name__}")
        lease_terms = positive_nanoseconds(lease, "lease") // 1000, nanoseconds(clock_skew, "clock_skew") // 1000
        self._client = None if store is None else Client(store, owner, *lease_terms)
        # A registry of its own keeps job timers going while an event loop is blocked.
        self._registry = TaskRegistry(driver=ThreadDriver()) if registry is None else registry
        self._owns_registry = registry is None
        self._make_engine = partial(
            Engine,
            by_deadline=one_of(order, "order", ("deadline", "priority")) == "deadline",
            max_jobs=whole_number(max_jobs, "max_jobs", 1),
            limits={} if resources is None else amounts(resources, "resources"),
            on_event=on_event,
        )
        self._start_afresh(whole_number(workers, "workers", 1))
        _schedulers.add(self)

    @property
    def workers(self) -> int:
        """How many jobs may run at once. It can be changed at any time."""
        return self._engine.workers

    @workers.setter
    def workers(self, count: int) -> None:
        self._pool.resize(whole_number(count, "workers", 1))

    @property
    def store(self) -> Store | None:
        return None if self._client is None else self._client.store

    @property
    def owner(self) -> str:
        """The name on this process's claims."""
        return self._durable().owner

    @overload
    def submit(
        self,
        function: Callable[..., Coroutine[Any, Any, T]],
        args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        name: str | None = None,
        priority: int = 0,
        deadline: Duration | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        every: Duration | None = None,
        cron: str | None = None,
        tz: str | tzinfo | None = None,
        after: Iterable[Job[Any]] | Job[Any] | None = None,
        needs: Mapping[str, int] | None = None,
        retry: RetryPolicy | None = None,
        isolate: bool = False,
    ) -> Job[T]: ...

    @overload
    def submit(
        self,
        function: Callable[..., T],
        args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        name: str | None = None,
        priority: int = 0,
        deadline: Duration | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        every: Duration | None = None,
        cron: str | None = None,
        tz: str | tzinfo | None = None,
        after: Iterable[Job[Any]] | Job[Any] | None = None,
        needs: Mapping[str, int] | None = None,
        retry: RetryPolicy | None = None,
        isolate: bool = False,
    ) -> Job[T]: ...

    def submit(
        self,
        function: Callable[..., object],
        args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        name: str | None = None,
        priority: int = 0,
        deadline: Duration | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        every: Duration | None = None,
        cron: str | None = None,
        tz: str | tzinfo | None = None,
        after: Iterable[Job[Any]] | Job[Any] | None = None,
        needs: Mapping[str, int] | None = None,
        retry: RetryPolicy | None = None,
        isolate: bool = False,
    ) -> Job[Any]:
        """Run `function(*args, **kwargs)` now, or by `delay`, `at`, `every` or `cron`. The job lives in memory.

        It starts once the jobs in `after` have succeeded, and a worker and all that it `needs` are free. `deadline`
        counts from when it is due, and covers waiting and retries. `isolate` runs it in a process of its own.
        """
        engine = self._engine
        terms = parse_terms(priority, deadline, delay, at, every, cron, tz, needs, retry, isolate)
        job = make_job(engine, function, args, kwargs, name, terms)
        workers = self._pool.workers or self._pool.start()
        if isolate:
            workers.check_isolated(job)
        engine.submit(job, None if after is None else parents_of(engine, after))
        return job

    @overload
    def handler(self, name: str | None = None) -> Callable[[Handler], Handler]: ...

    @overload
    def handler(self, name: Handler) -> Handler: ...

    def handler(self, name: object = None) -> Any:
        """A decorator: this process runs the durable jobs that name this handler. The default is the function's."""
        register = self._durable().register
        return register(self._pool, None, name) if callable(name) else partial(register, self._pool, name)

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
        client = self._durable()
        if self._engine.is_closed and not self._pool.is_in_job():
            raise SchedulerClosed("the scheduler is shut down")
        terms = parse_terms(priority, deadline, delay, at, every, cron, tz, needs, retry, isolate)
        return client.schedule(self._engine, id, handler, args, kwargs, terms, after, misfire, replace)

    def batch(self) -> AbstractContextManager[None]:
        """The `schedule_durable` calls in this `with` block are committed together as it ends, or not at all."""
        return self._durable().batch()

    def cancel(self, id: int | str) -> bool:
        """Cancel a job in memory (an int) or in the store (a str). False if it is unknown or has ended."""
        if isinstance(id, str):
            return self._client is not None and self._client.handle(self._engine, id).cancel()
        job = self._engine.jobs.get(whole_number(id, "id"))
        return job is not None and job.cancel()

    def snapshot(self, stored: int = 1000) -> list[JobSnapshot]:
        """Each unfinished job in memory, then the first `stored` durable ones that are unfinished or have failed."""
        found = snapshots.snapshot(self._engine)
        if self._client is not None and whole_number(stored, "stored"):
            found += self._client.snapshot(stored)
        return found

    def history(self) -> list[Execution]:
        """How the last thousand jobs or runs here ended, oldest first."""
        return self._engine.journal.history()

    def stats(self) -> SchedulerStats:
        """The counts at one instant, for this process. It never asks the store."""
        engine = self._engine
        with engine.reactor.lock:
            running = len(engine.running)
            threads = running if engine.is_closed and self._pool.workers is None else engine.workers
            return engine.journal.stats(threads, len(engine.jobs), len(engine.ready.jobs), running)

    def shutdown(self, timeout: Duration | None = 30, cancel: bool = False) -> bool:
        """Refuse new jobs, cancel those not yet due, and let the rest finish until `timeout`; then stop them.

        With `cancel`, all are told to stop at once. False if anything was left, each as an `abandoned` event.
        """
        self._pool.refuse_to_deadlock()
        return self._shut_down(wait_seconds(timeout, "timeout"), cancel, asyncio._get_running_loop())

    async def shutdown_async(self, timeout: Duration | None = 30, cancel: bool = False) -> bool:
        """`shutdown` for an event loop, which goes on running its `async def` jobs meanwhile."""
        self._pool.refuse_to_deadlock()
        seconds = wait_seconds(timeout, "timeout")
        shutdown.close_admission(self._engine, bool(cancel))
        try:
            return await asyncio.to_thread(self._shut_down, seconds, cancel, None)
        except asyncio.CancelledError:
            shutdown.close_admission(self._engine, True)
            raise

    def __enter__(self) -> Self:
        self._open(asyncio._get_running_loop())
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self.shutdown(cancel=kind is KeyboardInterrupt)

    async def __aenter__(self) -> Self:
        loop = asyncio.get_running_loop()
        if self._client is not None:
            await asyncio.to_thread(self._client.store.open)
        self._open(loop)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        await self.shutdown_async(cancel=kind in (KeyboardInterrupt, asyncio.CancelledError))

    def _open(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._pool.open(loop, None if self._client is None else self._client.prepare(self._pool, loop))

    def _shut_down(self, seconds: float, cancel: object, blocked_loop: object) -> bool:
        is_tidy = self._pool.shut_down(seconds, bool(cancel), blocked_loop)
        if self._client is not None:
            self._client.close()
        return is_tidy

    def _durable(self) -> Client:
        if self._client is None:
            raise ValueError("durable jobs need a store, such as Scheduler(store='sqlite:///jobs.db')")
        return self._client

    def _start_afresh(self, workers: int) -> None:
        self._engine = self._make_engine(self._registry._reactor, workers)
        self._pool = Pool(self._engine, self._registry if self._owns_registry else None)
        if self._owns_registry:
            self._registry.__enter__()
        weakref.finalize(self, self._pool.orphan).atexit = False


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


def _in_child() -> None:
    # The parent's pool stays referenced by its finalizer, so the child finalizes none of the parent's objects.
    for scheduler in list(_schedulers):
        scheduler._start_afresh(scheduler.workers)
        if scheduler._client is not None:
            scheduler._client.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
