"""The store for many machines. Time is the server's, and NOTIFY wakes the other schedulers."""

from __future__ import annotations

import selectors
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from taskreg.common.durations import Duration
from taskreg.jobs.errors import StoreCorrupt, StoreError, StoreUnavailable, missing_extra
from taskreg.jobs.stores.line import Line
from taskreg.jobs.stores.protocol import KEEP_RECEIPTS
from taskreg.jobs.stores.sql import LOCK_SECONDS, SqlStore

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise missing_extra("a PostgreSQL store", "postgres") from None

_DIALECT = {
    "now": "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint",
    "among": "= ANY(?::text[])",
    "lock": "FOR UPDATE",
    "skip": "FOR UPDATE SKIP LOCKED",
    "announce": "RETURNING pg_notify('taskreg', '')",
    "serial": "BIGINT GENERATED ALWAYS AS IDENTITY",
    "name": 'TEXT COLLATE "C"',
    "blob": "BYTEA",
}
# The URL may say otherwise. Without these, a server that vanishes holds a call for a quarter of an hour.
_PATIENCE = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
    "fallback_application_name": "taskreg",
}
# A stopped process must not keep its row locks. A queue's statistics are always stale, so plans keep to indexes.
_SESSION = f"""
    SET lock_timeout = '{LOCK_SECONDS}s'; SET idle_in_transaction_session_timeout = '{LOCK_SECONDS}s';
    SET default_transaction_isolation = 'read committed';
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
    SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
_CREATION_LOCK = int.from_bytes(b"taskreg")
_RELISTEN_SECONDS = 0.5


@lru_cache(maxsize=256)
def _in_dialect(statement: str) -> bytes:
    first, *rest = statement.format_map(_DIALECT).split("?")
    return (first + "".join(f"${number}{part}" for number, part in enumerate(rest, 1))).encode()


class _Connection:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.database = psycopg.connect(autocommit=True, prepare_threshold=1, **settings)
        self._cursor = psycopg.RawCursor(self.database)

    def read(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        return self._cursor.execute(_in_dialect(statement), values).fetchall()

    def write(self, statement: str, values: Sequence[object] = ()) -> int:
        return self._cursor.execute(_in_dialect(statement), values).rowcount

    def write_many(self, statement: str, rows: Sequence[Sequence[object]]) -> int:
        if len(rows) == 1:
            return self.write(statement, rows[0])
        self._cursor.executemany(_in_dialect(statement), rows)
        return self._cursor.rowcount

    def among(self, names: list[str]) -> object:
        return names

    def take_epochs(self, count: int) -> Sequence[int]:
        return [
            epoch for (epoch,) in self.read("SELECT nextval('taskreg_epochs') FROM generate_series(1, ?)", (count,))
        ]

    def begin(self, writes: bool) -> None:
        self._cursor.execute(b"BEGIN", prepare=False)

    def commit(self, has_news: bool) -> None:
        self._cursor.execute(b"NOTIFY taskreg; COMMIT" if has_news else b"COMMIT", prepare=False)

    def rollback(self) -> None:
        self.database.rollback()

    def close(self) -> None:
        self.database.close()


class PostgresStore(SqlStore):
    """The tables are in the first schema of the connection's `search_path`."""

    _errors = (psycopg.Error,)
    _list_tables = (
        "SELECT relname::text FROM pg_class WHERE relname IN ('taskreg_meta', 'taskreg_jobs', 'taskreg_waits') "
        "AND pg_table_is_visible(oid)"
    )

    def __init__(self, url: str, *, create: bool = True, keep_receipts: Duration = KEEP_RECEIPTS) -> None:
        given = _parse(url)
        self._settings: dict[str, Any] = _PATIENCE | given | {"client_encoding": "UTF8"}
        user = f"{given['user']}@" if "user" in given else ""
        port = f":{given['port']}" if "port" in given else ""
        name = f"postgresql://{user}{given.get('host', '')}{port}/{given.get('dbname', '')}"
        super().__init__(name, create, keep_receipts)
        # Renewals never wait behind this process's own large batch.
        self._holders_line = Line()

    def _connect(self) -> _Connection:
        connection = _Connection(self._settings)
        try:
            connection.database.execute(_SESSION.encode(), prepare=False)
            if not self._has_tables(connection):
                connection.begin(True)
                connection.read(f"SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
                self._create_tables(connection, "CREATE SEQUENCE taskreg_epochs")
        except BaseException:
            connection.close()
            raise
        return connection

    def _failure(self, error: Exception) -> StoreError:
        text = " ".join(str(error).split())
        if getattr(error, "sqlstate", None) in ("42P01", "42703", "XX001", "XX002"):
            return StoreCorrupt(f"the store {self.name} is damaged: {text}")
        return StoreUnavailable(f"the store {self.name} is unavailable: {text}")

    def _is_passing(self, error: Exception, was_idle: bool) -> bool:
        state = getattr(error, "sqlstate", None)
        # A deadlock's loser, or a connection that the server closed while nobody was using it.
        is_lost = isinstance(error, psycopg.OperationalError) and (state is None or state.startswith(("57P", "08")))
        return state == "40P01" or (was_idle and is_lost)

    def _listen(self, ring: Callable[[], None]) -> Callable[[], None]:
        listener = _Listener(self._settings, ring)
        listener.start()
        return listener.stop


class _Listener(threading.Thread):
    """A forked child has no such thread, so it never uses this connection, and psycopg does not close it there."""

    def __init__(self, settings: dict[str, Any], ring: Callable[[], None]) -> None:
        super().__init__(name="taskreg-store-watch", daemon=True)
        self._settings = settings
        self._ring = ring
        self._is_over = threading.Event()
        self._bell, self._clapper = socket.socketpair()

    def stop(self) -> None:
        self._is_over.set()
        with suppress(OSError):
            self._clapper.send(b"\0")
        self.join(0.5)

    def run(self) -> None:
        with self._bell, self._clapper:
            while not self._is_over.is_set():
                # An outage is for the exchanges to report.
                with suppress(psycopg.Error, OSError):
                    self._listen()
                self._is_over.wait(_RELISTEN_SECONDS)

    def _listen(self) -> None:
        with psycopg.connect(autocommit=True, **self._settings) as database, selectors.DefaultSelector() as selector:
            database.execute("LISTEN taskreg")
            selector.register(database.fileno(), selectors.EVENT_READ)
            selector.register(self._bell, selectors.EVENT_READ)
            while not self._is_over.is_set():
                database.pgconn.consume_input()
                while database.pgconn.notifies():
                    pass
                self._ring()
                selector.select()


def _parse(url: str) -> dict[str, Any]:
    """libpq quotes a URL that it cannot read, and takes a password's unescaped `@` or `/` for part of the address."""
    given: dict[str, Any] | None = None
    with suppress(psycopg.Error, ValueError):
        given = conninfo_to_dict(url)
    if given is None or any("@" in str(given.get(part, "")) for part in ("host", "port", "dbname")):
        raise ValueError("the PostgreSQL URL cannot be read; in a password, write @ as %40, / as %2F and % as %25")
    return given
