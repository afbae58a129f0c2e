# Compiled by mypyc.
"""The one routing table, from an ID's key to whatever waits on it. The caller holds the reactor's lock."""

from __future__ import annotations

from typing import Any, Final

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

    def __init__(self, key: object, first: Route, second: Route) -> None:
        self.key = key
        self.routes: dict[Route, None] = {first: None, second: None}


class Router:
    def __init__(self) -> None:
        self.table: dict[object, Route] = {}
        self._shared = 0
        self._peak = 0

    def add(self, keys: tuple[object, ...], route: Route) -> None:
        table: dict[object, Any] = self.table
        before = len(table)
        for key in keys:
            table.setdefault(key, route)
        size = len(table)
        if size - before != len(keys):
            self._share(keys, route)
        if size > self._peak:
            self._peak = size

    def _share(self, keys: tuple[object, ...], route: Route) -> None:
        """Some of `keys` were in the table already, or are listed twice."""
        table = self.table
        seen: set[object] = set()
        for key in keys:
            found = table[key]
            if isinstance(found, Shared):
                found.routes[route] = None
            elif found is not route or key in seen:
                # The table's key is replaced by one that the Shared keeps alive.
                del table[key]
                table[key] = Shared(key, found, route)
                self._shared += 1
            seen.add(key)

    def remove(self, keys: tuple[object, ...], route: Route) -> list[Shared] | None:
        """Returns what may hold the last reference to a user's ID, to be released outside the lock."""
        table = self.table
        emptied = None
        if self._shared:
            emptied = self._unshare(keys, route)
        else:
            for key in keys:
                del table[key]
        if self._peak > _SMALL_TABLE and len(table) * 64 < self._peak:
            # A dict never shrinks by deleting, so a burst would keep its table for good.
            self.table = dict(table)
            self._peak = len(table)
        return emptied

    def _unshare(self, keys: tuple[object, ...], route: Route) -> list[Shared] | None:
        table = self.table
        emptied: list[Shared] = []
        for key in keys:
            found = table.get(key)
            if found is route:
                del table[key]
            elif isinstance(found, Shared):
                found.routes.pop(route, None)
                if not found.routes:
                    del table[key]
                    self._shared -= 1
                    emptied.append(found)
        return emptied or None
