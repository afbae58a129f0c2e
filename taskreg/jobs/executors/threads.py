# Compiled by mypyc.
"""One opening's worker threads, and the hand-over of coroutines to their loop.

An attempt holds its worker until all that it stands for is over, so a coroutine, task or future that the function
returns is followed to its end. The threads are daemons, so that a stuck one never keeps the process alive.
"""

from __future__ import annotations

import threading
from contextvars import Context
from functools import partial
from importlib import import_module
from queue import SimpleQueue
from types import AsyncGeneratorType, GeneratorType
from typing import Any, Final, final

from taskreg.core.bridge import follow, is_under_way
from taskreg.core.origin import run_in
from taskreg.jobs.attempt import CURRENT, Attempt, Executor
from taskreg.jobs.engine import Engine
from taskreg.jobs.executors.calls import as_failure
from taskreg.jobs.record import JobHandle
from taskreg.jobs.work import NEVER_RUN, Work

_set_current: Final[Any] = CURRENT.set
_partial: Final[Any] = partial


@final
class ThreadPool(Executor):
    def __init__(self, engine: Engine) -> None:
        self.threads: list[threading.Thread] = []
        self._engine = engine
        self._reactor = engine.reactor
        self._attempts: Any = SimpleQueue()
        self._processes: Any = None
        self._processes_lock = threading.Lock()
        self._ended: Any = self._followed_to_end

    def grow(self, count: int) -> None:
        """See that there are `count` threads. Spare ones stay asleep, since the engine counts the workers."""
        for number in range(len(self.threads), count):
            thread = threading.Thread(target=self._serve, name=f"taskreg-worker-{number}", daemon=True)
            thread.start()
            self.threads.append(thread)

    def dismiss(self) -> None:
        """Each thread leaves when it is next free. Safe in a finalizer."""
        for _ in self.threads:
            self._attempts.put(None)

    def close_processes(self) -> None:
        if self._processes is not None:
            self._processes.close()

    def start_on_thread(self, attempt: Attempt) -> None:
        self._attempts.put(attempt)

    def start_on_loop(self, attempts: list[Attempt]) -> None:
        here = self._reactor.caller_loop()
        elsewhere: list[Attempt] = []
        for attempt in attempts:
            work = attempt.work
            if work is not None and work.loop is not here:
                elsewhere.append(attempt)
            elif work is not None:
                try:
                    context = self._context_for(attempt, work)
                    self._follow(attempt, work, context, run_in(context, _CALL, attempt, work))
                except Exception as error:
                    # Not at once, since ending it starts the next, which may fail in the same way.
                    here.call_soon(self._ended, attempt, None, error)
        if elsewhere:
            self._send_to_loops(elsewhere)

    def _send_to_loops(self, attempts: list[Attempt]) -> None:
        """Each loop is woken once for all of its jobs."""
        by_loop: dict[Any, list[Attempt]] = {}
        for attempt in attempts:
            if attempt.work is not None:
                by_loop.setdefault(attempt.work.loop, []).append(attempt)
        for loop, theirs in by_loop.items():
            try:
                loop.call_soon_threadsafe(self.start_on_loop, theirs, context=Context())
            except RuntimeError:
                # The loop has closed, and a thread will find that out and say so.
                for attempt in theirs:
                    self._attempts.put(attempt)

    def _serve(self) -> None:
        while True:
            attempt = self._attempts.get()
            if attempt is None:
                return
            try:
                while attempt is not None:
                    attempt = self._run(attempt)
            except (SystemExit, KeyboardInterrupt) as error:
                # A callback raised it, on a thread that is not the callback's to end.
                self._reactor.record(error, 0)

    def _run(self, attempt: Attempt) -> Attempt | None:
        work = attempt.work
        value: object = None
        if work is not None and not attempt.is_stopped():
            try:
                context = self._context_for(attempt, work)
                if attempt.options.isolate:
                    value = self._isolation().run(attempt, work)
                else:
                    value = run_in(context, _CALL, attempt, work)
                if value is not None:
                    _refuse_generator(value)
                    if is_under_way(value) and not isinstance(value, JobHandle):
                        self._follow(attempt, work, context, value)
                        return None
            except BaseException as error:
                return self._engine.finish(attempt, None, as_failure(error), self)
        return self._engine.finish(attempt, value, None, self)

    def _context_for(self, attempt: Attempt, work: Work) -> Any:
        context = work.origin.new_context()
        observer = self._reactor.observer
        if observer is not None:
            traceparent, tracestate = ("", "") if attempt.lease is None else attempt.lease.trace()
            span = attempt.span = observer.start("job", attempt.name, context, traceparent, tracestate)
            span.set("taskreg.job.id", attempt.job_id)
            span.set("taskreg.job.attempt", attempt.count)
        return context

    def _follow(self, attempt: Attempt, work: Work, context: Any, begun: object) -> None:
        ending = _partial(self._ended, attempt)
        follower = follow(self._reactor, begun, work.loop, context, ending, False, attempt.may_start, True)
        attempt.interrupt_with(follower)

    def _followed_to_end(self, attempt: Attempt, value: object, error: BaseException | None) -> None:
        self._engine.finish(attempt, value, None if error is None else as_failure(error))

    def _isolation(self) -> Any:
        with self._processes_lock:
            if self._processes is None:
                # Most programs never pay for importing multiprocessing.
                self._processes = import_module("taskreg.jobs.executors.processes").ProcessPool(self._reactor)
        return self._processes


def _call(attempt: Attempt, work: Work) -> object:
    _set_current(attempt)
    return work.call()


_CALL: Final[Any] = _call


def _refuse_generator(value: Any) -> None:
    """A decorator or a lambda can hide a generator function. A generator expression is plainly meant as a value."""
    if (type(value) is GeneratorType or type(value) is AsyncGeneratorType) and value.__name__ != "<genexpr>":
        raise TypeError(f"it returned the generator {value.__name__}, and {NEVER_RUN}")
