"""A transaction-aware task registry: know when enough peers have answered, or that they will not."""

from taskreg.core import reactor as _reactor
from taskreg.core.backoff import RetryBudget, RetryPolicy
from taskreg.core.delayed import Timer
from taskreg.core.tally import Tally
from taskreg.core.task import Task
from taskreg.core.voting import QuorumTask
from taskreg.drivers import AsyncioDriver, ManualDriver, ThreadDriver
from taskreg.errors import (
    CapacityExceeded,
    ErrorCode,
    ProtocolError,
    RegistryClosed,
    TaskError,
    TaskregError,
    TaskTimeout,
)
from taskreg.quorum.rules import Quorum, all_of, at_least, majority, weighted
from taskreg.registry import Stats, TaskRegistry
from taskreg.wire import FrameReader, Kind, Message, Status

COMPILED: bool = not _reactor.__file__.endswith(".py")
"""Whether the hot modules were compiled at install time."""

__all__ = [
    "COMPILED",
    "AsyncioDriver",
    "CapacityExceeded",
    "ErrorCode",
    "FrameReader",
    "Kind",
    "ManualDriver",
    "Message",
    "ProtocolError",
    "Quorum",
    "QuorumTask",
    "RegistryClosed",
    "RetryBudget",
    "RetryPolicy",
    "Stats",
    "Status",
    "Tally",
    "Task",
    "TaskError",
    "TaskRegistry",
    "TaskTimeout",
    "TaskregError",
    "ThreadDriver",
    "Timer",
    "all_of",
    "at_least",
    "majority",
    "weighted",
]
