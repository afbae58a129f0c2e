"""A transaction-aware task registry: know when enough peers have answered, or that they will not."""

from taskreg.core import reactor as _reactor
from taskreg.core.backoff import RetryBudget, RetryPolicy
from taskreg.core.task import Task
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
from taskreg.waits.quorum import QuorumTask
from taskreg.waits.snapshot import TaskSnapshot
from taskreg.waits.tally import Tally
from taskreg.waits.timer import Timer
from taskreg.waits.watermark import Watermark
from taskreg.wire import FrameReader, Kind, Message, Status

__version__ = "0.2.0"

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
    "TaskSnapshot",
    "TaskTimeout",
    "TaskregError",
    "ThreadDriver",
    "Timer",
    "Watermark",
    "all_of",
    "at_least",
    "majority",
    "weighted",
]
