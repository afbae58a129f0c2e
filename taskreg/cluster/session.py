"""One run of a node, on one loop: from `start` to `close`."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from taskreg.cluster.client.client import Outbound
from taskreg.cluster.client.peer import Peer
from taskreg.cluster.counts import PeerCounts
from taskreg.cluster.server.server import Inbound
from taskreg.cluster.transports.local import LocalLink

if TYPE_CHECKING:
    from taskreg.cluster.node import Node

TICK = 1.0
# How long closing waits for cancelled handlers to clean up.
_CLEANUP = 1.0


class Session:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.name = node.name
        self.limits = node._limits
        self.membership = node._membership
        self.handlers = node._handlers
        self.reactor = node.registry._reactor
        self.loop = asyncio.get_running_loop()
        self.is_closed = False
        self._context = copy_context()
        self._pool: ThreadPoolExecutor | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._unwinding: list[asyncio.Future[Any]] = []
        # Only a simulation may repeat its IDs: a real node that restarts must not meet its old ones.
        simulated = node._transport.driver
        chance = simulated.chance if simulated else None
        self.outbound = Outbound(self, self.reactor, chance.randbytes if chance else os.urandom)
        self.inbound = Inbound(self, self.reactor, node._counts)
        self.attachment = node._transport.attach(self)

    async def open(self) -> None:
        await self.attachment.open()
        if self.is_closed:
            self.attachment.close()
            return
        self._keeper = self.loop.create_task(self._keep(), name=f"taskreg node {self.name}")
        self.node._outbound = self.outbound
        for name in list(self.membership.urls):
            self.reconcile(name)

    async def _keep(self) -> None:
        try:
            while True:
                await asyncio.sleep(TICK)
                self.inbound.cache.expire(self.reactor.now_ns())
                self.attachment.tick()
                for peer in list(self.outbound.peers.values()):
                    peer.tick()
                    peer.link.tick()
        except asyncio.CancelledError:
            # The loop is ending with the node still running: free its port for the next loop.
            if not self.is_closed:
                self.halt()
                await self.wait_closed()
            raise

    def limit_frames(self, limit: int) -> None:
        self.inbound.frame_limit = min(limit, self.limits.frame_bytes)
        self.outbound.limit_frames(self.inbound.frame_limit)

    def membership_changed(self, name: str) -> None:
        if asyncio._get_running_loop() is self.loop:
            self.reconcile(name)
        else:
            with suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self.reconcile, name)

    def reconcile(self, name: str) -> Peer | None:
        """Bring one peer's link in line with the membership."""
        if self.is_closed or self._keeper is None:
            return None
        peers = self.outbound.peers
        url = "" if name == self.name else self.membership.urls.get(name)
        old = peers.get(name)
        if old is not None and old.url == url:
            return old
        if old is not None:
            del peers[name]
            self._unlink(old)
            old.set_up(False)
            old.lose(ConnectionError("the peer was removed" if url is None else "the peer moved"), self.outbound.stamp)
            # Callbacks have run, and may have changed the membership again.
            return self.reconcile(name)
        if url is None:
            self.node._peer_counts.pop(name, None)
            return None
        peer = peers[name] = Peer(self.outbound, name, url, self.node._peer_counts.setdefault(name, PeerCounts()))
        peer.link = LocalLink(self, peer) if name == self.name else self.attachment.link(peer)
        return peer

    def _unlink(self, peer: Peer) -> None:
        peer.ready = False
        peer.link.close()

    def on_peer(self, name: str, up: bool) -> None:
        callback = self.node._on_peer
        if callback is not None and not self.is_closed:
            try:
                context = self._context.copy()
                self.reactor.keep_alive(context.run(callback, name, up), self.loop, context, 0)
            except Exception as error:
                self.reactor.record(error, 0)

    def offload(self, function: Callable[..., object], *args: object) -> asyncio.Future[Any]:
        if self._pool is None:
            self._pool = ThreadPoolExecutor(self.limits.threads, f"taskreg-{self.name}")
        return self.loop.run_in_executor(self._pool, function, *args)

    async def finish_handlers(self, seconds: float) -> None:
        self.inbound.is_accepting = False
        if running := self._handler_futures():
            await asyncio.wait(running, timeout=seconds)

    def _handler_futures(self) -> list[asyncio.Future[Any]]:
        """A handler that is closing the node itself is neither waited for nor cancelled."""
        return [run.future for run in self.inbound.runs if run.future is not asyncio.current_task(self.loop)]

    def halt(self) -> None:
        """Stop at once."""
        if self.is_closed:
            return
        self.is_closed = True
        self.node._detach(self)
        self.inbound.is_accepting = False
        self.inbound.flush()
        self.outbound.close()
        self._unwinding = self._handler_futures()
        for run in list(self.inbound.runs):
            run.abandon()
        for future in self._unwinding:
            future.cancel()
        self.inbound.cache.clear()
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
        for peer in self.outbound.peers.values():
            self._unlink(peer)
            peer.counts.up = False
        self.attachment.close()
        if self._keeper is not None and self._keeper is not asyncio.current_task(self.loop):
            self._keeper.cancel()
            self._unwinding.append(self._keeper)
        self.outbound.abort()
        for peer in self.outbound.peers.values():
            peer.discard()
        if self.node._owns_registry:
            self.node.registry.close()

    async def wait_closed(self, farewells: Iterable[asyncio.Task[object]] = ()) -> None:
        """`farewells` are the `async def on_completion`s that are hearing of the shutdown."""
        await self.attachment.wait_closed()
        unwinding, self._unwinding = [*self._unwinding, *farewells], []
        if unwinding:
            await asyncio.wait(unwinding, timeout=_CLEANUP)
