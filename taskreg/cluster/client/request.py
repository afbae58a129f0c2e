# Compiled by mypyc.
"""One request: what waits in the send queues, and the task that counts its answers."""

from __future__ import annotations

from typing import Any, Final

from mypy_extensions import mypyc_attr

from taskreg.core.reactor import Reactor
from taskreg.core.task import SHUTDOWN, TIMED_OUT
from taskreg.core.voting import QuorumTask
from taskreg.quorum.rules import Quorum
from taskreg.wire.codec import MAX_TIMEOUT_MS, encode

NS_PER_MS: Final = 1_000_000
REQUEST: Final = 1


@mypyc_attr(acyclic=True)
class Outgoing:
    """Shared by all the members. It does not hold the task, so a queue keeps no dropped task alive."""

    def __init__(
        self, key: bytes, raw_id: bytes, sender: str, action: str, payload: bytes, traceparent: str, deadline: int
    ) -> None:
        self.key = key
        self.deadline = deadline
        self.withdrawn = False
        # When it was last queued, in the order of `Outbound.stamp`.
        self.stamp = 0
        self.size = 0
        self._raw_id = raw_id
        self._sender = sender
        self._action = action
        self._payload = payload
        self._traceparent = traceparent
        self._frame = b""
        self._frame_ms = 0

    def frame(self, now: int) -> bytes:
        """The frame with the time that is left at `now`."""
        left = max(1, min((self.deadline - now + NS_PER_MS - 1) // NS_PER_MS, MAX_TIMEOUT_MS))
        if left != self._frame_ms:
            self._frame_ms = left
            self._frame = encode(
                self._raw_id, REQUEST, 0, self._sender, self._action, self._payload, left, self._traceparent, True
            )
            self.size = len(self._frame)
        return self._frame


@mypyc_attr(weakrefs=True)
class RequestTask(QuorumTask):
    """It also has a coroutine's methods, so that `asyncio.create_task(node.call(...))` works."""

    def __init__(
        self, reactor: Reactor, outgoing: Outgoing, quorum: Quorum, on_completion: object, owner: bytes
    ) -> None:
        super().__init__(reactor, outgoing.key, quorum, on_completion)
        self._outgoing: Outgoing | None = outgoing
        self._owner = owner
        self._is_call = False
        self._steps: Any = None

    def send(self, value: object) -> object:
        if self._steps is None:
            awaitable: Any = self
            self._steps = awaitable.__await__()
        return self._steps.send(value)

    def throw(self, error: BaseException, *legacy: object) -> object:
        if self._steps is None:
            self.cancel()
            raise error
        return self._steps.throw(error)

    def close(self) -> None:
        if self._steps is not None:
            self._steps.close()

    def _value(self) -> Any:
        responses = self._responses()
        return responses[0] if self._is_call else responses

    def _detach(self) -> None:
        outgoing = self._outgoing
        if outgoing is not None and not self._is_decided() and self._code != TIMED_OUT:
            outgoing.withdrawn = True
        self._outgoing = None
        super()._detach()

    def _abort(self) -> None:
        """Its node is closing."""
        if not self._try_end(SHUTDOWN):
            self.cancel()
