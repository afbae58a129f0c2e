# Compiled by mypyc.
"""The asking side of a running node: from `request` to the peers' queues.

Requests may be made from any thread, but the queues belong to the node's loop. So a request is checked and its task
is started where it is made, and only the sending crosses to the loop.
"""

from __future__ import annotations

from _thread import get_ident
from asyncio import AbstractEventLoop
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import Context
from typing import Final, final

from taskreg.cluster.client.ids import given_id
from taskreg.cluster.client.outbox import Outbox
from taskreg.cluster.client.peer import Peer
from taskreg.cluster.client.request import OutgoingRequest, RequestTask
from taskreg.cluster.counts import PeerCounts
from taskreg.cluster.errors import MessageTooLarge
from taskreg.cluster.names import PING, REQUEST
from taskreg.cluster.tracing import TRACE
from taskreg.common.durations import nanoseconds
from taskreg.quorum.rules import Quorum, all_of, checked_quorum
from taskreg.waits.fanout import Fanout
from taskreg.wire.codec import as_bytes
from taskreg.wire.envelope import Envelope
from taskreg.wire.payload import pack

# A frame's fixed parts and its four names, at their longest, are smaller than this.
_LARGEST_ENVELOPE: Final = 1280
_get_ident: Final[Callable[[], int]] = get_ident
_current_trace: Final[Callable[[], tuple[str, str]]] = TRACE.get


@final
class Client:
    """`admit(name)` raises unless the name may become a peer, and `find(name)` makes its link."""

    def __init__(
        self,
        outbox: Outbox,
        loop: AbstractEventLoop,
        context: Context,
        admit: Callable[[object], None],
        find: Callable[[str], Peer | None],
    ) -> None:
        self.outbox: Final = outbox
        self.peers: Final[dict[str, Peer]] = {}
        self._loop: Final = loop
        self._context: Final = context
        self._admit: Final = admit
        self._find: Final = find
        self._thread: Final = _get_ident()
        self._is_closed = False
        # Sends from other threads.
        self._inbox: Final[deque[tuple[str, OutgoingRequest]]] = deque()
        self._is_inbox_announced = False
        self._solos: dict[str, Quorum] = {}

    @property
    def stamp(self) -> int:
        """The number of the latest queueing or write, for `Peer.lose`."""
        return self.outbox.stamp

    @property
    def batch_limit(self) -> int:
        return self.outbox.batch_limit

    def is_on_loop(self) -> bool:
        return _get_ident() == self._thread

    def request(
        self,
        quorum: object,
        is_call: bool,
        action: object,
        body: object,
        payload: object,
        bodies: object,
        tid: object,
        traceparent: object,
        tracestate: object,
        retry: object,
        hedge: object,
        accept: object,
        on_answer: object,
        on_completion: object,
        timeout: object,
    ) -> RequestTask:
        """For a call, `quorum` is the peer's name. A request that is refused here registers and sends nothing."""
        outbox = self.outbox
        rule = self._solo(quorum) if is_call else checked_quorum(quorum)
        self._check_members(rule)
        ids = outbox.ids.for_request(action)
        raw_id = ids.fresh() if tid is None else given_id(tid)
        if payload is not None and body is not None:
            raise ValueError("give a request a body or a payload, not both")
        data = pack(body) if payload is None else as_bytes(payload, "payload")
        payloads = None if bodies is None else _packed_bodies(bodies, rule, body is not None or payload is not None)
        delay = nanoseconds(timeout, "timeout")
        key = raw_id if tid is None else ids.key(raw_id)
        request = OutgoingRequest(
            key, raw_id, ids.action, data, payloads, outbox.reactor.now_ns() + delay, retry is not None
        )

        parent, state = _current_trace() if traceparent is None else (_header(traceparent, "traceparent"), "")
        if tracestate is not None:
            state = _header(tracestate, "tracestate")
        request.carry_trace(parent, state)
        if payloads is not None or parent or len(data) + _LARGEST_ENVELOPE > outbox.frame_limit:
            self._check_size(request, rule)

        task = RequestTask(outbox.reactor, request, rule, outbox.ids, is_call, on_completion, accept, on_answer)
        if traceparent is None and outbox.reactor.observer is not None:
            parent, state = task.trace()
            if parent:
                request.carry_trace(parent, state)
        if retry is None and hedge is None:
            task.start(delay, None)
            self._send_to_all(rule, request)
        else:
            task.start(delay, RequestFanout(task, retry, hedge, self, request))
        return task

    def ping(self, peer: object, timeout: object) -> RequestTask:
        outbox = self.outbox
        rule = self._solo(peer)
        self._check_members(rule)
        delay = nanoseconds(timeout, "timeout")
        raw_id = outbox.ids.of(PING).fresh()
        request = OutgoingRequest(raw_id, raw_id, PING, b"", None, outbox.reactor.now_ns() + delay, True)
        task = RequestTask(outbox.reactor, request, rule, outbox.ids, True, None, None, None)
        task.start(delay, None)
        self._send_to_all(rule, request)
        return task

    def _solo(self, peer: object) -> Quorum:
        if not isinstance(peer, str):
            raise TypeError(f"peer must be a node's name, not {type(peer).__name__}")
        quorum = self._solos.get(peer)
        if quorum is None:
            if len(self._solos) > len(self.outbox.urls):
                self._solos = {}
            quorum = self._solos[peer] = all_of([peer])
        return quorum

    def _check_members(self, rule: Quorum) -> None:
        outbox = self.outbox
        for member in rule.keys:
            if member not in outbox.urls and member != outbox.name:
                self._admit(member)

    def _check_size(self, request: OutgoingRequest, rule: Quorum) -> None:
        outbox = self.outbox
        trace = request.traceparent, request.tracestate
        for member in rule.keys:
            name = _text(member, "a member")
            size = len(request.payload_for(name))
            if size + _LARGEST_ENVELOPE + 4 * (len(trace[0]) + len(trace[1])) > outbox.frame_limit:
                size = Envelope(REQUEST, outbox.name, request.action, outbox.cluster, name, *trace).size(size)
                if size > outbox.frame_limit:
                    raise MessageTooLarge.of("request", size, outbox.frame_limit)

    # Sending.

    def _send_to_all(self, rule: Quorum, request: OutgoingRequest) -> None:
        is_on_loop = self.is_on_loop()
        for member in rule.keys:
            assert isinstance(member, str)
            if is_on_loop:
                self._enqueue(member, request)
            else:
                self._hand_over(member, request)
        if is_on_loop:
            request.drop_payload_if_rejected()

    def send(self, name: str, request: OutgoingRequest) -> None:
        if self.is_on_loop():
            self._enqueue(name, request)
        else:
            self._hand_over(name, request)

    def _hand_over(self, name: str, request: OutgoingRequest) -> None:
        self._inbox.append((name, request))
        if self._is_closed:
            self._abort(request.key)
        elif not self._is_inbox_announced:
            self._is_inbox_announced = True
            # A loop that has closed sends nothing, and the task times out.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._empty_inbox, context=self._context)

    def _empty_inbox(self) -> None:
        self._is_inbox_announced = False
        for _ in range(len(self._inbox)):
            name, request = self._inbox.popleft()
            self._enqueue(name, request)

    def _enqueue(self, name: str, request: OutgoingRequest) -> None:
        if self._is_closed:
            self._abort(request.key)
            return
        peer = self.peers.get(name)
        if peer is None:
            peer = self._find(name)
        if peer is None:
            self.outbox.fail(request.key, name, ConnectionError("the peer was removed"))
        else:
            request.queued(self.outbox.next_stamp())
            peer.enqueue(request)

    # Peers coming and going, and closing.

    def add_peer(self, name: str, url: str, counts: PeerCounts) -> Peer:
        peer = self.peers[name] = Peer(self.outbox, name, url, counts)
        return peer

    def remove_peer(self, peer: Peer, why: str) -> None:
        del self.peers[peer.name]
        peer.pause()
        peer.link.close()
        peer.set_up(False)
        peer.lose(ConnectionError(why), self.outbox.stamp)

    def flush_for_closing(self) -> None:
        """Write what can go at once. Whatever is sent after this is aborted."""
        for _ in range(len(self._inbox)):
            name, request = self._inbox.popleft()
            # No new link is made now, and the lack of one must not pass for the peer's removal.
            if name in self.peers:
                self._enqueue(name, request)
        self._is_closed = True
        for peer in list(self.peers.values()):
            peer.flush_releases()

    def close_links(self) -> None:
        for peer in self.peers.values():
            peer.pause()
            peer.link.close()

    def abort_requests(self) -> None:
        self._abort(None)
        for peer in self.peers.values():
            peer.discard()

    def _abort(self, key: bytes | None) -> None:
        for task in self.outbox.tasks(key):
            task.abort()


