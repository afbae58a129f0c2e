# Compiled by mypyc.
"""How a registry's tasks ended, and which responses it ignored. The caller holds the reactor's lock."""

from typing import Final, final

from mypy_extensions import u8

# How a task ends, numbered as `ErrorCode` is. Plain numbers are compared in machine code.
SUCCESS: Final = 0
TIMED_OUT: Final = 1
REFUSED: Final = 2
UNREACHABLE: Final = 3
CANCELLED: Final = 4
SHUTDOWN: Final = 5
FAILED: Final = 6


@final
class Counts:
    def __init__(self) -> None:
        self.completed = 0
        self.timed_out = 0
        self.cancelled = 0
        self.failed = 0
        self.unmatched = 0
        self.duplicates = 0
        self.malformed = 0
        self.callback_errors = 0

    def note_ending(self, code: u8) -> None:
        if code == SUCCESS:
            self.completed += 1
        elif code == TIMED_OUT:
            self.timed_out += 1
        elif code == CANCELLED or code == SHUTDOWN:
            self.cancelled += 1
        else:
            self.failed += 1

    def note_unmatched(self) -> None:
        self.unmatched += 1

    def note_duplicate(self) -> None:
        self.duplicates += 1

    def note_malformed(self) -> None:
        self.malformed += 1

    def note_callback_error(self) -> None:
        self.callback_errors += 1
