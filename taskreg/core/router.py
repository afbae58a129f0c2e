# Compiled by mypyc.
"""The one routing table, from an ID's key to whatever waits on it. The caller holds the hub's lock."""

from __future__ import annotations

from typing import Final

from taskreg.core.timers import Entry

# What a route did with a response, as flags. None of them: it was not meant for this route.
TAKEN: Final = 1
REPEAT: Final = 2
NAMELESS: Final = 4
MUST_RUN: Final = 8

_SMALL_TABLE: Final = 1024


class Route(Entry):
    """Waits for responses, and on the timer heap for their deadline."""

    def _offer(self, key: object, message: object, sender: object, ok: bool) -> int:
        """Take or leave one response, and say which in flags. The lock is held."""
        raise NotImplementedError


class Shared(Route):
    """Stands in the table for several routes that track one ID."""

    def __init__(self, key: object, first: Route) -> None:
        self.key = key
        self.routes: dict[Route, None] = {first: None}


class Router:
    def __init__(self) -> None:
        self.table: dict[object, Route] = {}
        self._peak = 0

    def add(self, keys: tuple[object, ...], route: Route) -> None:
        table = self.table
        for key in keys:
            found = table.setdefault(key, route)
            if found is not route:
                if not isinstance(found, Shared):
                    # The table's key is replaced by one that the Shared keeps alive.
                    del table[key]
                    found = table[key] = Shared(key, found)
                found.routes[route] = None
        if len(table) > self._peak:
            self._peak = len(table)

    def remove(self, keys: tuple[object, ...], route: Route) -> list[Shared] | None:
        """Returns what may hold the last reference to a user's ID, to be released outside the lock."""
        emptied: list[Shared] | None = None
        table = self.table
        for key in keys:
            found = table.pop(key, route)
            if found is not route:
                assert isinstance(found, Shared)
                found.routes.pop(route, None)
                if found.routes:
                    table[found.key] = found
                else:
                    emptied = emptied or []
                    emptied.append(found)
        if self._peak > _SMALL_TABLE and len(table) * 64 < self._peak:
            # A dict never shrinks by deleting, so a burst would keep its table for good.
            self.table = dict(table)
            self._peak = len(table)
        return emptied
