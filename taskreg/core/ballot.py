# Compiled by mypyc.
"""The votes cast in one quorum. The caller holds the reactor's lock."""

from __future__ import annotations

from typing import Any

from taskreg.quorum import explain
from taskreg.quorum.rules import Quorum


class Ballot:
    """A member's first answer is its vote. One that cannot be reached votes no."""

    def __init__(self, quorum: Quorum) -> None:
        self.quorum = quorum
        # Every answer, late ones too, in arrival order.
        self.answers: dict[object, object] = {}
        # Node -> why, for each that was given up on without an answer.
        self.given_up: dict[object, object] | None = None
        self.repeats = 0
        # The rest is the count, which stops at the verdict.
        self.agreed: list[object] = []
        self.refusers: list[object] | None = None
        self.unreachable: list[object] | None = None
        self.yes_sums = quorum._zeros.copy()
        # The quorum's own list, until the first no.
        self.possible_sums = quorum._totals

    def has_voted(self, node: object) -> bool:
        return node in self.answers or (self.given_up is not None and node in self.given_up)

    def turnout(self) -> int:
        return len(self.answers) + (0 if self.given_up is None else len(self.given_up))

    def give_up_on(self, node: object, reason: object) -> None:
        if self.given_up is None:
            self.given_up = {}
        self.given_up[node] = reason

    def count_yes(self, node: object) -> None:
        self.agreed.append(node)
        self.quorum._shift(self.yes_sums, node, 1)

    def count_no(self, node: object) -> None:
        if self.possible_sums is self.quorum._totals:
            self.possible_sums = self.possible_sums.copy()
        if node in self.answers:
            self.refusers = _with(self.refusers, node)
        else:
            self.unreachable = _with(self.unreachable, node)
        self.quorum._shift(self.possible_sums, node, -1)

    def is_won(self) -> bool:
        return self.quorum._holds(self.yes_sums, 0)

    def is_lost(self) -> bool:
        return not self.quorum._holds(self.possible_sums, 0)

    def is_lost_by_refusals(self) -> bool:
        sums = self.quorum._totals.copy()
        for node in self.refusers or []:
            self.quorum._shift(sums, node, -1)
        return not self.quorum._holds(sums, 0)

    def responses(self) -> list[Any]:
        return [self.answers[node] for node in self.agreed]

    def refused(self) -> dict[Any, Any]:
        return {node: self.answers[node] for node in self.refusers or []}

    def silent(self) -> list[Any]:
        heard = set(self.agreed + (self.refusers or []))
        return [node for node in self.quorum._members if node not in heard]

    def reasons(self) -> dict[object, object]:
        """Why each node that counted as unreachable did."""
        given_up = self.given_up or {}
        return {node: given_up[node] for node in self.unreachable or []}

    def clauses(self, unasked: list[object]) -> list[str]:
        clauses = explain.answers(self.agreed, self.refused())
        reasons = self.reasons()
        by_reason: dict[str, list[object]] = {}
        for node, reason in reasons.items():
            by_reason.setdefault(explain.aside(reason), []).append(node)
        for words, nodes in by_reason.items():
            clauses += explain.together(nodes, "unreachable" + words)
        skipped = set(unasked)
        quiet = [node for node in self.silent() if node not in reasons]
        clauses += explain.together([node for node in quiet if node not in skipped], "silent")
        return clauses + explain.together([node for node in quiet if node in skipped], "not asked")


def _with(nodes: list[object] | None, node: object) -> list[object]:
    if nodes is None:
        return [node]
    nodes.append(node)
    return nodes
