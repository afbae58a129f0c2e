"""Jobs run on real threads, so tests hold them at gates and wait for what they do."""

import os
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

from taskreg.jobs import current_job

NOON = datetime(2030, 6, 3, 12, tzinfo=UTC)
PATIENCE = 30
TESTS = Path(__file__).parent.parent


def until(condition):
    give_up = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < give_up, "it never came true"
        time.sleep(0.001)
    return found


def rest(jobs):
    until(lambda: not jobs.stats().running_task_count)


def advance(clock, jobs, seconds, step=1):
    """Move time on, letting each run end at the instant when it began."""
    for _ in range(round(seconds / step)):
        clock.advance(step)
        rest(jobs)


def nothing():
    pass


def fail():
    raise OSError("disk full")


class Gate:
    """A job that stays running until it is opened."""

    def __init__(self):
        self._entered = threading.Event()
        self._opened = threading.Event()

    def __call__(self):
        self.run = current_job()
        self._entered.set()
        assert self._opened.wait(PATIENCE)

    def reached(self):
        assert self._entered.wait(PATIENCE)
        return self

    def open(self):
        self._opened.set()

    @classmethod
    def blocking(cls, jobs, **keywords):
        gate = cls()
        gate.job = jobs.submit(gate, **keywords)
        return gate.reached()


# These run in isolated processes, which can import this module but not a test's.


def hang(path):
    Path(path).write_text(str(os.getpid()))
    threading.Event().wait()


async def attempt_number():
    return current_job().attempt


def crash_leaving_a_child(gate):
    if os.fork() == 0:
        until(Path(gate).exists)
    os._exit(7)


def hang_in_a_subprocess(path):
    subprocess.run([sys.executable, "-c", f"from jobs.helpers import hang; hang({str(path)!r})"], cwd=TESTS)


class Declined(OSError):
    """Like many exceptions, it pickles but cannot be unpickled."""

    def __init__(self, card, *, reason):
        super().__init__(f"{card}: {reason}")
        self.reason, self.lock = reason, threading.Lock()


def decline(times):
    if current_job().attempt <= times:
        raise Declined("visa", reason="no funds")
    return current_job().attempt
