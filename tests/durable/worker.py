"""A scheduler for `taskreg run`, on the store in TASKREG_STORE. Each run adds a line of JSON to `runs`."""

import json
import os
import signal
import time

from taskreg.jobs import Scheduler, current_job

jobs = Scheduler(store=os.environ["TASKREG_STORE"], lease=float(os.environ["LEASE"]), clock_skew=0.05)


@jobs.handler
def note():
    run = current_job()
    with open("runs", "a") as runs:
        runs.write(json.dumps([run.id, run.fencing_epoch, os.getpid(), run.scheduled_for.timestamp()]) + "\n")


@jobs.handler
def linger():
    note()
    while not (current_job().is_cancelled() or os.path.exists(f"release-{os.getpid()}")):
        time.sleep(0.005)
    return os.getpid()


@jobs.handler
def die():
    note()
    os.kill(os.getpid(), signal.SIGKILL)


if "CRON" in os.environ:
    jobs.schedule_durable("shared", "note", cron=os.environ["CRON"], misfire="all")
