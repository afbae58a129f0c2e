"""An empty place for a store, of either kind, whose clock a test may stop and move."""

import contextlib
import itertools
import sqlite3

from taskreg.jobs import Scheduler, open_store
from taskreg.jobs.databases.sqlite import SqliteDatabase
from taskreg.jobs.stores.sql import SqlStore

_schemas = itertools.count()


class Site(contextlib.ExitStack):
    frozen = None

    def store(self, **keywords):
        return self.enter_context(contextlib.closing(self._open(**keywords)))

    def scheduler(self, workers=2, **keywords):
        """Not yet entered. Its events are in `.events`."""
        events = []
        jobs = Scheduler(workers, **{"store": self.store(), "on_event": events.append} | keywords)
        jobs.events = events
        self.callback(jobs.shutdown, 10, cancel=True)
        return jobs

    def freeze(self, moment):
        """Call this before the first store is opened."""
        self.frozen = moment.timestamp()
        self.advance(0)

    def advance(self, seconds):
        self.frozen += seconds


class SqliteSite(Site):
    def __init__(self, path):
        super().__init__()
        self.path = path
        self.url = f"sqlite:///{path}"

    def _open(self, create=True, **keywords):
        clock = self.frozen and (lambda: round(self.frozen * 1e6))
        return SqlStore(SqliteDatabase(self.path, create=create, clock=clock), create, **keywords)

    def sql(self, statement):
        with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()

    @contextlib.contextmanager
    def locked(self):
        with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield


class PostgresSite(Site):
    """A schema of its own. It comes before `pg_catalog`, so that it can stand in for the server's clock."""

    def __init__(self, server):
        super().__init__()
        self.server = server
        self._schema = f"site{next(_schemas)}"
        self.url = f"{server.url()}?options=-csearch_path%3D{self._schema},pg_catalog"
        self.sql(f"CREATE SCHEMA {self._schema}")

    def _open(self, **keywords):
        return open_store(self.url, **keywords)

    def sql(self, statement):
        with self.server.connect() as connection:
            connection.execute(f"SET search_path = {self._schema}")
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    @contextlib.contextmanager
    def locked(self):
        with self.server.connect() as connection, connection.transaction():
            connection.execute(f"LOCK TABLE {self._schema}.taskreg_meta")
            yield

    def advance(self, seconds):
        super().advance(seconds)
        self.sql(
            "CREATE OR REPLACE FUNCTION clock_timestamp() RETURNS timestamptz "
            f"LANGUAGE sql AS 'SELECT to_timestamp({self.frozen})'"
        )
