# Compiled by mypyc.
"""A job: the user's handle, and its own entry on the registry's timer heap. The engine changes it."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, ClassVar, Final, Generic, TypeVar

from taskreg.common.durations import Duration, wait_seconds
from taskreg.common.text import plain
from taskreg.core.events import LoopWaiter, ThreadWaiter, Waiter
from taskreg.core.timers import Entry
from taskreg.jobs.context import CURRENT, JobContext, Lease, Work
from taskreg.jobs.options import UNSET, JobOptions
from taskreg.jobs.states import JobState, Urgency

if TYPE_CHECKING:
    from taskreg.jobs.engine import Engine

T = TypeVar("T")

SCHEDULED: Final = JobState.SCHEDULED
WAITING: Final = JobState.WAITING
QUEUED: Final = JobState.QUEUED
RUNNING: Final = JobState.RUNNING
SUCCEEDED: Final = JobState.SUCCEEDED
FAILED: Final = JobState.FAILED
BLOCKED: Final = JobState.BLOCKED
CANCELLED: Final = JobState.CANCELLED


class Job(Entry, Generic[T]):
    """A handle on one job. Await it, or block on `result()`."""

    _runs_unawaited: ClassVar[bool] = True

    id: Any = None
    _number: int = 0
    _is_traced: bool = False
    _is_over: bool = False
    _attempts: int = 0
    _urgency: int = 0
    # When this run is due, as an instant and on the registry's clock; a retry changes neither.
    _due_wall: int = 0
    _due: int = 0
    # When it may be queued, or was; and the tick that its timer is set for.
    _ready_at: int = 0
    _tick: int = 0
    # When this run's last attempt began. Occurrences up to then have merged into it.
    _started: int = 0
    _last_due_wall: int = 0
    _lateness: int = UNSET
    _rank: Any = None
    _overtaken: int = 0
    _attempt: JobContext | None = None
    _parents: dict[int, Job[Any]] | None = None
    _dependants: dict[int, Job[Any]] | None = None
    _waiters: list[Waiter] | None = None
    _value: Any = None
    _failure: BaseException | None = None
    _last_error: str | None = None
    # For one claim of a durable job: its lease, and the bell that rings when it ends and when it returns.
    _lease: Lease | None = None
    _custodian: Any = None

    def __init__(self, engine: Engine, work: Work | None, name: str, terms: JobOptions) -> None:
        self.name = name
        self._engine = engine
        self._work = work
        self._terms = terms
        self._state = SCHEDULED

    @property
    def state(self) -> JobState:
        return self._state

    @property
    def urgency(self) -> Urgency:
        return Urgency(self._urgency)

    def done(self) -> bool:
        return self._is_over

    def cancel(self) -> bool:
        """End it as `CANCELLED`. False if it had ended already."""
        return self._engine.cancel(self, "it was cancelled")

    def result(self, timeout: Duration | None = None) -> T:
        """Block until it ends, then give its value or raise its error. `timeout` leaves the job as it is."""
        if timeout is not None or not self._is_over:
            self._block(wait_seconds(timeout, "timeout"))
            if not self._is_over:
                raise TimeoutError(f"{self._label()} is still {self._state} after {timeout} s")
        return self._outcome()

    def __await__(self) -> Generator[Any, None, T]:
        if not self._is_over:
            waiter = LoopWaiter(self._engine.reactor)
            if self._watch(waiter):
                try:
                    yield waiter.suspension()
                except BaseException:
                    # As with a task, a job is cancelled with its last waiter.
                    if self._unwatch(waiter) and waiter.future.cancelled():
                        self.cancel()
                    raise
        return self._outcome()

    def __repr__(self) -> str:
        return f"<Job {self.id} {plain(self.name)} {self._state}>"

    def _label(self) -> str:
        return f"job {plain(self.id)} ({plain(self.name)})"

    def _block(self, seconds: float) -> None:
        if self._is_over or not seconds:
            return
        self._refuse_to_deadlock()
        waiter = ThreadWaiter()
        if self._watch(waiter):
            try:
                waiter.wait(seconds)
            finally:
                if not self._is_over:
                    self._unwatch(waiter)

    def _refuse_to_deadlock(self) -> None:
        reactor = self._engine.reactor
        work = self._work
        if self._attempt is not None and self._attempt is CURRENT.get():
            raise RuntimeError(f"{self._label()} cannot wait for itself")
        if work is not None and work.is_async and work.loop is reactor.caller_loop():
            raise RuntimeError(f"blocking here would stop the loop that runs {self._label()}: use await")
        if self._state is SCHEDULED and reactor.is_driving():
            raise RuntimeError(f"blocking here would stop the timer that {self._label()} waits for: use await")

    def _watch(self, waiter: Waiter) -> bool:
        with self._engine.reactor.lock:
            if self._is_over:
                return False
            if self._waiters is None:
                self._waiters = [waiter]
            else:
                self._waiters.append(waiter)
            return True

    def _unwatch(self, waiter: Waiter) -> bool:
        """Forget a waiter. True if it was the last."""
        with self._engine.reactor.lock:
            if self._waiters is None:
                return False
            self._waiters.remove(waiter)
            return not self._waiters

    def _outcome(self) -> T:
        if self._failure is not None:
            raise self._failure
        value: T = self._value
        return value

    def _expire(self) -> bool:
        self._engine.on_timer(self)
        return self._engine.needs_attention()

    def _shut_down(self) -> bool:
        self._engine.on_registry_closed(self)
        return True

    def _run(self) -> None:
        self._engine.attend()
