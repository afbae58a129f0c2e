"""A network for nodes in one process, on virtual time, whose every fault follows from one seed."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from random import Random
from typing import Any, TypeVar

from taskreg.cluster.client.peer import Peer
from taskreg.cluster.node import Node
from taskreg.cluster.server.replies import Replies
from taskreg.cluster.session import Session
from taskreg.cluster.transports.base import Attachment, Link, Transport
from taskreg.common.durations import NS_PER_SECOND, Duration, nanoseconds
from taskreg.testing.clock import VirtualClock
from taskreg.testing.loop import VirtualLoop
from taskreg.wire.codec import MAX_MESSAGE_SIZE
from taskreg.wire.framing import FrameReader

T = TypeVar("T")
Delay = Duration | tuple[Duration, Duration]

_MOMENT = 1e-5


class SimNetwork(Transport):
    """The `transport` of any number of nodes, which run inside `run(main())`.

    Each frame is lost with probability `loss`, arrives twice with probability `duplication`, and takes a time
    drawn evenly from `delay`, so that frames overtake one another. `random` is for the program's own choices.
    """

    def __init__(self, seed: int = 0, *, loss: float = 0, duplication: float = 0, delay: Delay = (0.001, 0.005)):
        self.seed = seed
        self.clock = self.driver = VirtualClock(seed)
        self.random = Random(f"program {seed}")
        self._chance = Random(f"network {seed}")
        self._hosts: dict[str, _Host] = {}
        self._crashed: dict[str, Node] = {}
        self._cuts: set[tuple[str, str]] = set()
        self._loop: VirtualLoop | None = None
        self._split = FrameReader(MAX_MESSAGE_SIZE).feed
        self.set_faults(loss=loss, duplication=duplication, delay=delay)

    def set_faults(
        self, *, loss: float | None = None, duplication: float | None = None, delay: Delay | None = None
    ) -> None:
        """Change the faults that are given, from now on."""
        for name, share in (("loss", loss), ("duplication", duplication)):
            if share is not None and not 0 <= share <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {share}")
        if delay is not None:
            least, most = delay if isinstance(delay, tuple | list) else (delay, delay)
            self._delay = nanoseconds(least, "delay") / NS_PER_SECOND, nanoseconds(most, "delay") / NS_PER_SECOND
        if loss is not None:
            self._loss = loss
        if duplication is not None:
            self._duplication = duplication

    def node(self, name: str, **keywords: Any) -> Node:
        """`Node(name, transport=self, ...)`."""
        return Node(name, transport=self, **keywords)

    def run(self, main: Coroutine[Any, Any, T], *, limit: Duration = 3600) -> T:
        """Like `asyncio.run`, on virtual time. Nodes left running are closed. Past `limit`, a `TimeoutError`."""
        seconds = nanoseconds(limit, "limit") / NS_PER_SECOND
        self._loop = loop = VirtualLoop(self.clock)
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                return runner.run(self._supervise(main, seconds))
        except Exception as error:
            error.add_note(f"on SimNetwork(seed={self.seed!r})")
            raise
        finally:
            self._loop = None

    async def _supervise(self, main: Coroutine[Any, Any, T], seconds: float) -> T:
        try:
            async with asyncio.timeout(seconds) as limit:
                return await main
        except TimeoutError as error:
            if limit.expired():
                raise TimeoutError(f"still running after {seconds:g} virtual seconds, which is the limit") from error
            raise
        finally:
            for host in list(self._hosts.values()):
                await host.session.node.close()

    def time(self) -> float:
        """Virtual seconds so far."""
        return self.clock.time()

    def partition(self, *groups: Iterable[str] | str) -> None:
        """Let frames pass only within each group. The nodes now running that are not named form one more."""
        sides = [[group] if isinstance(group, str) else list(group) for group in groups]
        named = {name for side in sides for name in side}
        sides.append([name for name in [*self._hosts, *self._crashed] if name not in named])
        everybody = [name for side in sides for name in side]
        together = {(one, other) for side in sides for one in side for other in side}
        self._cuts = {(one, other) for one in everybody for other in everybody} - together
        self._announce()

    def cut(self, sender: str, receiver: str) -> None:
        """Lose all that goes from `sender` to `receiver`, and nothing that goes the other way."""
        self._cuts.add((sender, receiver))
        self._announce()

    def heal(self) -> None:
        """Undo every partition and cut. Loss, duplication and crashed nodes stay as they are."""
        self._cuts = set()
        self._announce()

    def crash(self, name: str) -> None:
        """Stop a node dead. It loses its requests, handlers and replay cache, and all that its own registry ran."""
        host = self._hosts.pop(name, None)
        if host is None:
            raise ValueError(f"no node named {name!r} is running")
        node = self._crashed[name] = host.session.node
        # In the order made, since a set's order would differ between runs.
        coroutines = sorted(node.registry._coroutines(), key=lambda task: (len(task.get_name()), task.get_name()))
        host.session.halt()
        for coroutine in coroutines if node._owns_registry else []:
            coroutine.cancel()

    async def restart(self, name: str) -> None:
        """Start a crashed node again. To lose the program's state too, start a new `Node` of that name instead."""
        if name not in self._crashed:
            raise ValueError(f"no node named {name!r} has crashed")
        await self._crashed[name].start()

    def attach(self, session: Session) -> Attachment:
        if session.loop is not self._loop:
            raise RuntimeError("a node on a SimNetwork runs on virtual time: start it inside network.run(main())")
        if session.name in self._hosts:
            raise ValueError(f"a node named {session.name} is already running on this network")
        return _Host(self, session)

    def _announce(self) -> None:
        """Tell each node whom it can reach."""
        for host in list(self._hosts.values()):
            for peer in list(host.session.outbound.peers.values()):
                host.session.loop.call_soon(host.look_at, peer)

    def _send(self, source: _Host, target: str, arrive: Callable[[bytes], None], data: bytes) -> None:
        if self._hosts.get(source.name) is not source:
            return
        chance = self._chance
        for frame in self._split(data):
            if chance.random() >= self._loss:
                for _ in range(2 if chance.random() < self._duplication else 1):
                    self._carry(source, target, chance.uniform(*self._delay), partial(arrive, frame))

    def _refuse(self, caller: _Host, peer: Peer) -> None:
        """Tell a caller, after any replies still on their way, that what it has sent will get no more."""
        refuse = partial(caller.refused, peer, caller.session.outbound.stamp)
        self._carry(caller, peer.name, max(self._delay) + _MOMENT, refuse)

    def _carry(self, source: _Host, target: str, delay: float, arrive: Callable[[], None]) -> None:
        path = source.name, target
        if path not in self._cuts:
            source.session.loop.call_later(delay, self._land, path, arrive)

    def _land(self, path: tuple[str, str], arrive: Callable[[], None]) -> None:
        if path not in self._cuts:
            arrive()


