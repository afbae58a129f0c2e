"""`taskreg jobs`: look at durable jobs, and cancel, retry or remove them."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import fields
from datetime import datetime
from typing import Any

from taskreg.cli import CommandError
from taskreg.cli.bodies import jsonable
from taskreg.cli.stored import add_store_option, existing_store, relative, schedule, timestamp
from taskreg.common.text import plain
from taskreg.errors import ProtocolError
from taskreg.jobs import JobConflict, JobNotFound, JobState, Store, StoredJob
from taskreg.jobs.errors import LONGEST_ERROR
from taskreg.jobs.stores.encoding import MAX_NAME, unpack_arguments
from taskreg.wire.payload import unpack

_ACTIONS = {
    "list": "a line for each job, oldest first",
    "show": "all that is stored about one job",
    "cancel": "end jobs, wherever they are running",
    "retry": "start failed, blocked or cancelled jobs afresh",
    "remove": "delete jobs; those that wait for them are blocked",
}
_DONE = {"cancel": "cancelled", "retry": "retried", "remove": "removed"}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION", dest="action")
    commands = {name: actions.add_parser(name, help=summary) for name, summary in _ACTIONS.items()}
    for each in (parser, *commands.values()):
        add_store_option(each)
        each.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")
    commands["list"].add_argument(
        "--state",
        action="append",
        default=[],
        type=lambda word: word.strip().lower(),
        choices=[state.value for state in JobState],
        help="only jobs in this state; may be repeated",
    )
    commands["list"].add_argument("--limit", type=int, help="at most this many")
    commands["show"].add_argument("id", metavar="ID")
    for name in _DONE:
        commands[name].add_argument("ids", nargs="+", metavar="ID")


def run(args: argparse.Namespace) -> int:
    as_json = hasattr(args, "json")
    with existing_store(args) as store:
        if args.action == "list":
            if args.limit is not None and args.limit < 0:
                raise CommandError(f"--limit must not be negative, as {args.limit} is")
            jobs = store.jobs([JobState(state) for state in args.state], limit=args.limit)
            print(json.dumps([_summary(job) for job in jobs]) if as_json else _table(jobs))
        elif args.action == "show":
            details = _details(store.get(args.id))
            print(json.dumps(details, indent=2) if as_json else _card(details))
        else:
            return _edit_all(store, args.action, args.ids, as_json)
    return 0


def _edit_all(store: Store, action: str, ids: list[str], as_json: bool) -> int:
    """One job that cannot be changed does not hold up the others."""
    outcomes = []
    for job_id in ids:
        try:
            if getattr(store, action)(job_id) is False:
                raise JobConflict(f"job {job_id!r} has ended already, as {store.get(job_id).state}")
        except (JobNotFound, JobConflict) as error:
            outcomes.append({"id": job_id, _DONE[action]: False, "error": str(error)})
            print(f"taskreg jobs: {plain(error, LONGEST_ERROR)}", file=sys.stderr)
        else:
            outcomes.append({"id": job_id, _DONE[action]: True})
            if not as_json:
                print(_DONE[action], plain(job_id, MAX_NAME))
    if as_json:
        print(json.dumps(outcomes))
    return int(any("error" in outcome for outcome in outcomes))


def _table(jobs: list[StoredJob]) -> str:
    if not jobs:
        return "no jobs"
    rows = [["ID", "HANDLER", "STATE", "SCHEDULE", "NEXT RUN", "ATTEMPTS", "OWNER", "LAST ERROR"]]
    for job in jobs:
        next_run = job.next_run and f"{timestamp(job.next_run)} ({relative(job.next_run, job.seen_at)})"
        cells = job.handler, job.state, schedule(job), next_run, str(job.attempts), job.owner, job.last_error
        rows.append([plain(job.id, MAX_NAME), *(plain(cell or "-", 60) for cell in cells)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


_SUMMARIZED = [field.name for field in fields(StoredJob) if field.name not in ("arguments", "seen_at")]


def _summary(job: StoredJob) -> dict[str, Any]:
    summary = {name: _iso(getattr(job, name)) for name in _SUMMARIZED} | {"urgency": job.urgency.name.lower()}
    if job.receipt is not None:
        names = ("state", "scheduled_for", "finished_at", "epoch")
        summary["receipt"] = {name: _iso(getattr(job.receipt, name)) for name in names}
    return summary


def _iso(value: object) -> object:
    return value.isoformat() if isinstance(value, datetime) else value


def _details(job: StoredJob) -> dict[str, Any]:
    details = _summary(job) | {"schedule": schedule(job)}
    try:
        details["args"], details["kwargs"] = map(jsonable, unpack_arguments(job.arguments))
        if job.receipt is not None and job.receipt.result is not None:
            details["result"] = jsonable(unpack(job.receipt.result))
    except (ValueError, ProtocolError) as error:
        details["unreadable"] = str(error)
    return details


def _card(details: dict[str, Any]) -> str:
    texts = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in details.items()
        if value not in (None, (), [], {})
    }
    return "\n".join(f"{name:<14} {plain(text, 2 * LONGEST_ERROR)}" for name, text in texts.items())
