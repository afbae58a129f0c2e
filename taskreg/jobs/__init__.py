"""Jobs: priorities, deadlines, dependencies and calendars on a bounded pool, in memory or in a store."""

from taskreg.jobs.context import JobContext, current_job
from taskreg.jobs.durable.handle import DurableJob
from taskreg.jobs.errors import (
    DeadlineExceeded,
    Fenced,
    InvalidSchedule,
    JobBlocked,
    JobCancelled,
    JobConflict,
    JobError,
    JobFailed,
    JobNotFound,
    SchedulerClosed,
    StoreCorrupt,
    StoreError,
    StoreTooNew,
    StoreUnavailable,
    WorkerCrashed,
)
from taskreg.jobs.job import Job
from taskreg.jobs.reports import Execution, JobEvent, JobSnapshot, SchedulerStats
from taskreg.jobs.scheduler import Scheduler
from taskreg.jobs.states import JobState, Urgency
from taskreg.jobs.stores import Store, StoredJob, open_store
from taskreg.jobs.stores.protocol import Failure

__all__ = [
    "DeadlineExceeded",
    "DurableJob",
    "Execution",
    "Failure",
    "Fenced",
    "InvalidSchedule",
    "Job",
    "JobBlocked",
    "JobCancelled",
    "JobConflict",
    "JobContext",
    "JobError",
    "JobEvent",
    "JobFailed",
    "JobNotFound",
    "JobSnapshot",
    "JobState",
    "Scheduler",
    "SchedulerClosed",
    "SchedulerStats",
    "Store",
    "StoreCorrupt",
    "StoreError",
    "StoreTooNew",
    "StoreUnavailable",
    "StoredJob",
    "Urgency",
    "WorkerCrashed",
    "current_job",
    "open_store",
]
