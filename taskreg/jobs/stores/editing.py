"""What programs and operators do to stored jobs: declare, cancel, retry and remove."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter

from taskreg.jobs.errors import JobConflict
from taskreg.jobs.options import UNSET
from taskreg.jobs.stores.encoding import read_options, same_arguments, to_json, write_lane
from taskreg.jobs.stores.protocol import Definition
from taskreg.jobs.stores.row import BLOCKED, CANCELLED, COLUMNS, ENDED, SUCCEEDED, Row, new_row
from taskreg.jobs.stores.schema import NEVER, VERSION
from taskreg.jobs.stores.transaction import Connection, Raced, Transaction, blockage

_INTO = (
    "INSERT INTO taskreg_jobs (id, handler, options, priority, lane, arguments, after_ids, state, scheduled_for, "
    "next_run, created_at, deadline_at, wake_at, unmet, last_error)"
)
_INSERT = f"{_INTO} VALUES ({', '.join('?' * 15)}) ON CONFLICT (id) DO NOTHING"
_INSERT_DUE = (
    f"{_INTO} SELECT ?, ?, ?, ?, ?, ?, '[]', 'queued', {{now}}, {{now}}, {{now}}, {NEVER}, NULL, 0, NULL "
    f"FROM taskreg_meta WHERE version = {VERSION} ON CONFLICT (id) DO NOTHING {{announce}}"
)
_EXISTING = f"SELECT {COLUMNS}, arguments, after_ids FROM taskreg_jobs WHERE id {{among}} ORDER BY id {{lock}}"
_REDEFINE = "UPDATE taskreg_jobs SET handler = ?, options = ?, priority = ?, arguments = ?, after_ids = ? WHERE id = ?"


def is_simply_due(job: Definition) -> bool:
    terms = read_options(job.options).terms
    return not (job.after or terms.recurs or terms.at is not None) and terms.delay == terms.deadline == UNSET


def insert_due(connection: Connection, job: Definition) -> bool:
    """The usual case in one statement. False if it takes a closer look."""
    priority = read_options(job.options).terms.priority
    lane = write_lane(job.handler, job.options, False)
    return connection.write(_INSERT_DUE, (job.id, job.handler, job.options, priority, lane, job.arguments)) == 1


def declare(transaction: Transaction, definitions: Sequence[Definition]) -> None:
    wanted: dict[str, Definition] = {}
    for job in definitions:
        earlier = wanted.get(job.id)
        if earlier is not None and not job.replace:
            _refuse_other(job, _differences(job, earlier.handler, earlier.options, earlier.arguments, _ids(earlier)))
        else:
            wanted[job.id] = job
    named = [*wanted, *{parent for job in wanted.values() for parent in job.after}]
    rows = {row.id: row for row in transaction.select(_EXISTING, (transaction.connection.among(named),))}
    inserts: list[tuple[object, ...]] = []
    waits: list[tuple[str, str]] = []
    replaced: list[Row] = []
    for job in _parents_first(wanted):
        row = rows.get(job.id)
        if row is None:
            row = rows[job.id] = new_row(job.id, job.handler, job.options)
        elif not (differences := _differences(job, row.handler, row.options_text, *row.extra)):
            continue
        elif job.replace:
            _redefine(transaction, row, job)
            replaced.append(row)
        else:
            _refuse_other(job, differences)
        unmet = _unmet_parents(job, rows) if job.after else []
        waits += [(parent.id, job.id) for parent in unmet]
        row.unmet = len(unmet)
        row.start(transaction.now)
        _block_if_doomed(transaction, row, unmet)
        if not row.seq:
            inserts.append(_insert_values(row, job, transaction.now))
    if inserts and transaction.connection.write_many(_INSERT, inserts) != len(inserts):
        raise Raced
    if waits:
        transaction.connection.write_many("INSERT INTO taskreg_waits (parent, child) VALUES (?, ?)", waits)
    for row in replaced:
        transaction.save(row)
    for row in replaced:
        _refuse_cycle(transaction, row.id)
        _tell_dependants(transaction, row)
    transaction.has_news = bool(inserts or replaced)


def cancel(transaction: Transaction, job_id: str) -> bool:
    row = transaction.require(job_id)
    if row.state in ENDED:
        return False
    transaction.end(row, CANCELLED)
    transaction.has_news = True
    return True


def retry(transaction: Transaction, job_id: str) -> None:
    row = transaction.require(job_id)
    if row.state not in ENDED or row.state == SUCCEEDED:
        raise JobConflict(f"job {job_id!r} is {row.state}: only a failed, blocked or cancelled job can be retried")
    _restart(transaction, row)
    if row.state == BLOCKED:
        raise JobConflict(f"job {job_id!r} cannot be retried: {row.last_error}")
    _tell_dependants(transaction, row)


def remove(transaction: Transaction, job_id: str) -> None:
    transaction.require(job_id)
    transaction.block_dependants(job_id, f"it depends on job {job_id!r}, which was removed")
    transaction.settle()
    transaction.drop_waits_for([job_id])
    transaction.delete([job_id])
    transaction.has_news = True


def _ids(job: Definition) -> str:
    return to_json(job.after) if job.after else "[]"


def _differences(job: Definition, handler: str, options: str, arguments: bytes, after_ids: str) -> list[str]:
    found = []
    if options != job.options:
        ours, theirs = read_options(job.options).fields, read_options(options).fields
        found = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)) or ["options"]
    same = {
        "handler": handler == job.handler,
        "arguments": same_arguments(arguments, job.arguments),
        "after": after_ids == _ids(job),
    }
    return found + [name for name, is_same in same.items() if not is_same]


def _refuse_other(job: Definition, differences: list[str]) -> None:
    if differences:
        raise JobConflict(f"job {job.id!r} is declared with other {', '.join(differences)}; replace=True changes it")


def _parents_first(wanted: dict[str, Definition]) -> Iterable[Definition]:
    seen: set[str] = set()
    for job in wanted.values():
        if any(parent in wanted and parent not in seen for parent in job.after):
            break
        seen.add(job.id)
    else:
        return wanted.values()
    try:
        order = TopologicalSorter({job.id: job.after for job in wanted.values()}).static_order()
        return [wanted[job_id] for job_id in order if job_id in wanted]
    except CycleError as error:
        raise ValueError(f"jobs cannot wait for one another: {' -> '.join(error.args[1][:12])}") from None


def _unmet_parents(job: Definition, rows: dict[str, Row]) -> list[Row]:
    for parent in job.after:
        if parent not in rows:
            raise ValueError(f"job {job.id!r} is to run after {parent!r}, which is not in the store")
    return [rows[parent] for parent in job.after if rows[parent].state != SUCCEEDED]


def _block_if_doomed(transaction: Transaction, row: Row, unmet: Iterable[Row]) -> None:
    for parent in unmet:
        if parent.state in ENDED:
            row.last_error = blockage(parent)
            row.end(BLOCKED, transaction.prune_at)
            return


def _insert_values(row: Row, job: Definition, now: int) -> tuple[object, ...]:
    return (
        row.id, row.handler, job.options, row.priority, row.lane, job.arguments, _ids(job), row.state,
        row.scheduled_for, row.next_run, now, row.deadline_at, row.wake_at, row.unmet, row.last_error,
    )  # fmt: skip


def _redefine(transaction: Transaction, row: Row, job: Definition) -> None:
    row.handler, row.options_text, row.options = job.handler, job.options, read_options(job.options)
    priority = row.options.terms.priority
    transaction.write(_REDEFINE, (job.handler, job.options, priority, job.arguments, _ids(job), job.id))
    transaction.write("DELETE FROM taskreg_waits WHERE child = ?", (job.id,))


def _refuse_cycle(transaction: Transaction, job_id: str) -> None:
    seen: set[str] = set()
    generation = {job_id}
    while generation:
        generation = {child for _, child in transaction.children(list(generation))} - seen
        if job_id in generation:
            raise ValueError(f"jobs cannot wait for one another: {job_id!r} would come after itself")
        seen |= generation


def _restart(transaction: Transaction, row: Row) -> None:
    """Give it a new set of attempts and a new deadline. A run that was due keeps its `scheduled_for`."""
    now = transaction.now
    due = row.scheduled_for
    row.plan(max(due, now))
    row.scheduled_for = due
    row.place(now)
    if row.unmet:
        parents = [
            parent for (parent,) in transaction.read("SELECT parent FROM taskreg_waits WHERE child = ?", (row.id,))
        ]
        _block_if_doomed(transaction, row, transaction.load(parents).values())
    transaction.save(row)


def _tell_dependants(transaction: Transaction, first: Row) -> None:
    """`first` has a new life: revive what it had blocked, unless it is blocked itself."""
    if first.state == BLOCKED:
        transaction.block_dependants(first.id, blockage(first))
        return
    revived = [first.id]
    while revived:
        children = [child for _, child in transaction.children(revived)]
        blocked = [row for row in transaction.load(children).values() if row.state == BLOCKED]
        for row in blocked:
            _restart(transaction, row)
        revived = [row.id for row in blocked if row.state != BLOCKED]
