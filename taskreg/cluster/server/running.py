# Compiled by mypyc.
"""A handler that did not end at once: a coroutine, or a function on a thread."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final

from taskreg.cluster.server.replay import Record
from taskreg.cluster.server.replies import Replies
from taskreg.core.awaitables import as_coroutine
from taskreg.core.timers import Entry, tick_after
from taskreg.wire.message import Message

if TYPE_CHECKING:
    from taskreg.cluster.server.server import Inbound

# Each resend that joins is answered, up to the latest this many.
_MOST_JOINED: Final = 64
_NOT_CALLED: Final = object()


class Handler:
    def __init__(self, function: Callable[[Message], object], cancel: bool, thread: bool) -> None:
        self.function = function
        self.cancel = cancel
        self.thread = thread


class Run(Entry):
    """It waits on the registry's heap for the caller's deadline, which is 0 if there is none."""

    def __init__(
        self, inbound: Inbound, handler: Handler, request: Message, replies: Replies, record: Record, deadline: int
    ) -> None:
        self._earlier = None
        self._later = None
        self.future: Any = None
        self._inbound = inbound
        self._handler = handler
        self._request = request
        self._callers = [replies]
        self._record = record
        self._deadline = deadline
        self._is_reported = False
        self._has_begun = not handler.thread
        record.run = self
        inbound.runs[self] = None
        inbound.counts.running += 1
        self._watch_deadline()

    def start(self, awaitable: Any, context: Any) -> None:
        self.follow(self._inbound.loop.create_task(as_coroutine(awaitable), context=context))

    def follow(self, future: Any) -> None:
        self.future = future
        future.add_done_callback(self._ended, context=self._inbound.own_context)

    def call_in_thread(self) -> object:
        if self._is_late():
            return _NOT_CALLED
        self._has_begun = True
        try:
            return self._handler.function(self._request)
        except StopIteration as error:
            # A future cannot hold one.
            raise RuntimeError("the handler raised StopIteration") from error

    def join(self, replies: Replies, deadline: int) -> None:
        self._callers.append(replies)
        del self._callers[:-_MOST_JOINED]
        self._deadline = max(self._deadline, deadline) if self._deadline and deadline else 0

    def _is_late(self) -> bool:
        now: int = self._inbound.reactor.now_ns()
        return 0 < self._deadline <= now

    def abandon(self) -> None:
        """Stop counting and watching it. From here on, its end answers nobody."""
        inbound = self._inbound
        del inbound.runs[self]
        inbound.counts.running -= 1
        with inbound.reactor.lock:
            inbound.reactor.timers.remove(self)

    def _ended(self, future: Any) -> None:
        inbound = self._inbound
        if self not in inbound.runs:
            return
        self.abandon()
        request = self._request
        try:
            result = future.result()
        except CancelledError:
            answer = inbound.cancelled(request)
        except BaseException as error:
            answer = inbound.answer(request, None, error)
        else:
            if result is _NOT_CALLED:
                inbound.counts.expired += 1
                inbound.cache.discard(self._record)
                return
            answer = inbound.answer(request, result, None)
        self.future = None
        if not self._is_reported and self._is_late():
            inbound.report_overdue(request)
        inbound.conclude(self._record, request, answer, self._callers)

    def _watch_deadline(self) -> None:
        reactor = self._inbound.reactor
        if self._deadline:
            with reactor.lock:
                reactor.arm(self, tick_after(self._deadline, 1))
            if reactor.attention:
                reactor.attend()

    def _expire(self) -> bool:
        return True

    def _run(self) -> None:
        # Timers may fire on another thread, or after the loop has closed.
        with suppress(RuntimeError):
            self._inbound.loop.call_soon_threadsafe(self._deadline_came)

    def _deadline_came(self) -> None:
        if self not in self._inbound.runs:
            return
        if not self._is_late():
            # A resend brought more time.
            self._watch_deadline()
        elif self._has_begun:
            self._is_reported = True
            self._inbound.report_overdue(self._request)
            if self._handler.cancel:
                self.future.cancel()
