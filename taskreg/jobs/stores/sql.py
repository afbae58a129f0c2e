"""A `Store` on any SQL database: transactions and failures. A subclass is the dialect."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from taskreg.common.durations import Duration, nanoseconds
from taskreg.jobs.errors import JobNotFound, StoreCorrupt, StoreError, StoreUnavailable
from taskreg.jobs.states import JobState
from taskreg.jobs.stores import editing, viewing
from taskreg.jobs.stores.encoding import is_name
from taskreg.jobs.stores.exchange import exchange
from taskreg.jobs.stores.line import Line, Rider
from taskreg.jobs.stores.protocol import Definition, Holder, Order, Reply, Report, Room, StoredJob
from taskreg.jobs.stores.row import COLUMNS
from taskreg.jobs.stores.schema import TABLES
from taskreg.jobs.stores.transaction import Connection, Raced, Transaction, check_version

T = TypeVar("T")

# How long a call waits for another process's lock, and how often it starts again after losing a race.
LOCK_SECONDS = 10
MAX_TRIES = 20


class SqlStore:
    # The driver's exceptions, and a statement that lists which of this store's tables exist.
    _errors: tuple[type[Exception], ...]
    _list_tables: str

    def __init__(self, name: str, create: bool, keep_receipts: Duration) -> None:
        self.name = name
        self._may_create = create
        self._keep_receipts = nanoseconds(keep_receipts, "keep_receipts") // 1000
        self._line = self._holders_line = Line()
        self._watchers: list[Callable[[], None]] = []

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def open(self) -> None:
        self._call(self._line, lambda connection: None)

    def close(self) -> None:
        for line in (self._line, self._holders_line):
            # A call that is stuck must not hold up a shutdown; its connection goes with the store.
            if line.lock.acquire(timeout=0.5):
                try:
                    line.hang_up()
                finally:
                    line.lock.release()

    def declare(self, definitions: Sequence[Definition]) -> None:
        if not (len(definitions) == 1 and editing.is_simply_due(definitions[0]) and self._ride(definitions[0])):
            self._transact(self._line, True, editing.declare, definitions)

    def exchange(self, holder: Holder, reports: Sequence[Report], room: Room) -> Reply:
        return self._transact(self._holders_line, True, exchange, holder, reports, room)

    def watch(self, ring: Callable[[], None]) -> Callable[[], None]:
        stop_listening = self._listen(ring)
        self._watchers.append(ring)

        def stop() -> None:
            self._watchers.remove(ring)
            stop_listening()

        return stop

    def get(self, job_id: str) -> StoredJob:
        return self._transact(self._line, False, viewing.get, self._possible(job_id))

    def jobs(
        self, states: Collection[JobState] = (), *, order: Order = "registered", limit: int | None = None
    ) -> list[StoredJob]:
        return self._transact(self._line, False, viewing.jobs, states, order, limit)

    def counts(self) -> dict[JobState, int]:
        return self._transact(self._line, False, viewing.counts)

    def cancel(self, job_id: str) -> bool:
        return self._transact(self._line, True, editing.cancel, self._possible(job_id))

    def retry(self, job_id: str) -> None:
        self._transact(self._line, True, editing.retry, self._possible(job_id))

    def remove(self, job_id: str) -> None:
        self._transact(self._line, True, editing.remove, self._possible(job_id))

    # What each dialect fills in.

    def _connect(self) -> Connection:
        """A connection that has passed `_has_tables`, and `_create_tables` if it had none."""
        raise NotImplementedError

    def _listen(self, ring: Callable[[], None]) -> Callable[[], None]:
        """Start to hear of other processes' writes."""
        raise NotImplementedError

    def _failure(self, error: Exception) -> StoreError:
        raise NotImplementedError

    def _is_passing(self, error: Exception, was_idle: bool) -> bool:
        """Whether to try again at once. `was_idle` says that the connection was opened for an earlier call."""
        return False

    # What they share.

    def _has_tables(self, connection: Connection) -> bool:
        """Refuse a store that is damaged or too new, before anything is written to it."""
        tables = {name for (name,) in connection.read(self._list_tables)}
        if not tables:
            if not self._may_create:
                raise StoreUnavailable(f"there is no job store in {self.name}")
            return False
        if "taskreg_meta" in tables:
            check_version(connection.read("SELECT version FROM taskreg_meta"), 0, self.name)
        if missing := {"taskreg_meta", "taskreg_jobs", "taskreg_waits"} - tables:
            raise StoreCorrupt(f"the store {self.name} is damaged: it lacks {', '.join(sorted(missing))}")
        connection.read(f"SELECT {COLUMNS}, created_at, after_ids, result, arguments FROM taskreg_jobs LIMIT 0")
        return True

    def _create_tables(self, connection: Connection, *more: str) -> None:
        """The caller's transaction keeps out other processes that are doing the same."""
        if not self._has_tables(connection):
            for statement in (*TABLES, *more):
                connection.write(statement)
        connection.commit(False)

    def _possible(self, job_id: str) -> str:
        if not isinstance(job_id, str) or not is_name(job_id):
            raise JobNotFound(f"the store {self.name} has no job {job_id!r}")
        return job_id

    def _ring(self) -> None:
        for ring in tuple(self._watchers):
            ring()

    def _ride(self, job: Definition) -> bool:
        """False if it takes a closer look."""
        line, rider = self._line, Rider(job)
        line.riders.append(rider)
        try:
            with line:
                if rider.is_committed:
                    return True
                self._call_locked(line, self._commit_riders, rider)
        finally:
            with suppress(ValueError):
                line.riders.remove(rider)
        return rider.is_committed

    def _commit_riders(self, connection: Connection, rider: Rider) -> None:
        if len(self._line.riders) > 1:
            self._in_transaction(self._line, True, lambda transaction: None, connection)
        elif editing.insert_due(connection, rider.job):
            rider.is_committed = True
            self._ring()

    def _transact(self, line: Line, writes: bool, operation: Callable[..., T], *args: Any) -> T:
        return self._call(line, partial(self._in_transaction, line, writes, operation), *args)

    def _in_transaction(
        self, line: Line, writes: bool, operation: Callable[..., T], connection: Connection, *args: Any
    ) -> T:
        try:
            connection.begin(writes)
            transaction = Transaction(connection, self.name, self._keep_receipts)
            result = operation(transaction, *args)
            transaction.settle()
            transaction.flush()
            waiting = [rider for rider in line.riders.copy() if not rider.is_committed] if writes else []
            taken = [rider for rider in waiting if editing.insert_due(connection, rider.job)]
            has_news = transaction.has_news or bool(taken)
        except BaseException:
            with suppress(*self._errors):
                connection.rollback()
            raise
        try:
            connection.commit(has_news)
        except self._errors as error:
            # It may have been committed, so it is not for this layer to try again.
            raise self._failure(error) from None
        for rider in taken:
            rider.is_committed = True
        if has_news:
            self._ring()
        return result

    def _call(self, line: Line, operation: Callable[..., T], *args: Any) -> T:
        with line:
            return self._call_locked(line, operation, *args)

    def _call_locked(self, line: Line, operation: Callable[..., T], *args: Any) -> T:
        for _ in range(MAX_TRIES):
            was_idle = line.connection is not None
            try:
                if line.connection is None:
                    line.connection = self._connect()
                return operation(line.connection, *args)
            except Raced:
                continue
            except self._errors as error:
                line.hang_up()
                if not self._is_passing(error, was_idle):
                    # The driver's own exception may hold the password.
                    raise self._failure(error) from None
            except (StoreUnavailable, KeyboardInterrupt):
                line.hang_up()
                raise
        raise StoreUnavailable(f"the store {self.name} is too busy: {MAX_TRIES} tries each lost to another writer")
