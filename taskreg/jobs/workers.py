# Compiled by mypyc.
"""Runs attempts: on a fixed pool of threads, on the event loop, or in a process that a thread waits for."""

from __future__ import annotations

import threading
from functools import partial
from importlib import import_module
from queue import SimpleQueue
from types import CoroutineType
from typing import Any

from taskreg.jobs.context import CURRENT, JobContext, Work
from taskreg.jobs.coroutines import as_failure, guarded
from taskreg.jobs.engine import Engine
from taskreg.jobs.job import Job


class Workers:
    """One opening's threads. They are daemons, so that a stuck one never keeps the process alive."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._handoff: Any = SimpleQueue()
        self.threads: list[threading.Thread] = []
        self._processes: Any = None

    def start(self, count: int) -> None:
        """See that there are `count` threads. Spare ones stay asleep, since the engine counts the workers."""
        for number in range(len(self.threads), count):
            thread = threading.Thread(target=self._serve, name=f"taskreg-worker-{number}", daemon=True)
            thread.start()
            self.threads.append(thread)
        self._engine.handoff = self._handoff
        self._engine.start_coroutine = self._start_coroutine

    def dismiss(self) -> None:
        """Each thread leaves when it is next free. Safe in a finalizer."""
        for _ in self.threads:
            self._handoff.put(None)

    def check_isolated(self, job: Job[Any]) -> None:
        """Fail at the call if the extra is missing, or the job cannot be sent to a process."""
        self._isolation().pack_call(job._work)

    def close_processes(self) -> None:
        if self._processes is not None:
            self._processes.close()

    def _isolation(self) -> Any:
        if self._processes is None:
            processes = import_module("taskreg.jobs.isolation").Processes(self._engine.reactor)
            with self._engine.reactor.lock:
                if self._processes is None:
                    self._processes = processes
        return self._processes

    def _serve(self) -> None:
        while True:
            run = self._handoff.get()
            if run is None:
                return
            while run is not None:
                run = self._attempt(run)

    def _attempt(self, run: JobContext) -> JobContext | None:
        job = run._job
        work = run._work
        value: object = None
        if job is not None and work is not None and not run.is_cancelled():
            try:
                if job._terms.isolate:
                    value = self._isolation().run(run, work, self._interruptible)
                else:
                    value = work.context.run(_call, run, work)
            except BaseException as error:
                return self._engine.finish(run, None, as_failure(error), self._handoff)
            if type(value) is CoroutineType:
                self._start_coroutine(run, value)
                return None
        return self._engine.finish(run, value, None, self._handoff)

    def _start_coroutine(self, run: JobContext, begun: Any) -> None:
        work = run._work
        if work is None:
            return
        ending = partial(self._coroutine_ended, run, begun)
        try:
            started = self._engine.reactor.start(guarded(run, work, begun), work.loop, work.context, ending)
        except TypeError:
            ending(None, TypeError("the job is a coroutine, and the scheduler has no event loop that is running"))
        else:
            self._interruptible(run, started.cancel)

    def _coroutine_ended(self, run: JobContext, begun: Any, value: object, error: BaseException | None) -> None:
        if begun is not None:
            begun.close()
        self._engine.finish(run, value, None if error is None else as_failure(error), None)

    def _interruptible(self, run: JobContext, interrupt: Any) -> None:
        """Have `interrupt` called once if the attempt is told to stop, or has been."""
        with self._engine.reactor.lock:
            is_stopped = run._is_stopped
            if not is_stopped and run._job is not None:
                run._interrupt = interrupt
        if is_stopped:
            interrupt()


def _call(run: JobContext, work: Work) -> object:
    CURRENT.set(run)
    if work.kwargs is not None:
        return work.function(*work.args, **work.kwargs)
    return work.function(*work.args) if work.args else work.function()
