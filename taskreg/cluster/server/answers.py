# Compiled by mypyc.
"""The frames with which a node answers, and the counting and logging that go with each kind."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Final, final

from taskreg.cluster.counts import HandlerCounts
from taskreg.cluster.errors import MessageTooLarge, Refuse
from taskreg.cluster.limits import Limits
from taskreg.cluster.names import FAILED, LONGEST_NAME, OK, OVERLOADED, PING, PING_ID, REFUSED, RESPONSE
from taskreg.cluster.server.buffers import Buffers
from taskreg.cluster.server.replies import Replies
from taskreg.common.text import plain
from taskreg.wire.envelope import Envelope
from taskreg.wire.message import Message
from taskreg.wire.payload import pack

# Smaller answers are bounded by the number of handlers.
_LARGE_ANSWER: Final = 4096
_MOST_MIX_UPS: Final = 1024

_log: Final = logging.getLogger("taskreg.cluster")


@final
class Answers:
    """`on_failure` sees each exception that a handler raises."""

    def __init__(
        self,
        name: str,
        cluster: str,
        limits: Limits,
        counts: HandlerCounts,
        buffers: Buffers,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._on_failure: Final = on_failure
        self._name: Final = name
        self._cluster: Final = cluster
        self._counts: Final = counts
        self._buffers: Final = buffers
        self._queue_limit: Final[int] = limits.queue_bytes
        self._frame_limit: int = limits.frame_bytes
        # The envelope last used, which is usually the next.
        self._action = PING
        self._envelope = Envelope(RESPONSE, name, PING)
        self._mix_ups: set[str] = set()
        self.pong: Final = self._envelope.frame(PING_ID, OK, 0, 0, b"")

    def limit_frames(self, limit: int) -> None:
        self._frame_limit = limit

    def send(self, replies: Replies, request: Message, answer: bytes) -> None:
        """Send a handler's answer, if there is room to buffer it."""
        if len(answer) > _LARGE_ANSWER and (
            replies.backlog() > self._queue_limit or not self._buffers.fits_large(len(answer))
        ):
            answer = self.overloaded(request, "it ran, but the reply queue is full")
        replies.add(answer)

    def outcome(self, request: Message, result: object, error: BaseException | None) -> bytes:
        """For what a handler returned or raised."""
        if error is None or isinstance(error, Refuse):
            try:
                return self._chosen(request, result, error)
            except Exception as unsendable:
                error = unsendable
                words = str(error) if isinstance(error, MessageTooLarge) else "the reply could not be encoded"
        else:
            # Its message may hold what the caller should not see.
            words = f"the handler raised {type(error).__name__}"
        _log.error("node %s: %s failed", self._name, _describe(request), exc_info=error)
        self._on_failure(error)
        return self.failed(request, words)

    def _chosen(self, request: Message, result: object, refusal: Refuse | None) -> bytes:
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
        frame = self.frame(request, status, payload, reason)
        if len(frame) - 4 > self._frame_limit:
            raise MessageTooLarge.of("reply", len(frame) - 4, self._frame_limit)
        if status == OK:
            self._counts.ok += 1
        else:
            self._counts.refused += 1
        return frame

    def failed(self, request: Message, words: str) -> bytes:
        self._counts.failed += 1
        return self.verdict(request, FAILED, words)

    def overloaded(self, request: Message, reason: str) -> bytes:
        self._counts.overloaded += 1
        return self.verdict(request, OVERLOADED, f"overloaded: {reason}")

    def misaddressed(self, request: Message) -> bytes:
        """For a request that was meant for another node or cluster."""
        self._counts.misaddressed += 1
        meant = f"{plain(request.recipient or self._name, 64)} of cluster {plain(request.cluster or self._cluster, 64)}"
        mix_up = f"{plain(request.sender) or 'a caller'} meant for {meant}"
        if mix_up not in self._mix_ups and len(self._mix_ups) < _MOST_MIX_UPS:
            self._mix_ups.add(mix_up)
            _log.warning("node %s of cluster %s refuses what %s", self._name, self._cluster, mix_up)
        words = f"this is {self._name} of cluster {self._cluster}, not {meant}"
        envelope = Envelope(RESPONSE, self._name, _echo(request.action), self._cluster)
        return envelope.frame(request.raw_id, REFUSED, 0, 0, pack(words))

    def verdict(self, request: Message, status: int, words: str) -> bytes:
        return self.frame(request, status, pack(words), "")

    def frame(self, request: Message, status: int, payload: bytes, reason: str) -> bytes:
        if reason or request.traceparent:
            envelope = Envelope(
                RESPONSE, self._name, _echo(request.action) + reason, "", "", _echo(request.traceparent)
            )
        else:
            if request.action != self._action:
                self._action = _echo(request.action)
                self._envelope = Envelope(RESPONSE, self._name, self._action)
            envelope = self._envelope
        return envelope.frame(request.raw_id, status, 0, 0, payload)

    def report_overdue(self, request: Message) -> None:
        self._counts.overdue += 1
        _log.warning("node %s: %s outlived its caller's %s ms", self._name, _describe(request), request.timeout_ms)

    def report_junk(self, origin: str, error: BaseException) -> None:
        self._counts.malformed += 1
        _log.warning("node %s: rejected what %s sent: %s", self._name, origin, error)


def _echo(text: str) -> str:
    """What is echoed is bounded, so that a verdict always fits in a frame."""
    return text if len(text) <= LONGEST_NAME else ""


def _describe(request: Message) -> str:
    return f"the handler of {request.action} for {plain(request.sender) or 'a caller'} ({request.transaction_id})"
