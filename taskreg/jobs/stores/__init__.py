"""Where durable jobs are kept: the `Store` protocol, and its SQLite and PostgreSQL forms."""

from __future__ import annotations

from taskreg.common.durations import Duration
from taskreg.jobs.stores.protocol import KEEP_RECEIPTS, Store, StoredJob

__all__ = ["Store", "StoredJob", "open_store"]


def open_store(url: str, *, create: bool = True, keep_receipts: Duration = KEEP_RECEIPTS) -> Store:
    """The store at `url`, which connects when it is first used. Without `create`, it has to exist by then."""
    if not isinstance(url, str):
        raise TypeError(f"store must be a Store or a URL, not {type(url).__name__}")
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower() == "sqlite" and rest.startswith("/"):
        from taskreg.jobs.stores.sqlite import SqliteStore

        return SqliteStore(rest[1:], create=create, keep_receipts=keep_receipts)
    if scheme.lower() in ("postgresql", "postgres"):
        from taskreg.jobs.stores.postgres import PostgresStore

        return PostgresStore(f"postgresql://{rest}", create=create, keep_receipts=keep_receipts)
    # The text is not repeated, because it may hold a password.
    raise ValueError("a store's URL is sqlite:///relative.db, sqlite:////absolute.db or postgresql://user@host/name")
