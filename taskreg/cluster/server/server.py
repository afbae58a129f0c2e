# Compiled by mypyc.
"""The serving side of a running node: from a request's frame to its answer. All of it runs on the node's loop."""

from __future__ import annotations

import logging
from asyncio import CancelledError
from contextvars import Context, copy_context
from typing import Any, Final

from taskreg.cluster.client.client import TRACEPARENT
from taskreg.cluster.client.request import NS_PER_MS, REQUEST
from taskreg.cluster.counts import HandlerCounts
from taskreg.cluster.errors import MessageTooLarge, Refuse
from taskreg.cluster.names import LONGEST_NAME, PING, PING_ID, RELEASE
from taskreg.cluster.server.replay import Record, ReplayCache
from taskreg.cluster.server.replies import Replies
from taskreg.cluster.server.running import Handler, Run
from taskreg.common.text import plain
from taskreg.core.awaitables import is_awaitable
from taskreg.core.reactor import Reactor
from taskreg.errors import ProtocolError
from taskreg.wire.codec import encode
from taskreg.wire.message import Message, decode
from taskreg.wire.payload import pack

OK: Final = 0
REFUSED: Final = 1
FAILED: Final = 2
OVERLOADED: Final = 3
UNKNOWN_ACTION: Final = 4

# How long one caller's requests may keep the loop.
_SLICE_NS: Final = 5_000_000
# How long the answer to a request with no deadline is kept.
_UNLIMITED_KEEP_NS: Final = 60_000_000_000
# A resend made just in time may travel for longer than the first copy did.
_GRACE_NS: Final = 1_000_000_000
# Smaller answers are bounded by the number of handlers.
_LARGE_ANSWER: Final = 4096

_log: Final = logging.getLogger("taskreg.cluster")


