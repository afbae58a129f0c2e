"""One run of a node, on one loop, from `start` to `close`. It joins the client and the server to a transport.

A `Node` outlives its sessions: it keeps the handlers, the membership and the counts, and may be started again on
another loop or in a forked child. Whatever belongs to a loop is here.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from typing import Protocol

from taskreg.cluster.batching import Flusher
from taskreg.cluster.client.client import Client
from taskreg.cluster.client.ids import Ids
from taskreg.cluster.client.link import Link
from taskreg.cluster.client.outbox import Outbox
from taskreg.cluster.client.peer import Peer
from taskreg.cluster.counts import HandlerCounts, PeerCounts
from taskreg.cluster.limits import Limits
from taskreg.cluster.membership import Membership
from taskreg.cluster.server.running import ActionHandler
from taskreg.cluster.server.server import Server
from taskreg.cluster.tracing import TRACE
from taskreg.cluster.transports.local import LocalLink
from taskreg.common.durations import NS_PER_SECOND
from taskreg.core.bridge import keep_alive
from taskreg.drivers.loop import running_coroutines
from taskreg.registry import TaskRegistry, reactor_of

TICK = 1.0
# How long closing waits for cancelled handlers to clean up.
_CLEANUP = 1.0


class Attachment:
    """A transport's part in one session. Everything here is called on the node's loop."""

    url: str | None = None

    async def open(self) -> None:
        """Begin to take requests."""

    def link(self, peer: Peer) -> Link:
        raise NotImplementedError

    def tick(self) -> None:
        """A second has passed."""

    def handler_failed(self, error: BaseException) -> None:
        """A handler raised this, and it has been logged."""

    def close(self) -> None:
        """Take no more requests, and begin to let go of everything."""

    async def finish_writing(self) -> None:
        """After `close`, wait until the last replies have left. The session bounds the wait."""

    async def wait_closed(self) -> None:
        """Finish closing, without waiting for anybody else."""


class Owner(Protocol):
    """The `Node`, as far as its session and transport know it."""

    name: str
    cluster: str
    registry: TaskRegistry

    async def start(self) -> None: ...

    async def close(self) -> None: ...


@dataclass
class NodeState:
    """What a node keeps from one session to the next."""

    limits: Limits
    membership: Membership
    owns_registry: bool
    on_peer: Callable[[str, bool], object] | None
    handlers: dict[str, ActionHandler] = field(default_factory=dict)
    counts: HandlerCounts = field(default_factory=HandlerCounts)
    peer_counts: dict[str, PeerCounts] = field(default_factory=dict)


class NodeSession:
    """All its callbacks run in `context`, or in copies of it. Unless it `serves`, it only asks."""

    def __init__(
        self,
        node: Owner,
        state: NodeState,
        context: Context,
        random_bytes: Callable[[int], bytes] | None,
        serves: bool,
        attach: Callable[[NodeSession], Attachment],
    ) -> None:
        self.node = node
        self.name = node.name
        self.cluster = node.cluster
        self.limits = state.limits
        self.owns_registry = state.owns_registry
        self.serves = serves
        self.reactor = reactor_of(node.registry)
        self.loop = asyncio.get_running_loop()
        self.context = context
        context.run(TRACE.set, ("", ""))
        self.is_open = False
        self.is_closed = False
        self._state = state
        self._ticker: asyncio.Task[None] | None = None
        self._unwinding: set[asyncio.Task[object]] = set()
        ids = Ids((random_bytes or os.urandom)(16))
        flusher = Flusher(self.loop, context)
        outbox = Outbox(
            self.name, self.cluster, state.membership.urls, self.limits, self.reactor, flusher, ids, self._tell_of_peer
        )
        self.client = Client(outbox, self.loop, context, state.membership.admit, self._reconcile)
        self.server = Server(
            self.name,
            self.cluster,
            state.handlers,
            self.limits,
            self.reactor,
            self.loop,
            context,
            int(TICK * NS_PER_SECOND),
            state.counts,
            lambda error: self.attachment.handler_failed(error),
        )
        self.attachment: Attachment = attach(self)

    async def open(self) -> None:
        await self.attachment.open()
        if self.is_closed:
            self.attachment.close()
            return
        self._ticker = self.loop.create_task(
            self._tick(), name=f"taskreg node {self.name}", context=self.context.copy()
        )
        self.is_open = True
        for name in list(self._state.membership.urls):
            self._reconcile(name)

    async def _tick(self) -> None:
        try:
            while True:
                await asyncio.sleep(TICK)
                self.server.tick()
                self.attachment.tick()
                for peer in list(self.client.peers.values()):
                    peer.tick()
        except asyncio.CancelledError:
            # The loop is ending with the node still running: free its port for the next loop.
            if not self.is_closed:
                self.halt()
                await self.wait_closed()
            raise

    def limit_frames(self, limit: int) -> None:
        """The transport carries no larger frame, from now on."""
        limit = min(limit, self.limits.frame_bytes)
        self.server.answers.limit_frames(limit)
        self.client.outbox.limit_frames(limit)

    def membership_changed(self, name: str) -> None:
        """Safe from any thread."""
        if self.client.is_on_loop():
            self._reconcile(name)
        else:
            with suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self._reconcile, name, context=self.context)

    def _reconcile(self, name: str) -> Peer | None:
        """Bring one peer's link in line with the membership."""
        if not self.is_open:
            return None
        client = self.client
        url = "" if name == self.name else self._state.membership.urls.get(name)
        old = client.peers.get(name)
        if old is not None and old.url == url:
            return old
        if old is not None:
            client.remove_peer(old, "the peer was removed" if url is None else "the peer moved")
            # Callbacks have run, and may have changed the membership again.
            return self._reconcile(name)
        if url is None:
            self._state.peer_counts.pop(name, None)
            return None
        peer = client.add_peer(name, url, self._state.peer_counts.setdefault(name, PeerCounts()))
        is_local = name == self.name
        peer.connect(LocalLink(peer, self.server, self.loop, self.context) if is_local else self.attachment.link(peer))
        return peer

    def _tell_of_peer(self, name: str, up: bool) -> None:
        callback = self._state.on_peer
        if callback is not None and not self.is_closed and name != self.name:
            try:
                context = self.context.copy()
                keep_alive(self.reactor, context.run(callback, name, up), self.loop, context, 0)
            except Exception as error:
                self.reactor.record(error, 0)

    async def close(self, grace: float) -> None:
        grace_left = 0.0
        try:
            if grace > 0:
                began = self.loop.time()
                self.server.stop_accepting()
                await self._finish_handlers(grace)
                grace_left = grace - (self.loop.time() - began)
        finally:
            earlier = running_coroutines(self.reactor)
            self.halt()
            # The `async def on_completion`s that are hearing of the shutdown.
            self._unwinding |= running_coroutines(self.reactor) - earlier
            try:
                if grace_left > 0:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(min(grace_left, self.limits.silence)):
                            await self.attachment.finish_writing()
            finally:
                await self.wait_closed()

    async def _finish_handlers(self, grace: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while (next_end := self.server.runner.next_end()) is not None:
                    await next_end

    def halt(self) -> None:
        """Stop at once."""
        if self.is_closed:
            return
        self.is_open = False
        self.is_closed = True
        self.client.flush_for_closing()
        self._unwinding.update(self.server.runner.tasks())
        self.server.close()
        self.client.close_links()
        self.attachment.close()
        if self._ticker is not None and self._ticker is not asyncio.current_task(self.loop):
            self._ticker.cancel()
            self._unwinding.add(self._ticker)
        self.client.abort_requests()
        if self.owns_registry:
            self.node.registry.close()

    async def wait_closed(self) -> None:
        await self.attachment.wait_closed()
        unwinding, self._unwinding = self._unwinding - {asyncio.current_task()}, set()
        if unwinding:
            await asyncio.wait(unwinding, timeout=_CLEANUP)
