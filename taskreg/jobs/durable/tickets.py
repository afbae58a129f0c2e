"""How stored jobs compete with jobs in memory for the pool, without being claimed before there is room.

A ticket stands in the ready queue for a stored job, with its rank and its needs. When its turn comes it holds the
worker and the resources for one round with the store, which claims whatever is best by then. The lock is held.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from taskreg.core.timers import tick_after
from taskreg.jobs.engine import Engine
from taskreg.jobs.job import Job
from taskreg.jobs.options import JobOptions
from taskreg.jobs.ready import NO_DEADLINE
from taskreg.jobs.stores.protocol import Contender
from taskreg.jobs.stores.schema import NEVER
from taskreg.jobs.timing import Alarm

# How long a worker waits for a store that does not answer.
_PATIENCE_NS = 500_000_000


class Tickets:
    def __init__(self, engine: Engine, ring: Callable[[], None]) -> None:
        self.called: list[Job[Any]] = []
        self._engine = engine
        self._ring = ring
        self._issued: dict[Contender, Job[Any]] = {}
        self._patience = Alarm(engine.reactor, self._give_up, engine.attend)

    def __len__(self) -> int:
        return len(self._issued)

    def call(self, ticket: Job[Any], now: int) -> None:
        self.called.append(ticket)
        if not self._engine.reactor.is_closed:
            self._patience.set(tick_after(now, _PATIENCE_NS))
        self._ring()

    def keep_only(self, contenders: list[Contender], spent: list[Job[Any]]) -> None:
        """One that is kept keeps its place in the queue."""
        for contender, ticket in list(self._issued.items()):
            if contender not in contenders or ticket in spent:
                del self._issued[contender]
                self._engine.drop_ticket(ticket)
                if ticket in self.called:
                    self.called.remove(ticket)
        if not self.called:
            self._patience.clear()

    def issue(self, contenders: list[Contender], store_now: int, now: int) -> None:
        for contender in contenders:
            if contender not in self._issued:
                terms = JobOptions()
                terms.priority = contender.priority
                terms.needs = dict(contender.needs) or None
                ticket = self._issued[contender] = Job(self._engine, None, "", terms)
                time_left = (contender.deadline_at - store_now) * 1000
                self._engine.queue_ticket(ticket, NO_DEADLINE if contender.deadline_at == NEVER else now + time_left)

    def clear(self) -> None:
        self.keep_only([], [])

    def _give_up(self) -> bool:
        self.clear()
        self._engine.dispatch(self._engine.reactor.now_ns())
        return True
