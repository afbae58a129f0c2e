# Compiled by mypyc.
"""Argument checks that give the same error in the compiled and the pure build."""

import builtins
from operator import index
from typing import Any, Final

# Here and in the other hot modules: mypyc looks a global up on each use, unless it is Final.
_callable: Final[Any] = callable
# The builtin finds a missing attribute without raising; mypyc's own version does not.
attribute: Final[Any] = vars(builtins)["getattr"]


def require_callable(value: object, name: str) -> None:
    if _callable(value) is False:
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")


def whole_number(value: Any, name: str, least: int = 0) -> int:
    if type(value) is int:
        number = value
    elif hasattr(value, "__index__") and not isinstance(value, bool):
        number = index(value)
    else:
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def require_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    return value
