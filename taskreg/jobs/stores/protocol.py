"""What a scheduler asks of a store. Instants and durations here are whole microseconds, by the store's clock."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple, Protocol

from taskreg.jobs.errors import Fenced
from taskreg.jobs.states import JobState, Urgency

KEEP_RECEIPTS = timedelta(days=7)
Order = Literal["registered", "next_run", "failed_at"]


class Definition(NamedTuple):
    """A job as it was declared. `arguments` and `options` are in the forms of `encoding`."""

    id: str
    handler: str
    arguments: bytes
    options: str
    after: tuple[str, ...] = ()
    replace: bool = False


class Claim(NamedTuple):
    """The right to run one attempt. No two claims in a store ever have the same epoch."""

    id: str
    epoch: int
    handler: str
    args: list[Any]
    kwargs: dict[str, Any]
    options: str
    attempt: int
    scheduled_for: int
    ready_at: int
    deadline_at: int
    is_suspect: bool


class Action(enum.Enum):
    CHECK = "check"
    RENEW = "renew"
    RELEASE = "release"
    SUCCEED = "succeed"
    FAIL = "fail"
    # The deadline has passed: there is no retry, and the lease lasts until it is released.
    EXPIRE = "expire"


class Report(NamedTuple):
    """What a holder says about a claim. `error_types` names the exception's classes, for the retry policy."""

    claim: Claim
    action: Action
    result: bytes | None = None
    error: str | None = None
    error_types: tuple[str, ...] = ()


class Room(NamedTuple):
    """What a process can take on: jobs for `handlers`, on `workers` free workers, within `free` of its `limits`.

    `is_shared` says that jobs in memory use the same workers, and asks for the reply's `contenders`.
    """

    handlers: Collection[str] = ()
    workers: int = 0
    free: Mapping[str, int] = {}
    limits: Mapping[str, int] = {}
    by_deadline: bool = True
    is_shared: bool = False
    takes_suspect: bool = True


class Holder(NamedTuple):
    owner: str
    lease: int
    clock_skew: int


class Change(NamedTuple):
    """What an exchange did to a job. `kind` is an event's; `epoch` is that of the report that caused it, or 0."""

    kind: str
    id: str
    handler: str
    attempts: int
    error: str | None
    epoch: int


class Contender(NamedTuple):
    """The best queued job among those with the same needs, which only a lack of room kept from being claimed."""

    deadline_at: int
    priority: int
    needs: tuple[tuple[str, int], ...]


@dataclass(slots=True)
class Reply:
    now: int
    claims: list[Claim] = field(default_factory=list)
    # By epoch: the claims that are no longer their holder's.
    fenced: dict[int, Fenced] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    # Due jobs that this process can never run, one for each cause.
    stranded: list[Change] = field(default_factory=list)
    contenders: list[Contender] = field(default_factory=list)
    next_wake: int | None = None


@dataclass(frozen=True, slots=True)
class Receipt:
    """How a job's last finished attempt ended. `result` is MessagePack, or None if the value could not be packed."""

    state: JobState
    scheduled_for: datetime
    finished_at: datetime
    epoch: int
    result: bytes | None


@dataclass(frozen=True, slots=True)
class StoredJob:
    """One durable job, as the store had it at `seen_at`. `arguments` and the receipt's result come only from `get`."""

    id: str
    handler: str
    state: JobState
    urgency: Urgency
    priority: int
    options: Mapping[str, Any]
    after: tuple[str, ...]
    waiting_for: tuple[str, ...]
    scheduled_for: datetime
    next_run: datetime | None
    deadline_at: datetime | None
    attempts: int
    crashes: int
    owner: str | None
    lease_until: datetime | None
    epoch: int
    receipt: Receipt | None
    last_error: str | None
    failed_at: datetime | None
    created_at: datetime
    seen_at: datetime
    arguments: bytes | None


class Store(Protocol):
    """Each call is one transaction, is safe from any thread, and raises only `StoreError` for the store's faults."""

    @property
    def name(self) -> str:
        """Where it is, with no password."""

    def open(self) -> None:
        """Connect and check the format now. Any other call does so when it has to."""

    def close(self) -> None:
        """Let go of connections. A later call opens them again."""

    def declare(self, definitions: Sequence[Definition]) -> None:
        """Store all of these, or none."""

    def exchange(self, holder: Holder, reports: Sequence[Report], room: Room) -> Reply:
        """Apply the reports, move on the jobs whose time has come, and claim what there is room for."""

    def watch(self, ring: Callable[[], None]) -> Callable[[], None]:
        """Call `ring`, which is quick, when there may be news. Returns what stops that."""

    def get(self, job_id: str) -> StoredJob: ...

    def jobs(
        self, states: Collection[JobState] = (), *, order: Order = "registered", limit: int | None = None
    ) -> list[StoredJob]:
        """The jobs in `states`, or in any. By `failed_at` gives those that ever failed, latest first."""

    def counts(self) -> dict[JobState, int]: ...

    def cancel(self, job_id: str) -> bool:
        """False if it had ended."""

    def retry(self, job_id: str) -> None:
        """Start a failed, blocked or cancelled job afresh, with the jobs that it blocked."""

    def remove(self, job_id: str) -> None: ...
