# Compiled by mypyc.
"""Quorums as pure rules: weighted groups of nodes, joined by `&` and `|`.

A rule is judged on one sum for each group. On the yes votes it says whether the quorum is won; on all the
votes that are not no, whether it can still be won.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from fractions import Fraction
from itertools import combinations
from math import comb, isfinite, lcm
from typing import Any, Final

from taskreg.common.checks import whole_number

MAX_DEPTH: Final = 32
MAX_GROUPS: Final = 1024
# Finding the fewest winners of overlapping groups is a set cover: exact while this many sets settle it.
_MOST_SETS_TRIED: Final = 5000


class Group:
    def __init__(self, weights: dict[object, int], needed: int, total: int) -> None:
        self.weights = weights
        self.needed = needed
        self.total = total


class Quorum:
    """Which sets of yes votes win. Immutable, so one can serve any number of tasks."""

    def __init__(self, groups: list[Group], members: dict[object, int], parts: list[Quorum], either: bool) -> None:
        self._groups = groups
        self._members = members
        self._parts = parts
        self._either = either
        self._depth: int = 1 + max([part._depth for part in parts]) if parts else 1
        # Each group's sum with no member's weight, and with every member's. Copy one to change it.
        self._zeros = [0] * len(groups)
        self._totals = [group.total for group in groups]
        self._fewest: list[object] | None = None

    @property
    def members(self) -> tuple[Any, ...]:
        """Every node that has a vote, in the order first listed."""
        return tuple(self._members)

    def is_won_by(self, nodes: Iterable[Hashable]) -> bool:
        """Whether yes votes from exactly these nodes would win."""
        return self._holds(self._sums(set(nodes)), 0)

    def __and__(self, other: Quorum) -> Quorum:
        return self._join(other, False)

    def __or__(self, other: Quorum) -> Quorum:
        return self._join(other, True)

    def __bool__(self) -> bool:
        raise TypeError("combine quorums with & and |, not with 'and' and 'or'")

    def __repr__(self) -> str:
        if self._parts:
            return "(" + (" | " if self._either else " & ").join([repr(part) for part in self._parts]) + ")"
        group = self._groups[0]
        if all(weight == 1 for weight in group.weights.values()):
            return f"at_least({group.needed}, {list(group.weights)!r})"
        return f"weighted({group.weights!r}, {group.needed})"

    def _join(self, other: object, either: bool) -> Quorum:
        if not isinstance(other, Quorum):
            raise TypeError(f"a quorum combines only with a quorum, not {type(other).__name__}")
        parts: list[Quorum] = []
        for side in (self, other):
            parts.extend(side._parts if side._parts and side._either == either else [side])
        joined = Quorum(self._groups + other._groups, {**self._members, **other._members}, parts, either)
        if joined._depth > MAX_DEPTH:
            raise ValueError(f"a quorum may nest & and | at most {MAX_DEPTH} deep")
        if len(joined._groups) > MAX_GROUPS:
            raise ValueError(f"a quorum may join at most {MAX_GROUPS} groups")
        return joined

    def _sums(self, nodes: Iterable[object]) -> list[int]:
        sums = self._zeros.copy()
        for node in nodes:
            self._shift(sums, node, 1)
        return sums

    def _shift(self, sums: list[int], node: object, sign: int) -> None:
        """Add a node's weight to the sums, or with `sign` -1 take it away."""
        position = 0
        for group in self._groups:
            sums[position] = sums[position] + sign * group.weights.get(node, 0)
            position += 1

    def _holds(self, sums: list[int], first: int) -> bool:
        if not self._parts:
            return sums[first] >= self._groups[0].needed
        for part in self._parts:
            if part._holds(sums, first) == self._either:
                return self._either
            first += len(part._groups)
        return not self._either

    def _score(self, nodes: list[object]) -> str:
        """For example `2 of 3`, or `2 of 2 and 1 of 2`."""
        if not self._parts:
            return f"{self._sums(nodes)[0]} of {self._groups[0].needed}"
        scores = [f"({part._score(nodes)})" if part._parts else part._score(nodes) for part in self._parts]
        return (" or " if self._either else " and ").join(scores)

    def _fewest_winners(self) -> list[object]:
        """The smallest winning set, with nodes listed earlier preferred."""
        if self._fewest is None:
            if self._parts and self._either:
                self._fewest = min([part._fewest_winners() for part in self._parts], key=len)
            else:
                self._fewest = self._search_below(self._pruned()) if self._parts else self._pruned()
        return self._fewest

    def _pruned(self) -> list[object]:
        """All members, less each that can be spared, the least useful first. Exact for one group."""
        usefulness: dict[object, float] = {}
        for group in self._groups:
            for node, weight in group.weights.items():
                usefulness[node] = usefulness.get(node, 0.0) + weight / max(1, group.needed)
        sums = self._totals.copy()
        spared: set[object] = set()
        most_useful_first = sorted(self._members, key=usefulness.__getitem__, reverse=True)
        for node in reversed(most_useful_first):
            self._shift(sums, node, -1)
            if self._holds(sums, 0):
                spared.add(node)
            else:
                self._shift(sums, node, 1)
        return [node for node in self._members if node not in spared]

    def _search_below(self, best: list[object]) -> list[object]:
        while best and comb(len(self._members), len(best) - 1) <= _MOST_SETS_TRIED:
            for nodes in combinations(self._members, len(best) - 1):
                if self._holds(self._sums(nodes), 0):
                    best = list(nodes)
                    break
            else:
                break
        return best


def _one_vote_each(nodes: Any) -> dict[object, int]:
    if isinstance(nodes, (str, bytes)):
        return {nodes: 1}
    weights: dict[object, int] = {}
    for node in nodes:
        weights[node] = 1
    return weights


def _group(weights: dict[object, int], needed: int, total: int) -> Quorum:
    if not weights:
        raise ValueError("a quorum needs at least one member")
    if None in weights or "" in weights:
        raise ValueError("a member needs a name: None and the empty string mean no sender")
    if needed > total:
        raise ValueError(f"this quorum can never be won: it needs {needed} and its members have {total}")
    return Quorum([Group(weights, needed, total)], weights, [], False)


def majority(nodes: Iterable[Hashable]) -> Quorum:
    """More than half of `nodes`."""
    weights = _one_vote_each(nodes)
    return _group(weights, len(weights) // 2 + 1, len(weights))


def all_of(nodes: Iterable[Hashable]) -> Quorum:
    """Every one of `nodes`."""
    weights = _one_vote_each(nodes)
    return _group(weights, len(weights), len(weights))


def at_least(count: Any, nodes: Iterable[Hashable]) -> Quorum:
    """Any `count` of `nodes`."""
    weights = _one_vote_each(nodes)
    return _group(weights, whole_number(count, "count"), len(weights))


def weighted(weights: Mapping[Any, float], threshold: Any) -> Quorum:
    """Any nodes whose weights add up to `threshold`."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map nodes to numbers, not be a {type(weights).__name__}")
    given: Any = weights
    shares = {node: _exact(weight, f"the weight of {node!r}") for node, weight in given.items()}
    needed = _exact(threshold, "threshold")
    # Whole numbers keep 0.1 + 0.7 equal to 0.8.
    scale = lcm(needed.denominator, *[share.denominator for share in shares.values()])
    scaled: dict[object, int] = {node: int(share * scale) for node, share in shares.items()}
    return _group(scaled, int(needed * scale), sum(scaled.values()))


def _exact(value: Any, name: str) -> Fraction:
    if not isinstance(value, float):
        return Fraction(whole_number(value, name))
    if not isfinite(value) or value < 0:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")
    return Fraction(str(value))
