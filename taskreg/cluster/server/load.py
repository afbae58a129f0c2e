# Compiled by mypyc.
"""How long a request has waited, and whether it is still worth starting.

A request can wait where its receiver cannot see it: in a socket's buffer, or in a broker. But each frame carries its
sending time by the caller's clock, and the least difference from our clock that we have lately seen stands for no
delay. The clocks need not agree.

Dropping what has expired is not enough under overload. A first-come queue then settles where each request starts just
before its deadline, and every answer is late. So when requests keep being lost to the queue, those that have waited a
quarter of their time are shed, which keeps the queue short. A burst or a pause that passes sheds nothing.
"""

from __future__ import annotations

from typing import Final, final

START: Final = 0
EXPIRED: Final = 1
SHED: Final = 2
SHED_REASON: Final = "the request waited too long in a queue"

# Losses must go on for this long to show a standing queue.
_STANDING_NS: Final = 50_000_000
# Losses further apart than this, or than their timeouts, are separate events.
_LEAST_GAP_NS: Final = 250_000_000
# However busy the node is, it looks afresh at its callers' clocks after this many ticks, since clocks drift.
_LONGEST_EPOCH: Final = 30


@final
class Load:
    """What a node knows of its own queues."""

    def __init__(self, now: int) -> None:
        # Counts the ticks in which the node kept up, when whatever delay it saw was not of its own making.
        self.epoch = 0
        self._ticks_behind = 0
        self._ticked_at = now
        self._busy = 0
        self._has_backlog = False
        self._first_loss = 0
        self._losing_until = -1
        self._shedding_until = -1

    def worked(self, duration: int) -> None:
        self._busy += duration

    def note_backlog(self) -> None:
        self._has_backlog = True

    def tick(self, now: int, interval: int) -> bool:
        """Whether a new epoch begins. `interval` is how far apart ticks come when the loop is free."""
        kept_up = now - self._ticked_at < interval + interval // 4 and self._busy < interval // 2
        self._ticks_behind = 0 if kept_up and not self._has_backlog else (self._ticks_behind + 1) % _LONGEST_EPOCH
        self._ticked_at = now
        self._busy = 0
        self._has_backlog = False
        if self._ticks_behind:
            return False
        self.epoch += 1
        return True

    def verdict(self, deadline: int, allowed: int, now: int) -> int:
        """For a request that is about to start, and was given `allowed` nanoseconds. A deadline of 0 is none."""
        if not deadline:
            return START
        if now >= deadline:
            self._note_loss(allowed, now)
            return EXPIRED
        if now < self._shedding_until and _has_waited(deadline, allowed, now):
            self._shedding_until = now + max(allowed, _LEAST_GAP_NS)
            return SHED
        return START

    def ended_late(self, deadline: int, allowed: int, started: int, now: int) -> None:
        """A handler outlived its caller's time, which is the queue's fault only if it started late."""
        if _has_waited(deadline, allowed, started):
            self._note_loss(allowed, now)

    def _note_loss(self, allowed: int, now: int) -> None:
        if now > self._losing_until:
            self._first_loss = now
        self._losing_until = now + max(allowed, _LEAST_GAP_NS)
        if now - self._first_loss >= _STANDING_NS:
            self._shedding_until = self._losing_until


def _has_waited(deadline: int, allowed: int, now: int) -> bool:
    return deadline - now < allowed - allowed // 4


@final
class CallerClock:
    """One calling process's clock, as the least difference from ours in this epoch and in its last."""

    def __init__(self) -> None:
        self._epoch = -1
        self._least_now = 0
        self._least = 0

    def observe(self, sent_us: int, arrived: int, epoch: int) -> None:
        difference = arrived - sent_us * 1000
        if epoch != self._epoch:
            self._least = difference if self._epoch < 0 else self._least_now
            self._least_now = difference
            self._epoch = epoch
        self._least_now = min(self._least_now, difference)
        self._least = min(self._least, difference)

    def undelayed(self, sent_us: int, arrived: int) -> int:
        """When a frame would have arrived, by our clock, if it had not waited on the way."""
        return min(arrived, sent_us * 1000 + self._least) if sent_us else arrived
