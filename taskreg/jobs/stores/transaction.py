# Compiled by mypyc.
"""One transaction's rows. They are locked as they are read, changed in memory, and written back together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final, Protocol

from taskreg.jobs.errors import JobNotFound, StoreCorrupt, StoreTooNew
from taskreg.jobs.stores.protocol import Change
from taskreg.jobs.stores.row import BLOCKED, CHANGING, COLUMNS, ENDED, FAILED, RUNNING, SUCCEEDED, WAITING, Row
from taskreg.jobs.stores.schema import VERSION

_SET: Final = "UPDATE taskreg_jobs SET " + CHANGING.replace(",", " = ?,") + " = ?"
_UPDATE: Final = _SET + " WHERE seq = ? AND epoch = ?"
_UPDATE_WITH_RESULT: Final = _SET + ", result = ? WHERE seq = ? AND epoch = ?"
_BY_ID: Final = "SELECT " + COLUMNS + " FROM taskreg_jobs WHERE id {among} ORDER BY id {lock}"
_BEGIN: Final = (
    "SELECT {now}, version, (SELECT min(wake_at) FROM taskreg_jobs WHERE wake_at IS NOT NULL) FROM taskreg_meta"
)


class Connection(Protocol):
    """A dialect. Statements mark values with `?`, and what differs between databases with `{braces}`."""

    def read(self, statement: str, values: Sequence[object] = ()) -> list[Any]: ...

    def write(self, statement: str, values: Sequence[object] = ()) -> int:
        """Returns the number of rows."""

    def write_many(self, statement: str, rows: Sequence[Sequence[object]]) -> int: ...

    def among(self, names: list[str]) -> object:
        """The value for an `{among}`."""

    def take_epochs(self, count: int) -> Sequence[int]: ...

    def begin(self, writes: bool) -> None: ...

    def commit(self, has_news: bool) -> None: ...

    def rollback(self) -> None: ...

    def close(self) -> None: ...


class Raced(Exception):
    """Another transaction got there first, and this one should start again."""


def check_version(found: list[Any], column: int, name: str) -> None:
    version = found[0][column] if len(found) == 1 else None
    if not isinstance(version, int) or version < 1:
        raise StoreCorrupt(f"the store {name} is damaged: it does not say its version")
    if version > VERSION:
        raise StoreTooNew(f"the store {name} has format version {version}, and this taskreg reads up to {VERSION}")


class Transaction:
    def __init__(self, connection: Any, name: str, keep_receipts: int) -> None:
        found = connection.read(_BEGIN)
        check_version(found, 1, name)
        self.connection = connection
        self.now: int = found[0][0]
        self.first_wake: int | None = found[0][2]
        self.prune_at = self.now + keep_receipts
        self.changes: list[Change] = []
        # Whether another process may now have something to do.
        self.has_news = False
        self._name = name
        self._rows: dict[str, Row] = {}
        self._changed: dict[str, Row] = {}
        self._succeeded: list[str] = []
        self._failed: dict[str, str] = {}

    def read(self, statement: str, values: Any = ()) -> Any:
        self.flush()
        return self.connection.read(statement, values)

    def write(self, statement: str, values: Any = ()) -> None:
        self.flush()
        self.connection.write(statement, values)

    def select(self, statement: str, values: Any) -> list[Row]:
        """Rows that begin with COLUMNS. A job that is read twice is one object."""
        rows: list[Row] = []
        for found in self.read(statement, values):
            row = Row(found)
            known = self._rows.setdefault(row.id, row)
            known.extra = row.extra
            rows.append(known)
        return rows

    def load(self, ids: list[str]) -> dict[str, Row]:
        return {row.id: row for row in self.select(_BY_ID, (self.connection.among(ids),))}

    def require(self, job_id: str) -> Row:
        row = self.load([job_id]).get(job_id)
        if row is None:
            raise self.not_found(job_id)
        return row

    def not_found(self, job_id: str) -> Exception:
        return JobNotFound(f"the store {self._name} has no job {job_id!r}")

    def save(self, row: Row) -> None:
        self._changed[row.id] = row
        wake_at = row.wake_at
        if wake_at is not None and (self.first_wake is None or wake_at < self.first_wake):
            self.first_wake = wake_at
        if row.state != RUNNING and row.state not in ENDED:
            self.has_news = True

    def flush(self) -> None:
        if not self._changed:
            return
        without: list[Any] = []
        with_result: list[Any] = []
        for row in self._changed.values():
            values = row.changing()
            if row.has_new_result:
                values.append(row.result)
            values.append(row.seq)
            values.append(row.stored_epoch)
            (with_result if row.has_new_result else without).append(values)
            row.stored_epoch = row.epoch
            row.has_new_result = False
        self._changed = {}
        for statement, rows in ((_UPDATE, without), (_UPDATE_WITH_RESULT, with_result)):
            if rows and self.connection.write_many(statement, rows) != len(rows):
                raise Raced

    def delete(self, ids: list[str]) -> None:
        among = (self.connection.among(ids),)
        self.write("DELETE FROM taskreg_waits WHERE child {among}", among)
        self.write("DELETE FROM taskreg_jobs WHERE id {among}", among)

    def note(self, kind: str, row: Row, epoch: int) -> None:
        error = None if kind == SUCCEEDED or kind == "released" else row.last_error
        self.changes.append(Change(kind, row.id, row.handler, row.attempts, error, epoch))

    def conclude(self, row: Row, state: str, result: bytes | None, epoch: int) -> None:
        """One run is over. A recurring job goes on."""
        row.write_receipt(state, result, epoch, self.now)
        self.note(state, row, epoch)
        if state == SUCCEEDED:
            self._succeeded.append(row.id)
        if row.options.terms.recurs and row.plan_next(self.now):
            self.save(row)
        else:
            self.end(row, state)

    def end(self, row: Row, state: str) -> None:
        row.end(state, self.prune_at)
        self.save(row)
        if state != SUCCEEDED:
            self._failed[row.id] = blockage(row)

    def block_dependants(self, job_id: str, why: str) -> None:
        self._failed[job_id] = why

    def children(self, parents: list[str]) -> Any:
        """Pairs of parent and child."""
        return self.read(
            "SELECT parent, child FROM taskreg_waits WHERE parent {among}", (self.connection.among(parents),)
        )

    def settle(self) -> None:
        """Pass the endings so far on to the jobs that wait for them."""
        if self._succeeded:
            parents, self._succeeded = self._succeeded, []
            self.drop_waits_for(parents)
        while self._failed:
            causes, self._failed = self._failed, {}
            waits = self.children(list(causes))
            rows = self.load([wait[1] for wait in waits]) if waits else {}
            for parent, child in waits:
                row = rows.get(child)
                if row is not None and row.state not in ENDED:
                    row.last_error = causes[parent]
                    self.note(BLOCKED, row, 0)
                    self.end(row, BLOCKED)

    def drop_waits_for(self, parents: list[str]) -> None:
        children: list[str] = [wait[1] for wait in self.children(parents)]
        if not children:
            return
        self.write("DELETE FROM taskreg_waits WHERE parent {among}", (self.connection.among(parents),))
        rows = self.load(children)
        for child in children:
            row = rows.get(child)
            if row is not None:
                row.unmet -= 1
                if row.state == WAITING and not row.unmet:
                    row.next_run = self.now
                    row.place(self.now)
                self.save(row)


def blockage(parent: Row) -> str:
    """Why a job that depends on `parent` is blocked. However long the chain, it names the job at its start."""
    if parent.state == BLOCKED and parent.last_error is not None:
        return parent.last_error
    how = f"failed: {parent.last_error}" if parent.state == FAILED else "was cancelled"
    return f"it depends on job {parent.id!r}, which {how}"
