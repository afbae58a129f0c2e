# Compiled by mypyc.
"""When each job must next be looked at, on the registry's timer heap. The caller holds the lock.

The heap knows only the monotonic clock, and nothing announces a jump of the wall clock. So while some job waits
for an `at` or a `cron` time, and only then, one alarm compares the two clocks every second.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

from taskreg.core.reactor import Reactor
from taskreg.core.timers import Entry, tick_after
from taskreg.jobs.calendars import LAST_INSTANT, Cron
from taskreg.jobs.job import SCHEDULED, Job
from taskreg.jobs.options import UNSET
from taskreg.jobs.states import TENTHS_GONE

EXCEEDED: Final = 3
_WATCH_NS: Final = 1_000_000_000
# Two clocks are never read at one instant: a smaller difference is noise, or too small to replan for.
_NOISE_NS: Final = 1_000_000
_JUMP_NS: Final = 50_000_000
# A clock set back by less than this, in microseconds, repeats no cron run. More is a correction, and is followed.
_FIXED_REPLAY: Final = 3 * 3600 * 1_000_000
_WILDCARD_REPLAY: Final = 60 * 1_000_000


class Alarm(Entry):
    """Calls `ring` under the lock and then, if that returns True, `attend` outside it."""

    def __init__(self, reactor: Reactor, ring: Callable[[], bool], attend: Callable[[], None]) -> None:
        self._reactor = reactor
        self._ring = ring
        self._attend = attend
        self._is_set = False

    def set(self, tick: int) -> None:
        if not self._is_set:
            self._is_set = True
            self._reactor.arm(self, tick)

    def clear(self) -> None:
        self._is_set = False
        self._reactor.timers.remove(self)

    def _expire(self) -> bool:
        self._is_set = False
        return self._ring()

    def _shut_down(self) -> bool:
        return self._expire()

    def _run(self) -> None:
        self._attend()


def next_urgency_at(job: Job[Any]) -> int:
    tenths: int = TENTHS_GONE[job._urgency + 1]
    return job._due + job._terms.deadline * tenths // 10


class Timing:
    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._on_calendar: dict[int, Job[Any]] = {}
        self._watch = Alarm(reactor, self._compare_clocks, reactor.attend)
        # The registry's clock less the wall clock, in nanoseconds.
        self._offset = 0
        self._has_jumped = False

    def arm(self, job: Job[Any], now: int) -> None:
        """Set the job's one timer, for when it may be queued or its next urgency, whichever is first."""
        reactor = self._reactor
        reactor.timers.remove(job)
        has_stages = job._terms.deadline != UNSET and job._urgency < EXCEEDED
        if job._state is SCHEDULED:
            when = job._ready_at
            if has_stages and job._number not in self._on_calendar:
                when = min(when, next_urgency_at(job))
        elif has_stages:
            when = next_urgency_at(job)
        else:
            return
        if not reactor.is_closed:
            job._tick = tick_after(now, max(0, when - now))
            reactor.arm(job, job._tick)

    def forget(self, job: Job[Any]) -> None:
        self._reactor.timers.remove(job)
        if self._on_calendar and self._on_calendar.pop(job._number, None) is not None and not self._on_calendar:
            self._watch.clear()

    def plan_first(self, job: Job[Any], now: int) -> None:
        terms = job._terms
        if terms.at is None and terms.cron is None:
            job._due = job._ready_at = now + terms.first_wait()
        else:
            self._follow_calendar(job, now)

    def plan_next(self, job: Job[Any], now: int) -> bool:
        """Move a recurring job to its next occurrence; False if that cannot be represented."""
        cron = job._terms.cron
        if cron is None:
            every = job._terms.every
            beats = max((job._started - job._due) // every + 1, (now - job._due) // every, 1)
            job._due = job._ready_at = job._due + beats * every
            job._due_wall += beats * every // 1000
            return job._due_wall <= LAST_INSTANT
        job._last_due_wall = job._due_wall
        instant = _cron_after(cron, job, self._reactor.wall_instant() - (now - job._started) // 1000)
        if instant is None:
            return False
        job._due_wall = instant
        self._follow_calendar(job, now)
        return True

    def check_calendar(self, job: Job[Any], now: int) -> None:
        """Its timer has fired, but only the wall clock can say whether its time has come."""
        if self._on_calendar and job._number in self._on_calendar:
            self._follow_calendar(job, now)

    def _follow_calendar(self, job: Job[Any], now: int) -> None:
        wall = self._read_wall(now)
        if job._due_wall > wall:
            self._expect(job, now + 1)
            if not self._on_calendar:
                self._has_jumped = False
            self._on_calendar[job._number] = job
            self._keep_watch(now)
            return
        self.forget(job)
        if job._terms.cron is not None:
            job._due_wall = job._terms.cron.latest(job._due_wall, wall)
        job._due = min(now, job._due_wall * 1000 + self._offset)
        job._ready_at = now

    def _expect(self, job: Job[Any], earliest: int) -> None:
        job._due = job._ready_at = max(earliest, job._due_wall * 1000 + self._offset)

    def _read_wall(self, now: int) -> int:
        wall = self._reactor.wall_instant()
        change = abs(now - wall * 1000 - self._offset)
        if change > _NOISE_NS:
            self._offset = now - wall * 1000
            if change > _JUMP_NS:
                self._has_jumped = True
        return wall

    def _keep_watch(self, now: int) -> None:
        if self._on_calendar and not self._reactor.is_closed:
            self._watch.set(tick_after(now, _WATCH_NS))

    def _compare_clocks(self) -> bool:
        now = self._reactor.now_ns()
        wall = self._read_wall(now)
        if self._has_jumped and not self._reactor.is_closed:
            self._has_jumped = False
            for job in self._on_calendar.values():
                cron = job._terms.cron
                if cron is not None and job._due_wall > wall:
                    job._due_wall = min(job._due_wall, _cron_after(cron, job, wall) or job._due_wall)
                self._expect(job, now)
                self.arm(job, now)
        self._keep_watch(now)
        return False


def _cron_after(cron: Cron, job: Job[Any], wall: int) -> int | None:
    set_back = job._last_due_wall - wall
    if 0 < set_back <= (_FIXED_REPLAY if cron.is_fixed else _WILDCARD_REPLAY):
        wall = job._last_due_wall
    return cron.after(wall)
