"""What keeps a job's exit or cancellation from reaching the loop, or whoever asks for its result."""

from __future__ import annotations

from typing import Any

from taskreg.jobs.context import CURRENT, JobContext, Work
from taskreg.jobs.errors import JobFailed, describe


def as_failure(error: BaseException) -> Exception:
    if isinstance(error, Exception):
        return error
    failure = JobFailed(f"the job raised {describe(error)}")
    failure.__cause__ = error
    return failure


async def guarded(run: JobContext, work: Work, begun: Any) -> object:
    """Run an `async def` job, or the coroutine that a plain job has returned."""
    if run.is_cancelled():
        return None
    CURRENT.set(run)
    try:
        return await (work.function(*work.args, **(work.kwargs or {})) if begun is None else begun)
    except SystemExit as error:
        raise as_failure(error) from error
