"""A scheduler for `taskreg run`, on the store in TASKREG_STORE. Each run adds a line of JSON to `runs`."""

import contextlib
import fcntl
import json
import os
import signal
import time

from taskreg.jobs import Scheduler, current_job

jobs = Scheduler(
    store=os.environ["TASKREG_STORE"], lease=float(os.environ["LEASE"]), clock_skew=0.05, shared={"api": 2}
)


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


def take_one_of(stack, *names):
    """The kernel knows who holds a file's lock, and frees it when that process dies."""
    for name in names:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(stack.enter_context(open(name, "w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    raise AssertionError(f"other jobs are using {names}")


@jobs.handler
def occupy(lock, needs_api, is_fatal):
    with contextlib.ExitStack() as stack:
        if lock is not None:
            take_one_of(stack, f"lock-{lock}")
        if needs_api:
            take_one_of(stack, "api-0", "api-1")
        note()
        time.sleep(0.005)
        with contextlib.suppress(FileExistsError):
            if is_fatal:
                os.mkdir(f"died-{current_job().id}")
                os.kill(os.getpid(), signal.SIGKILL)


if "CRON" in os.environ:
    jobs.schedule_durable("shared", "note", cron=os.environ["CRON"], misfire="all")
