"""`TaskRegistry`: the documented face of the core and a driver."""

from __future__ import annotations

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self, TypeVar, TypeVarTuple, overload

from taskreg.common.checks import require_callable, whole_number
from taskreg.common.durations import Duration, wait_seconds
from taskreg.core.backoff import RetryPolicy
from taskreg.core.counting import collect, schedule_once
from taskreg.core.delayed import Timer, start_repeating, start_timer
from taskreg.core.dispatch import process_frame, process_response
from taskreg.core.driver import Driver
from taskreg.core.events import LoopWaiter, ThreadWaiter
from taskreg.core.listener import node_down
from taskreg.core.reactor import Reactor
from taskreg.core.retry import schedule_retry
from taskreg.core.tally import Tally
from taskreg.core.task import Task
from taskreg.core.voting import QuorumTask, prepare_quorum, start_quorum
from taskreg.drivers import process
from taskreg.drivers.loop import AsyncioDriver
from taskreg.errors import ErrorCode
from taskreg.quorum.rules import Quorum

T = TypeVar("T")
Args = TypeVarTuple("Args")
OnCompletion = Callable[[ErrorCode | None, int], object]

_log = logging.getLogger("taskreg")


@dataclass(frozen=True, slots=True)
class Stats:
    """`pending` counts tasks and timers now. The four outcomes count tasks; the rest, responses and callbacks."""

    pending: int
    completed: int
    timed_out: int
    cancelled: int
    failed: int
    unmatched: int
    duplicates: int
    malformed: int
    callback_errors: int


def _report(on_error: Callable[[BaseException], object] | None, error: BaseException, owner: int) -> None:
    if on_error is not None:
        try:
            on_error(error)
            return
        except Exception:
            _log.exception("on_error raised")
    _log.error("a callback of task %s raised", owner, exc_info=error)


