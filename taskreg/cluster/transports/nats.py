"""NATS: a loop turn's frames for one peer travel as one message, whose reply subject says whom they were for."""

from __future__ import annotations

import asyncio
import os
from functools import partial
from typing import TYPE_CHECKING, Any

from taskreg.cluster.client.peer import Peer
from taskreg.cluster.server.replies import Replies
from taskreg.cluster.transports.base import Attachment, Link, Transport
from taskreg.cluster.transports.broker import Broker, BrokerSettings
from taskreg.errors import ProtocolError
from taskreg.wire.codec import MAX_MESSAGE_SIZE
from taskreg.wire.framing import FrameReader, is_bare

if TYPE_CHECKING:
    from taskreg.cluster.session import Session


class NatsTransport(Transport):
    """For `Node(name, transport=...)`, when the broker needs more than a URL and `ssl=`.

    `url` may list several servers, separated by commas. `options` go to nats-py's `connect`: `token`, `user`,
    `password`, `user_credentials`, `nkeys_seed`, `tls`, `tls_hostname` and the like.
    """

    def __init__(self, url: str, **options: Any) -> None:
        self._settings = BrokerSettings(url, options)
        self.url = self._settings.shown_url

    def attach(self, session: Session) -> Attachment:
        return NatsAttachment(session, self._settings)


class NatsAttachment(Attachment):
    def __init__(self, session: Session, settings: BrokerSettings) -> None:
        self.session = session
        self.url = settings.shown_url
        self.nodes = f"{session.node.cluster}.node."
        # Processes that share a name, as a web server's workers do, each get their own replies.
        self.inbox = f"{session.node.cluster}.reply.{os.urandom(12).hex()}."
        subscriptions = {self.nodes + session.name: self._on_requests, self.inbox + ">": self._on_replies}
        self.broker = Broker(session, settings, subscriptions, self.inbox + "probe", self._on_ready, self._on_lost)

    async def open(self) -> None:
        await self.broker.open()

    def link(self, peer: Peer) -> Link:
        return NatsLink(self, peer)

    def tick(self) -> None:
        self.broker.tick()

    def close(self) -> None:
        self.broker.close()

    async def wait_closed(self) -> None:
        await self.broker.wait_closed()

    def _remote_peers(self) -> list[Peer]:
        return [peer for peer in self.session.outbound.peers.values() if peer.name != self.session.name]

    def _on_ready(self) -> None:
        for peer in self._remote_peers():
            if not peer.ready:
                peer.ready = True
                self.session.outbound.flush_soon(peer)

    def _on_lost(self, error: ConnectionError, stamp: int) -> None:
        peers = self._remote_peers()
        for peer in peers:
            peer.ready = False
            # So that the first tick after reconnecting pings it.
            peer.quiet = 1
        for peer in peers:
            peer.set_up(False)
            peer.lose(error, stamp)

    async def _on_requests(self, message: Any) -> None:
        session = self.session
        arrived = session.reactor.now_ns()
        # A lone frame is answered by a lone frame.
        write = self._answer_bare if is_bare(message.data) else self._answer
        batch_limit = 0 if is_bare(message.data) else session.outbound.batch_limit
        replies = Replies(partial(write, message.reply), self.broker.backlog, batch_limit)
        try:
            frames = _frames(message.data)
            while not session.is_closed and (frames := session.inbound.receive(frames, replies, arrived)):
                await asyncio.sleep(0)
        except ProtocolError as error:
            session.inbound.report_junk("a publisher", error)
        await self.broker.keep_pace()

    def _answer(self, subject: str, data: bytes) -> None:
        if subject:
            self.broker.publish(subject, data, "")

    def _answer_bare(self, subject: str, data: bytes) -> None:
        self._answer(subject, data[4:])

    async def _on_replies(self, message: Any) -> None:
        self.broker.quiet = 0
        name, _, stamp = message.subject[len(self.inbox) :].partition(".")
        peer = self.session.outbound.peers.get(name)
        if peer is None or not stamp.isdecimal() or self.session.is_closed:
            return
        if not message.data and (message.headers or {}).get("Status") == "503":
            peer.quiet = min(peer.quiet, 1)
            peer.set_up(False)
            peer.lose(ConnectionError("no responders"), int(stamp))
            return
        peer.quiet = 0
        peer.set_up(True)
        try:
            peer.receive(_frames(message.data))
        except ProtocolError as error:
            self.session.inbound.report_junk(f"peer {name}", error)


class NatsLink(Link):
    def __init__(self, attachment: NatsAttachment, peer: Peer) -> None:
        self._broker = attachment.broker
        self._outbound = attachment.session.outbound
        self._peer = peer
        self._subject = attachment.nodes + peer.name
        self._reply = f"{attachment.inbox}{peer.name}."
        peer.ready = self._broker.is_ready()
        peer.ping()

    def write(self, data: bytes) -> None:
        self._broker.publish(self._subject, data, f"{self._reply}{self._outbound.stamp}")
        self._peer.ready = self._broker.is_ready()

    def demand(self) -> None:
        self._broker.redial.demand()

    def tick(self) -> None:
        peer = self._peer
        if self._broker.is_connected() and peer.is_silent():
            peer.quiet = 1
            peer.set_up(False)
            peer.lose(ConnectionError(f"no answer to pings for {self._outbound.silence_limit} s"), self._outbound.stamp)


def _frames(data: bytes) -> list[bytes]:
    if is_bare(data):
        return [data]
    reader = FrameReader(MAX_MESSAGE_SIZE)
    frames = reader.feed(data)
    if reader.buffered or reader.error or not frames:
        raise ProtocolError("it is neither a frame nor whole size-prefixed frames")
    return frames
