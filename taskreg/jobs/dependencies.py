# Compiled by mypyc.
"""Which job waits for which. A link lasts until either end is over. The caller holds the lock."""

from __future__ import annotations

from typing import Any

from taskreg.jobs.errors import JobBlocked
from taskreg.jobs.job import BLOCKED, CANCELLED, Job


def link(parent: Job[Any], child: Job[Any]) -> None:
    if parent._dependants is None:
        parent._dependants = {}
    if child._parents is None:
        child._parents = {}
    parent._dependants[child._number] = child
    child._parents[parent._number] = parent


def leave_parents(child: Job[Any]) -> None:
    parents = child._parents
    if parents is not None:
        child._parents = None
        for parent in parents.values():
            if parent._dependants is not None:
                del parent._dependants[child._number]


def leave_dependants(parent: Job[Any]) -> list[Job[Any]]:
    """Unlink the jobs that wait for `parent`, and return them."""
    dependants = parent._dependants
    if dependants is None:
        return []
    parent._dependants = None
    for child in dependants.values():
        if child._parents is not None:
            del child._parents[parent._number]
            if not child._parents:
                child._parents = None
    return list(dependants.values())


def blockage(parent: Job[Any]) -> BaseException:
    """The error for a job that depends on `parent`. However long the chain, it names the job at its start."""
    failure = parent._failure
    if parent._state is BLOCKED and failure is not None:
        error = JobBlocked(*failure.args)
        error.__cause__ = failure.__cause__
    else:
        how = "was cancelled" if parent._state is CANCELLED else f"failed: {parent._last_error}"
        error = JobBlocked(f"it depends on {parent._label()}, which {how}")
        error.__cause__ = failure
    return error
