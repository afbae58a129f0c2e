# Compiled by mypyc.
"""The answering side of a running node: which requests are served, and in what order. It runs on the node's loop.

Every transport hands its frames to `submit`. They are served at once, unless handlers have kept the loop for a whole
slice; then they wait, and callers take turns. Each request meets the same checks in the same order: it is for this
node, its action is known, it has not run already, its caller still waits, and there is room for it.
"""

from __future__ import annotations

from asyncio import AbstractEventLoop
from collections import OrderedDict
from collections.abc import Callable
from contextvars import Context
from typing import Final, final

from taskreg.cluster.batching import Flusher
from taskreg.cluster.counts import HandlerCounts
from taskreg.cluster.limits import Limits
from taskreg.cluster.names import FAILED, NS_PER_MS, OK, PING, RELEASE, UNKNOWN_ACTION
from taskreg.cluster.server.answers import Answers
from taskreg.cluster.server.buffers import Buffers
from taskreg.cluster.server.load import EXPIRED, SHED, SHED_REASON, CallerClock, Load
from taskreg.cluster.server.replay import Record, ReplayCache
from taskreg.cluster.server.replies import Batch, Caller, Replies
from taskreg.cluster.server.running import ActionHandler, HandlerRunner
from taskreg.common.text import plain
from taskreg.core.reactor import Reactor
from taskreg.errors import ProtocolError
from taskreg.wire.message import Message, decode

# How long requests may keep the loop before it has a turn for anything else.
_SLICE_NS: Final = 5_000_000
# How long the answer to a request with no deadline is kept.
_UNLIMITED_KEEP_NS: Final = 60_000_000_000
# What a waiting message costs beyond its frame.
_MESSAGE_COST: Final = 512
# A broker does not say when a caller has gone, so callers are remembered by generations of at most this many.
_MOST_CALLERS: Final = 4096


