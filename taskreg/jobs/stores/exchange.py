# Compiled by mypyc.
"""A holder's one transaction: its reports, then the jobs whose time has come, then new claims."""

from __future__ import annotations

from typing import Any, Final

from taskreg.jobs.errors import Fenced
from taskreg.jobs.stores.claiming import claim, contenders
from taskreg.jobs.stores.protocol import Action, Holder, Reply, Report, Room
from taskreg.jobs.stores.row import CANCELLED, COLUMNS, ENDED, FAILED, RUNNING, SCHEDULED, SUCCEEDED, Row
from taskreg.jobs.stores.transaction import Transaction

# How many due rows one exchange moves on, which bounds how long it keeps others out.
WAKE_BATCH: Final = 1000
_DUE: Final = (
    "SELECT " + COLUMNS + " FROM taskreg_jobs WHERE wake_at <= ? ORDER BY wake_at LIMIT " + str(WAKE_BATCH) + " {skip}"
)
# When to look again at rows that another transaction had locked.
_LOCKED_WAIT: Final = 20_000


def exchange(transaction: Transaction, holder: Holder, reports: Any, room: Room) -> Reply:
    now = transaction.now
    reply = Reply(now, changes=transaction.changes)
    if reports:
        rows = transaction.load([report.claim.id for report in reports])
        for report in reports:
            loss = _apply(transaction, holder, report, rows.get(report.claim.id))
            if loss is not None:
                reply.fenced[report.claim.epoch] = Fenced(f"the claim with epoch {report.claim.epoch} is void: {loss}")
    if transaction.first_wake is not None and transaction.first_wake <= now:
        _wake_due(transaction, holder)
    transaction.settle()
    was_contended = claim(transaction, holder, room, reply)
    transaction.settle()
    if room.is_shared:
        reply.contenders = contenders(transaction, room, reply)
    reply.next_wake = transaction.first_wake
    if was_contended:
        reply.next_wake = min(reply.next_wake or now + _LOCKED_WAIT, now + _LOCKED_WAIT)
    return reply


def _apply(transaction: Transaction, holder: Holder, report: Report, row: Row | None) -> str | None:
    """Returns why the claim is void, if it is."""
    now = transaction.now
    action = report.action
    epoch = report.claim.epoch
    if row is None:
        return "the job was removed"
    if row.receipt_epoch == epoch and (action is Action.SUCCEED or action is Action.FAIL):
        # It is sent again because the answer to its commit was lost.
        return None
    if row.epoch != epoch:
        return "the job was claimed again"
    if row.lease_until is None:
        return "its lease has ended"
    is_running = row.state == RUNNING
    if action is Action.RENEW or action is Action.EXPIRE:
        row.renew(now + holder.lease, holder.clock_skew)
    elif action is Action.RELEASE or (not is_running and action is not Action.CHECK):
        row.release(now)
        if is_running:
            transaction.note("released", row, epoch)
    if action is not Action.CHECK:
        transaction.save(row)
    if not is_running:
        return "the job was cancelled" if row.state == CANCELLED else "the job has moved on"
    if action is Action.SUCCEED:
        row.lease_until = row.takeover_at = None
        transaction.conclude(row, SUCCEEDED, report.result, epoch)
    elif action is Action.EXPIRE:
        row.note_error(report.error, now)
        transaction.conclude(row, FAILED, None, epoch)
    elif action is Action.FAIL:
        row.lease_until = row.takeover_at = None
        row.note_error(report.error, now)
        if row.plan_retry(report.error_types, now):
            row.write_receipt(FAILED, None, epoch, now)
            transaction.note("retrying", row, epoch)
            transaction.save(row)
        else:
            transaction.conclude(row, FAILED, None, epoch)
    return None


def _wake_due(transaction: Transaction, holder: Holder) -> None:
    now = transaction.now
    rows = transaction.select(_DUE, (now,))
    spent = [row.id for row in rows if row.state in ENDED]
    for row in rows:
        if row.state not in ENDED:
            _wake(transaction, holder, row)
            transaction.save(row)
    if spent:
        # Whatever still waits for one of these is blocked already.
        transaction.drop_waits_for(spent)
        transaction.delete(spent)
    first: int | None = transaction.read("SELECT min(wake_at) FROM taskreg_jobs WHERE wake_at IS NOT NULL")[0][0]
    transaction.first_wake = first if rows or first is None else max(first, now + _LOCKED_WAIT)


def _wake(transaction: Transaction, holder: Holder, row: Row) -> None:
    now = transaction.now
    if row.state == RUNNING:
        takeover_at = (row.lease_until or 0) + holder.clock_skew
        if takeover_at > now:
            row.wake_at = takeover_at
            return
        if not row.note_crash(now):
            transaction.note(FAILED, row, 0)
            transaction.end(row, FAILED)
            return
        transaction.note("taken_over", row, 0)
    elif row.state == SCHEDULED and not row.attempts and row.next_run <= now and not row.catch_up(now):
        row.last_error = "it was missed, and misfire is 'skip'"
        transaction.note("skipped", row, 0)
        if not row.plan_next(now):
            transaction.end(row, CANCELLED)
        return
    if row.deadline_at <= now:
        row.note_error("DeadlineExceeded: its deadline passed before it could run", now)
        transaction.conclude(row, FAILED, None, 0)
    else:
        row.place(now)
