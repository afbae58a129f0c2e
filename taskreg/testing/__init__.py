"""Test without sleeping: a virtual clock, and a whole cluster on it."""

from importlib import import_module
from typing import TYPE_CHECKING

from taskreg.testing.clock import VirtualClock

__all__ = ["SimNetwork", "VirtualClock", "virtual"]

if TYPE_CHECKING:
    from taskreg.testing.jobs import virtual
    from taskreg.testing.network import SimNetwork
else:
    # A test of the registry alone need not import the cluster or the scheduler.
    _MODULES = {"SimNetwork": "network", "virtual": "jobs"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