@final
class Server:
    def __init__(
        self,
        name: str,
        cluster: str,
        handlers: dict[str, ActionHandler],
        limits: Limits,
        reactor: Reactor,
        loop: AbstractEventLoop,
        context: Context,
        tick_interval: int,
        counts: HandlerCounts,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._name: Final = name
        self._cluster: Final = cluster
        self._handlers: Final = handlers
        self._reactor: Final = reactor
        self._loop: Final = loop
        self._context: Final = context
        self._counts: Final = counts
        self._flusher: Final = Flusher(loop, context)
        self._ticked_at: int = reactor.now_ns()
        self._load: Final = Load(self._ticked_at, tick_interval)
        self._cache: Final = ReplayCache(limits.replay_bytes, counts)
        self.buffers: Final = Buffers(limits.buffer_bytes, counts)
        self.answers: Final = Answers(name, cluster, limits, counts, self.buffers, on_failure)
        self.runner: Final = HandlerRunner(
            name, limits, reactor, loop, context, counts, self.answers, self._cache, self._load, self._flusher
        )
        self._callers: dict[object, Caller] = {}
        self._earlier_callers: dict[object, Caller] = {}
        # The callers that have requests waiting, in the order of their turns.
        self._waiting: Final[OrderedDict[Caller, None]] = OrderedDict()
        self._slice_left = _SLICE_NS
        self._is_turn_due = False
        self._saw_unstamped = False
        self._is_accepting = True
        self._is_closed = False

    # What transports call.

    def new_caller(self, names: frozenset[str] | None, on_drained: Callable[[], None] | None) -> Caller:
        """For a connection. `names` are those that it has proved, if it must."""
        return Caller(self._flusher, names, on_drained)

    def caller_for(self, key: object) -> Caller:
        """For a transport without connections, where `key` stands for one calling process."""
        caller = self._callers.get(key)
        if caller is None:
            if len(self._callers) >= _MOST_CALLERS:
                self._earlier_callers = self._callers
                self._callers = {}
            caller = self._callers[key] = self._earlier_callers.get(key) or self.new_caller(None, None)
        return caller

    def submit(self, frames: list[bytes], replies: Replies) -> None:
        """Take frames that have just arrived. `ProtocolError` at the first bad one; those before it are taken."""
        if self._is_closed:
            return
        arrived: int = self._reactor.now_ns()
        self._load.awake(arrived)
        caller = replies.caller
        messages: list[Message] = []
        size = latest = 0
        try:
            for frame in frames:
                message = decode(frame)
                if caller.names is not None and message.sender.lower() not in caller.names:
                    raise ProtocolError(f"its certificate does not name the sender {plain(message.sender)!r}")
                messages.append(message)
                size += len(frame) + _MESSAGE_COST
                latest = max(latest, message.sent_us)
        finally:
            # The latest has waited least, and shows how long the others have.
            if latest:
                self._observe(caller.clock, latest, arrived)
            if messages:
                self._take(Batch(messages, replies, arrived, size))

    def _observe(self, clock: CallerClock, sent_us: int, arrived: int) -> None:
        if clock.is_new() and self._load.unseen_wait(arrived):
            # What is read in a later turn can be compared with these frames.
            clock.set_doubt(self._load.unseen_wait(arrived))
            self._loop.call_soon(clock.set_doubt, 0, context=self._context)
        clock.observe(sent_us, arrived, self._load.epoch)

    def resume(self, caller: Caller) -> None:
        """A congested caller reads its replies again, or has gone."""
        caller.set_congested(False)
        self._await_turn(caller)
        self._plan_turn()

    def report_junk(self, origin: str, error: BaseException) -> None:
        self.answers.report_junk(origin, error)

    # What the session calls.

    def tick(self) -> None:
        now: int = self._reactor.now_ns()
        # Only a request with a sending time is known for a stale copy once its record has gone. While others may
        # be waiting unread, records stay. And a whole tick must pass, in which what a stall held up is read.
        if self._load.tick(now) or not self._saw_unstamped:
            self._cache.expire(self._ticked_at)
            self._ticked_at = now
            self._saw_unstamped = False

    def stop_accepting(self) -> None:
        self._is_accepting = False

    def close(self) -> None:
        self._is_closed = True
        self._flusher.flush()
        self._waiting.clear()
        self.runner.close()
        self._cache.clear()
        self.buffers.close()

    # Taking turns.

    def _take(self, batch: Batch) -> None:
        caller = batch.replies.caller
        if not self._waiting and not caller.queued_bytes:
            self._serve_batch(batch, "")
        if batch.is_done() or self._is_closed:
            return
        # A caller may queue as much as is still free, which leaves room for the next.
        if (caller.queued_bytes and caller.queued_bytes + batch.size > self.buffers.free()) or self.buffers.free() <= 0:
            self._serve_batch(batch, "too many requests are waiting")
            return
        caller.push(batch)
        self.buffers.change(batch.size)
        self._await_turn(caller)
        self._plan_turn()

    def _await_turn(self, caller: Caller) -> None:
        if caller.queued_bytes and not caller.is_congested:
            self._waiting[caller] = None

    def _plan_turn(self) -> None:
        if self._waiting and not self._is_turn_due and not self._is_closed:
            self._is_turn_due = True
            self._loop.call_soon(self._take_turn, context=self._context)

    def _take_turn(self) -> None:
        self._slice_left = _SLICE_NS
        try:
            while self._waiting and self._slice_left > 0 and not self.runner.is_turn_full() and not self._is_closed:
                self._serve_first(self._waiting.popitem(last=False)[0])
        finally:
            self._is_turn_due = False
            self._plan_turn()

    def _serve_first(self, caller: Caller) -> None:
        batch = caller.first()
        try:
            self._serve_batch(batch, "")
        finally:
            if batch.is_done():
                self.buffers.change(-batch.size)
                caller.pop()
            self._await_turn(caller)

    def _serve_batch(self, batch: Batch, refusal: str) -> None:
        """Serve what the slice has time for; or, with a `refusal`, all of it without starting anything."""
        replies = batch.replies
        began: int = self._reactor.now_ns()
        stop = began + self._slice_left
        now = began
        try:
            while not batch.is_done() and not self._is_closed:
                if not refusal and (now >= stop or replies.caller.is_congested or self.runner.is_turn_full()):
                    break
                message = batch.take()
                if message.is_request:
                    now = self._serve(message, batch, now, refusal)
                elif message.is_response and message.action.startswith(RELEASE):
                    self._release(message)
        finally:
            self._slice_left -= now - began
            self._load.worked(began, now)
            self.runner.end_slice()
            replies.flush()

    # One message.

    def _release(self, message: Message) -> None:
        action = message.action[len(RELEASE) :]
        if action in self._handlers and self._is_for_us(message):
            scope = self._cache.scope(message.sender, action)
            ids = message.payload
            for at in range(0, len(ids) - 15, 16):
                self._cache.release(scope, ids[at : at + 16])

    def _is_for_us(self, message: Message) -> bool:
        """A caller of release 0.1, or a plain one, names no recipient."""
        return (message.recipient == self._name or not message.recipient) and (
            message.cluster == self._cluster or not message.cluster
        )

    def _serve(self, request: Message, batch: Batch, now: int, refusal: str) -> int:
        """Gives the time afterwards."""
        answers = self.answers
        replies = batch.replies
        arrived = batch.arrived
        if not self._is_for_us(request):
            replies.add(answers.misaddressed(request))
            return now
        handler = self._handlers.get(request.action)
        if handler is None:
            if request.action == PING:
                replies.add(answers.frame(request, OK, b"", ""))
            else:
                self._counts.unknown_action += 1
                replies.add(answers.verdict(request, UNKNOWN_ACTION, f"unknown action {plain(request.action)}"))
            return now

        if not request.sent_us:
            self._saw_unstamped = True
        allowed = request.timeout_ms * NS_PER_MS
        deadline = replies.caller.clock.undelayed(request.sent_us, arrived) + allowed if allowed else 0
        keep_until = deadline or arrived + _UNLIMITED_KEEP_NS
        scope = self._cache.scope(request.sender, request.action)
        record = scope.records.get(request.raw_id)
        if record is not None or scope.was_released(request.raw_id):
            self._repeat(request, replies, record, deadline, keep_until)
            return now

        verdict = self._load.verdict(deadline, allowed, now)
        if verdict == EXPIRED:
            self._counts.expired += 1
            return now
        if verdict == SHED:
            refusal = SHED_REASON
        elif deadline and now + batch.doubt >= deadline:
            refusal = "the node was stalled for so long that the request may have expired"
        elif not self._is_accepting:
            refusal = "the node is closing"
        elif not refusal:
            refusal = self.runner.refusal(request) if self._cache.make_room(scope) else "the replay cache is full"
        if refusal:
            replies.add(answers.overloaded(request, refusal))
            return now
        record = self._cache.begin(scope, request.raw_id, keep_until)
        return self.runner.begin(handler, request, replies, record, deadline, now)

    def _repeat(
        self, request: Message, replies: Replies, record: Record | None, deadline: int, keep_until: int
    ) -> None:
        """Answer a copy of a request that has been admitted before."""
        self._counts.replayed += 1
        if record is None:
            replies.add(self.answers.verdict(request, FAILED, "it ran before, and the caller released its answer"))
            return
        self._cache.keep(record, keep_until)
        run = self.runner.run_of(record)
        if run is not None:
            run.join(replies, deadline)
        elif record.answer:
            self.answers.send(replies, request, record.answer)
        else:
            replies.add(
                self.answers.verdict(request, FAILED, "it ran before, and there was no room to keep its answer")
            )
