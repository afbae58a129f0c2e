"""Learns whether an application's transaction was committed, for the database in memory, which cannot be part of it.

SQLAlchemy and Django say so. sqlite3 and psycopg do not, so a mark is left in the session, which a rollback takes
away. If such a connection is closed before the mark has been read, the transaction counts as committed.
"""

from __future__ import annotations

import inspect
import itertools
import sqlite3
from typing import Any, Protocol

from taskreg.jobs.databases.borrowed import Borrowed, Django, SqlAlchemy

_marks = itertools.count()


class Outcome(Protocol):
    def is_committed(self) -> bool | None:
        """Of the work up to `follow`. False once that is rolled back, by a savepoint too; None until it is known."""


def follow(borrowed: Borrowed) -> Outcome:
    if isinstance(borrowed, SqlAlchemy):
        return _SqlAlchemyOutcome(borrowed.connection)
    if isinstance(borrowed, Django):
        return _DjangoOutcome(borrowed.connection)
    return _SqliteOutcome(borrowed) if borrowed.dialect == "sqlite" else _PsycopgOutcome(borrowed)


class _SqlAlchemyOutcome:
    def __init__(self, connection: Any) -> None:
        from sqlalchemy import event

        self._is_committed: bool | None = None
        # How many savepoints have begun since, and not ended.
        self._depth = 0
        for name in ("commit", "rollback", "savepoint", "release_savepoint", "rollback_savepoint"):
            event.listen(connection, name, lambda *_, name=name: self._hear(name))

    def is_committed(self) -> bool | None:
        return self._is_committed

    def _hear(self, name: str) -> None:
        if name == "savepoint":
            self._depth += 1
        elif name.endswith("_savepoint") and self._depth:
            self._depth -= 1
        elif name != "release_savepoint" and self._is_committed is None:
            self._is_committed = name == "commit"


class _DjangoOutcome:
    def __init__(self, connection: Any) -> None:
        from django.db import connections  # type: ignore[import-untyped]

        # `django.db.connection` stands for another object on each thread.
        self._connection = connections[connection.alias]
        self._is_committed = False
        connection.on_commit(self._hear)

    def is_committed(self) -> bool | None:
        is_pending = any(callback == self._hear for _, callback, *_ in self._connection.run_on_commit)
        if not is_pending:
            return self._is_committed
        # Django's TestCase wraps each test in a transaction that never commits.
        return all(getattr(block, "_from_testcase", False) for block in self._connection.atomic_blocks) or None

    def _hear(self) -> None:
        self._is_committed = True


class _SqliteOutcome:
    def __init__(self, borrowed: Borrowed) -> None:
        self._driver = borrowed.driver
        self._mark = f"taskreg_mark_{next(_marks)}"
        if not borrowed.is_in_transaction():
            borrowed.query("BEGIN")
        borrowed.query(f"CREATE TEMP TABLE {self._mark} (nothing_in_it)")

    def is_committed(self) -> bool | None:
        try:
            if not self._driver.execute("SELECT 1 FROM sqlite_temp_master WHERE name = ?", (self._mark,)).fetchall():
                return False
            # With `autocommit=False` a new transaction begins as each one ends, so a commit cannot be seen.
            return (
                None if self._driver.in_transaction and getattr(self._driver, "autocommit", None) is not False else True
            )
        except sqlite3.ProgrammingError as error:
            # It is closed, or else only its own thread may ask.
            return True if "closed" in str(error) else None


class _PsycopgOutcome:
    def __init__(self, borrowed: Borrowed) -> None:
        self._driver = borrowed.driver
        self._mark = f"taskreg.mark_{next(_marks)}"
        # The second value hides the first until the commit.
        borrowed.query(f"SET {self._mark} = committed")
        borrowed.query(f"SET LOCAL {self._mark} = pending")

    def is_committed(self) -> bool | None:
        # The thread that watches awaited jobs asks too, and must not cut into a statement of the application's.
        lock = self._driver.lock
        if inspect.iscoroutinefunction(lock.acquire):
            return None if lock.locked() else self._read_mark()
        if not lock.acquire(timeout=1):
            return None
        try:
            return self._read_mark()
        finally:
            lock.release()

    def _read_mark(self) -> bool | None:
        if self._driver.closed:
            return True
        if self._driver.info.transaction_status.name not in ("IDLE", "INTRANS"):
            return None
        # Beneath psycopg, this begins no transaction, and serves an async connection too.
        value = self._driver.pgconn.exec_(f"SELECT current_setting('{self._mark}', true)".encode()).get_value(0, 0)
        return None if value == b"pending" else bool(value == b"committed")
