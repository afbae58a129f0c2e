# Compiled by mypyc.
"""The caller's side of a running node: from `request` to the peers' queues, flushed once per loop turn."""

from __future__ import annotations

from _thread import get_ident
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any, Final

from taskreg.cluster.client.ids import SeriesByAction, given_id
from taskreg.cluster.client.peer import Peer, fail
from taskreg.cluster.client.request import Outgoing, RequestTask
from taskreg.cluster.errors import MessageTooLarge
from taskreg.common.durations import nanoseconds
from taskreg.core.fanout import Sender
from taskreg.core.listener import listening
from taskreg.core.reactor import Reactor
from taskreg.core.voting import checked_quorum, equip
from taskreg.quorum.rules import Quorum, all_of
from taskreg.wire.codec import as_bytes
from taskreg.wire.payload import pack

# Frames are written together up to this size. What a stalled link has been handed cannot be taken back.
BATCH_BYTES: Final = 128 * 1024
# That of the request being handled, which requests made meanwhile carry on.
TRACEPARENT: Final[ContextVar[str]] = ContextVar("taskreg.traceparent", default="")

_get_ident: Final[Any] = get_ident


class Outbound:
    def __init__(self, session: Any, reactor: Reactor, random_bytes: Callable[[int], bytes]) -> None:
        self.reactor = reactor
        self.name: str = session.name
        self.series = SeriesByAction(random_bytes)
        self.peers: dict[str, Peer] = {}
        self.on_peer: Callable[[str, bool], None] = session.on_peer
        self.queue_limit: int = session.limits.queue_bytes
        self.silence_limit: int = session.limits.silence
        self.frame_limit = 0
        self.batch_limit = 0
        self.limit_frames(session.limits.frame_bytes)
        # Counts what is queued and written, so that a failure can say which requests came before it.
        self.stamp = 0
        self._members: dict[str, str] = session.membership.urls
        self._admit: Callable[[object], None] = session.membership.admit
        self._find: Callable[[str], Peer | None] = session.reconcile
        self._loop = session.loop
        self._context = Context()
        self._thread: int = _get_ident()
        self._is_closed = False
        self._dirty: list[Peer] = []
        self._inbox: deque[tuple[str, Outgoing]] = deque()
        self._inbox_announced = False
        self._solos: dict[object, Quorum] = {}

    def limit_frames(self, limit: int) -> None:
        self.frame_limit = limit
        self.batch_limit = min(limit, BATCH_BYTES)

    def request(
        self,
        quorum: object,
        is_call: bool,
        action: object,
        body: object,
        payload: object,
        tid: object,
        traceparent: object,
        retry: object,
        hedge: object,
        accept: object,
        on_answer: object,
        on_completion: object,
        timeout: object,
    ) -> RequestTask:
        """Safe from any thread. For a call, `quorum` is the peer's name."""
        rule = self._solo(quorum) if is_call else checked_quorum(quorum)
        for member in rule._members:
            if member not in self._members and member != self.name:
                self._admit(member)
        series = self.series.get(action)
        raw_id = series.fresh_id() if tid is None else given_id(tid)
        if payload is not None and body is not None:
            raise ValueError("give a request a body or a payload, not both")
        data = pack(body) if payload is None else as_bytes(payload, "payload")
        trace = TRACEPARENT.get() if traceparent is None else traceparent
        if not isinstance(trace, str):
            raise TypeError(f"traceparent must be a str, not {type(trace).__name__}")
        delay = nanoseconds(timeout, "timeout")
        now: int = self.reactor.now_ns()
        outgoing = Outgoing(raw_id + series.suffix, raw_id, self.name, series.action, data, trace, now + delay)
        size = len(outgoing.frame(now)) - 4
        if size > self.frame_limit:
            raise MessageTooLarge(f"a request of {size} bytes is too large: the limit is {self.frame_limit}")
        task = RequestTask(self.reactor, outgoing, rule, on_completion, self.series.tag)
        task._is_call = is_call
        equip(task, Sending(self, outgoing), retry, hedge, accept, on_answer)
        task._start(delay)
        return task

    def _solo(self, peer: object) -> Quorum:
        if not isinstance(peer, str):
            raise TypeError(f"peer must be a node's name, not {type(peer).__name__}")
        quorum = self._solos.get(peer)
        if quorum is None:
            if len(self._solos) > len(self._members):
                self._solos.clear()
            quorum = self._solos[peer] = all_of([peer])
        return quorum

    def send(self, name: str, outgoing: Outgoing) -> None:
        thread: int = _get_ident()
        if thread == self._thread:
            self._enqueue(name, outgoing)
            return
        self._inbox.append((name, outgoing))
        if not self._inbox_announced:
            self._inbox_announced = True
            # A loop that has closed sends nothing, and the task times out.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._empty_inbox, context=self._context)

    def _empty_inbox(self) -> None:
        self._inbox_announced = False
        for _ in range(len(self._inbox)):
            name, outgoing = self._inbox.popleft()
            self._enqueue(name, outgoing)

    def _enqueue(self, name: str, outgoing: Outgoing) -> None:
        if self._is_closed:
            self.abort(outgoing.key)
            return
        peer = self.peers.get(name)
        if peer is None:
            peer = self._find(name)
        if peer is None:
            fail(self, outgoing.key, name, ConnectionError("the peer was removed"))
        else:
            outgoing.stamp = self.stamp = self.stamp + 1
            peer.enqueue(outgoing)

    def flush_soon(self, peer: Peer) -> None:
        if not peer.is_dirty:
            peer.is_dirty = True
            if not self._dirty:
                self._loop.call_soon(self._flush, context=self._context)
            self._dirty.append(peer)

    def _flush(self) -> None:
        dirty = self._dirty
        self._dirty = []
        for peer in dirty:
            peer.is_dirty = False
            peer.flush()

    def close(self) -> None:
        """Write what can go at once. Whatever is sent after this is aborted."""
        self._empty_inbox()
        self._is_closed = True
        for peer in list(self.peers.values()):
            peer.send_releases()
            peer.flush()

    def abort(self, key: object = None) -> None:
        """End this node's requests, or those under `key`, with `SHUTDOWN`."""
        for task in listening(self.reactor, key):
            if isinstance(task, RequestTask) and task._owner == self.series.tag:
                task._abort()


class Sending(Sender):
    """A request's `send`."""

    def __init__(self, outbound: Outbound, outgoing: Outgoing) -> None:
        self._outbound = outbound
        self._outgoing = outgoing

    def send_to(self, node: Any) -> None:
        self._outbound.send(node, self._outgoing)
