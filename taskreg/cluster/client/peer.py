# Compiled by mypyc.
"""The caller's side of one peer: when to write to it, what its replies mean, and whether it is alive.

All of this runs on the node's loop.

    up --pings go unanswered--> frozen --it is heard from--> up
     `--the link is lost------> down ---the link is back---> up

Nothing but pings is written to a frozen peer, since it would find the requests only when they had long expired.
"""

from __future__ import annotations

import logging
from typing import Final, final

from taskreg.cluster.batching import Batched
from taskreg.cluster.client.ids import ActionIds
from taskreg.cluster.client.inflight import InFlight
from taskreg.cluster.client.link import Link
from taskreg.cluster.client.outbox import Outbox
from taskreg.cluster.client.request import OutgoingRequest
from taskreg.cluster.client.sending import SendQueue
from taskreg.cluster.counts import PeerCounts
from taskreg.cluster.names import OVERLOADED, PING, PING_ID, UNKNOWN_ACTION
from taskreg.common.text import plain
from taskreg.waits.routing import route
from taskreg.wire.message import Message, decode

# A frozen peer that is wanted is pinged this often, so that its return is noticed before the next tick.
_PROBE_NS: Final = 100_000_000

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
        self._queue: Final = SendQueue(outbox, name, counts, self.in_flight)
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
            self._pinged_at = self._outbox.reactor.now_ns()
            self._queue.add_ping()
            self.flush_soon()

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
        lost = self.in_flight.take_through(stamp) + self._queue.take_through(stamp)
        if self._queue.has_requests():
            self.flush_soon()
        for key in lost:
            self._fail(key, error)

    def _fail(self, key: bytes, error: BaseException) -> None:
        self.counts.silences += 1
        self._outbox.fail(key, self.name, error)

    # Sending.

    def enqueue(self, request: OutgoingRequest) -> None:
        self.flush_soon()
        if self._frozen and self._outbox.reactor.now_ns() - self._pinged_at > _PROBE_NS:
            self.ping()
        if self._frozen and not request.is_patient:
            self._queue.reject(request, ConnectionError(self._frozen))
        else:
            self._queue.add(request)

    def flush(self) -> None:
        """Write as much as the link takes."""
        queue = self._queue
        while self.ready and (queue.has_notices() or (queue.has_requests() and not self._frozen)):
            parts = queue.take_batch(not self._frozen)
            if parts:
                self.link.write(parts)
        if queue.has_requests() and not self.ready:
            self.link.demand()
        self.in_flight.trim()
        # These fail only now. At once would let a caller that tries again keep the loop for ever.
        for key, error in queue.take_rejected():
            self._fail(key, error)

    def flush_releases(self) -> None:
        if not self._frozen:
            self._queue.add_releases()
        self.flush()

    def tick(self) -> None:
        self._queue.drop_expired()
        self.in_flight.tick()
        self.link.tick()
        if self.ready:
            self.flush_releases()

    def discard(self) -> None:
        """The node has closed, so the decided requests that still listen for this peer can stop."""
        stamp = self._outbox.stamp
        keys = self.in_flight.take_through(stamp) + self._queue.take_through(stamp)
        for key in keys + [key for key, _ in self._queue.take_rejected()]:
            self._outbox.fail(key, self.name, ConnectionError("the node closed"))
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
        self.in_flight.end_replies()
        if self._queue.has_notices():
            self.flush_soon()

    def _identify(self, reply: Message) -> None:
        """Find out whether it is this peer that answers."""
        outbox = self._outbox
        stranger = ""
        if reply.cluster and reply.cluster != outbox.cluster:
            stranger = f"{plain(reply.sender)} of cluster {plain(reply.cluster)}"
        elif reply.sender and reply.sender != self.name:
            stranger = plain(reply.sender)
        elif not reply.sender and self.url and outbox.is_shared(self.url):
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
            if is_own and reply.action and reply.status_code != OVERLOADED and not self._stranger:
                self._queue.release(ids.action, reply.raw_id, size)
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
