"""What a node needs from a way to reach its peers. Everything here is called on the node's loop."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import SplitResult, urlsplit

if TYPE_CHECKING:
    from taskreg.cluster.client.peer import Peer
    from taskreg.cluster.session import Session
    from taskreg.core.driver import Driver


class Link:
    """Carries requests to one peer and replies back. It keeps `peer.ready` true while it can write at once."""

    def write(self, data: bytes) -> None:
        """Send size-prefixed frames."""
        raise NotImplementedError

    def demand(self) -> None:
        """Requests are waiting, and the link is not ready."""

    def tick(self) -> None:
        """A second has passed."""

    def close(self) -> None:
        """The peer was removed, or the node is closing."""


class Attachment:
    """A transport's part in one run of one node."""

    url: str | None = None

    async def open(self) -> None:
        """Begin to take requests."""

    def link(self, peer: Peer) -> Link:
        raise NotImplementedError

    def tick(self) -> None:
        """A second has passed."""

    def close(self) -> None:
        """Take no more requests, and begin to let go of everything."""

    async def wait_closed(self) -> None:
        """Finish closing, without waiting for anybody else."""


class Transport:
    """Settings, with no connection of their own: a node may be started on one loop after another."""

    # As it may be shown: without credentials.
    url: str | None = None
    # The clock that a node's registry must run on, if it matters.
    driver: Driver | None = None
    # Whether a name is all that it takes to reach a node.
    routes_by_name = True

    def peer_url(self, name: str, url: str | None) -> str:
        """Check a peer's address."""
        return ""

    def attach(self, session: Session) -> Attachment:
        raise NotImplementedError


def split_url(url: object, schemes: tuple[str, ...], what: str) -> SplitResult:
    """No error shows the URL, which may hold a password."""
    if not isinstance(url, str):
        raise TypeError(f"{what} must be a str, not {type(url).__name__}")
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in schemes and parts.hostname and parts.path in ("", "/")
        if is_valid and (parts.port is not None or parts.scheme != "tcp") and not (parts.query or parts.fragment):
            return parts
    except ValueError:
        pass
    forms = " or ".join(f"{scheme}://HOST:PORT" for scheme in schemes)
    raise ValueError(f"{what} must have the form {forms}")
