"""A type variable with a default, which `typing` has only from Python 3.13. mypyc cannot compile this choice."""

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import typing_extensions

    Outcome = typing_extensions.TypeVar("Outcome", default=list[Any])
else:
    Outcome = TypeVar("Outcome")
