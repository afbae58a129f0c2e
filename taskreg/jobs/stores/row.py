# Compiled by mypyc.
"""One stored job, and every change of state that concerns it alone. There is no I/O here.

`wake_at` is when the store must next look at the row: its time, its deadline, its holder's takeover or its pruning.
A lease can outlast its claim, when the job is cancelled or passes its deadline while it runs. The job is then not
queued again until the holder lets go or the lease ends, so that it never overlaps itself.
"""

from __future__ import annotations

from typing import Any, Final

from taskreg.jobs.calendars import LAST_INSTANT, SECOND
from taskreg.jobs.options import UNSET
from taskreg.jobs.stores.encoding import Options, read_options, write_lane
from taskreg.jobs.stores.schema import NEVER

# A job that was running at this many crashes fails. From the second on it is a suspect, and a process runs one
# suspect at a time, so that a job which merely ran beside the culprit is not blamed for more.
MAX_CRASHES: Final = 5
SUSPECT_CRASHES: Final = 2
# With misfire="skip", a run that no scheduler saw for this long is missed.
MISFIRE_GRACE: Final = SECOND

SCHEDULED: Final = "scheduled"
WAITING: Final = "waiting"
QUEUED: Final = "queued"
RUNNING: Final = "running"
SUCCEEDED: Final = "succeeded"
FAILED: Final = "failed"
BLOCKED: Final = "blocked"
CANCELLED: Final = "cancelled"
ENDED: Final = frozenset([SUCCEEDED, FAILED, BLOCKED, CANCELLED])

# The order in which a row is read and written.
FIXED: Final = "seq, id, handler, options, priority"
CHANGING: Final = (
    "lane, state, scheduled_for, next_run, deadline_at, wake_at, unmet, attempts, crashes, epoch, owner, claimed_at, "
    "lease_until, takeover_at, receipt_state, receipt_for, receipt_at, receipt_epoch, failed_at, last_error"
)
COLUMNS: Final = f"{FIXED}, {CHANGING}"
WIDTH: Final = COLUMNS.count(",") + 1
_BLANK: Final[Any] = ("", SCHEDULED, 0, 0, NEVER, None, 0, 0, 0, 0) + (None,) * 10


