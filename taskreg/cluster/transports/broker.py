"""The connection to a NATS server.

nats-py's own reconnection is not used: it keeps what is published meanwhile and sends it late, and in the end
it gives up. Each connection here has a client of its own, and what that client holds is lost with it.
"""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from taskreg.cluster.transports.base import split_url
from taskreg.cluster.transports.redial import Redial
from taskreg.common.text import plain

if TYPE_CHECKING:
    from taskreg.cluster.session import Session

# Past this much unpublished, requests wait in their peers' queues.
_OUTBOX_BYTES = 256 * 1024
# How long closing waits for the last replies to leave.
_LAST_WRITE = 0.25
_FIXED_OPTIONS = {
    "allow_reconnect": False,
    "max_reconnect_attempts": 1,
    "reconnect_time_wait": 0,
    "pending_size": _OUTBOX_BYTES,
    "no_echo": False,
}
_SECRET_OPTIONS = ("user", "password", "token", "nkeys_seed_str")

_log = logging.getLogger("taskreg.cluster")


class BrokerSettings:
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        try:
            from nats.aio.client import Client
        except ImportError:
            raise ImportError("NATS needs the nats extra: pip install 'taskreg[nats]'") from None
        self.new_client: Callable[[], Any] = Client
        allowed = inspect.signature(Client.connect).parameters.keys() - {*_FIXED_OPTIONS, "self", "servers"}
        for name in options:
            if name not in allowed or name in ("error_cb", "closed_cb"):
                raise TypeError(f"{name} is not a nats-py option that a node can pass on")
        urls = url.split(",") if isinstance(url, str) else [url]
        servers = [split_url(each, ("nats", "tls"), "a NATS URL") for each in urls]
        self.shown_url = ",".join(f"{server.scheme}://{server.netloc.rpartition('@')[2]}" for server in servers)
        self.options = {**_credentials(servers), **options, **_FIXED_OPTIONS, "servers": self.shown_url.split(",")}

    def describe(self, error: BaseException | None) -> str:
        """What went wrong, with no credential in it."""
        words = str(error or "") or ("it timed out" if isinstance(error, TimeoutError) else "the connection closed")
        for name in _SECRET_OPTIONS:
            if isinstance(secret := self.options.get(name), str) and secret:
                words = words.replace(secret, "***")
        return plain(words)


def _credentials(servers: list[Any]) -> dict[str, str]:
    given = {(server.username, server.password) for server in servers if server.username is not None}
    if len(given) > 1:
        raise ValueError("the NATS URLs give different credentials, but the servers of one cluster share them")
    for user, password in given:
        return {"token": unquote(user)} if password is None else {"user": unquote(user), "password": unquote(password)}
    return {}


