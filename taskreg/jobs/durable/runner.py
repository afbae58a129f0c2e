"""The thread that talks to the store while a scheduler is entered.

Each round is one transaction: the outcomes and renewals so far, and claims for the workers that are free. It runs
no job and no callback, so neither can delay a renewal. Leases are timed on a registry of its own for that reason
too: a holder must hear that its lease is ending even when this thread is stuck in a call.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from taskreg.common.text import plain
from taskreg.core.backoff import RetryPolicy
from taskreg.drivers import ThreadDriver
from taskreg.drivers.wakeup import Wakeup
from taskreg.errors import RegistryClosed
from taskreg.jobs.context import Lease
from taskreg.jobs.durable.handle import Waiters
from taskreg.jobs.durable.handlers import Handler
from taskreg.jobs.durable.holdings import Holding, hold, room_in, start
from taskreg.jobs.durable.tickets import Tickets
from taskreg.jobs.engine import Engine
from taskreg.jobs.errors import LONGEST_ERROR, describe
from taskreg.jobs.job import Job
from taskreg.jobs.options import UNSET
from taskreg.jobs.states import ENDINGS, JobState
from taskreg.jobs.stores.protocol import Action, Change, Holder, Reply, Report, Store
from taskreg.registry import TaskRegistry

# The share of a lease after which a holder that could not renew tells the job to stop.
TRUSTED_SHARE = 0.9
# The longest time between rounds. It bounds the harm of a lost notification, or a jump of the store's clock.
LOOK_SECONDS = 2.0
# The least time after a round that did nothing, however often the bell rings.
_PAUSE_SECONDS = 0.01
# How long an outcome waits for others, and for new jobs, to share their commit.
_GATHER_SECONDS = 0.001
# Handlers are often registered just after entering, so a job without one is not reported at once.
_STRANDED_SECONDS = 0.5
# The least time that a shutdown gives the last round.
_FAREWELL_SECONDS = 1.0


class Runner:
    def __init__(
        self,
        engine: Engine,
        store: Store,
        holder: Holder,
        handlers: Mapping[str, Handler],
        waiters: Waiters,
    ) -> None:
        self._engine = engine
        self._store = store
        self._holder = holder
        self._handlers = handlers
        self._waiters = waiters
        self._lease = holder.lease / 1e6
        self._backoff = RetryPolicy(None, initial=0.02, maximum=min(LOOK_SECONDS, self._lease / 8))
        self._held: dict[int, Holding] = {}
        self._bell = Wakeup()
        self._is_rung = False
        self._tickets = engine.tickets = Tickets(engine, self._bell.ring)
        self._is_leaving = False
        self._has_given_up = False
        self._failures = 0
        # How many rounds in a row have claimed a job for every free worker.
        self._full_rounds = 0
        self._began = time.monotonic()
        self._stranded: list[Change] = []
        self._reported: set[tuple[str, str | None]] = set()
        self._timers = TaskRegistry(driver=ThreadDriver())
        self._watchdog = self._timers.schedule_delayed(0, self._check_leases)
        self._stop_watching = store.watch(self.ring)
        self._thread = threading.Thread(target=self._serve, name="taskreg-store", daemon=True)
        self._thread.start()

    def ring(self) -> None:
        if not self._is_rung:
            self._is_rung = True
            self._bell.ring()

    def stop(self, seconds: float) -> bool:
        """Commit the last outcomes and hand back every claim. False if the store would not take them in time."""
        self._stop_watching()
        self._is_leaving = True
        self._bell.ring()
        self._thread.join(max(seconds if self._held else 0, _FAREWELL_SECONDS))
        self._has_given_up = True
        self._timers.close()
        left = list(self._held.values())
        with self._engine.reactor.lock:
            self._report_stranded()
            for holding in left:
                self._engine.journal.tell("abandoned", holding.job, "the store did not take its claim back", None)
        return not left

    def _serve(self) -> None:
        while not (self._has_given_up or (self._is_leaving and not self._held)):
            try:
                earliest, latest = self._exchange()
            except Exception as error:
                earliest = latest = time.monotonic() + self._note_outage(error)
            self._attend()
            self._wait(earliest, latest)

    def _wait(self, earliest: float, latest: float) -> None:
        """Until there is an outcome to commit, or the bell has rung and `earliest` has come, or `latest` has."""
        end = latest
        while True:
            now = time.monotonic()
            if self._is_leaving and not (self._failures and self._held):
                return
            if self._is_rung or self._tickets.called:
                end = min(end, earliest)
            if not self._failures and (ready := sum(holding.has_news() for holding in self._held.values())):
                if ready == len(self._held) and (self._full_rounds > 1 or self._waiters):
                    return
                end = earliest = latest = min(now + _GATHER_SECONDS, latest)
            if now >= end:
                return
            self._bell.wait(end - now)

    def _exchange(self) -> tuple[float, float]:
        """One round. Returns the earliest and the latest time for the next."""
        engine = self._engine
        self._is_rung = False
        self._bell.wait(0)
        holdings = list(self._held.values())
        asked_at = time.monotonic()
        renew = any(asked_at >= holding.asked_at + self._lease / 2 for holding in holdings)
        with engine.reactor.lock:
            called = list(self._tickets.called)
            room = room_in(engine, holdings, self._handlers, self._tickets)
        reports = [holding.report(renew, self._is_leaving) for holding in holdings]
        reply = self._store.exchange(self._holder, reports, room)
        self._apply(holdings, reports, called, reply, asked_at)
        self._full_rounds = self._full_rounds + 1 if len(reply.claims) >= room.workers else 0

        now = time.monotonic()
        latest = now + LOOK_SECONDS
        if reply.next_wake is not None:
            latest = min(latest, now + (reply.next_wake - reply.now) / 1e6)
        if self._stranded:
            latest = min(latest, now + _STRANDED_SECONDS)
        for holding in self._held.values():
            latest = min(latest, holding.asked_at + self._lease / 2)
        pause = _GATHER_SECONDS if reply.claims else 0 if reply.changes else _PAUSE_SECONDS
        return now + pause, latest

    def _apply(
        self, holdings: list[Holding], reports: list[Report], called: list[Job[Any]], reply: Reply, asked_at: float
    ) -> None:
        engine = self._engine
        until = asked_at + self._lease * TRUSTED_SHARE
        taken = [
            hold(engine, claim, self._handlers[claim.handler].function, Lease(claim.epoch, until), asked_at, self._bell)
            for claim in reply.claims
        ]
        self._stranded = [each for each in reply.stranded if (each.handler, each.error) not in self._reported]
        with engine.reactor.lock:
            if self._failures:
                self._failures = 0
                engine.journal.post("store_recovered", (None, "", 0, 0, UNSET, None), None)
            for change in reply.changes:
                self._record(change)
            for holding, report in zip(holdings, reports, strict=True):
                self._settle(holding, report.action, reply, asked_at, until)
            for holding in taken:
                self._held[holding.claim.epoch] = holding
            now = engine.reactor.now_ns()
            self._tickets.keep_only(reply.contenders, called)
            start(engine, taken, reply.now, now)
            if reply.contenders and not (engine.is_closed or self._is_leaving):
                self._tickets.issue(reply.contenders, reply.now, now)
                engine.dispatch(now)
            if self._stranded and asked_at >= self._began + _STRANDED_SECONDS:
                self._report_stranded()
        for change in reply.changes:
            self._waiters.wake(change.id)
        if self._held and self._watchdog.done():
            self._arm_watchdog()

    # The engine's lock is held in these.

    def _settle(self, holding: Holding, action: Action, reply: Reply, asked_at: float, until: float) -> None:
        engine = self._engine
        refusal = reply.fenced.get(holding.claim.epoch)
        if refusal is not None and not holding.is_spent:
            holding.is_spent = True
            engine.journal.fenced += 1
            engine.journal.tell("fenced", holding.job, str(refusal), None)
            engine.stop(holding.job, str(refusal))
        if action is Action.RENEW or action is Action.EXPIRE:
            holding.asked_at = asked_at
            holding.lease.until = until
            holding.is_spent |= action is Action.EXPIRE
        elif action is not Action.CHECK:
            del self._held[holding.claim.epoch]

    def _record(self, change: Change) -> None:
        journal = self._engine.journal
        holding = self._held.get(change.epoch)
        job = None if holding is None else holding.job
        lateness = UNSET if job is None else job._lateness
        error = change.error and plain(change.error, LONGEST_ERROR)
        if change.kind in ENDINGS:
            journal.log_ending(change.id, change.handler, JobState(change.kind), change.attempts, lateness, error)
        journal.retried += change.kind == "retrying"
        if change.kind != "succeeded" or job is None or job._is_traced:
            details = (change.id, change.handler, change.attempts, job._urgency if job else 0, lateness, error)
            journal.post(change.kind, details, job._failure if job and change.kind == "failed" else None)

    def _report_stranded(self) -> None:
        for change in self._stranded:
            if change.kind != "unknown_handler" or change.handler not in self._handlers:
                self._reported.add((change.handler, change.error))
                self._record(change)
        self._stranded = []

    # And not in these.

    def _note_outage(self, error: Exception) -> float:
        """Returns how long to wait. An outage is one event, and then one at each doubling of the failures."""
        self._failures += 1
        text = describe(error)
        with self._engine.reactor.lock:
            self._tickets.clear()
            self._engine.dispatch(self._engine.reactor.now_ns())
            self._engine.journal.store_errors += 1
            if self._failures.bit_count() == 1:
                self._engine.journal.post("store_error", (None, "", self._failures, 0, UNSET, text), None)
        return self._backoff.delay(self._failures)

    def _attend(self) -> None:
        engine = self._engine
        engine.attend_quietly()
        if engine.journal.has_events and not engine.journal.courier:
            # At the interpreter's exit no thread starts, and nobody is left to hear.
            with suppress(RuntimeError):
                threading.Thread(target=engine.attend, name="taskreg-events", daemon=True).start()

    def _arm_watchdog(self) -> None:
        ends = [holding.lease.until for holding in list(self._held.values()) if not holding.job._is_over]
        if ends:
            with suppress(RegistryClosed):
                self._watchdog.reschedule(min(ends) - time.monotonic())

    def _check_leases(self) -> None:
        engine = self._engine
        now = time.monotonic()
        with engine.reactor.lock:
            for holding in self._held.values():
                if now >= holding.lease.until and engine.stop(holding.job, "its lease ran out"):
                    engine.journal.tell("lease_lost", holding.job, "it could not be renewed in time", None)
            engine.dispatch(engine.reactor.now_ns())
        self._attend()
        self._arm_watchdog()
