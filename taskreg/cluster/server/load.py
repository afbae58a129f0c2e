# Compiled by mypyc.
"""How long a request has waited, and whether it is still worth starting.

A request can wait where its receiver cannot see it: in a socket's buffer, or in a broker. But each frame carries its
sending time by the caller's clock, and the least difference from our clock that we have lately seen stands for no
delay. The clocks need not agree. Only a caller's first frames have nothing to be compared with: if they are read just
after the node has stalled, they may have waited for as long as the stall lasted.

Dropping what has expired is not enough under overload. A first-come queue then settles where each request starts just
before its deadline, and every answer is late. So when requests keep being lost to the queue, those that have waited a
quarter of their time are shed, which keeps the queue short. A burst or a pause that passes sheds nothing.
"""

from __future__ import annotations

from typing import Final, final

from mypy_extensions import i64

START: Final = 0
EXPIRED: Final = 1
SHED: Final = 2
SHED_REASON: Final = "the request waited too long in a queue"

# Losses must go on for this long to show a standing queue.
_STANDING_NS: Final = 50_000_000
# Losses further apart than this, or than their timeouts, are separate events.
_LEAST_GAP_NS: Final = 250_000_000
# A handler that keeps the loop for this long is a stall, and what waited for it has been read this long after it.
_STALL_NS: Final = 50_000_000
# However busy the node is, it looks afresh at its callers' clocks after this many ticks, since clocks drift.
_LONGEST_EPOCH: Final = 30


@final
class Load:
    """What a node knows of its own queues. `interval` is how far apart its ticks come when the loop is free."""

    def __init__(self, now: int, interval: int) -> None:
        # Counts the ticks in which the node kept up, when whatever delay it saw was not of its own making.
        self.epoch = 0
        self._ticks_behind = 0
        self._ticked_at = now
        self._interval = interval
        self._awake_at = now
        self._stall_began = now
        self._stall_ended = now - _STALL_NS
        self._busy = 0
        self._first_loss = 0
        self._losing_until = -1
        self._shedding_until = -1

    def worked(self, began: int, ended: int) -> None:
        """Handlers kept the loop between these times."""
        self.awake(began)
        self._busy += ended - began
        self._awake_at = ended
        if ended - began >= _STALL_NS:
            self._stall_began = began
            self._stall_ended = ended

    def awake(self, now: int) -> None:
        """The loop is running. If a tick is overdue, it has not been."""
        if self._is_overdue(now) and self._awake_at < now - _STALL_NS:
            self._stall_began = self._awake_at
            self._stall_ended = now
        self._awake_at = now

    def _is_overdue(self, now: int) -> bool:
        return now - self._ticked_at > self._interval + self._interval // 4

    def unseen_wait(self, now: int) -> int:
        """How long a frame that is read now may have waited for a stall to end."""
        return now - self._stall_began if now - self._stall_ended < _STALL_NS else 0

    def tick(self, now: int) -> bool:
        """Whether a new epoch begins."""
        self.awake(now)
        kept_up = not self._is_overdue(now) and self._busy < self._interval // 2
        self._ticks_behind = 0 if kept_up else (self._ticks_behind + 1) % _LONGEST_EPOCH
        self._ticked_at = now
        self._busy = 0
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


def _nanoseconds(microseconds: int) -> int:
    """In machine arithmetic. The bits that are masked count centuries, and no difference of two times shows them."""
    return i64(microseconds & 0xF_FFFF_FFFF_FFFF) * 1000


def _has_waited(deadline: int, allowed: int, now: int) -> bool:
    return deadline - now < allowed - allowed // 4


@final
class CallerClock:
    """One calling process's clock, as the least difference from ours in this epoch and in its last."""

    def __init__(self) -> None:
        self._epoch = -1
        self._least_now = 0
        self._least = 0
        # How much longer than they seem its frames may have waited.
        self.doubt = 0

    def is_new(self) -> bool:
        return self._epoch < 0

    def set_doubt(self, doubt: int) -> None:
        self.doubt = doubt

    def observe(self, sent_us: int, arrived: int, epoch: int) -> None:
        difference = arrived - _nanoseconds(sent_us)
        if epoch != self._epoch:
            self._least = difference if self._epoch < 0 else self._least_now
            self._least_now = difference
            self._epoch = epoch
        self._least_now = min(self._least_now, difference)
        self._least = min(self._least, difference)

    def undelayed(self, sent_us: int, arrived: int) -> int:
        """When a frame would have arrived, by our clock, if it had not waited on the way."""
        return min(arrived, _nanoseconds(sent_us) + self._least) if sent_us else arrived
