"""`Node`: one member of a cluster, which asks its peers and answers them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Self, TypeVar
from uuid import UUID

from taskreg.cluster.counts import HandlerCounts, PeerCounts
from taskreg.cluster.errors import NodeClosed
from taskreg.cluster.limits import Limits
from taskreg.cluster.membership import Membership
from taskreg.cluster.names import checked_action, checked_name
from taskreg.cluster.server.running import Handler
from taskreg.cluster.session import Session
from taskreg.cluster.stats import NodeStats, node_stats, peer_stats
from taskreg.cluster.transports.base import Transport
from taskreg.cluster.transports.nats import NatsTransport
from taskreg.cluster.transports.tcp import TcpTransport
from taskreg.cluster.transports.tls import Contexts, Tls
from taskreg.common.checks import require_callable
from taskreg.common.durations import Duration, wait_seconds
from taskreg.core.backoff import RetryPolicy
from taskreg.core.task import Task
from taskreg.core.voting import QuorumTask
from taskreg.quorum.rules import Quorum
from taskreg.registry import OnCompletion, TaskRegistry
from taskreg.wire.message import Message

if TYPE_CHECKING:
    from taskreg.cluster.client.client import Outbound

F = TypeVar("F", bound=Callable[[Message], object])


class Node:
    """Runs inside `async with`, or between `start()` and `close()`, and may be started again on another loop.

    `url` is `tcp://HOST:PORT` to listen there, `nats://HOST:PORT` to join a broker, or None to dial out only.
    `peers` maps names to URLs. Over NATS it may list names, or be left out to allow any name. Without a
    `registry`, the node has one of its own and closes it when it closes. `on_peer(name, up)` hears of changes.
    """

    def __init__(
        self,
        name: str,
        url: str | None = None,
        *,
        peers: Mapping[str, str | None] | Iterable[str] | None = None,
        registry: TaskRegistry | None = None,
        transport: Transport | None = None,
        cluster: str = "taskreg",
        ssl: Contexts | None = None,
        on_peer: Callable[[str, bool], object] | None = None,
        insecure: bool = False,
        limits: Limits | None = None,
    ) -> None:
        self.name = checked_name(name)
        self.cluster = checked_name(cluster, "cluster")
        if on_peer is not None:
            require_callable(on_peer, "on_peer")
        for given, kind in ((registry, TaskRegistry), (transport, Transport), (limits, Limits)):
            if given is not None and not isinstance(given, kind):
                raise TypeError(f"expected a {kind.__name__}, not {type(given).__name__}")
        self._transport = _choose_transport(url, transport, ssl, insecure)
        clock = self._transport.driver
        if registry is not None and clock is not None and registry._reactor.driver is not clock:
            raise ValueError("on a simulated network, the registry must be TaskRegistry(driver=network.clock)")
        self._membership = Membership(self.name, self._transport, peers)
        self.registry = registry or TaskRegistry(driver=clock)
        self._owns_registry = registry is None
        self._limits = limits or Limits()
        self._on_peer = on_peer
        self._handlers: dict[str, Handler] = {}
        self._url = self._transport.url
        self._start_afresh()
        _nodes.add(self)

    def _start_afresh(self) -> None:
        self._session: Session | None = None
        # Set while requests can be made.
        self._outbound: Outbound | None = None
        self._counts = HandlerCounts()
        self._peer_counts: dict[str, PeerCounts] = {}

    @property
    def url(self) -> str | None:
        """As bound, so with the port that 0 became, and without credentials."""
        return self._url

    @property
    def running(self) -> bool:
        """Whether requests can be made."""
        return self._outbound is not None

    @property
    def peers(self) -> dict[str, str]:
        """Name -> URL, as a copy. The URL is empty where the transport needs none."""
        return self._membership.urls.copy()

    def add_peer(self, name: str, url: str | None = None) -> None:
        """Add a peer, or move it. The node's own name is ignored."""
        self._membership.add(name, url)
        self._follow(name)

    def remove_peer(self, name: str) -> None:
        """Forget a peer. To the requests that wait for it, it is dead."""
        self._membership.remove(name)
        self._follow(name)

    def _follow(self, name: str) -> None:
        if (session := self._session) is not None:
            session.membership_changed(name)

    def handler(self, action: str, *, cancel: bool = False, thread: bool = False) -> Callable[[F], F]:
        """Decorate the function that answers `action`. What it returns is the reply's body.

        With `cancel`, a coroutine is cancelled when its caller's time is up. With `thread`, a plain function
        runs in the node's pool instead of on the loop.
        """
        action = checked_action(action)
        if cancel and thread:
            raise ValueError("a thread cannot be cancelled: choose cancel=True or thread=True")

        def register(function: F) -> F:
            require_callable(function, "a handler")
            if thread and iscoroutinefunction(function):
                raise TypeError("thread=True is for a plain function that blocks, not an async one")
            if action in self._handlers:
                raise ValueError(f"node {self.name} already has a handler for {action!r}")
            self._handlers[action] = Handler(function, bool(cancel), bool(thread))
            return function

        return register

    def request(
        self,
        quorum: Quorum,
        action: str,
        body: object = None,
        *,
        tid: UUID | bytes | None = None,
        retry: RetryPolicy | None = None,
        hedge: Duration | None = None,
        accept: Callable[[Message], object] | None = None,
        on_answer: Callable[[str, Message], object] | None = None,
        on_completion: OnCompletion | None = None,
        timeout: Duration = 10.0,
        traceparent: str | None = None,
        payload: bytes | None = None,
    ) -> QuorumTask:
        """Ask the members of `quorum`, from any thread. The task gives the replies that won it.

        The keywords are `schedule_quorum`'s. A request that repeats a `tid` joins the first, or gets its answer.
        `traceparent` defaults to that of the request being handled. `payload` is sent as it is, in place of a body.
        """
        return (self._outbound or self._refuse()).request(
            quorum, False, action, body, payload, tid, traceparent,
            retry, hedge, accept, on_answer, on_completion, timeout,
        )  # fmt: skip

    def call(
        self,
        peer: str,
        action: str,
        body: object = None,
        *,
        timeout: Duration = 10.0,
        retry: RetryPolicy | None = None,
        tid: UUID | bytes | None = None,
        payload: bytes | None = None,
        traceparent: str | None = None,
        hedge: Duration | None = None,
        on_completion: OnCompletion | None = None,
        on_answer: Callable[[str, Message], object] | None = None,
        accept: Callable[[Message], object] | None = None,
    ) -> Task[Message]:
        """`request` for one node. The task gives its reply."""
        task: Any = (self._outbound or self._refuse()).request(
            peer, True, action, body, payload, tid, traceparent, retry, hedge, accept, on_answer, on_completion, timeout
        )
        return task  # type: ignore[no-any-return]

    def _refuse(self) -> Outbound:
        raise NodeClosed(f"node {self.name} is not running: use `async with node`, or `await node.start()`")

    def stats(self) -> NodeStats:
        """The counts so far, from any thread."""
        outbound = self._outbound
        linked = outbound.peers if outbound else {}
        peers = {}
        for name in [*self.peers, *self._peer_counts.keys() & {self.name}]:
            peer = linked.get(name)
            peers[name] = peer_stats(
                self._peer_counts.get(name) or PeerCounts(), peer.unswept_silences() if peer else 0
            )
        return node_stats(self._counts, peers)

    async def start(self) -> None:
        """Listen, or join the broker, and begin to dial the peers without waiting for them."""
        if self._session is not None:
            raise RuntimeError(f"node {self.name} is already running")
        session = self._session = Session(self)
        if self._owns_registry:
            await self.registry.__aenter__()
        try:
            await session.open()
        except BaseException:
            session.halt()
            await session.wait_closed()
            raise
        self._url = session.attachment.url

    async def close(self, grace: Duration = 0) -> None:
        """End pending requests with `SHUTDOWN`, and cancel the handlers still running after `grace` seconds."""
        seconds = wait_seconds(grace, "grace")
        session = self._session
        if session is None:
            return
        try:
            if seconds > 0:
                await session.finish_handlers(seconds)
        finally:
            earlier = self.registry._coroutines()
            session.halt()
            await session.wait_closed(self.registry._coroutines() - earlier)

    def _detach(self, session: Session) -> None:
        if self._session is session:
            self._session = self._outbound = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        where = f" at {self.url}" if self.url else ""
        return f"<Node {self.name}{where}, {'running' if self.running else 'not running'}>"


def _choose_transport(url: str | None, transport: Transport | None, ssl: Contexts | None, insecure: bool) -> Transport:
    if transport is not None:
        # A simulation stands in for whatever the program would have used.
        if transport.driver is None and (url is not None or ssl is not None):
            raise ValueError("with transport=, the URL and the TLS settings go to the transport and not to the node")
        return transport
    tls = None if ssl is None else Tls(ssl)
    if isinstance(url, str) and url.strip().lower().startswith(("nats://", "tls://")):
        return NatsTransport(url) if tls is None else NatsTransport(url, tls=tls.for_dialing())
    return TcpTransport(url, tls, insecure)


_nodes: weakref.WeakSet[Node] = weakref.WeakSet()
# A child must not close what its parent still uses.
_inherited: list[object] = []


def _in_child() -> None:
    for node in _nodes:
        _inherited.append(node._session)
        node._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
