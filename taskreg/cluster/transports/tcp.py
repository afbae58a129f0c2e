"""TCP. Each node dials its peers: requests go out on that connection, and their replies come back on it."""

from __future__ import annotations

import asyncio
import ipaddress
import socket
from typing import TYPE_CHECKING, Any

from taskreg.cluster.client.peer import Peer
from taskreg.cluster.server.replies import Replies
from taskreg.cluster.transports.base import Attachment, Link, Transport, split_url
from taskreg.cluster.transports.tcp_link import DialedLink
from taskreg.cluster.transports.tls import Tls, proved_names
from taskreg.errors import ProtocolError
from taskreg.wire.framing import FrameReader

if TYPE_CHECKING:
    from taskreg.cluster.session import Session

# Past this much in unwritten replies, a caller's requests are left unread.
_REPLY_BUFFER = 256 * 1024


class TcpTransport(Transport):
    routes_by_name = False

    def __init__(self, url: str | None, tls: Tls | None, insecure: bool) -> None:
        self.tls = tls
        if url is None:
            return
        parts = split_url(url, ("tcp", "nats"), "url")
        self.url = _address(parts.hostname, parts.port)
        if tls is not None:
            tls.for_listening()
        elif not insecure and not _is_loopback(parts.hostname or ""):
            raise ValueError(
                f"{self.url} is beyond loopback, where anybody could run this node's handlers: "
                "pass ssl= for mutual TLS, or insecure=True on a network that you trust"
            )

    def peer_url(self, name: str, url: str | None) -> str:
        if url is None:
            raise ValueError(f"over TCP, peer {name} needs a URL")
        parts = split_url(url, ("tcp",), f"the URL of peer {name}")
        if self.tls is not None:
            self.tls.for_dialing()
        return _address(parts.hostname, parts.port)

    def attach(self, session: Session) -> Attachment:
        return TcpAttachment(session, self.url, self.tls)


def _address(host: str | None, port: int | None) -> str:
    return f"tcp://[{host}]:{port}" if ":" in (host or "") else f"tcp://{host}:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class TcpAttachment(Attachment):
    def __init__(self, session: Session, url: str | None, tls: Tls | None) -> None:
        self.session = session
        self.url = url
        self.tls = tls
        self.callers: set[Accepted] = set()
        # Every connection, in either direction, and the tasks that dial.
        self.streams: set[asyncio.Transport] = set()
        self.dialers: set[asyncio.Task[None]] = set()
        self._server: asyncio.Server | None = None

    async def open(self) -> None:
        if self.url is None:
            return
        parts = split_url(self.url, ("tcp",), "url")
        secure: dict[str, Any] = {}
        if self.tls is not None:
            secure = {"ssl": self.tls.for_listening(), "ssl_handshake_timeout": self.session.limits.silence}
        # Each of localhost's addresses would get a port of its own.
        host = "127.0.0.1" if parts.hostname == "localhost" and not parts.port else parts.hostname
        self._server = await self.session.loop.create_server(
            lambda: Accepted(self), host, parts.port or 0, backlog=1024, **secure
        )
        self.url = _address(parts.hostname, self._server.sockets[0].getsockname()[1])

    def link(self, peer: Peer) -> Link:
        return DialedLink(self, peer)

    def tick(self) -> None:
        for caller in list(self.callers):
            caller.tick()

    def close(self) -> None:
        # Not `Server.wait_closed`, which from Python 3.12 waits for every caller to hang up.
        if self._server is not None:
            self._server.close()
        for stream in list(self.streams):
            if not stream.is_closing():
                stream.close()

    async def wait_closed(self) -> None:
        await asyncio.sleep(0)
        for stream in list(self.streams):
            stream.abort()
        if self.dialers:
            await asyncio.wait(self.dialers)
        await asyncio.sleep(0)


class Accepted(asyncio.Protocol):
    """One caller's connection."""

    _stream: asyncio.Transport

    def __init__(self, attachment: TcpAttachment) -> None:
        self._attachment = attachment
        self._session = attachment.session
        self._reader = FrameReader(self._session.limits.frame_bytes)
        # Frames that wait for their turn. Nothing more is read until they have had it.
        self._backlog: list[bytes] = []
        self._arrived = self._arrived_by_tick = 0

    def connection_made(self, transport: Any) -> None:
        self._stream = transport
        self._replies = Replies(self._write, transport.get_write_buffer_size, self._session.outbound.batch_limit)
        if self._session.is_closed:
            transport.abort()
            return
        if self._attachment.tls is not None:
            self._replies.names = proved_names(transport.get_extra_info("peercert"))
        transport.set_write_buffer_limits(_REPLY_BUFFER)
        # A caller need not ping, so it is the kernel that finds out when one has vanished.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._attachment.callers.add(self)
        self._attachment.streams.add(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._attachment.callers.discard(self)
        self._attachment.streams.discard(self._stream)
        self.resume_writing()

    def data_received(self, data: bytes) -> None:
        self._arrived = self._session.reactor.now_ns()
        try:
            frames = self._reader.feed(data)
        except ProtocolError as error:
            self._reject(error)
            return
        if self._backlog:
            self._backlog += frames
        elif frames:
            self._serve(frames)
            if self._backlog and not self._stream.is_closing():
                self._stream.pause_reading()

    def _serve(self, frames: list[bytes]) -> None:
        if self._session.is_closed:
            return
        try:
            self._backlog = self._session.inbound.receive(frames, self._replies, self._arrived)
        except ProtocolError as error:
            self._reject(error)
            return
        if self._backlog:
            if not self._replies.congested:
                self._session.loop.call_soon(self._serve_backlog)
        elif self._reader.error is not None:
            self._reject(self._reader.error)

    def _serve_backlog(self) -> None:
        frames, self._backlog = self._backlog, []
        if frames:
            self._serve(frames)
            if not self._backlog and not self._stream.is_closing():
                self._stream.resume_reading()

    def _reject(self, error: ProtocolError) -> None:
        self._backlog = []
        if not self._stream.is_closing():
            self._session.inbound.report_junk(str(self._stream.get_extra_info("peername")), error)
            self._stream.close()

    def pause_writing(self) -> None:
        self._replies.congested = True

    def resume_writing(self) -> None:
        if self._replies.congested:
            self._replies.congested = False
            self._session.loop.call_soon(self._serve_backlog)

    def tick(self) -> None:
        # The caller's ping may be stuck behind a large frame, or behind requests that wait their turn.
        is_arriving = self._reader.buffered and self._arrived != self._arrived_by_tick
        if (is_arriving or self._backlog) and not self._replies.congested:
            self._write(self._session.inbound.pong)
        self._arrived_by_tick = self._arrived

    def _write(self, data: bytes) -> None:
        if not self._stream.is_closing():
            self._stream.write(data)
