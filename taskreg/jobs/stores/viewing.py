"""Stored jobs as people and programs read them. Nothing here locks or writes."""

from __future__ import annotations

import json
from collections.abc import Collection
from datetime import datetime

from taskreg.jobs.calendars import FIRST_INSTANT, LAST_INSTANT, to_datetime
from taskreg.jobs.states import TENTHS_GONE, JobState, Urgency
from taskreg.jobs.stores.protocol import Order, Receipt, StoredJob
from taskreg.jobs.stores.row import COLUMNS, ENDED, FAILED, RUNNING, Row
from taskreg.jobs.stores.schema import NEVER
from taskreg.jobs.stores.transaction import Transaction

_ORDERS = {
    "registered": "ORDER BY seq",
    "next_run": "ORDER BY next_run, seq",
    "failed_at": "AND failed_at IS NOT NULL ORDER BY failed_at DESC, seq",
}


def get(transaction: Transaction, job_id: str) -> StoredJob:
    statement = f"SELECT {COLUMNS}, created_at, after_ids, result, arguments FROM taskreg_jobs WHERE id = ?"
    for job in _views(transaction, transaction.select(statement, (job_id,))):
        return job
    raise transaction.not_found(job_id)


def jobs(transaction: Transaction, states: Collection[JobState], order: Order, limit: int | None) -> list[StoredJob]:
    among = transaction.connection.among([JobState(state).value for state in states or JobState])
    statement = (
        f"SELECT {COLUMNS}, created_at, after_ids, NULL, NULL FROM taskreg_jobs "
        f"WHERE state {{among}} {_ORDERS[order]} LIMIT ?"
    )
    return _views(transaction, transaction.select(statement, (among, NEVER if limit is None else min(limit, NEVER))))


def counts(transaction: Transaction) -> dict[JobState, int]:
    found = dict(transaction.read("SELECT state, count(*) FROM taskreg_jobs GROUP BY state"))
    return {state: found.get(state.value, 0) for state in JobState}


def _views(transaction: Transaction, rows: list[Row]) -> list[StoredJob]:
    waiting_for: dict[str, list[str]] = {row.id: [] for row in rows if row.unmet}
    if waiting_for:
        among = transaction.connection.among(list(waiting_for))
        for child, parent in transaction.read("SELECT child, parent FROM taskreg_waits WHERE child {among}", (among,)):
            waiting_for[child].append(parent)
    seen_at = _moment(transaction.now)
    return [_view(row, tuple(sorted(waiting_for.get(row.id, ()))), transaction.now, seen_at) for row in rows]


def _view(row: Row, waiting_for: tuple[str, ...], now: int, seen_at: datetime) -> StoredJob:
    created_at, after_ids, result, arguments = row.extra
    receipt = None
    if row.receipt_state is not None:
        moments = _moment(row.receipt_for or 0), _moment(row.receipt_at or 0)
        receipt = Receipt(JobState(row.receipt_state), *moments, row.receipt_epoch or 0, result)
    return StoredJob(
        id=row.id,
        handler=row.handler,
        state=JobState(row.state),
        urgency=_urgency(row, now),
        priority=row.priority,
        options=dict(row.options.fields),
        after=() if after_ids == "[]" else tuple(json.loads(after_ids)),
        waiting_for=waiting_for,
        scheduled_for=_moment(row.scheduled_for),
        next_run=None if row.state in ENDED or row.state == RUNNING else _moment(row.next_run),
        deadline_at=None if row.deadline_at == NEVER else _moment(row.deadline_at),
        attempts=row.attempts,
        crashes=row.crashes,
        owner=row.owner,
        lease_until=None if row.lease_until is None else _moment(row.lease_until),
        epoch=row.epoch,
        receipt=receipt,
        last_error=row.last_error,
        failed_at=None if row.failed_at is None else _moment(row.failed_at),
        created_at=_moment(created_at),
        seen_at=seen_at,
        arguments=arguments,
    )


def _moment(instant: int) -> datetime:
    return to_datetime(max(FIRST_INSTANT, min(instant, LAST_INSTANT)))


def _urgency(row: Row, now: int) -> Urgency:
    if row.deadline_at == NEVER:
        return Urgency.NORMAL
    if row.state in ENDED:
        is_late = row.state == FAILED and (row.last_error or "").startswith("DeadlineExceeded")
        return Urgency.EXCEEDED if is_late else Urgency.NORMAL
    length = row.options.terms.deadline // 1000
    gone = now - (row.deadline_at - length)
    return Urgency(sum(gone * 10 >= length * tenths for tenths in TENTHS_GONE[1:]))