class Inbound:
    def __init__(self, session: Any, reactor: Reactor, counts: HandlerCounts) -> None:
        self.reactor = reactor
        self.loop = session.loop
        self.counts = counts
        self.name: str = session.name
        self.frame_limit: int = session.limits.frame_bytes
        self.cache = ReplayCache(session.limits.replay_bytes, counts)
        self.runs: dict[Run, None] = {}
        self.is_accepting = True
        self.pong = encode(PING_ID, 0, OK, self.name, PING, b"", 0, "", True)
        self._handlers: dict[str, Handler] = session.handlers
        self._offload = session.offload
        self._most_runs: int = session.limits.handlers
        self._queue_limit: int = session.limits.queue_bytes
        # Handlers see the variables of whoever started the node, and not one another's.
        self._context: Any = copy_context()
        self._context.run(TRACEPARENT.set, "")
        self.own_context = Context()
        self._dirty: list[Replies] = []
        self._scope_sender = ""
        self._scope_action = ""
        self._scope = b"\n\n"

    def receive(self, frames: list[bytes], replies: Replies, arrived: int) -> list[bytes]:
        """Serve frames for a while, and return those that must wait. `ProtocolError` at the first bad one."""
        now: int = self.reactor.now_ns()
        stop = now + _SLICE_NS
        self.cache.expire(now)
        served = 0
        try:
            for frame in frames:
                if now > stop or replies.congested:
                    break
                served += 1
                message = decode(frame)
                if replies.names is not None and message.sender.lower() not in replies.names:
                    raise ProtocolError(f"its certificate does not name the sender {plain(message.sender)!r}")
                if message.kind_code == REQUEST:
                    now = self._serve(message, replies, arrived, now)
                elif message.is_response and message.action.startswith(RELEASE):
                    self._release(message)
        finally:
            replies.flush()
        return frames[served:]

    def _key(self, sender: str, action: str, raw_id: bytes) -> bytes:
        if sender != self._scope_sender or action != self._scope_action:
            self._scope_sender = sender
            self._scope_action = action
            self._scope = f"{action}\n{sender}\n".encode()
        return self._scope + raw_id

    def _release(self, message: Message) -> None:
        action = message.action[len(RELEASE) :]
        ids = message.payload
        if action in self._handlers:
            for at in range(0, len(ids) - 15, 16):
                self.cache.release(self._key(message.sender, action, ids[at : at + 16]))

    def _serve(self, request: Message, replies: Replies, arrived: int, now: int) -> int:
        """Returns the time afterwards."""
        counts = self.counts
        handler = self._handlers.get(request.action)
        if handler is None:
            if request.action == PING:
                replies.add(self._frame(request, OK, b"", ""))
            else:
                counts.unknown_action += 1
                replies.add(self._verdict(request, UNKNOWN_ACTION, f"unknown action {plain(request.action)}"))
            return now
        allowed = request.timeout_ms * NS_PER_MS
        deadline = arrived + allowed if allowed else 0
        expires = deadline + _GRACE_NS if allowed else arrived + _UNLIMITED_KEEP_NS
        key = self._key(request.sender, request.action, request.raw_id)
        record = self.cache.records.get(key)
        if record is not None:
            counts.replayed += 1
            record.expires = max(record.expires, expires)
            if record.answer:
                self._send(replies, request, record.answer)
            else:
                record.run.join(replies, deadline)
        elif self.cache.was_released(key):
            counts.replayed += 1
            replies.add(self._verdict(request, FAILED, "it ran before, and the caller released its answer"))
        elif deadline and now >= deadline:
            counts.expired += 1
        elif self.cache.is_full():
            self._turn_away(request, replies, "the replay cache is full")
        elif counts.running >= self._most_runs:
            self._turn_away(request, replies, "too many handlers are running")
        elif not self.is_accepting:
            self._turn_away(request, replies, "the node is closing")
        else:
            return self._begin(handler, request, replies, self.cache.begin(key, expires), deadline, now)
        return now

    def _turn_away(self, request: Message, replies: Replies, reason: str) -> None:
        self.counts.overloaded += 1
        replies.add(self._verdict(request, OVERLOADED, f"overloaded: {reason}"))

    def _begin(
        self, handler: Handler, request: Message, replies: Replies, record: Record, deadline: int, now: int
    ) -> int:
        context = self._context.copy()
        if request.traceparent:
            context.run(TRACEPARENT.set, request.traceparent)
        if handler.thread:
            run = Run(self, handler, request, replies, record, deadline)
            run.follow(self._offload(context.run, run.call_in_thread))
            return now
        try:
            result = context.run(handler.function, request)
        except (Exception, CancelledError) as error:
            answer = self.answer(request, None, error)
        else:
            if is_awaitable(result):
                Run(self, handler, request, replies, record, deadline).start(result, context)
                return now
            answer = self.answer(request, result, None)
        self.cache.finish(record, answer)
        self._send(replies, request, answer)
        now = self.reactor.now_ns()
        if deadline and now > deadline:
            self.report_overdue(request)
        return now

    def conclude(self, record: Record, request: Message, answer: bytes, callers: list[Replies]) -> None:
        """Send the answer of a handler that did not end at once."""
        self.cache.finish(record, answer)
        for replies in callers:
            self._send(replies, request, answer)
            if not replies.is_dirty:
                replies.is_dirty = True
                if not self._dirty:
                    self.loop.call_soon(self.flush, context=self.own_context)
                self._dirty.append(replies)

    def flush(self) -> None:
        dirty = self._dirty
        self._dirty = []
        for replies in dirty:
            replies.is_dirty = False
            replies.flush()

    def _send(self, replies: Replies, request: Message, answer: bytes) -> None:
        if len(answer) > _LARGE_ANSWER and replies.backlog() > self._queue_limit:
            self._turn_away(request, replies, "it ran, but the reply queue is full")
        else:
            replies.add(answer)

    def answer(self, request: Message, result: object, error: BaseException | None) -> bytes:
        """The frame for what a handler returned or raised."""
        if error is None or isinstance(error, Refuse):
            try:
                return self._chosen_answer(request, result, error)
            except Exception as unsendable:
                error = unsendable
                words = str(error) if isinstance(error, MessageTooLarge) else "the reply could not be encoded"
        else:
            # Its message may hold what the caller should not see.
            words = f"the handler raised {type(error).__name__}"
        self.counts.failed += 1
        _log.error("node %s: %s failed", self.name, _describe(request), exc_info=error)
        return self._verdict(request, FAILED, words)

    def cancelled(self, request: Message) -> bytes:
        self.counts.failed += 1
        return self._verdict(request, FAILED, "the handler was cancelled")

    def _chosen_answer(self, request: Message, result: object, refusal: Any) -> bytes:
        status = OK
        reason = ""
        if refusal is not None:
            status = REFUSED
            if refusal.body is not None:
                reason = "\n" + refusal.reason
            payload = pack(refusal.reason if refusal.body is None else refusal.body)
        elif isinstance(result, Message):
            status = result.status_code
            payload = result.payload
        else:
            payload = pack(result)
        frame = self._frame(request, status, payload, reason)
        if len(frame) - 4 > self.frame_limit:
            raise MessageTooLarge(f"a reply of {len(frame) - 4} bytes is too large: the limit is {self.frame_limit}")
        if status == OK:
            self.counts.ok += 1
        else:
            self.counts.refused += 1
        return frame

    def _verdict(self, request: Message, status: int, words: str) -> bytes:
        return self._frame(request, status, pack(words), "")

    def _frame(self, request: Message, status: int, payload: bytes, reason: str) -> bytes:
        # What is echoed is bounded, so that a verdict always fits in a frame.
        action = request.action if len(request.action) <= LONGEST_NAME else ""
        trace = request.traceparent if len(request.traceparent) <= LONGEST_NAME else ""
        return encode(
            request.raw_id, 0, status, self.name, action + reason if reason else action, payload, 0, trace, True
        )

    def report_overdue(self, request: Message) -> None:
        self.counts.overdue += 1
        _log.warning("node %s: %s outlived its caller's %s ms", self.name, _describe(request), request.timeout_ms)

    def report_junk(self, origin: str, error: BaseException) -> None:
        self.counts.malformed += 1
        _log.warning("node %s: rejected what %s sent: %s", self.name, origin, error)


def _describe(request: Message) -> str:
    return f"the handler of {request.action} for {plain(request.sender) or 'a caller'} ({request.transaction_id})"
