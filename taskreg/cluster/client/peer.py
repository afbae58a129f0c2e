# Compiled by mypyc.
"""The caller's side of one peer: what waits to be written to it, what it answers, and whether it is alive.

A request stays in the queue, unencoded, until the link can write at once. So it leaves with the time that it really
has left, and never leaves after its deadline. All of this runs on the node's loop.

    up --pings go unanswered--> frozen --it is heard from--> up
     `--the link is lost------> down ---the link is back---> up

Nothing but pings is written to a frozen peer, since it would find the requests only when they had long expired.
"""

from __future__ import annotations

import logging
from typing import Final, final

from taskreg.cluster.batching import Batched
from taskreg.cluster.client.ids import ActionIds
from taskreg.cluster.client.inflight import InFlight, Sent
from taskreg.cluster.client.link import Link
from taskreg.cluster.client.outbox import Outbox
from taskreg.cluster.client.request import Request
from taskreg.cluster.counts import PeerCounts
from taskreg.cluster.errors import MessageTooLarge
from taskreg.cluster.names import NS_PER_MS, OK, OVERLOADED, PING, PING_ID, RELEASE, REQUEST, RESPONSE, UNKNOWN_ACTION
from taskreg.common.text import plain
from taskreg.waits.routing import route
from taskreg.wire.codec import MAX_TIMEOUT_MS, padding
from taskreg.wire.envelope import Envelope
from taskreg.wire.message import Message, decode

# What a queued request costs beyond its payload.
_QUEUE_OVERHEAD: Final = 640
# A larger payload is handed to the link as it is, and not copied into its frame.
_SHARED_PAYLOAD: Final = 8192
# Answers are released in batches of this many, or this large; the rest go with the next tick.
_RELEASE_COUNT: Final = 64
_RELEASE_BYTES: Final = 256 * 1024
# A frozen peer that is wanted is pinged this often, so that its return is noticed before the next tick.
_PROBE_NS: Final = 100_000_000
_MOST_ENVELOPES: Final = 64

_log: Final = logging.getLogger("taskreg.cluster")


