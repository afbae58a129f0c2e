# Compiled by mypyc.
"""What a job calls: the user's function and arguments, kept together so that they are let go outside the lock."""

from __future__ import annotations

from functools import partial
from inspect import (
    CO_ASYNC_GENERATOR,
    CO_COROUTINE,
    CO_GENERATOR,
    isasyncgenfunction,
    iscoroutinefunction,
    isgeneratorfunction,
)
from types import FunctionType
from typing import Any, Final

from mypy_extensions import mypyc_attr

from taskreg.common.checks import require_callable
from taskreg.core.origin import Origin

_COROUTINE: Final = int(CO_COROUTINE)
_YIELDS: Final = int(CO_GENERATOR | CO_ASYNC_GENERATOR)
_FUNCTION: Final[Any] = FunctionType
NEVER_RUN: Final = "a job's generator would never be run: use a function that iterates over it"


@mypyc_attr(acyclic=True)
class Work:
    """`origin` has the caller's context variables. `loop` runs the function if it `is_async`, or what it returns.

    The collector need not look inside, since a job lets go of its work as it ends.
    """

    def __init__(self, function: Any, args: Any, kwargs: Any, origin: Origin, loop: Any, is_async: bool) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.origin = origin
        self.loop = loop
        self.is_async = is_async

    def prepare(self) -> None:
        """Make the arguments ready. It may run user code, so it is called where the job runs."""

    def call(self) -> object:
        self.prepare()
        if self.kwargs:
            return self.function(*self.args, **self.kwargs)
        return self.function(*self.args) if self.args else self.function()


def is_async(function: Any, what: str) -> bool:
    """Whether calling it gives a coroutine. A `TypeError`, which blames `what`, if calling it would run nothing."""
    if type(function) is _FUNCTION:
        flags: int = function.__code__.co_flags
        if flags & _YIELDS == 0:
            return flags & _COROUTINE != 0
    require_callable(function, what)
    forms = (function, type(function).__call__)
    if any(isgeneratorfunction(form) or isasyncgenfunction(form) for form in forms):
        raise TypeError(f"{name_of(function)} is a generator function, and {NEVER_RUN}")
    return any(iscoroutinefunction(form) for form in forms)


def name_of(function: Any) -> str:
    if type(function) is _FUNCTION:
        name: str = function.__name__
        return name
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