class _Host(Attachment):
    def __init__(self, network: SimNetwork, session: Session) -> None:
        self.network = network
        self.session = session
        self.name = session.name

    async def open(self) -> None:
        self.network._hosts[self.name] = self
        self.network._crashed.pop(self.name, None)
        self.network._announce()

    def link(self, peer: Peer) -> Link:
        peer.ready = True
        self.session.loop.call_soon(self.look_at, peer)
        return _Route(self, peer)

    def close(self) -> None:
        network = self.network
        if network._hosts.get(self.name) is self:
            del network._hosts[self.name]
        # Its callers find their connections closed, unless they are cut off from it.
        for caller in network._hosts.values():
            if (peer := caller.session.outbound.peers.get(self.name)) is not None:
                network._refuse(caller, peer)
        network._announce()

    def has(self, peer: Peer) -> bool:
        return not self.session.is_closed and self.session.outbound.peers.get(peer.name) is peer

    def look_at(self, peer: Peer) -> None:
        network = self.network
        if self.has(peer):
            is_cut = (self.name, peer.name) in network._cuts or (peer.name, self.name) in network._cuts
            peer.set_up(peer.name in network._hosts and not is_cut)

    def refused(self, peer: Peer, stamp: int) -> None:
        if self.has(peer):
            peer.lose(ConnectionError("the peer is not running"), stamp)


class _Route(Link):
    def __init__(self, host: _Host, peer: Peer) -> None:
        self._host = host
        self._peer = peer
        self._network = host.network

    def write(self, data: bytes) -> None:
        host, name = self._host, self._peer.name
        target = self._network._hosts.get(name)
        if target is None:
            self._network._refuse(host, self._peer)
        else:
            self._network._send(host, name, partial(self._request_arrives, target), data)

    def _request_arrives(self, target: _Host, frame: bytes) -> None:
        # As on a connection, what was sent to one run of a node never reaches the next.
        session = target.session
        if not session.is_closed:
            write = partial(self._network._send, target, self._host.name, self._reply_arrives)
            session.inbound.receive([frame], Replies(write, int, 0), session.reactor.now_ns())

    def _reply_arrives(self, frame: bytes) -> None:
        if self._host.has(self._peer):
            self._peer.receive([frame])
