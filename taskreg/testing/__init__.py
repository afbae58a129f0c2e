"""Test programs that use taskreg without sleeps or sockets."""

from taskreg.testing.clock import VirtualClock
from taskreg.testing.network import SimNetwork

__all__ = ["SimNetwork", "VirtualClock"]
