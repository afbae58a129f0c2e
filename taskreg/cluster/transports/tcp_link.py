"""The TCP connection to one peer, dialed again whenever it is lost."""

from __future__ import annotations

import asyncio
import logging
import os
import ssl
from contextvars import Context
from typing import TYPE_CHECKING, Any

from taskreg.cluster.client.peer import Peer
from taskreg.cluster.transports.base import Link, split_url
from taskreg.cluster.transports.redial import Redial
from taskreg.cluster.transports.tls import proved_names
from taskreg.errors import ProtocolError
from taskreg.wire.framing import FrameReader

if TYPE_CHECKING:
    from taskreg.cluster.transports.tcp import TcpAttachment

_log = logging.getLogger("taskreg.cluster")


class DialedLink(Link):
    def __init__(self, attachment: TcpAttachment, peer: Peer) -> None:
        self.attachment = attachment
        self.session = attachment.session
        self.peer = peer
        self.redial = Redial()
        self.connection: Connection | None = None
        self._is_closed = False
        self._last_complaint = ""
        # A frozen process still accepts connections, and TLS 1.3 rejects a caller only after the handshake.
        self._needs_proof = attachment.tls is not None
        self._dialer = self.session.loop.create_task(self._keep_dialing(), context=Context())
        attachment.dialers.add(self._dialer)
        self._dialer.add_done_callback(attachment.dialers.discard)

    def write(self, data: bytes) -> None:
        assert self.connection is not None
        if self.connection.stream.is_closing():
            self.peer.ready = False
        else:
            self.connection.stream.write(data)

    def demand(self) -> None:
        self.redial.demand()

    def tick(self) -> None:
        if self.connection is not None and self.peer.is_silent():
            self._needs_proof = True
            self.connection.drop(ConnectionError(f"no answer to pings for {self.session.limits.silence} s"))

    def close(self) -> None:
        self._is_closed = True
        self._dialer.cancel()
        connection, self.connection = self.connection, None
        if connection is None or connection.stream.is_closing():
            return
        if self.session.is_closed:
            connection.stream.close()
        else:
            connection.stream.abort()

    async def _keep_dialing(self) -> None:
        peer = self.peer
        outbound = self.session.outbound
        while not self._is_closed:
            # What is queued during a dial that fails gets a dial of its own: the peer may have come up meanwhile.
            stamp = outbound.stamp
            try:
                connection = await self._dial()
            except (OSError, ValueError) as failure:
                error = self.explain(failure)
            else:
                self._use(connection)
                error = await connection.ended
                self.connection = None
                stamp = outbound.stamp
            peer.ready = False
            peer.set_up(False)
            peer.lose(error, stamp)
            await self.redial.pause()

    async def _dial(self) -> Connection:
        tls = self.attachment.tls
        parts = split_url(self.peer.url, ("tcp",), "url")
        secure: dict[str, Any] = {} if tls is None else {"ssl": tls.for_dialing(), "server_hostname": self.peer.name}
        async with asyncio.timeout(self.session.limits.silence):
            stream, connection = await self.session.loop.create_connection(
                lambda: Connection(self), parts.hostname or "", parts.port or 0, **secure
            )
        if tls is not None and self.peer.name.lower() not in proved_names(stream.get_extra_info("peercert")):
            stream.abort()
            raise ssl.CertificateError(1, f"the certificate does not name {self.peer.name}")
        # Dialing a free loopback port can be given that very port, and would then keep it from the peer.
        if stream.get_extra_info("sockname") == stream.get_extra_info("peername"):
            stream.abort()
            raise ConnectionRefusedError("nothing listens there")
        return connection

    def _use(self, connection: Connection) -> None:
        self.connection = connection
        peer = self.peer
        peer.quiet = 0
        peer.ready = True
        if self._needs_proof:
            peer.ping()
        peer.flush()
        if not self._needs_proof:
            peer.set_up(True)

    def heard(self) -> None:
        self.redial.succeeded()
        self._needs_proof = self.attachment.tls is not None
        self.peer.set_up(True)

    def explain(self, failure: Exception) -> ConnectionError:
        if isinstance(failure, ssl.SSLError):
            words = f"TLS failed: {failure.args[-1]}"
            if words != self._last_complaint:
                self._last_complaint = words
                _log.warning(
                    "node %s cannot reach %s at %s: %s", self.session.name, self.peer.name, self.peer.url, words
                )
        elif isinstance(failure, ConnectionError) and failure.errno:
            words = os.strerror(failure.errno).lower()
        else:
            words = str(failure) or ("connecting timed out" if isinstance(failure, TimeoutError) else "connection lost")
        return ConnectionError(words)


class Connection(asyncio.Protocol):
    stream: asyncio.Transport

    def __init__(self, link: DialedLink) -> None:
        self.ended: asyncio.Future[ConnectionError] = link.session.loop.create_future()
        self._link = link
        self._peer = link.peer
        self._reader = FrameReader(link.session.limits.frame_bytes)
        self._is_heard = False

    def connection_made(self, transport: Any) -> None:
        self.stream = transport
        self._link.attachment.streams.add(transport)
        # Requests wait in the peer's queue, where they can still expire, and not in the transport's buffer.
        transport.set_write_buffer_limits(1, 0)

    def connection_lost(self, error: Exception | None) -> None:
        self._link.attachment.streams.discard(self.stream)
        self._end(self._link.explain(error) if error else ConnectionError("the peer closed the connection"))

    def drop(self, error: ConnectionError) -> None:
        self._end(error)
        self.stream.abort()

    def _end(self, error: ConnectionError) -> None:
        self.pause_writing()
        if not self.ended.done():
            self.ended.set_result(error)

    def data_received(self, data: bytes) -> None:
        if self._link.connection is not self:
            self.drop(ConnectionError("the peer spoke before it was asked"))
            return
        self._peer.quiet = 0
        try:
            self._peer.receive(self._reader.feed(data))
            if self._reader.error is not None:
                raise self._reader.error
        except ProtocolError as error:
            self._link.session.inbound.report_junk(f"peer {self._peer.name}", error)
            self.drop(ConnectionError(f"the peer sent junk: {error}"))
            return
        if not self._is_heard and self._link.connection is self:
            self._is_heard = True
            self._link.heard()

    def pause_writing(self) -> None:
        if self._link.connection is self:
            self._peer.ready = False

    def resume_writing(self) -> None:
        if self._link.connection is self and not self.ended.done():
            self._peer.ready = True
            self._link.session.outbound.flush_soon(self._peer)
