# Compiled by mypyc.
"""One attempt of a job, as the job itself sees it."""

from __future__ import annotations

from contextvars import Context, ContextVar
from datetime import datetime
from time import monotonic
from typing import TYPE_CHECKING, Any, Final

from taskreg.jobs.calendars import to_datetime

if TYPE_CHECKING:
    from taskreg.jobs.job import Job


class Work:
    """The user's objects, kept together so that they are let go together, outside the lock."""

    def __init__(self, function: Any, args: Any, kwargs: Any, context: Context, loop: Any, is_async: bool) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.context = context
        self.loop = loop
        self.is_async = is_async


class Lease:
    """A durable job's claim. It is good until `until`, by `time.monotonic()`."""

    def __init__(self, epoch: int, until: float) -> None:
        self.epoch = epoch
        self.until = until


class JobContext:
    """What `current_job()` gives."""

    def __init__(self, job_id: Any, attempt: int, due: int, lease: Lease | None) -> None:
        self.id = job_id
        self.attempt = attempt
        self._due = due
        self._lease = lease
        self._is_stopped = False
        # Cancels the coroutine, or kills the process, once there is one.
        self._interrupt: Any = None
        # Both are dropped when the attempt ends: contexts copied during it may keep this object for long.
        self._job: Job[Any] | None = None
        self._work: Work | None = None

    @property
    def scheduled_for(self) -> datetime:
        """When this run was due, in UTC. Every attempt of one run has the same."""
        return to_datetime(self._due)

    @property
    def fencing_epoch(self) -> int:
        """Higher with every claim of a durable job; 0 for a job in memory."""
        return 0 if self._lease is None else self._lease.epoch

    def is_cancelled(self) -> bool:
        """Whether to stop: the job was cancelled, its deadline has passed, or its lease is about to end."""
        if self._lease is not None and monotonic() >= self._lease.until:
            self._is_stopped = True
        return self._is_stopped

    def __repr__(self) -> str:
        return f"<JobContext {self.id!r}, attempt {self.attempt}>"


ISOLATED_PROCESS: Final = "taskreg-isolated"
CURRENT: Final[ContextVar[JobContext | None]] = ContextVar("taskreg.jobs.current", default=None)


def current_job() -> JobContext:
    """The job that is running here. RuntimeError anywhere else."""
    run = CURRENT.get()
    if run is None:
        raise RuntimeError("current_job() was called outside a job")
    return run
