"""Orders that wait for three confirmations, every commit synced. `durable_quorums.py [SECTION...]`.

Each caller declares an order and sends its three confirmations, one call at a time. The time ends when the last
order's receipt is committed. DBOS has a workflow with three `DBOS.recv` for each order.
"""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from dbos import DBOS, SetWorkflowID
from durable import GOAL, PostgresServer, sqlite_files
from harness import Stopwatch, figure, heading, medians, row, run_sections

from taskreg import all_of
from taskreg.jobs import Scheduler
from taskreg.jobs.stores.protocol import Capacity, Holder

SERVICES = ["payment", "stock", "fraud"]
DAY = 86_400
_numbers = itertools.count()


def take_orders(place, count, callers):
    with ThreadPoolExecutor(callers) as pool:
        shares = pool.map(lambda _: [place(f"order-{next(_numbers)}") for _ in range(count // callers)], range(callers))
        return [order for share in shares for order in share]


def declare(jobs, order):
    jobs.schedule_durable(order, "fulfil", args=(order,), wait_for=all_of(SERVICES), wait_timeout=2 * DAY)


def our_rate(url, callers, count=800):
    def place(order):
        declare(jobs, order)
        for service in SERVICES:
            jobs.process_response(order, {"by": service}, sender=service)

    with Scheduler(store=url) as jobs:
        jobs.handler("fulfil")(lambda order: order)
        with Stopwatch(count) as watch:
            take_orders(place, count, callers)
            while jobs.stats().succeeded < count:
                time.sleep(0.0005)
    return 1e6 / watch.each


@DBOS.workflow()
def fulfil(order):
    return [DBOS.recv(service, timeout_seconds=2 * DAY) for service in SERVICES] and order


def dbos_rate(callers, count=96):
    def place(order):
        with SetWorkflowID(order):
            handle = DBOS.start_workflow(fulfil, order)
        for service in SERVICES:
            DBOS.send(order, {"by": service}, service)
        return handle

    with Stopwatch(count) as watch:
        for handle in take_orders(place, count, callers):
            handle.get_result()
    return 1e6 / watch.each


def orders():
    heading("Orders with three confirmations each")
    with PostgresServer() as server, sqlite_files() as new:
        DBOS(config={"name": "orders", "system_database_url": server.new_database(), "log_level": "ERROR"})
        DBOS.launch()
        try:
            dbos_rate(1, 8)
            for callers in (1, 16):
                ours, peer, on_sqlite = medians(
                    lambda callers=callers: our_rate(server.new_database(), callers),
                    partial(dbos_rate, callers),
                    lambda callers=callers: our_rate(f"sqlite:///{new()}", callers),
                    rounds=3,
                )
                who = "one caller" if callers == 1 else f"{callers} callers"
                row(
                    f"orders, PostgreSQL, {who}",
                    ours,
                    peer,
                    "DBOS",
                    unit="/s",
                    goal=(GOAL and callers == 1 and 10) or None,
                )
                figure(f"orders, SQLite, {who}", on_sqlite, "/s")
        finally:
            DBOS.destroy()


def fill(jobs, count):
    """One order is declared, and the database makes the others as copies of it, which is much quicker."""
    declare(jobs, "0")
    jobs.store.exchange(Holder("bench", 30_000_000, 0), [], Capacity())
    copied = (
        "handler, options, priority, lane, state, scheduled_for, next_run, deadline_at, created_at, after_ids, "
        "arguments, wait_state, wait_from, voters"
    )
    statement = (
        f"WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count - 1}) "
        f"INSERT INTO taskreg_jobs (id, wake_at, {copied}) SELECT CAST(n AS TEXT), wake_at + n, {copied} "
        "FROM numbers, (SELECT * FROM taskreg_jobs WHERE id = '0') AS first"
    )
    jobs.store.database.write(lambda connection: connection.write(statement))


def time_per_vote(jobs, waiting, turns, count=100):
    """In a process that is not entered, so that each call also counts its vote."""
    with Stopwatch(count) as watch:
        for turn in itertools.islice(turns, count):
            assert jobs.process_response(str(turn * 7919 % waiting), sender="payment")
    return watch.each


def idle_share(jobs, seconds=1):
    jobs.handler("fulfil")(print)
    with jobs:
        time.sleep(0.2)
        with Stopwatch(seconds * 10_000, time.process_time) as watch:
            time.sleep(seconds)
    return watch.each


def waiting():
    heading("A vote, by how many jobs are waiting")
    sizes = (1000, 1_000_000)
    with PostgresServer() as server, sqlite_files() as new:
        for name, new_url in (("SQLite", lambda: f"sqlite:///{new()}"), ("PostgreSQL", server.new_database)):
            schedulers = {count: Scheduler(store=new_url()) for count in sizes}
            for count, jobs in schedulers.items():
                fill(jobs, count)
            times = medians(
                *[partial(time_per_vote, jobs, count, itertools.count()) for count, jobs in schedulers.items()]
            )
            for (count, jobs), each in zip(schedulers.items(), times, strict=True):
                figure(f"a vote, {name}, {count:,} waiting", each)
                figure(f"an idle scheduler's CPU, {name}, {count:,} waiting", idle_share(jobs), "%")


if __name__ == "__main__":
    run_sections(orders, waiting)
