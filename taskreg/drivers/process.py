"""What a fork and the interpreter's exit do to the registries that are alive."""

from __future__ import annotations

import atexit
import os
import threading
import weakref

from taskreg.core.hub import Hub

_hubs: weakref.WeakSet[Hub] = weakref.WeakSet()
_hubs_lock = threading.Lock()
_held: list[Hub] = []
# A child must not finalize its parent's objects, which may stand for files or sockets that both can see.
_inherited: list[object] = []


def track(hub: Hub) -> None:
    with _hubs_lock:
        _hubs.add(hub)


def _before_fork() -> None:
    # No other thread may be halfway through a change that the child would copy.
    _hubs_lock.acquire()
    _held.extend(_hubs)
    for hub in _held:
        hub.lock.acquire()


def _after_fork() -> None:
    for hub in _held:
        hub.lock.release()
    _hubs_lock.release()
    _held.clear()


def _in_child() -> None:
    for hub in _held:
        # A random start keeps the child's IDs apart from its parent's and its siblings'.
        _inherited.append(hub.start_afresh(hub.last_id + (1 + int.from_bytes(os.urandom(3)) << 32)))
        hub.driver.forked()
    _after_fork()


@atexit.register
def _close_all() -> None:
    with _hubs_lock:
        hubs = list(_hubs)
    for hub in hubs:
        hub.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
