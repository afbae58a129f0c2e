"""The link from a node to itself, which needs no socket."""

from __future__ import annotations

from typing import TYPE_CHECKING

from taskreg.cluster.client.peer import Peer
from taskreg.cluster.server.replies import Replies
from taskreg.cluster.transports.base import Link
from taskreg.wire.codec import MAX_MESSAGE_SIZE
from taskreg.wire.framing import FrameReader

if TYPE_CHECKING:
    from taskreg.cluster.session import Session


class LocalLink(Link):
    def __init__(self, session: Session, peer: Peer) -> None:
        self._session = session
        self._peer = peer
        self._split = FrameReader(MAX_MESSAGE_SIZE).feed
        self._replies = Replies(self._take_replies, int, session.outbound.batch_limit)
        peer.ready = peer.counts.up = True

    def write(self, data: bytes) -> None:
        # On the next turn, so that a slow handler does not hold up what is being written to the other peers.
        self._peer.ready = False
        self._serve_soon(self._split(data), self._session.reactor.now_ns())

    def _serve_soon(self, frames: list[bytes], arrived: int) -> None:
        self._session.loop.call_soon(self._serve, frames, arrived)

    def _serve(self, frames: list[bytes], arrived: int) -> None:
        if self._session.is_closed:
            return
        if rest := self._session.inbound.receive(frames, self._replies, arrived):
            self._serve_soon(rest, arrived)
        else:
            self._peer.ready = True
            self._peer.flush()

    def _take_replies(self, data: bytes) -> None:
        self._peer.receive(self._split(data))