class Broker:
    """`on_ready()` says that it takes publishes again, and `on_lost(error, stamp)` what will get no answer."""

    def __init__(
        self,
        session: Session,
        settings: BrokerSettings,
        subscriptions: Mapping[str, Callable[[Any], Awaitable[None]]],
        probe_subject: str,
        on_ready: Callable[[], None],
        on_lost: Callable[[ConnectionError, int], None],
    ) -> None:
        self.redial = Redial()
        # Ticks since anything came back through the server.
        self.quiet = 0
        self._session = session
        self._settings = settings
        self._subscriptions = subscriptions
        self._probe_subject = probe_subject
        self._on_ready = on_ready
        self._on_lost = on_lost
        self._client: Any = None
        self._subscribed: list[Any] = []
        self._keeper: asyncio.Task[None] | None = None
        self._outbox: deque[tuple[str, bytes, str]] = deque()
        self._outbox_bytes = 0
        self._stirred = asyncio.Event()
        self._drained = asyncio.Event()
        self._last_error: BaseException | None = None

    async def open(self) -> None:
        self._client = await self._connect()
        self._keeper = self._session.loop.create_task(self._keep(), context=Context())

    def is_connected(self) -> bool:
        return self._client is not None

    def is_ready(self) -> bool:
        return self._client is not None and self._outbox_bytes < _OUTBOX_BYTES

    def backlog(self) -> int:
        return self._outbox_bytes

    def publish(self, subject: str, data: bytes, reply: str) -> None:
        if self._client is not None:
            self._outbox.append((subject, data, reply))
            self._outbox_bytes += len(data)
            self._stirred.set()

    async def keep_pace(self) -> None:
        """Wait while replies are being made faster than they can leave."""
        if self._outbox_bytes >= _OUTBOX_BYTES:
            self._drained.clear()
            await self._drained.wait()

    def tick(self) -> None:
        if self._client is None:
            return
        self.quiet += 1
        if self.quiet > self._session.limits.silence + 1:
            self._last_error = ConnectionError(f"no answer to pings for {self._session.limits.silence} s")
            _cut(self._client)
        elif self.quiet > 1:
            self.publish(self._probe_subject, b"", "")

    def close(self) -> None:
        self._stirred.set()
        if self._keeper is not None and self._client is None:
            self._keeper.cancel()

    async def wait_closed(self) -> None:
        if self._keeper is not None:
            await asyncio.wait([self._keeper], timeout=_LAST_WRITE)
            if self._client is not None:
                _cut(self._client)
                self._keeper.cancel()
                await asyncio.wait([self._keeper], timeout=_LAST_WRITE)

    async def _connect(self) -> Any:
        client = self._settings.new_client()
        self._last_error = None
        try:
            await client.connect(**self._settings.options, error_cb=self._on_error, closed_cb=self._on_closed)
            self._subscribed = [await client.subscribe(subject, cb=cb) for subject, cb in self._subscriptions.items()]
            await self._confirm(client)
        except Exception as error:
            words = self._settings.describe(self._last_error or error)
        except BaseException:
            await _discard(client)
            raise
        else:
            self.quiet = 0
            self._session.limit_frames(client.max_payload - 4)
            return client
        await _discard(client)
        # Raised out here, so that the library's own exception is not even its context.
        raise ConnectionError(f"cannot connect to the broker at {self._settings.shown_url}: {words}")

    async def _confirm(self, client: Any) -> None:
        # A ping overtakes what the client still holds, so only the second shows that the server has it all.
        for _ in range(2):
            await client.flush(self._session.limits.silence)

    async def _on_error(self, error: Exception) -> None:
        self._last_error = error
        if self._client is not None and self._client.is_connected and not isinstance(error, OSError):
            _log.warning("node %s: %s", self._session.name, self._settings.describe(error))

    async def _on_closed(self) -> None:
        self._stirred.set()

    async def _keep(self) -> None:
        session = self._session
        while not session.is_closed:
            stamp = session.outbound.stamp
            try:
                client = self._client = self._client or await self._connect()
            except ConnectionError as failure:
                error = ConnectionError(*failure.args)
            else:
                self.redial.succeeded()
                error = await self._use(client)
                stamp = session.outbound.stamp
            if not session.is_closed:
                self._on_lost(error, stamp)
                await self.redial.pause()

    async def _use(self, client: Any) -> ConnectionError:
        try:
            await self._publish_all(client)
        except Exception as failure:
            self._last_error = self._last_error or failure
        finally:
            self._client = None
            self._outbox.clear()
            self._outbox_bytes = 0
            self._drained.set()
            await _discard(client)
        error = ConnectionError(f"lost the broker: {self._settings.describe(self._last_error or client.last_error)}")
        if not self._session.is_closed:
            _log.warning("node %s %s", self._session.name, error)
        return error

    async def _publish_all(self, client: Any) -> None:
        self._on_ready()
        while client.is_connected:
            self._stirred.clear()
            was_full = False
            while self._outbox:
                subject, data, reply = self._outbox.popleft()
                # The server that it reconnected to may take less than the one for which this was made.
                if len(data) <= client.max_payload:
                    await client.publish(subject, data, reply)
                was_full = was_full or self._outbox_bytes >= _OUTBOX_BYTES
                self._outbox_bytes -= len(data)
            if self._session.is_closed:
                # From here on, callers are told that there are no responders.
                for subscription in self._subscribed:
                    await subscription.unsubscribe()
                await self._confirm(client)
                return
            if was_full:
                self._drained.set()
                self._on_ready()
            await self._stirred.wait()


def _cut(client: Any) -> None:
    """Drop the socket with all that it holds. nats-py would wait until a stalled server had taken it."""
    writer = getattr(client._transport, "_io_writer", None)
    if writer is not None:
        writer.transport.abort()


async def _discard(client: Any) -> None:
    _cut(client)
    # With the socket gone, whatever it still had to write can only fail.
    client._pending_data_size = 0
    with suppress(Exception):
        await client.close()
