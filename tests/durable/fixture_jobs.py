"""Fills a store with a job in every state. It runs on this release and on 0.1: `fixture_jobs.py URL [ROWS]`.

The stores in this folder were written by it, at NOON. They are never made again: every later release must open them.
"""

import sys
import uuid
from datetime import UTC, datetime, timedelta

from taskreg import RetryPolicy, all_of
from taskreg.jobs import Scheduler, open_store
from taskreg.jobs.stores import protocol

NOON = datetime(2030, 6, 3, 12, tzinfo=UTC)
ARGUMENTS = [42, "Ω", b"\xff", uuid.UUID(int=7), NOON, {1: None}]
DEFINITIONS = {
    "succeeded": {"args": ["done"]},
    "failed": {"args": ["fail"]},
    "retrying": {"args": ["fail"], "retry": RetryPolicy(2, timedelta(hours=6), maximum=86400, jitter=0, on=OSError)},
    "running": {"args": ["claimed"]},
    "cancelled": {"every": 60},
    "blocked": {"after": "failed"},
    "queued": {"args": ARGUMENTS, "kwargs": {"key": 1.5}, "priority": 5, "needs": {"db": 1}, "deadline": 86400},
    "waiting": {"after": ["queued", "running"]},
    "nightly": {"cron": "0 3 * * *", "tz": "Europe/Oslo", "misfire": "all"},
    "scheduled": {"at": datetime(2040, 1, 1, tzinfo=UTC), "isolate": True},
}
STATES = {name: name for name in DEFINITIONS} | {"retrying": "scheduled", "nightly": "scheduled"}
# These came after the file of version 1 was made.
MORE = {
    "expired": {"deadline": 0},
    "slow": {"retry": RetryPolicy(initial=300), "delay": 86400},
    **{str(number) * 300: {"delay": 10**9} for number in range(4)},
    "many parents": {"after": [str(number) * 300 for number in range(4)]},
    "extract": {"every": 3600, "delay": 0},
    "load": {"every": 3600, "delay": 0, "after": "extract"},
}
ORDER = {"wait_for": all_of(["payment", "stock"]), "wait_timeout": 86400, "on_failure": "undo", "lock": "order"}


def fill(store, more=MORE):
    jobs = Scheduler(store=store)
    holder, capacity = protocol.Holder("old", 3_600_000_000, 0), getattr(protocol, "Capacity", None) or protocol.Room
    for name, keywords in (DEFINITIONS | more).items():
        jobs.schedule_durable(name, "work", **keywords)
    jobs.cancel("cancelled")
    error = ("OSError: disk full", ("builtins:OSError",))
    for _ in range(2):
        reports = [
            protocol.Report(claim, protocol.Action.FAIL, None, *error)
            if claim.args == ["fail"]
            else protocol.Report(claim, protocol.Action.SUCCEED, b"\x81\xa4rows\x03")
            for claim in store.exchange(holder, [], capacity(["work"], 100)).claims
            if claim.id != "running"
        ]
        store.exchange(holder, reports, capacity())
    return jobs


if __name__ == "__main__":
    jobs = fill(open_store(sys.argv[1]))
    for first in range(0, int(sys.argv[2]), 10_000):
        with jobs.batch():
            for number in range(first, min(first + 10_000, int(sys.argv[2]))):
                jobs.schedule_durable(f"bulk {number}", "bulk", args=[number])
    jobs.store.close()
