# Compiled by mypyc.
"""When each job must next be looked at, on the registry's timer heap. The caller holds the lock.

The heap knows only the monotonic clock, and nothing announces a jump of the wall clock. So while some job waits
for an `at` or a `cron` time, and only then, one alarm compares the two clocks every second.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, final

from taskreg.core.reactor import Reactor
from taskreg.core.timers import Entry, tick_after
from taskreg.jobs.calendars import LAST_INSTANT, Cron
from taskreg.jobs.options import UNSET
from taskreg.jobs.record import RUNNING, SCHEDULED, JobRecord
from taskreg.jobs.rules import EXCEEDED, latest_beat, latest_occurrence

_WATCH_NS: Final = 1_000_000_000
# Two clocks are never read at one instant: a smaller difference is noise, or too small to replan for.
_NOISE_NS: Final = 1_000_000
_JUMP_NS: Final = 50_000_000
# A clock set back by less than this, in microseconds, repeats no cron run. More is a correction, and is followed.
_FIXED_REPLAY: Final = 3 * 3600 * 1_000_000
_WILDCARD_REPLAY: Final = 60 * 1_000_000


@final
class Alarm(Entry):
    """Calls `ring(subject, tick)` under the lock, also when the registry closes, and then `attend()` outside it."""

    _due_tick: int = 0

    def __init__(
        self, reactor: Reactor, ring: Callable[[Any, int], None], subject: object, attend: Callable[[], None]
    ) -> None:
        Entry.__init__(self)
        self._reactor = reactor
        self._ring = ring
        self._subject = subject
        self._attend = attend

    def set(self, tick: int) -> None:
        """Nothing changes if it is set already."""
        if not self._is_armed() and not self._reactor.is_closed:
            self._due_tick = tick
            self._reactor.arm(self, tick)

    def clear(self) -> None:
        self._reactor.disarm(self)

    def _expire(self) -> bool:
        self._ring(self._subject, self._due_tick)
        return True

    def _shut_down(self) -> bool:
        return self._expire()

    def _run(self) -> None:
        self._attend()


@final
class Timing:
    def __init__(self, reactor: Reactor, ring: Callable[[Any, int], None], attend: Callable[[], None]) -> None:
        self._reactor = reactor
        self._ring = ring
        self._attend = attend
        self._alarms: dict[int, Alarm] = {}
        self._on_calendar: dict[int, JobRecord] = {}
        self._watch = Alarm(reactor, self._compare_clocks, None, reactor.attend)
        # The registry's clock less the wall clock, in nanoseconds.
        self._offset = 0
        self._has_jumped = False
        self._keeps_watch = True

    def stop_watching(self) -> None:
        """For a virtual clock, on which a week should not take 604,800 steps. Its jumps come by `note_jump`."""
        self._keeps_watch = False

    def note_jump(self) -> None:
        self._compare_clocks(None, 0)

    def arm(self, job: JobRecord, now: int) -> None:
        """Set the job's one alarm for what comes first: its time, its attempt's timeout or its next urgency."""
        options = job.options
        when: int | None = None
        if job.state is SCHEDULED:
            when = job.ready_at
        elif job.state is RUNNING and options.timeout != UNSET and now < job.started + options.timeout:
            when = job.started + options.timeout
        if options.deadline != UNSET and job.urgency < EXCEEDED and job.number not in self._on_calendar:
            when = job.next_urgency_at() if when is None else min(when, job.next_urgency_at())
        if when is not None:
            alarm = self._alarms.get(job.number)
            if alarm is None:
                alarm = self._alarms[job.number] = Alarm(self._reactor, self._ring, job, self._attend)
            alarm.clear()
            alarm.set(tick_after(now, max(0, when - now)))

    def forget(self, job: JobRecord) -> None:
        if self._alarms:
            alarm = self._alarms.pop(job.number, None)
            if alarm is not None:
                alarm.clear()
        if self._on_calendar and self._on_calendar.pop(job.number, None) is not None and not self._on_calendar:
            self._watch.clear()

    def plan_first(self, job: JobRecord, instant: int, now: int) -> None:
        options = job.options
        if options.at is None and options.cron is None:
            due = now + options.first_wait()
            job.plan(due, instant, due)
        else:
            self._follow_calendar(job, instant, now)

    def plan_next(self, job: JobRecord, now: int) -> bool:
        """Move a recurring job to its next occurrence; False if that cannot be represented."""
        cron = job.options.cron
        if cron is None:
            every = job.options.every
            following = latest_beat(job.due, every, job.started) + every
            due = latest_beat(following, every, now)
            job.plan(due, job.due_instant + (due - job.due) // 1000, due)
            return job.due_instant <= LAST_INSTANT
        instant = _cron_after(cron, job, self._reactor.wall_instant() - (now - job.started) // 1000)
        if instant is not None:
            self._follow_calendar(job, instant, now)
        return instant is not None

    def check_calendar(self, job: JobRecord, now: int) -> None:
        """Its alarm has rung, but only the wall clock can say whether its time has come."""
        if self._on_calendar and job.number in self._on_calendar:
            self._follow_calendar(job, job.due_instant, now)

    def _follow_calendar(self, job: JobRecord, instant: int, now: int) -> None:
        wall = self._read_wall(now)
        if instant > wall:
            self._expect(job, instant, now + 1)
            if not self._on_calendar:
                self._has_jumped = False
            self._on_calendar[job.number] = job
            self._keep_watch(now)
            return
        self.forget(job)
        if job.options.cron is not None:
            instant = latest_occurrence(job.options, instant, wall)
        job.plan(min(now, instant * 1000 + self._offset), instant, now)

    def _expect(self, job: JobRecord, instant: int, earliest: int) -> None:
        due = max(earliest, instant * 1000 + self._offset)
        job.plan(due, instant, due)

    def _read_wall(self, now: int) -> int:
        wall = self._reactor.wall_instant()
        change = abs(now - wall * 1000 - self._offset)
        if change > _NOISE_NS:
            self._offset = now - wall * 1000
            if change > _JUMP_NS:
                self._has_jumped = True
        return wall

    def _compare_clocks(self, subject: object, tick: int) -> None:
        now = self._reactor.now_ns()
        wall = self._read_wall(now)
        if self._has_jumped and not self._reactor.is_closed:
            self._has_jumped = False
            for job in self._on_calendar.values():
                cron = job.options.cron
                instant = job.due_instant
                if cron is not None and instant > wall:
                    instant = min(instant, _cron_after(cron, job, wall) or instant)
                self._expect(job, instant, now)
                self.arm(job, now)
        self._keep_watch(now)

    def _keep_watch(self, now: int) -> None:
        if self._on_calendar and self._keeps_watch:
            self._watch.set(tick_after(now, _WATCH_NS))


def _cron_after(cron: Cron, job: JobRecord, wall: int) -> int | None:
    set_back = job.previous_instant - wall
    if 0 < set_back <= (_FIXED_REPLAY if cron.is_fixed else _WILDCARD_REPLAY):
        wall = job.previous_instant
    return cron.after(wall)