class Row:
    def __init__(self, values: Any) -> None:
        self.seq: int = values[0]
        self.id: str = values[1]
        self.handler: str = values[2]
        self.options_text: str = values[3]
        self.priority: int = values[4]
        self.lane: str = values[5]
        self.state: str = values[6]
        self.scheduled_for: int = values[7]
        self.next_run: int = values[8]
        self.deadline_at: int = values[9]
        self.wake_at: int | None = values[10]
        self.unmet: int = values[11]
        self.attempts: int = values[12]
        self.crashes: int = values[13]
        self.epoch: int = values[14]
        self.owner: str | None = values[15]
        self.claimed_at: int | None = values[16]
        self.lease_until: int | None = values[17]
        self.takeover_at: int | None = values[18]
        self.receipt_state: str | None = values[19]
        self.receipt_for: int | None = values[20]
        self.receipt_at: int | None = values[21]
        self.receipt_epoch: int | None = values[22]
        self.failed_at: int | None = values[23]
        self.last_error: str | None = values[24]
        # What was selected beyond COLUMNS.
        self.extra: Any = values[WIDTH:]
        self.options: Options = read_options(self.options_text)
        self.stored_epoch = self.epoch
        self.has_new_result = False
        self.result: bytes | None = None

    def changing(self) -> list[object]:
        return [
            self.lane, self.state, self.scheduled_for, self.next_run, self.deadline_at, self.wake_at, self.unmet,
            self.attempts, self.crashes, self.epoch, self.owner, self.claimed_at, self.lease_until, self.takeover_at,
            self.receipt_state, self.receipt_for, self.receipt_at, self.receipt_epoch, self.failed_at, self.last_error,
        ]  # fmt: skip

    def start(self, now: int) -> None:
        """Plan the first run of a definition."""
        terms = self.options.terms
        self.priority = terms.priority
        self.plan(terms.first_run(now))
        if terms.at is None:
            self.place(now)

    def plan(self, instant: int) -> None:
        deadline = self.options.terms.deadline
        self.scheduled_for = self.next_run = instant
        self.deadline_at = NEVER if deadline == UNSET else instant + deadline // 1000
        self.attempts = self.crashes = 0
        self.lane = write_lane(self.handler, self.options_text, False)
        self.state = SCHEDULED
        self.wake_at = self._ready_at()

    def place(self, now: int) -> None:
        """Take it as far as the time and its dependencies allow."""
        ready_at = self._ready_at()
        if ready_at > now:
            self.state = SCHEDULED
            self.wake_at = min(ready_at, self.deadline_at)
        else:
            self.drop_lease()
            self.state = WAITING if self.unmet else QUEUED
            self.wake_at = None if self.deadline_at == NEVER else self.deadline_at

    def claim(self, epoch: int, owner: str, now: int) -> None:
        self.state = RUNNING
        self.epoch = epoch
        self.owner = owner
        self.claimed_at = now
        self.attempts += 1

    def renew(self, until: int, clock_skew: int) -> None:
        self.lease_until = until
        self.takeover_at = until + clock_skew
        if self.state == RUNNING:
            self.wake_at = self.takeover_at

    def release(self, now: int) -> None:
        """The holder has let go. If there was no outcome, the attempt does not count."""
        self.drop_lease()
        if self.state == RUNNING:
            self.attempts -= 1
            self.place(now)
        elif self.state == SCHEDULED:
            self.wake_at = min(self.next_run, self.deadline_at)

    def drop_lease(self) -> None:
        self.lease_until = self.takeover_at = None
        if self.state not in ENDED:
            self.owner = None

    def note_crash(self, now: int) -> bool:
        """Its lease has run out. False if that has happened too often."""
        self.crashes += 1
        self.note_error(f"its holder {self.owner} stopped without a receipt ({self.crashes} of {MAX_CRASHES})", now)
        self.lease_until = self.takeover_at = None
        self.lane = write_lane(self.handler, self.options_text, self.crashes >= SUSPECT_CRASHES)
        return self.crashes < MAX_CRASHES

    def note_error(self, error: str | None, now: int) -> None:
        self.last_error = error
        self.failed_at = now

    def write_receipt(self, state: str, result: bytes | None, epoch: int, now: int) -> None:
        self.receipt_state = state
        self.receipt_for = self.scheduled_for
        self.receipt_at = now
        self.receipt_epoch = epoch
        self.result = result
        self.has_new_result = True

    def plan_retry(self, error_types: Any, now: int) -> bool:
        policy = self.options.terms.retry
        failures = self.attempts - self.crashes
        if policy is None or not policy.permits(failures) or not self.options.retries(error_types):
            return False
        self.next_run = now + int(min(policy.delay(failures) * SECOND, LAST_INSTANT - now))
        self.place(now)
        return True

    def plan_next(self, now: int) -> bool:
        """Move a recurring job past the run that is over; False if it has no next."""
        misfire = self.options.misfire
        merged_until = self.scheduled_for
        if misfire != "all":
            began = self.claimed_at if misfire == "once" and self.attempts else None
            merged_until = max(merged_until, now if began is None else began)
        instant = self._occurrence_after(merged_until)
        if instant is None:
            return False
        self.plan(instant)
        if self.takeover_at is None:
            self.owner = None
        return True

    def catch_up(self, now: int) -> bool:
        """Apply `misfire` to a run that has come due. False if it is to be skipped."""
        terms = self.options.terms
        if self.options.misfire == "skip":
            following = self._occurrence_after(self.scheduled_for)
            return now - self.scheduled_for <= MISFIRE_GRACE and (following is None or following > now)
        if terms.recurs and self.options.misfire == "once":
            if terms.cron is not None:
                self.plan(terms.cron.latest(self.scheduled_for, now))
            else:
                self.plan(now - (now - self.scheduled_for) % (terms.every // 1000))
        return True

    def end(self, state: str, prune_at: int) -> None:
        """A failure stays for somebody to look at, and so does a cancelled schedule, or a restart would revive it."""
        self.state = state
        is_pruned = state == SUCCEEDED or (state == CANCELLED and not self.options.terms.recurs)
        self.wake_at = prune_at if is_pruned else None

    def _ready_at(self) -> int:
        return self.next_run if self.takeover_at is None else max(self.next_run, self.takeover_at)

    def _occurrence_after(self, instant: int) -> int | None:
        terms = self.options.terms
        if terms.cron is not None:
            return terms.cron.after(instant)
        if terms.every == UNSET:
            return None
        every = terms.every // 1000
        following = instant + every - (instant - self.scheduled_for) % every
        return following if following <= LAST_INSTANT else None


def new_row(job_id: str, handler: str, options: str) -> Row:
    return Row((0, job_id, handler, options, 0) + _BLANK)  # noqa: RUF005