@final
class Peer(Batched):
    def __init__(self, outbox: Outbox, name: str, url: str, counts: PeerCounts) -> None:
        Batched.__init__(self, outbox.flusher)
        self.name: Final = name
        self.url: Final = url
        self.counts: Final = counts
        self.in_flight: Final = InFlight(outbox.reactor, counts)
        self.link = Link()
        # Whether the link would write at once.
        self.ready = False
        self._outbox: Final = outbox
        self._queue: list[Request] = []
        # Pings and releases, encoded.
        self._notices: list[bytes] = []
        # Sends that fail when the turn ends. At once would let a caller that tries again keep the loop for ever.
        self._rejected: list[tuple[bytes, BaseException]] = []
        self._envelopes: dict[str, Envelope] = {}
        # Action -> the IDs whose answers the peer need not keep.
        self._answered: dict[str, list[bytes]] = {}
        self._answered_bytes = 0
        self._quiet_ticks = 0
        self._pinged_at = 0
        # Why it counts as frozen, and who answers in its place; empty if it does not, and if nobody does.
        self._frozen = ""
        self._stranger = ""

    # What the link says.

    def connect(self, link: Link) -> None:
        self.link = link

    def resume(self) -> None:
        """The link can write at once."""
        self.ready = True
        self.flush_soon()

    def pause(self) -> None:
        """The link cannot."""
        self.ready = False

    def heard(self) -> None:
        """It has accepted a connection, so its silence is counted from now."""
        self._quiet_ticks = 0

    def is_in_doubt(self) -> bool:
        """Whether only an answer from it can show that it is up."""
        return bool(self._frozen or self._stranger)

    def set_up(self, up: bool) -> None:
        up = up and not self._stranger and not self._frozen
        if up != self.counts.up:
            self.counts.up = up
            self._outbox.on_peer(self.name, up)

    def is_silent(self) -> bool:
        """Called at each tick by a link that pings. Ticks are counted, so that a stall of our own blames nobody."""
        self._quiet_ticks += 1
        if self._quiet_ticks > 1:
            self.ping()
        return self._quiet_ticks > self._outbox.silence_limit + 1

    def ping(self) -> None:
        if self.ready:
            self._notify(REQUEST, PING, b"")

    def lose(self, error: BaseException, stamp: int) -> None:
        """Nothing that was queued or written by `stamp` will be answered."""
        self._frozen = ""
        self._fail_through(error, stamp)

    def presume_frozen(self, error: BaseException) -> None:
        """It has stopped answering. Until it is heard from, or lost outright, only a patient request waits for it."""
        self._frozen = str(error) or "it is frozen"
        self.set_up(False)
        self._fail_through(error, self._outbox.stamp)

    def _fail_through(self, error: BaseException, stamp: int) -> None:
        # So that the next tick pings it.
        self._quiet_ticks = 1
        lost = self.in_flight.take_through(stamp)
        kept: list[Request] = []
        for request in self._queue:
            if request.stamp > stamp:
                kept.append(request)
            else:
                self.counts.queued_bytes -= self._cost(request)
                lost.append(request.key)
        self._queue = kept
        self._notices = []
        if kept:
            self.flush_soon()
        for key in lost:
            self._fail(key, error)

    def _fail(self, key: bytes, error: BaseException) -> None:
        self.counts.silences += 1
        self._outbox.fail(key, self.name, error)

    # Sending.

    def enqueue(self, request: Request) -> None:
        self.flush_soon()
        if self._frozen:
            if self._outbox.reactor.now_ns() - self._pinged_at > _PROBE_NS:
                self.ping()
            if not request.is_patient:
                self._rejected.append((request.key, ConnectionError(self._frozen)))
                return
        cost = self._cost(request)
        if self._queue and self.counts.queued_bytes + cost > self._outbox.queue_limit:
            if self._queue[0].deadline <= self._outbox.reactor.now_ns():
                self._drop_expired()
            if self._queue and self.counts.queued_bytes + cost > self._outbox.queue_limit:
                self._rejected.append((request.key, ConnectionError("the send queue is full")))
                return
        self._queue.append(request)
        self.counts.queued_bytes += cost

    def _cost(self, request: Request) -> int:
        return len(request.payload_for(self.name)) + _QUEUE_OVERHEAD

    def flush(self) -> None:
        """Write as much as the link takes."""
        while self.ready and (self._notices or (self._queue and not self._frozen)):
            parts = self._take_batch()
            if parts:
                self.link.write(parts)
        if self._queue and not self.ready:
            self.link.demand()
        self.in_flight.trim()
        if self._rejected:
            rejected = self._rejected
            self._rejected = []
            for key, error in rejected:
                self._fail(key, error)

    def _take_batch(self) -> list[bytes]:
        outbox = self._outbox
        stamp = outbox.next_stamp()
        now: int = outbox.reactor.now_ns()
        sent_us = _microseconds(now)
        parts: list[bytes] = []
        size = taken = 0
        sent: Sent | None = None
        for request in self._queue:
            if self._frozen:
                break
            payload = request.payload_for(self.name)
            envelope = self._envelope(request)
            frame_size = envelope.size(len(payload))
            if parts and size + frame_size + 4 > outbox.batch_limit:
                break
            taken += 1
            self.counts.queued_bytes -= len(payload) + _QUEUE_OVERHEAD
            if not self._is_wanted(request, now):
                continue
            if frame_size > outbox.frame_limit:
                # The limit has fallen since it was queued, as a broker's can.
                self._rejected.append((request.key, MessageTooLarge.of("request", frame_size, outbox.frame_limit)))
                continue
            size += frame_size + 4
            left_ms = (request.deadline - now + NS_PER_MS - 1) // NS_PER_MS
            if sent is None or sent.deadline != now + left_ms * NS_PER_MS:
                sent = Sent(stamp, now, now + left_ms * NS_PER_MS)
            self.in_flight.add(request.key, sent)
            left_ms = min(left_ms, MAX_TIMEOUT_MS)
            if len(payload) > _SHARED_PAYLOAD:
                parts.append(envelope.head(request.raw_id, OK, left_ms, sent_us, len(payload)))
                parts.append(payload)
                parts.append(padding(len(payload)))
            else:
                parts.append(envelope.frame(request.raw_id, OK, left_ms, sent_us, payload))
        del self._queue[:taken]
        while self._notices and (not parts or size + len(self._notices[-1]) <= outbox.batch_limit):
            size += len(self._notices[-1])
            parts.append(self._notices.pop())
        return parts

    def _envelope(self, request: Request) -> Envelope:
        if request.traceparent:
            return self._new_envelope(REQUEST, request.action, request.traceparent, request.tracestate)
        envelope = self._envelopes.get(request.action)
        if envelope is None:
            if len(self._envelopes) >= _MOST_ENVELOPES:
                self._envelopes = {}
            envelope = self._envelopes[request.action] = self._new_envelope(REQUEST, request.action, "", "")
        return envelope

    def _new_envelope(self, kind: int, action: str, traceparent: str, tracestate: str) -> Envelope:
        return Envelope(kind, self._outbox.name, action, self._outbox.cluster, self.name, traceparent, tracestate)

    def _is_wanted(self, request: Request, now: int) -> bool:
        """Whether a queued request may still be sent. One that has expired counts as a silence."""
        if request.is_withdrawn:
            return False
        if request.deadline <= now:
            self.counts.silences += 1
            return False
        return True

    def _drop_expired(self) -> None:
        now: int = self._outbox.reactor.now_ns()
        self._queue = [request for request in self._queue if self._is_wanted(request, now)]
        self.counts.queued_bytes = sum(self._cost(request) for request in self._queue)

    def _notify(self, kind: int, action: str, payload: bytes) -> None:
        now: int = self._outbox.reactor.now_ns()
        if action == PING:
            self._pinged_at = now
        self._notices.append(
            self._new_envelope(kind, action, "", "").frame(PING_ID, OK, 0, _microseconds(now), payload)
        )
        self.flush_soon()

    def send_releases(self) -> None:
        for action, ids in self._answered.items():
            self._notify(RESPONSE, RELEASE + action, b"".join(ids))
        self._answered = {}
        self._answered_bytes = 0

    def tick(self) -> None:
        self._drop_expired()
        self.in_flight.tick()
        self.send_releases()
        self.link.tick()

    def discard(self) -> None:
        """The node has closed, so the decided requests that still listen for this peer can stop."""
        keys = self.in_flight.take_through(self._outbox.stamp)
        keys += [request.key for request in self._queue] + [key for key, _ in self._rejected]
        self._queue = []
        self._rejected = []
        for key in keys:
            self._outbox.fail(key, self.name, ConnectionError("the node closed"))
        self.counts.queued_bytes = 0
        self.counts.up = False

    # Receiving.

    def receive(self, frames: list[bytes]) -> None:
        """Count each reply as this peer's vote, unless another sent it. `ProtocolError` at the first bad frame."""
        self._quiet_ticks = 0
        now: int = self._outbox.reactor.now_ns()
        ids: ActionIds | None = None
        for frame in frames:
            reply = decode(frame)
            if not reply.is_response:
                continue
            if reply.sender != self.name or reply.cluster or not self.counts.up:
                self._identify(reply)
            if ids is None or ids.action != reply.action:
                ids = self._ids_of(reply)
            if ids is not None:
                self._count(reply, ids, len(frame), now)
            elif reply.raw_id != PING_ID:
                self.in_flight.answered(reply.raw_id, now)

    def _identify(self, reply: Message) -> None:
        """Find out whether it is this peer that answers."""
        outbox = self._outbox
        stranger = ""
        if reply.cluster and reply.cluster != outbox.cluster:
            stranger = f"{plain(reply.sender)} of cluster {plain(reply.cluster)}"
        elif reply.sender and reply.sender != self.name:
            stranger = plain(reply.sender)
        elif not reply.sender and self.url and list(outbox.urls.values()).count(self.url) > 1:
            stranger = "a node with no name, at a URL that another peer has too"
        if stranger and stranger != self._stranger:
            where = f" at {self.url}" if self.url else ""
            _log.warning("node %s asked %s%s, and was answered by %s", outbox.name, self.name, where, stranger)
        self._stranger = stranger
        if self._frozen:
            self._frozen = ""
            self.flush_soon()
        self.set_up(True)

    def _ids_of(self, reply: Message) -> ActionIds | None:
        known = self._outbox.ids
        if reply.action:
            # A refusal's reason may follow the action.
            return known.of(reply.action.partition("\n")[0])
        # A peer that does not echo the action answers whatever it was asked under this ID.
        for ids in [*known.in_use(), known.of(PING)]:
            if self.in_flight.has(ids.key(reply.raw_id)):
                return ids
        return None

    def _count(self, reply: Message, ids: ActionIds, size: int, now: int) -> None:
        outbox = self._outbox
        is_own = ids.is_own(reply.raw_id)
        is_ping = ids.action == PING
        if is_ping and not is_own:
            return
        key = reply.raw_id if is_own else ids.key(reply.raw_id)
        round_trip = self.in_flight.answered(key, now)
        if self._stranger and (reply.ok or reply.sender != self.name):
            error = ConnectionError(f"answered by {self._stranger}")
            # Asking again would only reach the same stranger.
            for task in outbox.tasks(key):
                task.give_up_on(self.name, error)
            outbox.fail(key, self.name, error)
        elif is_ping and (reply.ok or reply.status_code == UNKNOWN_ACTION):
            if round_trip >= 0:
                route(outbox.reactor, key, round_trip / 1e9, self.name, True)
        elif reply.status_code != OVERLOADED or not self._will_ask_again(key):
            if is_own and reply.action and reply.status_code != OVERLOADED:
                self._release(ids.action, reply.raw_id, size)
            route(outbox.reactor, key, reply if reply.sender else self._signed(reply), self.name, reply.ok)

    def _will_ask_again(self, key: bytes) -> bool:
        """`OVERLOADED` is a failed attempt while others remain, and a refusal only at the last."""
        if not any(task.will_ask_again(self.name) for task in self._outbox.tasks(key)):
            return False
        self._outbox.fail(key, self.name, ConnectionError("overloaded"))
        return True

    def _signed(self, reply: Message) -> Message:
        return Message(
            reply.raw_id,
            sender=self.name,
            payload=reply.payload,
            status=reply.status_code,
            action=reply.action,
            traceparent=reply.traceparent,
        )

    def _release(self, action: str, raw_id: bytes, size: int) -> None:
        """Only the silent are asked again, so the peer need not keep this answer."""
        ids = self._answered.get(action)
        if ids is None:
            ids = self._answered[action] = []
        ids.append(raw_id)
        self._answered_bytes += size
        if len(ids) >= _RELEASE_COUNT or self._answered_bytes >= _RELEASE_BYTES:
            self.send_releases()


def _microseconds(now: int) -> int:
    """As `sent_us`, where 0 would mean that there is none."""
    return max(1, now // 1000)
