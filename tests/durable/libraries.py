"""An application's database connection in each library that `connection=` takes, behind the same few calls.

A test drives the async ones step by step on a loop of their own, so that one test serves all.
"""

import asyncio
import contextlib
import sqlite3

import pytest


class Application(contextlib.ExitStack):
    """`connection` is what it passes to taskreg. It begins a transaction as its library's users do."""

    runner = None

    def call(self, target, name, *args, **keywords):
        """The method of that name, or its async form."""
        if self.runner is None:
            return getattr(target, name)(*args, **keywords)
        return self.runner.run(getattr(target, f"{name}_async")(*args, **keywords))

    def wait(self, value):
        async def awaited():
            return await value

        return value if self.runner is None else self.runner.run(awaited())

    @contextlib.contextmanager
    def entered(self, manager):
        if self.runner is None:
            with manager:
                yield
            return
        stack = contextlib.AsyncExitStack()
        self.wait(stack.enter_async_context(manager))
        try:
            yield
        except BaseException as error:
            self.wait(stack.__aexit__(type(error), error, None))
            raise
        self.wait(stack.aclose())

    def disconnect(self):
        self.wait(self.connection.close())


class Sqlite3(Application):
    def __init__(self, url):
        super().__init__()
        self.connection = sqlite3.connect(url.removeprefix("sqlite:///"))
        self.connection.row_factory = lambda cursor, row: dict(enumerate(map(repr, row)))
        self.connection.text_factory = bytes
        self.callback(self.disconnect)

    def sql(self, statement):
        self.connection.execute(statement)

    def transaction(self):
        return self.connection

    @contextlib.contextmanager
    def savepoint(self):
        self.sql("SAVEPOINT mine")
        try:
            yield
        except BaseException:
            self.sql("ROLLBACK TO mine")
            raise
        finally:
            self.sql("RELEASE mine")


class Psycopg(Application):
    def __init__(self, url, is_async=False):
        super().__init__()
        psycopg = pytest.importorskip("psycopg")
        self.runner = self.enter_context(asyncio.Runner()) if is_async else None
        kind = psycopg.AsyncConnection if is_async else psycopg.Connection
        self.connection = self.wait(kind.connect(url, autocommit=True, row_factory=psycopg.rows.dict_row))
        self.callback(self.disconnect)

    def sql(self, statement):
        self.wait(self.connection.execute(statement))

    def transaction(self):
        return self.entered(self.connection.transaction())

    savepoint = transaction


class SqlAlchemy(Application):
    def __init__(self, url, driver, has_session):
        super().__init__()
        self._sqlalchemy = pytest.importorskip("sqlalchemy")
        pytest.importorskip(driver.replace("pysqlite", "sqlite3").removesuffix("_async"))
        from sqlalchemy import orm
        from sqlalchemy.ext import asyncio as ext

        url = url.replace("://", f"+{driver}://", 1)
        if driver == "asyncpg":
            # It takes no `options`, so its search_path is not the store's.
            url = url.partition("?")[0]
        is_async = driver in ("asyncpg", "aiosqlite", "psycopg_async")
        self.runner = self.enter_context(asyncio.Runner()) if is_async else None
        engine = (ext.create_async_engine if is_async else self._sqlalchemy.create_engine)(url)
        self.callback(lambda: self.wait(engine.dispose()))
        session = ext.AsyncSession if is_async else orm.Session
        self.connection = session(engine, close_resets_only=False) if has_session else self.wait(engine.connect())
        self.callback(self.disconnect)

    def sql(self, statement):
        self.wait(self.connection.execute(self._sqlalchemy.text(statement)))

    def transaction(self):
        return self.entered(self.connection.begin())

    def savepoint(self):
        return self.entered(self.connection.begin_nested())


class Django(Application):
    def __init__(self, url):
        super().__init__()
        django = pytest.importorskip("django")
        from django import db
        from django.conf import settings

        if not settings.configured:
            settings.configure()
            django.setup()
        if url.startswith("sqlite"):
            given = {"ENGINE": "django.db.backends.sqlite3", "NAME": url.removeprefix("sqlite:///")}
        else:
            options = pytest.importorskip("psycopg.conninfo").conninfo_to_dict(url)
            given = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
        db.connections.settings.update(db.connections.configure_settings({"default": given}))
        db.connections["default"] = db.connections.create_connection("default")
        self.connection = db.connection
        self.callback(db.connections["default"].close)

    def sql(self, statement):
        with self.connection.cursor() as cursor:
            cursor.execute(statement)

    def transaction(self):
        from django.db import transaction

        return transaction.atomic()

    savepoint = transaction

    def disconnect(self):
        # Django would connect again after its own `close`.
        self.connection.ensure_connection()
        self.connection.connection.close()


# By name: the kind of site, and what connects to it.
LIBRARIES = {
    "sqlite3": ("sqlite", Sqlite3),
    "psycopg": ("postgres", Psycopg),
    "psycopg-async": ("postgres", lambda url: Psycopg(url, is_async=True)),
    "django-sqlite": ("sqlite", Django),
    "django-postgres": ("postgres", Django),
    "sqlalchemy-sqlite-connection": ("sqlite", lambda url: SqlAlchemy(url, "pysqlite", False)),
    "sqlalchemy-sqlite-session": ("sqlite", lambda url: SqlAlchemy(url, "pysqlite", True)),
    "sqlalchemy-aiosqlite-session": ("sqlite", lambda url: SqlAlchemy(url, "aiosqlite", True)),
    "sqlalchemy-psycopg-connection": ("postgres", lambda url: SqlAlchemy(url, "psycopg", False)),
    "sqlalchemy-psycopg-session": ("postgres", lambda url: SqlAlchemy(url, "psycopg", True)),
    "sqlalchemy-psycopg-async-session": ("postgres", lambda url: SqlAlchemy(url, "psycopg_async", True)),
    "sqlalchemy-asyncpg-connection": ("postgres", lambda url: SqlAlchemy(url, "asyncpg", False)),
    "sqlalchemy-asyncpg-session": ("postgres", lambda url: SqlAlchemy(url, "asyncpg", True)),
}
