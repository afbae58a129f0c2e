# Compiled by mypyc.
"""What every task shares: it ends exactly once, and its callbacks never overlap.

    PENDING --_end(), under the lock--> ENDED --on_completion, outside it--> ANNOUNCED

A thread must *claim* a task before it runs any of its callbacks. Whatever happens to a claimed task is queued
as an event, and the claiming thread runs the queue until it is empty.
"""

from __future__ import annotations

from _thread import get_ident
from collections.abc import Callable, Generator
from contextvars import Context, copy_context
from functools import partial
from typing import Any, ClassVar, Final, Generic, TypeVar

from mypy_extensions import u8

from taskreg.common.checks import require_callable
from taskreg.common.durations import Duration, wait_seconds
from taskreg.core.awaitables import is_awaitable, refusal
from taskreg.core.events import Call, DoneCallback, Event, LoopWaiter, ThreadWaiter, Waiter
from taskreg.core.futures import LoopFuture, ThreadFuture
from taskreg.core.reactor import Reactor, capture_context
from taskreg.core.router import Route
from taskreg.errors import ErrorCode, TaskError, TaskTimeout

T = TypeVar("T")

PENDING: Final = 0
ENDED: Final = 1
ANNOUNCED: Final = 2

# Outcomes, numbered as ErrorCode is.
SUCCESS: Final = 0
TIMED_OUT: Final = 1
REFUSED: Final = 2
UNREACHABLE: Final = 3
CANCELLED: Final = 4
SHUTDOWN: Final = 5
FAILED: Final = 6
_ERRORS: Final[list[Any]] = [None, *ErrorCode]

_Context: Final[Any] = Context
_get_ident: Final[Any] = get_ident

_UNCLAIMED: Final = 0
_CLAIMED: Final = -1


