# Compiled by mypyc.
"""The caller's side of one peer: what waits to be written, and what waits for an answer.

A request stays in the queue, unencoded, until the link can write at once. So it leaves with the time that it
really has left, and never leaves after its deadline. All of this runs on the node's loop.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Final

from mypy_extensions import mypyc_attr

from taskreg.cluster.client.ids import Series
from taskreg.cluster.client.request import REQUEST, Outgoing
from taskreg.cluster.counts import PeerCounts
from taskreg.cluster.names import PING, PING_ID, RELEASE
from taskreg.core.dispatch import route
from taskreg.core.listener import listening
from taskreg.wire.codec import encode, read_fields
from taskreg.wire.message import Message

if TYPE_CHECKING:
    from taskreg.cluster.client.client import Outbound

# What a queued request costs beyond its frame.
_QUEUE_OVERHEAD: Final = 512
# Answers are released in batches of this many, or this large; the rest go with the next tick.
_RELEASE_COUNT: Final = 100
_RELEASE_BYTES: Final = 256 * 1024
# Requests that no task listens for are still timed, up to this many.
_SPARE_TICKETS: Final = 256


@mypyc_attr(acyclic=True)
class Ticket:
    """A request that was written and has no answer yet."""

    def __init__(self, stamp: int, sent: int, deadline: int) -> None:
        self.stamp = stamp
        self.sent = sent
        self.deadline = deadline


class Peer:
    def __init__(self, outbound: Outbound, name: str, url: str, counts: PeerCounts) -> None:
        self.name = name
        self.url = url
        self.counts = counts
        self.link: Any = None
        # Whether the link would write at once.
        self.ready = False
        self.is_dirty = False
        # Ticks since the link last heard anything.
        self.quiet = 0
        self._outbound = outbound
        self._queue: list[Outgoing] = []
        # In the order written.
        self._waiting: dict[bytes, Ticket] = {}
        self._forget_at = _SPARE_TICKETS
        # Tickets that were dropped unanswered during this tick, and during the one before.
        self._forgotten = 0
        self._long_forgotten = 0
        self._answered: dict[Series, list[bytes]] = {}
        self._answered_bytes = 0
        self._notices: list[bytes] = []

    def enqueue(self, outgoing: Outgoing) -> None:
        counts = self.counts
        cost = outgoing.size + _QUEUE_OVERHEAD
        if self._queue and counts.queued_bytes + cost > self._outbound.queue_limit:
            if self._queue[0].deadline <= self._outbound.reactor.now_ns():
                self._drop_expired()
            if self._queue and counts.queued_bytes + cost > self._outbound.queue_limit:
                self._fail(outgoing.key, ConnectionError("the send queue is full"))
                return
        self._queue.append(outgoing)
        counts.queued_bytes += cost
        self._outbound.flush_soon(self)

    def flush(self) -> None:
        """Write as much as the link takes."""
        while self.ready and (self._queue or self._notices):
            frames = self._take_batch()
            if frames:
                self.link.write(b"".join(frames))
        if self._queue:
            self.link.demand()
        if len(self._waiting) > self._forget_at:
            self._forget_unwanted()

    def _take_batch(self) -> list[bytes]:
        outbound = self._outbound
        stamp = outbound.stamp = outbound.stamp + 1
        now: int = outbound.reactor.now_ns()
        if self._notices and not self._queue:
            return [self._notices.pop()]
        frames: list[bytes] = []
        size = taken = 0
        for outgoing in self._queue:
            if frames and size + outgoing.size > outbound.batch_limit:
                break
            taken += 1
            if self._survives(outgoing, now):
                self.counts.queued_bytes -= outgoing.size + _QUEUE_OVERHEAD
                frames.append(outgoing.frame(now))
                size += outgoing.size
                if outgoing.key in self._waiting:
                    del self._waiting[outgoing.key]
                self._waiting[outgoing.key] = Ticket(stamp, now, outgoing.deadline)
        del self._queue[:taken]
        while self._notices and size + len(self._notices[-1]) <= outbound.batch_limit:
            size += len(self._notices[-1])
            frames.append(self._notices.pop())
        return frames

    def _survives(self, outgoing: Outgoing, now: int) -> bool:
        """Whether a queued request may still be sent. If not, it is written off."""
        if outgoing.deadline > now and not outgoing.withdrawn:
            return True
        self.counts.queued_bytes -= outgoing.size + _QUEUE_OVERHEAD
        if not outgoing.withdrawn:
            self.counts.silences += 1
        return False

    def _drop_expired(self) -> None:
        now: int = self._outbound.reactor.now_ns()
        self._queue = [outgoing for outgoing in self._queue if self._survives(outgoing, now)]

    def receive(self, frames: list[bytes]) -> None:
        """Count each reply for this peer, whatever sender it claims. `ProtocolError` at the first bad frame."""
        outbound = self._outbound
        reactor = outbound.reactor
        now: int = reactor.now_ns()
        for frame in frames:
            raw_id, kind, status, _, action, payload, _, traceparent = read_fields(frame)
            if kind or action == PING:
                continue
            series = outbound.series.known.get(action)
            if series is None:
                series = self._series_of(raw_id, action)
            if series is not None:
                key = raw_id + series.suffix
                if action and raw_id.startswith(series.prefix):
                    self._release(series, raw_id, len(frame))
            elif raw_id == PING_ID and not action:
                continue
            else:
                key = raw_id + outbound.series.suffix(action.partition("\n")[0])
            self._count_reply(key, now)
            reply = Message(
                raw_id, sender=self.name, payload=payload, status=status, action=action, traceparent=traceparent
            )
            route(reactor, key, reply, self.name, status == 0)

    def _series_of(self, raw_id: bytes, action: str) -> Series | None:
        known = self._outbound.series.known
        if action:
            return known.get(action.partition("\n")[0])
        # A peer that does not echo the action answers whatever it was asked under this ID.
        for series in list(known.values()):
            if raw_id + series.suffix in self._waiting:
                return series
        return None

    def _count_reply(self, key: bytes, now: int) -> None:
        counts = self.counts
        counts.replies += 1
        ticket = self._waiting.get(key)
        if ticket is not None:
            del self._waiting[key]
            counts.latency.add(now - ticket.sent)
            if now >= ticket.deadline:
                counts.silences += 1
        elif self._long_forgotten:
            self._long_forgotten -= 1
        elif self._forgotten:
            self._forgotten -= 1

    def _release(self, series: Series, raw_id: bytes, size: int) -> None:
        """Only the silent are asked again, so the peer need not keep this answer."""
        ids = self._answered.get(series)
        if ids is None:
            ids = self._answered[series] = []
        ids.append(raw_id)
        self._answered_bytes += size
        if len(ids) >= _RELEASE_COUNT or self._answered_bytes >= _RELEASE_BYTES:
            self.send_releases()

    def send_releases(self) -> None:
        for series, ids in self._answered.items():
            self._notify(
                encode(PING_ID, 0, 0, self._outbound.name, RELEASE + series.action, b"".join(ids), 0, "", True)
            )
        self._answered = {}
        self._answered_bytes = 0

    def is_silent(self) -> bool:
        """Called at each tick by a link that pings. Ticks are counted, so that a stall of our own blames nobody."""
        self.quiet += 1
        if self.quiet > 1:
            self.ping()
        return self.quiet > self._outbound.silence_limit + 1

    def ping(self) -> None:
        if self.ready:
            self._notify(encode(PING_ID, REQUEST, 0, self._outbound.name, PING, b"", 0, "", True))

    def _notify(self, frame: bytes) -> None:
        self._notices.append(frame)
        self._outbound.flush_soon(self)

    def lose(self, error: BaseException, stamp: int) -> None:
        """Nothing that was queued or written by `stamp` will be answered."""
        lost: list[bytes] = []
        for key, ticket in self._waiting.items():
            if ticket.stamp > stamp:
                break
            lost.append(key)
        for key in lost:
            del self._waiting[key]
        kept: list[Outgoing] = []
        for outgoing in self._queue:
            if outgoing.stamp > stamp:
                kept.append(outgoing)
            else:
                self.counts.queued_bytes -= outgoing.size + _QUEUE_OVERHEAD
                lost.append(outgoing.key)
        self._queue = kept
        self._notices = []
        if kept:
            self._outbound.flush_soon(self)
        for key in lost:
            self._fail(key, error)

    def discard(self) -> None:
        """The node has closed."""
        self._queue = []
        self._waiting = {}
        self.counts.queued_bytes = 0

    def _fail(self, key: bytes, error: BaseException) -> None:
        self.counts.silences += 1
        fail(self._outbound, key, self.name, error)

    def set_up(self, up: bool) -> None:
        if up != self.counts.up:
            self.counts.up = up
            self._outbound.on_peer(self.name, up)

    def tick(self) -> None:
        now: int = self._outbound.reactor.now_ns()
        self._drop_expired()
        waiting = {key: ticket for key, ticket in self._waiting.items() if ticket.deadline > now}
        self.counts.silences += len(self._waiting) - len(waiting) + self._long_forgotten
        self._waiting = waiting
        self._long_forgotten = self._forgotten
        self._forgotten = 0
        self._forget_unwanted()
        self.send_releases()

    def unswept_silences(self) -> int:
        """Those that the next tick will count. Safe from any thread."""
        now: int = self._outbound.reactor.now_ns()
        return sum(1 for ticket in list(self._waiting.values()) if ticket.deadline <= now)

    def _forget_unwanted(self) -> None:
        """Keep a peer that says nothing from costing memory for tasks that are gone."""
        before = len(self._waiting)
        if before > _SPARE_TICKETS:
            table = self._outbound.reactor.router.table
            now: int = self._outbound.reactor.now_ns()
            live = {key: ticket for key, ticket in self._waiting.items() if ticket.deadline > now}
            self._waiting = {key: ticket for key, ticket in live.items() if key in table}
            self.counts.silences += before - len(live)
            self._forgotten += len(live) - len(self._waiting)
        self._forget_at = 2 * len(self._waiting) + _SPARE_TICKETS


def fail(outbound: Outbound, key: bytes, name: str, error: BaseException) -> None:
    for task in listening(outbound.reactor, key):
        task._send_failed(name, error)
