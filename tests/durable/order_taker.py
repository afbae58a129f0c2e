"""For `taskreg run`: a scheduler that also takes every fourth order, with answers that come early, twice and late.

The application's own tables record each yes that was committed, and what each handler was told.
"""

import contextlib
import os
import random
import sqlite3
import threading
import time

from taskreg import RetryPolicy, all_of
from taskreg.jobs import Scheduler, StoreUnavailable, current_job

URL = os.environ["TASKREG_STORE"]
SERVICES = ["payment", "stock", "fraud"]
SHORT_WAIT = 0.2

if URL.startswith("sqlite"):
    OUTAGES = (StoreUnavailable, sqlite3.OperationalError)
else:
    import psycopg

    # A connection that is lost under a call is refused as unusable.
    OUTAGES = (StoreUnavailable, psycopg.OperationalError, ValueError)

jobs = Scheduler(store=URL, lease=float(os.environ["LEASE"]), clock_skew=0.05)
_here = threading.local()


def committed(work):
    """Run `work(connection)` in a transaction, again and again until the commit is known to have happened."""
    while True:
        try:
            if getattr(_here, "connection", None) is None:
                is_sqlite = URL.startswith("sqlite")
                _here.connection = (
                    sqlite3.connect(URL.removeprefix("sqlite:///")) if is_sqlite else psycopg.connect(URL)
                )
            result = work(_here.connection)
            _here.connection.commit()
            return result
        except OUTAGES:
            with contextlib.suppress(AttributeError):
                _here.connection.close()
            _here.connection = None
            time.sleep(0.05)


def record(connection, order, fact, senders=("",)):
    for sender in senders:
        connection.execute(f"INSERT INTO facts VALUES ({order}, '{fact}', '{sender}') ON CONFLICT DO NOTHING")


for name in ("fulfil", "undo", "late"):

    @jobs.handler(name)
    def handle(order, name=name):
        committed(lambda connection: record(connection, order, name, ["", *current_job().responses]))


def vote(order, sender, ok, is_joined):
    def work(connection):
        jobs.process_response(f"order-{order}", sender=sender, ok=ok, connection=connection if is_joined else None)
        record(connection, order, "yes" if ok else "no", [sender])

    committed(work)


def vote_at(instant, *given):
    # It connects first, which would otherwise make it late every time.
    committed(lambda connection: None)
    time.sleep(max(0, instant - time.monotonic()))
    vote(*given)


def take(order, slow_votes):
    def declare(connection):
        record(connection, order, "placed")
        jobs.schedule_durable(
            f"order-{order}", "fulfil", args=(order,), wait_for=all_of(SERVICES), on_failure="undo", on_late="late",
            wait_timeout=SHORT_WAIT if kind == "racing" else 3600, retry=RetryPolicy(None), connection=connection,
        )  # fmt: skip

    chance = random.Random(order)
    kind = ("confirmed", "refused", "racing", "racing")[order // 4 % 4]
    votes = [(order, sender, (kind, sender) != ("refused", "fraud"), chance.random() < 0.5) for sender in SERVICES]
    chance.shuffle(votes)
    last = votes.pop() if kind == "racing" else None
    votes.append(chance.choice(votes))
    early = chance.randrange(3)
    for each in votes[:early]:
        vote(*each)
    committed(declare)
    if last is not None:
        instant = time.monotonic() + SHORT_WAIT + chance.uniform(-0.03, 0.005)
        slow_votes.append(threading.Thread(target=vote_at, args=(instant, *last)))
        slow_votes[-1].start()
    for each in votes[early:]:
        vote(*each)


def take_orders(share, count):
    # The last one may have been left half done.
    query = f"SELECT coalesce(max(id), {share}) FROM facts WHERE fact = 'placed' AND id % 4 = {share}"
    [(first,)] = committed(lambda connection: connection.execute(query).fetchall())
    slow_votes = []
    for order in range(first, count, 4):
        take(order, slow_votes)
    for thread in slow_votes:
        thread.join()
    open(f"done-{os.getpid()}", "w").close()


threading.Thread(target=take_orders, args=(int(os.environ["SHARE"]), int(os.environ["ORDERS"])), daemon=True).start()
