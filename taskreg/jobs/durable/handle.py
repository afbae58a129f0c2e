"""A handle on a stored job. It holds nothing but the ID, so each look asks the store."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from taskreg.common.durations import Duration, wait_seconds
from taskreg.core.events import LoopWaiter, ThreadWaiter
from taskreg.core.reactor import Reactor
from taskreg.jobs.errors import DeadlineExceeded, JobBlocked, JobCancelled, JobError, JobFailed, JobNotFound
from taskreg.jobs.states import ENDINGS, JobState, Urgency
from taskreg.jobs.stores import Store, StoredJob
from taskreg.wire.payload import unpack

# How often a waiter asks the store, in case the job ends in another process.
_ASK_SECONDS = 0.1


class Waiters:
    """Those who wait for stored jobs, woken as soon as this process commits an ending."""

    def __init__(self) -> None:
        self._wakes: dict[str, list[Callable[[], None]]] = {}

    def __bool__(self) -> bool:
        return bool(self._wakes)

    @contextmanager
    def waiting(self, job_id: str, wake: Callable[[], None]) -> Iterator[None]:
        wakes = self._wakes.setdefault(job_id, [])
        wakes.append(wake)
        try:
            yield
        finally:
            wakes.remove(wake)
            if not wakes:
                # A waiter that slips in here loses only its early wake.
                self._wakes.pop(job_id, None)

    def wake(self, job_id: str) -> None:
        for wake in tuple(self._wakes.pop(job_id, ())):
            wake()


class DurableJob:
    """Await it, or block on `result()`. Giving up the wait leaves the job as it is."""

    _runs_unawaited = True

    def __init__(self, job_id: str, store: Store, waiters: Waiters, reactor: Reactor) -> None:
        self.id = job_id
        self._store = store
        self._waiters = waiters
        self._reactor = reactor

    @property
    def state(self) -> JobState:
        return self.stored().state

    @property
    def urgency(self) -> Urgency:
        return self.stored().urgency

    def stored(self) -> StoredJob:
        """All that the store has on it. `JobNotFound` once it is removed or pruned."""
        return self._store.get(self.id)

    def done(self) -> bool:
        return self.state in ENDINGS

    def cancel(self) -> bool:
        """End it as `CANCELLED`, wherever it is running. False if it had ended already."""
        try:
            return self._store.cancel(self.id)
        except JobNotFound:
            return False

    def result(self, timeout: Duration | None = None) -> Any:
        """Block until its receipt is committed, then give the handler's value or raise a `JobError`."""
        end = math.inf if timeout is None else time.monotonic() + wait_seconds(timeout, "timeout")
        while True:
            waiter = ThreadWaiter()
            with self._waiters.waiting(self.id, waiter.handle):
                job = self.stored()
                if job.state in ENDINGS:
                    return _outcome(job)
                left = end - time.monotonic()
                if left <= 0:
                    raise TimeoutError(f"job {self.id!r} is still {job.state} after {timeout} s")
                waiter.wait(min(left, _ASK_SECONDS))

    def __await__(self) -> Generator[Any, None, Any]:
        return self._wait().__await__()

    def __repr__(self) -> str:
        return f"<DurableJob {self.id!r}>"

    async def _wait(self) -> Any:
        while True:
            waiter = LoopWaiter(self._reactor)
            with self._waiters.waiting(self.id, waiter.handle):
                job = await asyncio.to_thread(self.stored)
                if job.state in ENDINGS:
                    return _outcome(job)
                await asyncio.wait([waiter.future], timeout=_ASK_SECONDS)


def _outcome(job: StoredJob) -> Any:
    if job.state is JobState.CANCELLED:
        raise JobCancelled(f"job {job.id!r} was cancelled")
    if job.state is JobState.BLOCKED:
        raise JobBlocked(job.last_error)
    if job.state is JobState.FAILED:
        raise (DeadlineExceeded if job.urgency is Urgency.EXCEEDED else JobFailed)(job.last_error)
    if job.receipt is None or job.receipt.result is None:
        raise JobError(f"job {job.id!r} succeeded, but its value was too large or had no MessagePack form")
    return unpack(job.receipt.result)
