# Compiled by mypyc.
"""What the queues of all a node's peers share: who is asking, how much may be written, and whom to tell of a loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, final

from taskreg.cluster.batching import Flusher
from taskreg.cluster.client.ids import Ids
from taskreg.cluster.client.request import RequestTask
from taskreg.cluster.limits import Limits
from taskreg.core.reactor import Reactor
from taskreg.waits.quorum import give_up_on, listening

# Frames are written together up to this size. What a stalled link has been handed cannot be taken back.
_BATCH_BYTES: Final = 128 * 1024


@final
class Outbox:
    def __init__(
        self,
        name: str,
        cluster: str,
        urls: dict[str, str],
        limits: Limits,
        reactor: Reactor,
        flusher: Flusher,
        ids: Ids,
        on_peer: Callable[[str, bool], None],
    ) -> None:
        self.name: Final = name
        self.cluster: Final = cluster
        self.urls: Final = urls
        # URL -> the address that it last led to.
        self._addresses: dict[str, object] = {}
        self.reactor: Final = reactor
        self.flusher: Final = flusher
        self.ids: Final = ids
        self.on_peer: Final = on_peer
        self.queue_limit: Final[int] = limits.queue_bytes
        self.silence_limit: Final[int] = limits.silence
        self.frame_limit = 0
        self.batch_limit = 0
        self.limit_frames(limits.frame_bytes)
        # Numbers what is queued and written, so that a failure can say which requests came before it.
        self.stamp = 0

    def limit_frames(self, limit: int) -> None:
        self.frame_limit = limit
        self.batch_limit = min(limit, _BATCH_BYTES)

    def note_address(self, url: str, address: object) -> None:
        in_use = set(self.urls.copy().values())
        self._addresses = {other: known for other, known in self._addresses.items() if other in in_use}
        self._addresses[url] = address

    def is_shared(self, url: str) -> bool:
        """Whether two peers are at this URL, however it is spelled."""
        place = self._addresses.get(url, url)
        return [self._addresses.get(other, other) for other in self.urls.copy().values()].count(place) > 1

    def next_stamp(self) -> int:
        self.stamp += 1
        return self.stamp

    def tasks(self, key: bytes | None) -> list[RequestTask]:
        """This node's requests that are pending or still have work to do: those under `key`, or all."""
        found = listening(self.reactor, key)
        return [task for task in found if isinstance(task, RequestTask) and task.owner is self.ids]

    def fail(self, key: bytes, peer: str, error: BaseException) -> None:
        """The latest send to `peer` is lost: a no vote, unless it will be sent again."""
        give_up_on(self.reactor, key, peer, error)