class Task(Route, Generic[T]):
    """A handle on one wait. Await it, block on `result()`, or read it once `done()`."""

    _runs_unawaited: ClassVar[bool] = True

    __slots__ = (
        "_code",
        "_context",
        "_earlier",
        "_ids_are_bytes",
        "_last_event",
        "_later",
        "_loop",
        "_on_completion",
        "_reactor",
        "_runner",
        "_state",
        "_time",
        "_waiting",
        "id",
    )  # fmt: skip

    def __init__(self, reactor: Reactor, on_completion: Any, calls_back: bool = True) -> None:
        if on_completion is not None:
            require_callable(on_completion, "on_completion")
        self._earlier = None
        self._later = None
        # The small fields stand together, so that they share one word when compiled.
        self._state: u8 = PENDING
        self._code: u8 = SUCCESS
        self._ids_are_bytes = False
        self.id = 0
        self._reactor = reactor
        self._on_completion = on_completion
        self._loop = reactor.caller_loop()
        self._context = capture_context() if calls_back else None
        # Unclaimed, claimed, or the thread that is running an event.
        self._runner = _UNCLAIMED
        # When it began; once it has failed, how long it took.
        self._time = 0
        self._waiting: list[Event] | None = None
        # The queue is a ring, so this one field reaches both of its ends.
        self._last_event: Event | None = None

    @property
    def error(self) -> ErrorCode | None:
        """Why it ended without success; None while it is pending, and after a success."""
        code: ErrorCode | None = _ERRORS[self._code]
        return code

    @property
    def received(self) -> int:
        return self._received()

    @property
    def responses(self) -> list[Any]:
        """The responses that counted, in arrival order."""
        with self._reactor.lock:
            return self._responses()

    @property
    def refused(self) -> dict[Any, Any]:
        """Each refusal by its sender, or by its ID if it had none."""
        with self._reactor.lock:
            return self._refused()

    @property
    def silent(self) -> list[Any]:
        """The IDs, or for a quorum the nodes, that were not heard from."""
        with self._reactor.lock:
            return self._silent()

    def done(self) -> bool:
        return self._state != PENDING

    def cancelled(self) -> bool:
        return self._code == CANCELLED

    def cancel(self) -> bool:
        """End it with `CANCELLED`. False if it had ended already."""
        return self._try_end(CANCELLED)

    def add_done_callback(self, fn: Callable[[Task[T]], object]) -> None:
        """Call `fn(task)` after `on_completion`, or now if that is past."""
        require_callable(fn, "fn")
        self._after_end(DoneCallback(self._reactor, fn, self, copy_context()))

    def as_future(self) -> Any:
        """An `asyncio.Future` if a loop is running here, else a `concurrent.futures.Future`."""
        waiter: LoopFuture | ThreadFuture
        if self._reactor.caller_loop() is None:
            waiter = ThreadFuture(self._outcome)
        else:
            waiter = LoopFuture(self._reactor, self._outcome)
        waiter.future.add_done_callback(partial(self._future_done, waiter))
        self._after_end(waiter)
        return waiter.future

    def result(self, timeout: Duration | None = None) -> T:
        """Block until it ends. If `timeout` passes first, raise a plain `TimeoutError` and leave it pending."""
        seconds = wait_seconds(timeout, "timeout")
        if self._state == PENDING:
            self._refuse_to_deadlock()
            waiter = ThreadWaiter()
            if self._watch(waiter):
                try:
                    waiter.wait(seconds)
                finally:
                    self._unwatch(waiter)
                if self._state == PENDING:
                    raise TimeoutError(f"task {self.id} is still pending after {timeout} s")
        return self._outcome()

    def __await__(self) -> Generator[Any, None, T]:
        if self._state == PENDING:
            waiter = LoopWaiter(self._reactor)
            if self._watch(waiter):
                try:
                    yield waiter.suspension()
                except BaseException:
                    self._future_done(waiter, waiter.future)
                    raise
        return self._outcome()

    def __repr__(self) -> str:
        state = "pending" if self._state == PENDING else "done" if self.error is None else self.error.name
        return f"<Task {self.id} {state}, received {self._received()}>"

    # What each kind of task fills in.

    def _received(self) -> int:
        return len(self._responses())

    def _responses(self) -> list[Any]:
        return []

    def _refused(self) -> dict[Any, Any]:
        return {}

    def _silent(self) -> list[Any]:
        return []

    def _value(self) -> Any:
        return self._responses()

    def _explain(self) -> str:
        raise NotImplementedError

    def _cause(self) -> BaseException | None:
        return None

    def _detach(self) -> None:
        """It has just ended: leave the router and the heap. The lock is held."""
        raise NotImplementedError

    def _release(self) -> None:
        """Let go of callbacks and work in progress, just before `on_completion`. The lock is not held."""

    def _rest(self) -> None:
        """The queue is empty and the claim is given up. The lock is held."""

    # Ending. These return whether the caller has claimed the task, and so must call `_run`.

    def _end(self, code: u8) -> bool:
        """The one way that a task ends. The lock is held, and the task is pending."""
        reactor = self._reactor
        self._code = code
        self._state = ENDED
        reactor.pending -= 1
        if code == SUCCESS:
            reactor.counts.completed += 1
        else:
            self._time = reactor.now_ns() - self._time
            if code == TIMED_OUT:
                reactor.counts.timed_out += 1
            elif code == CANCELLED or code == SHUTDOWN:
                reactor.counts.cancelled += 1
            else:
                reactor.counts.failed += 1
        self._detach()
        waiting = self._waiting
        if waiting is not None:
            self._waiting = None
            for event in waiting:
                self._enqueue(event)
        return self._claim()

    def _shut_down(self) -> bool:
        return self._end(SHUTDOWN)

    def _expire(self) -> bool:
        if self._runner != _UNCLAIMED:
            # Responses that came in time may still be in the queue.
            return self._post(Call(self._time_out_late, ()))
        return self._time_out()

    def _time_out(self) -> bool:
        return self._state == PENDING and self._end(TIMED_OUT)

    def _time_out_late(self) -> None:
        with self._reactor.lock:
            self._time_out()

    def _try_end(self, code: u8) -> bool:
        """End it from outside the lock; False if it had ended already."""
        with self._reactor.lock:
            if self._state != PENDING:
                return False
            must_run = self._end(code)
        if must_run:
            self._run()
        return True

    # The queue.

    def _claim(self) -> bool:
        if self._runner != _UNCLAIMED:
            return False
        self._runner = _CLAIMED
        self._reactor.running += 1
        return True

    def _enqueue(self, event: Event) -> None:
        last = self._last_event
        if last is None:
            event.following = event
        else:
            event.following = last.following
            last.following = event
        self._last_event = event

    def _post(self, event: Event) -> bool:
        self._enqueue(event)
        return self._claim()

    def _deliver(self, event: Event) -> None:
        """Post an event from outside the lock."""
        with self._reactor.lock:
            must_run = self._post(event)
        if must_run:
            self._run()

    def _run(self) -> None:
        try:
            while self._step():
                pass
        except BaseException:
            # Ctrl-C or an exit: it goes on up, once nothing is owed to this task.
            self._run()
            raise
        if self._reactor.attention:
            self._reactor.attend()

    def _step(self) -> bool:
        reactor = self._reactor
        if self._state == ENDED:
            self._state = ANNOUNCED
            on_completion = self._on_completion
            self._on_completion = None
            self._release()
            if on_completion is not None:
                self._notify(on_completion, _ERRORS[self._code], self._received())
        with reactor.lock:
            if self._state == ENDED:
                return True
            last = self._last_event
            if last is None:
                self._runner = _UNCLAIMED
                reactor.running -= 1
                self._rest()
                return False
            event = last.following
            assert event is not None
            if event is last:
                self._last_event = None
            else:
                last.following = event.following
            event.following = None
            self._runner = _get_ident()
        event.handle()
        return True

    # Calling the user's code. The task is claimed, and the lock is not held.

    def _own_context(self) -> Any:
        context = self._context
        if context is None:
            context = self._context = _Context()
        return context

    def _notify(self, callback: Any, first: object, second: object) -> None:
        """Call a callback whose failure changes nothing."""
        try:
            context = self._own_context()
            result = context.run(callback, first, second)
            if result is not None:
                self._reactor.keep_alive(result, self._loop, context, self.id)
        except BaseException as error:
            self._reactor.report(error, self.id)

    def _decisive(self, result: object, name: str) -> object:
        """The result of a callback that decides the outcome, and so cannot be put off."""
        if is_awaitable(result):
            raise refusal(result, f"{name} must answer at once")
        return result

    # Waiting.

    def _outcome(self) -> T:
        if self._code == SUCCESS:
            value: T = self._value()
            return value
        error = (TaskTimeout if self._code == TIMED_OUT else TaskError)(self._explain(), _ERRORS[self._code], self)
        error.__cause__ = self._cause()
        try:
            raise error
        finally:
            # The traceback holds this frame: without the name, there is no cycle.
            del error

    def _refuse_to_deadlock(self) -> None:
        if self._runner == _get_ident():
            raise RuntimeError(f"task {self.id} cannot end while its own callback waits for it")
        if self._reactor.is_driving():
            raise RuntimeError("blocking here would stop the registry's timers: use await or a callback")

    def _watch(self, event: Event) -> bool:
        """Run `event` after the end. False, and nothing noted, if the task has ended."""
        with self._reactor.lock:
            if self._state != PENDING:
                return False
            if self._waiting is None:
                self._waiting = [event]
            else:
                self._waiting.append(event)
            return True

    def _after_end(self, event: Event) -> None:
        if not self._watch(event):
            self._deliver(event)

    def _unwatch(self, event: Event) -> bool:
        """Forget a waiter. False if the end has already claimed it."""
        with self._reactor.lock:
            waiting = self._waiting
            if waiting is None or event not in waiting:
                return False
            waiting.remove(event)
            return True

    def _future_done(self, waiter: Waiter, future: Any) -> None:
        if self._state == PENDING and future.cancelled() and self._unwatch(waiter):
            # The future may have watchers of its own to tell, such as `concurrent.futures.wait`.
            waiter.handle()
            with self._reactor.lock:
                wanted = any(isinstance(other, Waiter) for other in self._waiting or [])
            if not wanted:
                self.cancel()