class TaskRegistry:
    """Knows when enough peers have answered, or that they will not. Every method is safe from any thread.

    With no `driver`, timers run on the event loop that uses the registry, or on a thread while there is none.
    Past `max_pending` tasks and timers, scheduling raises `CapacityExceeded`. What a callback raises goes to
    `on_error`, or to the `taskreg` logger. Leaving a `with` or `async with` block closes it; entering reopens it.
    """

    def __init__(
        self,
        *,
        driver: Driver | None = None,
        max_pending: int = 1_000_000,
        on_error: Callable[[BaseException], object] | None = None,
    ) -> None:
        if on_error is not None:
            require_callable(on_error, "on_error")
        if driver is None:
            driver = AsyncioDriver()
        elif not hasattr(driver, "now_ns"):
            raise TypeError(f"driver must be a driver object, such as ManualDriver(), not {driver!r}")
        self._reactor = Reactor(driver, whole_number(max_pending, "max_pending", 1), partial(_report, on_error))
        driver.attach(self._reactor)
        process.track(self._reactor)
        weakref.finalize(self, _orphan, weakref.ref(self._reactor)).atexit = False

    def schedule_once(
        self,
        tids: Iterable[Hashable] | Hashable,
        expected: int,
        condition: Callable[[int, int], object] | None = None,
        on_response: Callable[[Any, Tally], object] | None = None,
        on_completion: OnCompletion | None = None,
        timeout: Duration = 10.0,
        *,
        repeats: bool = False,
    ) -> Task[list[Any]]:
        """Wait for `expected` responses to any of `tids`. Register first, then send.

        `on_response(message, current)` counts, by changing `current` in place; without it, each OK response
        counts one. `condition(current, expected)` then says whether that is enough. `on_completion(error,
        received)` is called exactly once. Repeats of a response are ignored unless `repeats` is true.
        """
        return schedule_once(self._reactor, tids, expected, condition, on_response, on_completion, timeout, repeats)

    def schedule_quorum(
        self,
        tid: Hashable,
        quorum: Quorum,
        *,
        send: Callable[[Any], object] | None = None,
        retry: RetryPolicy | None = None,
        hedge: Duration | None = None,
        accept: Callable[[Any], object] | None = None,
        on_answer: Callable[[Any, Any], object] | None = None,
        on_completion: OnCompletion | None = None,
        timeout: Duration = 10.0,
    ) -> QuorumTask:
        """Wait until the named nodes have won `quorum`, or can no longer win it.

        `send(node)` asks each member, and with `retry` asks the silent again. With `hedge`, the fewest that can
        win are asked first, and one more at each interval or no vote. A vote is yes if it is OK and
        `accept(message)` holds. `on_answer(node, message)` sees every vote, late ones too.
        """
        task = prepare_quorum(self._reactor, tid, quorum, send, retry, hedge, accept, on_answer, on_completion)
        return start_quorum(task, timeout)

    def collect(self, tid: Hashable, window: Duration, *, limit: int | None = None) -> Task[list[Any]]:
        """Gather whoever answers within `window`, or the first `limit` of them. Either end is a success."""
        return collect(self._reactor, tid, window, limit)

    def schedule_delayed(self, delay: Duration, callback: Callable[[*Args], object], *args: *Args) -> Timer:
        """Call `callback(*args)` once, no sooner than `delay` from now."""
        return start_timer(self._reactor, delay, callback, args, True)

    def schedule_every(self, interval: Duration, callback: Callable[[*Args], object], *args: *Args) -> Timer:
        """Call `callback(*args)` after every `interval`, without drift. Missed beats merge into one."""
        return start_repeating(self._reactor, interval, callback, args, True)

    @overload
    def schedule_retry(
        self, attempt: Callable[[], Awaitable[T]], policy: RetryPolicy, *, timeout: Duration | None = None
    ) -> Task[T]: ...

    @overload
    def schedule_retry(
        self, attempt: Callable[[], T], policy: RetryPolicy, *, timeout: Duration | None = None
    ) -> Task[T]: ...

    def schedule_retry(
        self, attempt: Callable[[], object], policy: RetryPolicy, *, timeout: Duration | None = None
    ) -> Task[Any]:
        """Call `attempt()` now, and again by `policy` until it succeeds. The task gives its value.

        An attempt fails by raising, or by returning a task or awaitable that fails.
        """
        return schedule_retry(self._reactor, attempt, policy, timeout)

    def process_response(
        self, tid: Hashable, message: object, *, sender: Hashable | None = None, ok: bool | None = None
    ) -> bool:
        """Route one response; True if a task took it.

        The sender and the verdict are the message's `sender` and `ok` attributes, unless given here.
        """
        return process_response(self._reactor, tid, message, sender, ok)

    def process_frame(self, data: bytes | bytearray | memoryview) -> bool:
        """Decode one FlatBuffers `Message`, with no size prefix, and route it by its own ID.

        True if a task took it. A bad frame is counted as `malformed`.
        """
        return process_frame(self._reactor, data)

    def node_down(self, node: Hashable) -> None:
        """Count `node`'s uncast votes, in the quorums now pending, as no."""
        node_down(self._reactor, node)

    def stats(self) -> Stats:
        """The counts at one instant."""
        reactor = self._reactor
        names = [field.name for field in fields(Stats)[1:]]
        with reactor.lock:
            return Stats(reactor.pending, *[getattr(reactor.counts, name) for name in names])

    def join(self, timeout: Duration | None = None) -> bool:
        """Block until nothing is pending and no callback is running. False if `timeout` passes first."""
        reactor = self._reactor
        seconds = wait_seconds(timeout, "timeout")
        waiter = ThreadWaiter()
        wake = waiter.handle
        if not reactor.when_idle(wake):
            return True
        try:
            if seconds and reactor.is_driving():
                raise RuntimeError("blocking here would stop the registry's timers: use await drain()")
            return waiter.wait(seconds)
        finally:
            reactor.stop_waiting(wake)

    async def drain(self) -> None:
        """Wait until nothing is pending, and the coroutines that callbacks started on this loop have ended."""
        reactor = self._reactor
        while True:
            waiter = LoopWaiter(reactor)
            wake = waiter.handle
            if reactor.when_idle(wake):
                try:
                    await waiter.future
                finally:
                    reactor.stop_waiting(wake)
            coroutines = self._coroutines()
            if not coroutines:
                return
            await asyncio.wait(coroutines)

    def close(self) -> None:
        """Refuse new work, end pending tasks with `SHUTDOWN`, and cancel timers."""
        self._reactor.close()

    def _coroutines(self) -> set[asyncio.Task[object]]:
        return self._reactor.background.on(asyncio.get_running_loop()) - {asyncio.current_task()}

    def __enter__(self) -> Self:
        self._reactor.is_closed = False
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        self._reactor.caller_loop()
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        earlier = self._coroutines()
        self.close()
        # An `async def on_completion` hears of the shutdown before the program can end.
        if farewells := self._coroutines() - earlier:
            await asyncio.wait(farewells)


def _orphan(reference: weakref.ref[Reactor]) -> None:
    reactor = reference()
    if reactor is not None:
        reactor.driver.orphaned()
