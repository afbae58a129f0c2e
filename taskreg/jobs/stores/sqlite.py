"""The embedded store: one SQLite file, for any number of processes on one host."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from taskreg.common.durations import Duration
from taskreg.jobs.calendars import wall_clock
from taskreg.jobs.errors import StoreCorrupt, StoreError, StoreUnavailable
from taskreg.jobs.stores.encoding import to_json
from taskreg.jobs.stores.protocol import KEEP_RECEIPTS
from taskreg.jobs.stores.sql import LOCK_SECONDS, SqlStore

# SQLite cannot announce another process's commit, so a watcher asks this often.
WATCH_SECONDS = 0.1
# A file up to this size is checked whole when it is first opened; a larger one, page by page as it is used.
CHECKED_BYTES = 16 * 1024 * 1024
# SQLite's own wait backs off to long sleeps, in which busier writers win every time. Short waits take turns.
_TURN_SECONDS = 0.01
_DIALECT = {
    "now": "taskreg_now()",
    "among": "IN (SELECT value FROM json_each(?))",
    "lock": "",
    "skip": "",
    "announce": "",
    "serial": "INTEGER",
    "name": "TEXT",
    "blob": "BLOB",
}
# Closing any descriptor of a file drops the whole process's locks on it.
_creating = threading.Lock()


@lru_cache(maxsize=256)
def _in_dialect(statement: str) -> str:
    return statement.format_map(_DIALECT)


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


class _Connection:
    def __init__(self, path: Path, clock: Callable[[], int]) -> None:
        self._database = sqlite3.connect(
            f"{path.as_uri()}?mode=rw", uri=True, timeout=_TURN_SECONDS, isolation_level=None, check_same_thread=False
        )
        self._database.create_function("taskreg_now", 0, clock)

    def read(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        return self._execute(statement, values).fetchall()

    def write(self, statement: str, values: Sequence[object] = ()) -> int:
        return self._execute(statement, values).rowcount

    def write_many(self, statement: str, rows: Sequence[Sequence[object]]) -> int:
        return self._database.executemany(_in_dialect(statement), rows).rowcount

    def among(self, names: list[str]) -> object:
        return to_json(names)

    def take_epochs(self, count: int) -> Sequence[int]:
        [(last,)] = self.read("SELECT epoch FROM taskreg_meta")
        self.write("UPDATE taskreg_meta SET epoch = ?", (last + count,))
        return range(last + 1, last + count + 1)

    def begin(self, writes: bool) -> None:
        self._execute("BEGIN IMMEDIATE" if writes else "BEGIN", ())

    def commit(self, has_news: bool) -> None:
        self._execute("COMMIT", ())

    def rollback(self) -> None:
        self._database.rollback()

    def close(self) -> None:
        self._database.close()

    def _execute(self, statement: str, values: Sequence[object]) -> sqlite3.Cursor:
        give_up_at = None
        while True:
            try:
                return self._database.execute(_in_dialect(statement), values)
            except sqlite3.OperationalError as error:
                give_up_at = give_up_at or time.monotonic() + LOCK_SECONDS
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                    raise
                # Some refusals come at once, without SQLite's wait.
                time.sleep(0.001)


class SqliteStore(SqlStore):
    """`clock` gives the time in seconds since 1970. It is for tests: processes that share a file must agree on it."""

    _errors = (sqlite3.Error, OSError)
    _list_tables = "SELECT name FROM sqlite_master WHERE name IN ('taskreg_meta', 'taskreg_jobs', 'taskreg_waits')"

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        keep_receipts: Duration = KEEP_RECEIPTS,
        clock: Callable[[], float] | None = None,
    ) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("a SQLite store needs a file's path; for jobs in memory, use submit")
        self._path = Path(path).expanduser().absolute()
        self._clock = wall_clock if clock is None else lambda: round(clock() * 1e6)
        self._is_checked = False
        super().__init__(f"sqlite:///{self._path}", create, keep_receipts)

    def _connect(self) -> _Connection:
        if self._may_create:
            with _creating, suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        size = self._path.stat().st_size
        connection = _Connection(self._path, self._clock)
        try:
            has_tables = self._has_tables(connection)
            if not self._is_checked and size <= CHECKED_BYTES:
                [(verdict,)] = connection.read("PRAGMA quick_check(1)")
                if verdict != "ok":
                    raise StoreCorrupt(f"the store {self.name} is damaged: {' '.join(verdict.split())}")
            self._is_checked = True
            # A commit writes a few small rows to several pages. This takes effect only in a new file.
            connection.read("PRAGMA page_size = 2048")
            connection.read("PRAGMA journal_mode = WAL")
            connection.read("PRAGMA synchronous = FULL")
            # On macOS, fsync alone leaves the data in the drive's cache.
            connection.read("PRAGMA fullfsync = ON")
            if not has_tables:
                connection.begin(True)
                self._create_tables(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _failure(self, error: Exception) -> StoreError:
        if _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or str(error).startswith("no such "):
            return StoreCorrupt(f"the store {self.name} is damaged, or is not a job store: {error}")
        return StoreUnavailable(f"the store {self.name} is unavailable: {getattr(error, 'strerror', None) or error}")

    def _listen(self, ring: Callable[[], None]) -> Callable[[], None]:
        stopped = threading.Event()

        def watch() -> None:
            seen = None
            while not stopped.wait(WATCH_SECONDS):
                # An outage is for the exchanges to report.
                with suppress(StoreError):
                    version = self._call(self._line, lambda each: (id(each), each.read("PRAGMA data_version")))
                    if version != seen:
                        seen = version
                        ring()

        thread = threading.Thread(target=watch, name="taskreg-store-watch", daemon=True)
        thread.start()

        def stop() -> None:
            stopped.set()
            thread.join(0.5)

        return stop
