"""`TaskRegistry`: the documented face of the core and a driver."""

from __future__ import annotations

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self, TypeVar, TypeVarTuple, overload

from taskreg.core.backoff import RetryPolicy
from taskreg.core.checks import require_callable, whole_number
from taskreg.core.counting import collect, schedule_once
from taskreg.core.delayed import Timer, start_repeating, start_timer
from taskreg.core.dispatch import process_frame, process_response
from taskreg.core.driver import Driver
from taskreg.core.durations import Duration, wait_seconds
from taskreg.core.events import LoopWaiter, ThreadWaiter
from taskreg.core.hub import Hub
from taskreg.core.listener import node_down
from taskreg.core.quorum import Quorum
from taskreg.core.retry import schedule_retry
from taskreg.core.tally import Tally
from taskreg.core.task import Task
from taskreg.core.voting import QuorumTask, prepare_quorum, start_quorum
from taskreg.drivers import process
from taskreg.drivers.loop import AsyncioDriver
from taskreg.errors import ErrorCode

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
        self._hub = Hub(driver, whole_number(max_pending, "max_pending", 1), partial(_report, on_error))
        driver.attach(self._hub)
        process.track(self._hub)
        weakref.finalize(self, _orphan, weakref.ref(self._hub)).atexit = False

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
        return schedule_once(self._hub, tids, expected, condition, on_response, on_completion, timeout, repeats)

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
        task = prepare_quorum(self._hub, tid, quorum, send, retry, hedge, accept, on_answer, on_completion)
        return start_quorum(task, timeout)

    def collect(self, tid: Hashable, window: Duration, *, limit: int | None = None) -> Task[list[Any]]:
        """Gather whoever answers within `window`, or the first `limit` of them. Either end is a success."""
        return collect(self._hub, tid, window, limit)

    def schedule_delayed(self, delay: Duration, callback: Callable[[*Args], object], *args: *Args) -> Timer:
        """Call `callback(*args)` once, no sooner than `delay` from now."""
        return start_timer(self._hub, delay, callback, args, True)

    def schedule_every(self, interval: Duration, callback: Callable[[*Args], object], *args: *Args) -> Timer:
        """Call `callback(*args)` after every `interval`, without drift. Missed beats merge into one."""
        return start_repeating(self._hub, interval, callback, args, True)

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
        return schedule_retry(self._hub, attempt, policy, timeout)

    def process_response(
        self, tid: Hashable, message: object, *, sender: Hashable | None = None, ok: bool | None = None
    ) -> bool:
        """Route one response; True if a task took it.

        The sender and the verdict are the message's `sender` and `ok` attributes, unless given here.
        """
        return process_response(self._hub, tid, message, sender, ok)

    def process_frame(self, data: bytes | bytearray | memoryview) -> bool:
        """Decode one FlatBuffers `Message`, with no size prefix, and route it by its own ID.

        True if a task took it. A bad frame is counted as `malformed`.
        """
        return process_frame(self._hub, data)

    def node_down(self, node: Hashable) -> None:
        """Count `node`'s uncast votes, in the quorums now pending, as no."""
        node_down(self._hub, node)

    def stats(self) -> Stats:
        """The counts at one instant."""
        hub = self._hub
        names = [field.name for field in fields(Stats)[1:]]
        with hub.lock:
            return Stats(hub.pending, *[getattr(hub.counts, name) for name in names])

    def join(self, timeout: Duration | None = None) -> bool:
        """Block until nothing is pending and no callback is running. False if `timeout` passes first."""
        hub = self._hub
        seconds = wait_seconds(timeout, "timeout")
        waiter = ThreadWaiter()
        wake = waiter.handle
        if not hub.when_idle(wake):
            return True
        try:
            if seconds and hub.is_driving():
                raise RuntimeError("blocking here would stop the registry's timers: use await drain()")
            return waiter.wait(seconds)
        finally:
            hub.stop_waiting(wake)

    async def drain(self) -> None:
        """Wait until nothing is pending, and the coroutines that callbacks started on this loop have ended."""
        hub = self._hub
        while True:
            waiter = LoopWaiter(hub)
            wake = waiter.handle
            if hub.when_idle(wake):
                try:
                    await waiter.future
                finally:
                    hub.stop_waiting(wake)
            coroutines = self._coroutines()
            if not coroutines:
                return
            await asyncio.wait(coroutines)

    def close(self) -> None:
        """Refuse new work, end pending tasks with `SHUTDOWN`, and cancel timers."""
        self._hub.close()

    def _coroutines(self) -> set[asyncio.Task[object]]:
        return self._hub.background.on(asyncio.get_running_loop()) - {asyncio.current_task()}

    def __enter__(self) -> Self:
        self._hub.is_closed = False
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        self._hub.caller_loop()
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        earlier = self._coroutines()
        self.close()
        # An `async def on_completion` hears of the shutdown before the program can end.
        if farewells := self._coroutines() - earlier:
            await asyncio.wait(farewells)


def _orphan(reference: weakref.ref[Hub]) -> None:
    hub = reference()
    if hub is not None:
        hub.driver.orphaned()
