# Compiled by mypyc.
"""From a call of `submit` to a job in the engine."""

from __future__ import annotations

from contextvars import copy_context
from functools import partial
from inspect import CO_COROUTINE, iscoroutine, iscoroutinefunction
from types import FunctionType
from typing import Any, Final

from taskreg.common.checks import require_callable
from taskreg.jobs.context import Work
from taskreg.jobs.engine import Engine
from taskreg.jobs.job import Job
from taskreg.jobs.options import JobOptions, keywords, one_or_many, positional, shortfall

_COROUTINE: Final = int(CO_COROUTINE)
_FUNCTION: Final[Any] = FunctionType
_copy_context: Final[Any] = copy_context


def is_async(function: Any) -> bool:
    if type(function) is _FUNCTION:
        flags: int = function.__code__.co_flags
        return flags & _COROUTINE != 0
    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)


def name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def make_job(engine: Engine, function: Any, args: object, kwargs: object, name: object, terms: JobOptions) -> Job[Any]:
    if type(function) is not _FUNCTION:
        if iscoroutine(function):
            function.close()
            raise TypeError(f"submit takes the function, {name_of(function)}, not the coroutine that it returns")
        require_callable(function, "function")
    if name is None:
        name = function.__name__ if type(function) is _FUNCTION else name_of(function)
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    if terms.needs is not None:
        problem = shortfall(terms.needs, engine.ready.limits)
        if problem is not None:
            raise ValueError(f"{name} could never run: {problem}")
    loop = engine.journal.loop
    if loop is None:
        loop = engine.reactor.caller_loop()
    on_loop = not terms.isolate and is_async(function)
    if on_loop and loop is None:
        raise TypeError(f"{name} is async and needs an event loop: enter the scheduler with `async with`")
    work = Work(function, positional(args), keywords(kwargs), _copy_context(), loop, on_loop)
    job: Job[Any] = Job(engine, work, name, terms)
    job._due_wall = terms.first_run(engine.reactor.wall_instant())
    job._is_traced = engine.journal.is_listening()
    return job


def parents_of(engine: Engine, after: object) -> list[Job[Any]]:
    parents: list[Job[Any]] = []
    for parent in one_or_many(after):
        if not isinstance(parent, Job):
            raise TypeError(f"after takes the jobs that submit returned, not a {type(parent).__name__}")
        if parent._engine is not engine:
            raise ValueError(f"{parent._label()} belongs to another scheduler or process")
        parents.append(parent)
    return parents
