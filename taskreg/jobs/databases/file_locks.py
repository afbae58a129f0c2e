"""Locks on a SQLite file that survive the rest of the program.

SQLite tells other processes that it is using a file with POSIX locks, and a process loses all of those when it closes
any descriptor of the file, as `shutil.copy` does. The next process to close the database then believes that it is the
last, and deletes the log that this one still commits to. So we hold the same locks again in Linux's other kind, which
belongs to one descriptor. Windows has only that kind, so it needs none of this.
"""

from __future__ import annotations

import os
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path

with suppress(ImportError):
    import fcntl

IS_SUPPORTED = sys.platform == "linux"
# Each is a first byte and a length. SQLite's file format fixes the first two.
DATABASE_IN_USE = (0x40000002, 510)
LOG_INDEX_IN_USE = (128, 1)
# Ours alone. It keeps taskreg's writers apart even if one of them loses SQLite's write lock in mid-transaction.
WRITING = (0x40000200, 1)
_WHOLE_FILE = (0, 0)

# Descriptors that hold no lock, but which cannot be closed yet: that would drop the locks of the application's own
# connections. They are used again for the same file.
_spare: list[int] = []
# Reentrant, because the garbage collector may close a connection at any point.
_spare_lock = threading.RLock()


def _set(descriptor: int, kind: str, span: tuple[int, int]) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", getattr(fcntl, kind), os.SEEK_SET, *span, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


class FileLock:
    """Byte ranges of one file, locked through a descriptor of their own."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        with _spare_lock:
            same = [each for each in _spare if os.path.samestat(os.fstat(each), status)]
            self._descriptor = _spare.pop(_spare.index(same[0])) if same else os.open(path, os.O_RDWR)

    def try_share(self, span: tuple[int, int]) -> bool:
        return _set(self._descriptor, "F_RDLCK", span)

    def try_take(self, span: tuple[int, int]) -> bool:
        return _set(self._descriptor, "F_WRLCK", span)

    def release(self, span: tuple[int, int] = _WHOLE_FILE) -> None:
        _set(self._descriptor, "F_UNLCK", span)

    def close(self) -> None:
        """Call it after `release`."""
        with _spare_lock:
            _spare.append(self._descriptor)
            # The whole file can be locked only if nobody has a lock to lose.
            for descriptor in tuple(_spare):
                if descriptor in _spare and _set(descriptor, "F_WRLCK", _WHOLE_FILE):
                    _spare.remove(descriptor)
                    _set(descriptor, "F_UNLCK", _WHOLE_FILE)
                    os.close(descriptor)


def forget_in_child() -> None:
    """A child would share these descriptors' locks with its parent. It has no POSIX locks yet, so it can close them."""
    global _spare_lock
    _spare_lock = threading.RLock()
    while _spare:
        os.close(_spare.pop())
