"""One process's share of a scheduler: its engine, and the threads that come and go with each opening.

Lock order: `_lifecycle`, then a store's lock, then the registry's. `_lifecycle` is held for a whole shutdown, so
nothing that a job may call waits for it while the pool is open.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from taskreg.jobs import shutdown
from taskreg.jobs.context import CURRENT, ISOLATED_PROCESS
from taskreg.jobs.engine import Engine
from taskreg.jobs.errors import SchedulerClosed
from taskreg.jobs.workers import Workers
from taskreg.registry import TaskRegistry

if TYPE_CHECKING:
    from taskreg.jobs.durable.runner import Runner


class Pool:
    def __init__(self, engine: Engine, own_registry: TaskRegistry | None) -> None:
        self.engine = engine
        self.workers: Workers | None = None
        self.runner: Runner | None = None
        self._own_registry = own_registry
        self._lifecycle = threading.Lock()
        self._is_tidy = True

    def start(self) -> Workers:
        """Start the threads for a job that was submitted outside a `with` block."""
        if self.engine.is_closed:
            raise SchedulerClosed("the scheduler is shut down")
        with self._lifecycle:
            if self.engine.is_closed:
                raise SchedulerClosed("the scheduler is shut down")
            return self._start_workers()

    def open(self, loop: Any, start_runner: Callable[[], Runner] | None) -> None:
        with self._lifecycle:
            if self._own_registry is not None:
                self._own_registry.__enter__()
            self._start_workers()
            self.engine.journal.loop = loop
            self.engine.is_closed = False
            self._is_tidy = True
            if start_runner is not None and self.runner is None:
                self.runner = start_runner()

    def resize(self, count: int) -> None:
        engine = self.engine
        with self._lifecycle:
            if self.workers is not None:
                self.workers.start(count)
            with engine.reactor.lock:
                engine.workers = count
                engine.dispatch(engine.reactor.now_ns())
        engine.attend()
        if self.runner is not None:
            self.runner.ring()

    def is_in_job(self) -> bool:
        run = CURRENT.get()
        job = None if run is None else run._job
        return job is not None and job._engine is self.engine

    def refuse_to_deadlock(self) -> None:
        if self.is_in_job():
            raise RuntimeError("a job cannot wait for its own scheduler to shut down")
        if self.engine.journal.courier == threading.get_ident():
            raise RuntimeError("on_event cannot wait for its own scheduler to shut down")

    def shut_down(self, seconds: float, cancel: bool, blocked_loop: Any) -> bool:
        engine = self.engine
        end = time.monotonic() + (seconds if seconds >= 0 else threading.TIMEOUT_MAX / 2)
        shutdown.close_admission(engine, cancel)
        # A submit or an entry holds the lock for a moment, too.
        if not self._lifecycle.acquire(timeout=max(shutdown.seconds_left(end), shutdown.GRACE_SECONDS)):
            # Another shutdown is waiting, with more patience than this one.
            return shutdown.abandon(engine)
        try:
            if self.workers is not None:
                self._is_tidy = False
                self._is_tidy = self._drain(self.workers, end, blocked_loop)
            return self._is_tidy
        finally:
            self._lifecycle.release()

    def orphan(self) -> None:
        """The scheduler is gone, though its jobs go on. Called from a finalizer: take no lock."""
        if self.workers is not None and self.runner is None:
            self.engine.on_idle = self.workers.dismiss
            self.engine.check_idle()

    def _start_workers(self) -> Workers:
        if self.workers is None:
            _refuse_in_isolated_import()
            workers = Workers(self.engine)
            try:
                workers.start(self.engine.workers)
            except BaseException:
                workers.dismiss()
                raise
            self.workers = workers
        return self.workers

    def _drain(self, workers: Workers, end: float, blocked_loop: Any) -> bool:
        engine = self.engine
        is_tidy = True
        try:
            if blocked_loop is not None:
                is_tidy = shutdown.abandon(engine, blocked_loop)
            shutdown.wait_until_idle(engine, shutdown.seconds_left(end))
        finally:
            is_tidy &= shutdown.abandon(engine)
            runner, self.runner, self.workers = self.runner, None, None
            workers.dismiss()
            if runner is not None:
                is_tidy &= runner.stop(shutdown.seconds_left(end))
            workers.close_processes()
            if self._own_registry is not None:
                self._own_registry.close()
        engine.attend()
        if not engine.running:
            grace = time.monotonic() + shutdown.GRACE_SECONDS
            shutdown.wait_until_idle(engine, shutdown.GRACE_SECONDS)
            for thread in workers.threads:
                thread.join(shutdown.seconds_left(grace))
        return is_tidy


def _refuse_in_isolated_import() -> None:
    processes = sys.modules.get("multiprocessing")
    if processes is not None and processes.current_process().name == ISOLATED_PROCESS and CURRENT.get() is None:
        raise RuntimeError(
            "an isolated job's process imports the job's module and the main script, and one of them starts a "
            "scheduler: put that under `if __name__ == '__main__':`, or in a function"
        )
