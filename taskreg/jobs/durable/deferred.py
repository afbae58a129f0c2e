"""A declaration that is committed later, with its `batch()` or with the application's transaction.

Until then the store has no such job, or still has the one that it replaces. Neither is an ending of the job that was
declared, so its handle asks here before it believes one.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Protocol

from taskreg.jobs.durable.poller import Ending
from taskreg.jobs.errors import JobNotFound, StoreUnavailable
from taskreg.jobs.stores.encoding import canonical_arguments
from taskreg.jobs.stores.protocol import Definition, Store, StoredJob


class Unended(enum.Enum):
    NOT_YET = enum.auto()


class Commit(Protocol):
    def is_pending(self) -> bool:
        """It may ask the database, and may stay true for a moment too long."""

    def is_discarded(self) -> bool:
        """Whether it is known to have been rolled back."""

    def is_held_by_caller(self) -> bool:
        """Whether it is known that it cannot happen while the calling thread or task waits."""


class JoinedCommit:
    """That of the application's transaction. Only the store's content says how it ended."""

    def __init__(self) -> None:
        self._is_open: Callable[[], bool] | None = None

    def follow(self, is_open: Callable[[], bool]) -> None:
        self._is_open = self._is_open or is_open

    def is_pending(self) -> bool:
        return self._is_open is not None and self._is_open()

    def is_discarded(self) -> bool:
        return False

    def is_held_by_caller(self) -> bool:
        return False


class DeferredDeclaration:
    def __init__(self, job: Definition, commit: Commit) -> None:
        self._job = job
        self._commit = commit

    def for_a_wait(self, is_virtual: bool) -> DeferredDeclaration | None:
        """None inside its own batch, where a wait for the commit could never end."""
        if is_virtual:
            # The store in memory has to ask the application's connection, which may answer only on this thread.
            self._commit.is_pending()
        if not self._commit.is_held_by_caller():
            return self
        if self._job.replace:
            raise JobNotFound(f"job {self._job.id!r} is not stored until its batch() ends")
        return None

    def own_ending(self, store: Store, seen: Ending) -> Ending | Unended:
        """What an ending that was seen under the job's ID means for the job that was declared."""
        job = self._job
        if self._commit.is_discarded():
            return JobNotFound(f"job {job.id!r} was not stored, since its batch() failed")
        if isinstance(seen, Exception) or (seen is not None and not job.replace):
            return seen
        # A bare value does not say whose it is, and comes on the thread that renews leases. The poller will look.
        if isinstance(seen, bytes):
            return Unended.NOT_YET
        try:
            if self._commit.is_pending():
                return Unended.NOT_YET
            # What was seen may be from just before the commit.
            ended = store.ended([job.id])
        except StoreUnavailable:
            return Unended.NOT_YET
        except Exception as error:
            return error
        if job.id not in ended or self._commit.is_discarded():
            return Unended.NOT_YET
        found = ended[job.id]
        if found is not None and job.replace and not self._is_declared(found):
            return JobNotFound(f"job {job.id!r} is not stored as it was declared: that was rolled back, or replaced")
        return found

    def _is_declared(self, found: StoredJob) -> bool:
        stored, declared = found.arguments or b"", self._job.arguments
        return found.handler == self._job.handler and (
            stored == declared or canonical_arguments(stored) == canonical_arguments(declared)
        )
