"""The types of the keywords that `submit` and `schedule_durable` share, for users' type checkers."""

from collections.abc import Mapping
from datetime import datetime, tzinfo
from typing import TypedDict

from taskreg.common.durations import Duration
from taskreg.core.backoff import RetryPolicy


class RunKeywords(TypedDict, total=False):
    """When and how a job runs, in memory or in a store."""

    priority: int
    deadline: Duration | None
    timeout: Duration | None
    delay: Duration | None
    at: datetime | None
    every: Duration | None
    cron: str | None
    tz: str | tzinfo | None
    needs: Mapping[str, int] | None
    retry: RetryPolicy | None
    isolate: bool
