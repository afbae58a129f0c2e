# Compiled by mypyc.
"""`DurableJob`: a handle on a stored job. It holds little but the ID, so each look asks the store.

A failed job can be retried, so it may end more than once. Each `await` and `result()` therefore waits for an ending of
its own, while callbacks and futures share the handle's.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from time import monotonic
from typing import Any, Final, final

from taskreg.common.durations import Duration, wait_seconds
from taskreg.core.completion import Completion
from taskreg.core.reactor import Reactor
from taskreg.jobs.durable.deferred import DeferredDeclaration, Unended
from taskreg.jobs.durable.poller import Poller
from taskreg.jobs.errors import DeadlineExceeded, JobBlocked, JobCancelled, JobError, JobFailed, JobNotFound
from taskreg.jobs.record import JobHandle
from taskreg.jobs.states import ENDINGS, JobState, Urgency
from taskreg.jobs.stores.protocol import Cause, StoredJob
from taskreg.wire.payload import unpack

# The store is not asked about a job this soon after declaring it, since its own process may be about to say.
_NEW_SECONDS: Final = 0.005


class _NextEnding(JobHandle[Any]):
    _ending: Any = None

    def __init__(
        self, job_id: str, reactor: Reactor, poller: Poller, deferred: DeferredDeclaration | None, made_at: float
    ) -> None:
        Completion.__init__(self, reactor)
        self.id = job_id
        self._poller = poller
        self._deferred = deferred
        self._made_at = made_at

    def cancel(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return isinstance(self._ending, StoredJob) and self._ending.state is JobState.CANCELLED

    def result(self, timeout: Duration | None = None) -> Any:
        if 0 <= wait_seconds(timeout, "timeout") < 1 or monotonic() > self._made_at + _NEW_SECONDS:
            job = self._look()
            if job is None or job.state in ENDINGS:
                self._end(job)
        return Completion.result(self, timeout)

    def _look(self) -> StoredJob | None:
        """None if it is absent, but its commit may be yet to come."""
        try:
            return self._poller.store.get(self.id)
        except JobNotFound:
            if self._deferred is None:
                raise
            return None

    def _own(self, ending: Any) -> Any:
        deferred = self._deferred
        return ending if deferred is None else deferred.own_ending(self._poller.store, ending)

    def _label(self) -> str:
        return f"job {self.id!r}"

    def _refuse_to_deadlock(self) -> None:
        if self._poller.thread is threading.current_thread():
            raise RuntimeError(f"a durable job's callback cannot block on {self._label()}: add a callback to it")

    def _abandoned(self) -> None:
        """Giving up the wait leaves the job as it is."""

    def _watched(self) -> None:
        self._poller.add(self.id, self._end, isinstance(self, DurableJob), self._made_at + _NEW_SECONDS)

    def _unwatched(self) -> None:
        self._poller.remove(self.id, self._end)

    def _end(self, seen: object) -> None:
        ending = self._own(seen)
        if ending is Unended.NOT_YET:
            return
        self._poller.remove(self.id, self._end)
        with self._reactor.lock:
            if self._is_finished():
                return
            self._ending = ending
            has_waiters = self._finish()
        if has_waiters:
            self._announce()

    def _outcome(self) -> Any:
        job = self._ending
        if isinstance(job, bytes):
            return unpack(job)
        if isinstance(job, Exception):
            raise job
        if job is None:
            raise JobNotFound(f"the store {self._poller.store.name} has no {self._label()}")
        if job.state is JobState.CANCELLED:
            raise JobCancelled(f"{self._label()} was cancelled")
        if job.state is JobState.BLOCKED:
            raise JobBlocked(job.last_error)
        if job.state is JobState.FAILED:
            raise (DeadlineExceeded if job.cause is Cause.DEADLINE else JobFailed)(job.last_error)
        if job.receipt is None or job.receipt.result is None:
            raise JobError(f"{self._label()} succeeded, but its value was pruned, too large or not MessagePack")
        return unpack(job.receipt.result)


@final
class DurableJob(_NextEnding):
    """Await it, or block on `result()`. Giving up the wait leaves the job as it is."""

    def __init__(
        self,
        job_id: str,
        reactor: Reactor,
        poller: Poller,
        deferred: DeferredDeclaration | None,
        cancel: Callable[[str], bool],
    ) -> None:
        _NextEnding.__init__(self, job_id, reactor, poller, deferred, monotonic())
        self._cancel = cancel

    @property
    def state(self) -> JobState:
        """Where it is now."""
        return self.stored().state

    @property
    def urgency(self) -> Urgency:
        """How close it is to its deadline."""
        return self.stored().urgency

    def stored(self) -> StoredJob:
        """All that the store has on it. `JobNotFound` once it is removed or pruned."""
        return self._poller.store.get(self.id)

    def done(self) -> bool:
        """Whether it has ended."""
        return self._has_outcome() or self._final_state() is not None

    def cancel(self) -> bool:
        """End it as `CANCELLED`, wherever it is running. False if it had ended already."""
        return self._cancel(self.id)

    def cancelled(self) -> bool:
        """Whether it has ended as `CANCELLED`."""
        return _NextEnding.cancelled(self) if self._has_outcome() else self._final_state() is JobState.CANCELLED

    def result(self, timeout: Duration | None = None) -> Any:
        """Block until its receipt is committed, then give the handler's value or raise a `JobError`."""
        return self._outcome() if self._has_outcome() else self._next_ending().result(timeout)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._next_ending().__await__()

    def __repr__(self) -> str:
        return f"<DurableJob {self.id!r}>"

    def _has_outcome(self) -> bool:
        """Whether it has seen an ending that stands: a success, or any other while the poller runs its callbacks."""
        ending = self._ending
        if isinstance(ending, bytes) or (isinstance(ending, StoredJob) and ending.state is JobState.SUCCEEDED):
            return True
        return self._is_finished() and self._poller.thread is threading.current_thread()

    def _final_state(self) -> JobState | None:
        job = self._look()
        if job is not None and job.state not in ENDINGS:
            return None
        ending = self._own(job)
        if isinstance(ending, Exception):
            raise ending
        if ending is None:
            raise JobNotFound(f"the store {self._poller.store.name} has no {self._label()}")
        return ending.state if isinstance(ending, StoredJob) else None

    def _next_ending(self) -> _NextEnding:
        deferred = self._deferred
        if deferred is not None:
            deferred = deferred.for_a_wait(self._poller.is_driven)
        return _NextEnding(self.id, self._reactor, self._poller, deferred, self._made_at)
