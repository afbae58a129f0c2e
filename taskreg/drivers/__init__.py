"""Drivers tell the core the time, and wake it at its next deadline."""

from taskreg.drivers.loop import AsyncioDriver
from taskreg.drivers.manual import ManualDriver
from taskreg.drivers.thread import ThreadDriver

__all__ = ["AsyncioDriver", "ManualDriver", "ThreadDriver"]
