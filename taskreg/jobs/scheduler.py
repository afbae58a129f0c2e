"""`Scheduler`: the documented face of the engine, its workers and a store."""

from __future__ import annotations

import asyncio
import os
import socket
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping
from datetime import datetime, tzinfo
from functools import partial
from typing import Any, Literal, Self, TypeVar, overload

from taskreg.common.checks import require_callable, whole_number
from taskreg.common.durations import Duration, nanoseconds, positive_nanoseconds, wait_seconds
from taskreg.core.backoff import RetryPolicy
from taskreg.drivers import ThreadDriver
from taskreg.jobs import shutdown, snapshots
from taskreg.jobs.admission import make_job, parents_of
from taskreg.jobs.durable.declaring import Declaring
from taskreg.jobs.durable.handle import DurableJob, Waiters
from taskreg.jobs.durable.handlers import Handler
from taskreg.jobs.durable.runner import Runner
from taskreg.jobs.engine import Engine
from taskreg.jobs.errors import SchedulerClosed
from taskreg.jobs.job import Job
from taskreg.jobs.options import amounts, one_of, parse_options
from taskreg.jobs.pool import Pool
from taskreg.jobs.reports import Execution, JobEvent, JobSnapshot, SchedulerStats
from taskreg.jobs.stores import Store, open_store
from taskreg.jobs.stores.encoding import checked_name
from taskreg.jobs.stores.protocol import Holder
from taskreg.registry import TaskRegistry

T = TypeVar("T")


class Scheduler(Declaring):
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
        super().__init__({} if resources is None else amounts(resources, "resources"))
        self._lease = positive_nanoseconds(lease, "lease") // 1000, nanoseconds(clock_skew, "clock_skew") // 1000
        self._owns_store = store is not None and not hasattr(store, "exchange")
        self._store: Any = open_store(store) if self._owns_store else store  # type: ignore[arg-type]
        self._given_owner = None if owner is None else checked_name(owner, "owner")
        # A registry of its own keeps job timers going while an event loop is blocked.
        self._registry = TaskRegistry(driver=ThreadDriver()) if registry is None else registry
        self._owns_registry = registry is None
        self._make_engine = partial(
            Engine,
            by_deadline=one_of(order, "order", ("deadline", "priority")) == "deadline",
            max_jobs=whole_number(max_jobs, "max_jobs", 1),
            limits=self._limits,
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
        return self._store  # type: ignore[no-any-return]

    @property
    def registry(self) -> TaskRegistry:
        """The registry that keeps the time for its jobs."""
        return self._registry

    @property
    def owner(self) -> str:
        """The name on this process's claims."""
        self._required_store()
        return self._owner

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
        terms = parse_options(priority, deadline, delay, at, every, cron, tz, needs, retry, isolate)
        job = make_job(engine, function, args, kwargs, name, terms)
        workers = self._pool.workers or self._pool.start()
        if isolate:
            workers.check_isolated(job)
        engine.submit(job, None if after is None else parents_of(engine, after))
        return job

    def cancel(self, id: int | str) -> bool:
        """Cancel a job in memory (an int) or in the store (a str). False if it is unknown or has ended."""
        if isinstance(id, str):
            return self._cancel_stored(id)
        job = self._engine.jobs.get(whole_number(id, "id"))
        return job is not None and job.cancel()

    def snapshot(self, stored: int = 1000) -> list[JobSnapshot]:
        """Each unfinished job in memory, then the first `stored` durable ones that are unfinished or have failed."""
        found = snapshots.snapshot(self._engine)
        if self._store is not None and whole_number(stored, "stored"):
            found += self._snapshot_stored(stored)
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
        if self._store is not None:
            await asyncio.to_thread(self._store.open)
        self._open(loop)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        await self.shutdown_async(cancel=kind in (KeyboardInterrupt, asyncio.CancelledError))

    def _open(self, loop: asyncio.AbstractEventLoop | None) -> None:
        start = None
        if self._store is not None:
            for handler in self._handlers.values():
                handler.refuse_without_loop(loop)
            self._store.open()
            holder = Holder(self._owner, *self._lease)
            start = partial(Runner, self._engine, self._store, holder, self._handlers, self._waiters)
        self._pool.open(loop, start)

    def _shut_down(self, seconds: float, cancel: object, blocked_loop: object) -> bool:
        is_tidy = self._pool.shut_down(seconds, bool(cancel), blocked_loop)
        if self._owns_store:
            self._store.close()
        return is_tidy

    def _refuse_if_closed(self) -> None:
        if self._engine.is_closed and not self._pool.is_in_job():
            raise SchedulerClosed("the scheduler is shut down")

    def _add_handler(self, handler: Handler) -> None:
        handler.refuse_to_replace(self._handlers.get(handler.name, handler))
        runner = self._pool.runner
        if runner is not None:
            handler.refuse_without_loop(self._engine.journal.loop)
        self._handlers[handler.name] = handler
        if runner is not None:
            runner.ring()

    def _handle(self, job_id: str) -> DurableJob:
        return DurableJob(job_id, self._store, self._waiters, self._engine.reactor)

    def _start_afresh(self, workers: int) -> None:
        self._owner = self._given_owner or f"{socket.gethostname()}:{os.getpid()}:{os.urandom(3).hex()}"
        self._waiters = Waiters()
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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
