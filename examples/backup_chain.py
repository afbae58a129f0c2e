"""Snapshot, backup and archive run in a chain on one worker. An urgent sync arrives midway and overtakes them."""

import threading

from taskreg import RetryPolicy
from taskreg.jobs import Scheduler, current_job

sync_requested = threading.Event()


def take_snapshot(table):
    sync_requested.wait()  # stands for work that takes a while
    print("snapshot of", table)


def back_up():
    if current_job().attempt == 1:
        raise ConnectionError("the bucket is not answering")
    print("backup, at attempt", current_job().attempt)


def main():
    with Scheduler(workers=1, resources={"db": 1}) as jobs:
        snapshot = jobs.submit(take_snapshot, args=("orders",), needs={"db": 1})
        backup = jobs.submit(back_up, after=[snapshot], retry=RetryPolicy(attempts=3, initial=0.01))
        archive = jobs.submit(print, args=("archive",), after=[backup])

        jobs.submit(print, args=("urgent sync",), priority=10, deadline=30, needs={"db": 1})
        sync_requested.set()
        archive.result()


if __name__ == "__main__":
    main()
