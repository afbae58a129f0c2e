"""The sessions that a process keeps open to PostgreSQL.

A few are enough for any number of threads, since calls are short. But a call may wait long for a row that an
application's open transaction has locked, and that must hold up no other: so when no session has come back for a
while, one more is opened.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable

from taskreg.jobs.databases.postgres_session import PostgresSession

POOL_SIZE = 4
# How long the pool may be stalled before it grows.
_STALL_SECONDS = 0.05


class Pool:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[PostgresSession] = []
        self._waiting: deque[threading.Lock] = deque()
        # Calls that have a session or wait for one, and how many have ended.
        self._users = 0
        self._returns = 0
        self._process = os.getpid()

    def take(self, connect: Callable[[], PostgresSession], is_urgent: bool) -> tuple[PostgresSession, bool]:
        """A session, and whether it was open already. An urgent call never waits for one."""
        if self._process != os.getpid():
            # psycopg does not close a connection in a process that did not open it.
            self._reset()
        with self._lock:
            self._users += 1
            turn = None
            if not is_urgent and self._users > POOL_SIZE:
                turn = threading.Lock()
                turn.acquire()
                self._waiting.append(turn)
        try:
            if turn is not None:
                self._wait(turn)
            with self._lock:
                if self._idle:
                    return self._idle.pop(), True
            return connect(), False
        except BaseException:
            self.give_back(None)
            raise

    def give_back(self, session: PostgresSession | None) -> None:
        """None stands for one that was closed."""
        with self._lock:
            self._users -= 1
            self._returns += 1
            # One more than the pool's size stays open, for urgent calls.
            if session is not None and len(self._idle) <= POOL_SIZE and not session.is_worn_out:
                self._idle.append(session)
                session = None
            if self._waiting:
                self._waiting.popleft().release()
        if session is not None:
            session.close()

    def close_idle(self) -> None:
        if self._process != os.getpid():
            self._reset()
        with self._lock:
            idle, self._idle = self._idle, []
        for session in idle:
            session.close()

    __del__ = close_idle

    def _wait(self, turn: threading.Lock) -> None:
        try:
            while True:
                returns = self._returns
                if turn.acquire(timeout=_STALL_SECONDS):
                    return
                with self._lock:
                    if self._returns == returns and self._waiting and self._waiting[0] is turn:
                        # It counts as a return, so that the pool grows by one at a time.
                        self._returns += 1
                        return
        finally:
            with self._lock:
                if turn in self._waiting:
                    self._waiting.remove(turn)
