"""Test programs that use taskreg without sleeps or sockets."""

from taskreg.testing.clock import VirtualClock

__all__ = ["VirtualClock"]