@final
class RequestFanout(Fanout):
    """Resends and hedges a request."""

    def __init__(
        self, task: RequestTask, retry: object, hedge: object, client: Client, request: OutgoingRequest
    ) -> None:
        Fanout.__init__(self, task, retry, hedge)
        self._client: Final = client
        self._request: Final = request

    def _send(self, node: object, attempt: int) -> None:
        assert isinstance(node, str)
        self._client.send(node, self._request)

    def _is_suspect(self, node: object) -> bool:
        peer = self._client.peers.get(node) if isinstance(node, str) else None
        return peer is not None and not peer.counts.up


def _packed_bodies(bodies: object, rule: Quorum, has_default: bool) -> dict[str, bytes]:
    if not isinstance(bodies, Mapping):
        raise TypeError(f"bodies must map members to their bodies, not be a {type(bodies).__name__}")
    members = set(rule.keys)
    for name in bodies:
        if name not in members:
            raise ValueError(f"bodies has {name!r}, which is not a member of the quorum")
    for member in rule.keys:
        if not has_default and member not in bodies:
            raise ValueError(f"bodies has nothing for {member!r}, and there is no body for the rest")
    return {name: pack(body) for name, body in bodies.items()}


def _header(value: object, name: str) -> str:
    """It is encoded only when it is written, where an error would stop the peer's whole queue."""
    text = _text(value, name)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} must be valid Unicode text, not {text[:300]!r}") from None
    return text


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    return value
