"""Worker processes for `isolate=True`.

Each is a pebble pool of one, so that its death breaks no other job's channel. The pool's one task serves jobs over
a socket until the process dies, which spares each job the pool's three threads. Those poll, so a process that has been
idle for a while is let go.
"""

from __future__ import annotations

import asyncio
import atexit
import multiprocessing.util  # Its exit handler joins children, so it must be registered before ours.
import os
import pickle
import signal
import socket
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from inspect import iscoroutine
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any

from taskreg.core.delayed import Timer, start_timer
from taskreg.core.reactor import Reactor
from taskreg.errors import RegistryClosed
from taskreg.jobs.context import CURRENT, ISOLATED_PROCESS, JobContext, Lease, Work
from taskreg.jobs.coroutines import as_failure
from taskreg.jobs.errors import JobFailed, WorkerCrashed, describe, missing_extra

try:
    import pebble
except ImportError:
    raise missing_extra("isolate=True", "isolate") from None

IDLE_SECONDS = 10
_EXIT_SECONDS = 1


class RemoteTraceback(Exception):
    """Where in its own process an isolated job raised."""


class _OneProcess(SpawnContext):
    """Keeps hold of the pool's process, to kill it at once and to read how it died. It starts no second one."""

    process: SpawnProcess | None = None

    def Process(self, **arguments: Any) -> SpawnProcess:  # type: ignore[override]
        if self.process is not None:
            raise OSError("the worker process has died")
        arguments["name"] = ISOLATED_PROCESS
        self.process = SpawnProcess(**arguments)
        return self.process


class _Worker:
    def __init__(self) -> None:
        self._context = _OneProcess()
        self._parent = os.getpid()
        self.is_killed = False
        _workers.add(self)
        self._socket, far_end = socket.socketpair()
        self._socket.settimeout(None)
        self._replies = self._socket.makefile("rb")
        with far_end:
            self._pool = pebble.ProcessPool(1, initializer=_prepare, initargs=[far_end], context=self._context)
            self._life = self._pool.schedule(_serve_all)
        # A process that a job has forked may keep the far end open.
        self._life.add_done_callback(self._hang_up)

    def call(self, request: object) -> Any:
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            self._socket.sendall(pickle.dumps(request))
            return pickle.load(self._replies)
        # It may still be on its way out, and killing it would hide why.
        wait([self._life], _EXIT_SECONDS)
        self.retire()
        raise WorkerCrashed(self._cause_of_death())

    def _hang_up(self, life: object) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def is_usable(self) -> bool:
        process = self._context.process
        return not self.is_killed and process is not None and process.is_alive()

    def kill(self) -> None:
        self.is_killed = True
        process = self._context.process
        if process is not None and process.pid is not None and self._parent == os.getpid():
            process.kill()

    def retire(self) -> None:
        self._pool.stop()  # type: ignore[no-untyped-call]
        self.kill()
        self._pool.join()
        self._replies.close()
        self._socket.close()

    def _cause_of_death(self) -> str:
        process = self._context.process
        code = None if process is None else process.exitcode
        if code is not None and code < 0:
            with suppress(ValueError):
                return f"the job's process was killed by {signal.Signals(-code).name}"
            return f"the job's process was killed by signal {-code}"
        return f"the job's process exited with status {code}"


_workers: weakref.WeakSet[_Worker] = weakref.WeakSet()


@atexit.register
def _kill_all() -> None:
    for worker in list(_workers):
        worker.kill()


class Processes:
    """The idle workers of one scheduler. There are never more workers than threads that wait for them."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._lock = threading.Lock()
        self._idle: dict[_Worker, Timer] = {}
        self._is_closed = False

    def run(self, run: JobContext, work: Work, interruptible: Callable[[JobContext, Callable[[], None]], None]) -> Any:
        request = run.id, run.attempt, run._due, run.fencing_epoch, self.pack_call(work)
        worker = self._take()
        # A kill that comes after the reply must not hit the worker's next job.
        ours = [worker]

        def kill() -> None:
            with self._lock:
                for each in ours:
                    each.kill()

        try:
            interruptible(run, kill)
            outcome, text, trace = worker.call(request)
        finally:
            with self._lock:
                ours.clear()
            self._put_back(worker)
        if trace is None:
            return pickle.loads(outcome)
        try:
            error = pickle.loads(outcome)
        except Exception:
            error = JobFailed(f"the job raised {text}")
        raise error from RemoteTraceback(f"\n{trace}")

    @staticmethod
    def pack_call(work: Work) -> bytes:
        try:
            return pickle.dumps((work.function, work.args, work.kwargs or {}))
        except Exception as error:
            raise TypeError(
                f"isolate=True needs a function defined at the top of a module, and arguments that pickle: {error}"
            ) from None

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            idle, self._idle = self._idle, {}
        for worker, timer in idle.items():
            timer.cancel()
            worker.kill()
        for worker in idle:
            worker.retire()

    def _take(self) -> _Worker:
        while True:
            with self._lock:
                if not self._idle:
                    return _Worker()
                worker, timer = self._idle.popitem()
            timer.cancel()
            if worker.is_usable():
                return worker
            worker.retire()

    def _put_back(self, worker: _Worker) -> None:
        with self._lock, suppress(RegistryClosed):
            if worker.is_usable() and not self._is_closed:
                self._idle[worker] = start_timer(self._reactor, IDLE_SECONDS, self._let_go, (worker,), False)
                return
        worker.retire()

    def _let_go(self, worker: _Worker) -> None:
        with self._lock:
            if self._idle.pop(worker, None) is None:
                return
        threading.Thread(target=worker.retire, name="taskreg-retire", daemon=True).start()


# The rest runs in the worker process.


_scheduler: socket.socket


def _prepare(far_end: socket.socket) -> None:
    # A socket crosses only as the process starts, so it cannot be the task's argument.
    global _scheduler
    _scheduler = far_end
    far_end.settimeout(None)
    # A service manager signals the whole group; it is the scheduler that decides how long a job may go on.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _serve_all() -> None:
    requests = _scheduler.makefile("rb")
    while True:
        _scheduler.sendall(pickle.dumps(_serve(*pickle.load(requests))))


def _serve(job_id: object, attempt: int, due: int, epoch: int, call: bytes) -> tuple[bytes, str | None, str | None]:
    """The call and its outcome are pickled apart, so that one which does not unpickle fails only its job."""
    try:
        function, args, kwargs = pickle.loads(call)
        token = CURRENT.set(JobContext(job_id, attempt, due, Lease(epoch, float("inf"))))
        try:
            value = function(*args, **kwargs)
            return pickle.dumps(asyncio.run(value) if iscoroutine(value) else value), None, None
        finally:
            CURRENT.reset(token)
    except BaseException as error:
        outcome = b""
        with suppress(Exception):
            outcome = pickle.dumps(as_failure(error))
        return outcome, describe(error), traceback.format_exc()
