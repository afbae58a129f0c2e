"""A store's connections, which threads take turns on.

No connection crosses a fork. SQLite can corrupt a file if one does, and PostgreSQL would mix two processes' words
on one socket. So a fork waits for calls in progress, and closes every connection first.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque

from taskreg.jobs.stores.protocol import Definition
from taskreg.jobs.stores.transaction import Connection


class Rider:
    """A new job whose caller waits for the line. Whoever commits there first takes it along, to share the sync."""

    def __init__(self, job: Definition) -> None:
        self.job = job
        self.is_committed = False


class Line:
    """One connection, opened when it is needed, for one thread at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._turnstile = threading.Lock()
        self.connection: Connection | None = None
        self.riders: deque[Rider] = deque()
        with _lines_lock:
            _lines.add(self)

    def __enter__(self) -> None:
        # Whoever is next holds the turnstile, so a thread that calls in a tight loop cannot take every turn.
        with self._turnstile:
            self.lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self.lock.release()

    def forget_waiters(self) -> None:
        self._turnstile = threading.Lock()
        self.riders.clear()

    def hang_up(self) -> None:
        """The lock is held."""
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.close()

    def __del__(self) -> None:
        self.hang_up()


_lines: weakref.WeakSet[Line] = weakref.WeakSet()
_lines_lock = threading.Lock()
_held: list[Line] = []


def _before_fork() -> None:
    _lines_lock.acquire()
    for line in list(_lines):
        line.lock.acquire()
        _held.append(line)
        line.hang_up()


def _after_fork() -> None:
    while _held:
        _held.pop().lock.release()
    _lines_lock.release()


def _in_child() -> None:
    for line in _held:
        line.forget_waiters()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
