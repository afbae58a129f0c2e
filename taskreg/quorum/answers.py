# Compiled by mypyc.
"""Whether an answer is a yes, when the caller does not say.

Peers answer with whatever their client library returns. A failure that was counted as an ack would be a false
success, so each usual way of saying no is known here.
"""

from collections.abc import Mapping
from types import BuiltinMethodType, MethodType
from typing import Any, Final

from taskreg.common.checks import attribute

_Mapping: Final[Any] = Mapping
_METHODS: Final[Any] = (MethodType, BuiltinMethodType)


def is_bare(message: object) -> bool:
    """Whether its type can neither name a sender nor give a verdict."""
    kind = type(message)
    return kind is bytes or kind is str or kind is int or message is None


def is_flatc(message: object) -> bool:
    """Whether it is a `Message` of flatc's bindings, which are known by their shape so that they need no import."""
    accessor = attribute(message, "TransactionId", None)
    return accessor is not None and isinstance(accessor, _METHODS)


def is_ok(message: Any) -> bool:
    """False for an exception, a mapping whose "ok" is false, and an object whose `ok` or `is_success` is false."""
    if type(message) is dict:
        return bool(message.get("ok", True))
    if is_bare(message):
        return True
    if isinstance(message, BaseException) or (isinstance(message, _Mapping) and not message.get("ok", True)):
        return False
    return _says_yes(attribute(message, "ok", True)) and _says_yes(attribute(message, "is_success", True))


def _says_yes(flag: Any) -> bool:
    if flag is True:
        return True
    # A method is true as an object, whatever it would answer.
    return flag() is not False if isinstance(flag, _METHODS) else bool(flag)
