import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskreg import majority
from taskreg.jobs.placement import Candidate, Request, select

NODES = [
    Candidate("busy", load=3, capacity=4),
    Candidate("b-idle", capacity=4),
    Candidate("a-idle", capacity=4),
    Candidate("heavy", weight=100, capacity=4),
    Candidate("preferred", priority=1, load=0.99),
    Candidate("down", healthy=False),
]


@given(st.permutations(NODES))
def test_the_highest_score_wins_and_ties_go_by_name_in_any_order(nodes):
    decision = select(Request(), nodes)
    assert decision.winner == "preferred"
    assert decision.eligible == ("preferred", "heavy", "a-idle", "b-idle", "busy")
    assert majority(decision.eligible).is_won_by(decision.eligible[:3])


def test_every_reason_for_rejection_is_given():
    request = Request("backup", {"zone": "east", "disk": "ssd"}, cpu=4, memory=8, gpus=1, writable=True, leader=True)
    poor = Candidate("poor", "backups", {"zone": "west"}, cpu=2, writable=False, healthy=False, load=1, weight=0)
    decision = select(request, [poor])
    assert (decision.winner, decision.eligible, decision.verdicts["poor"].score) == (None, (), None)
    assert decision.verdicts["poor"].reasons == (
        "unhealthy",
        "lacks capability backup",
        "label zone is west, not east",
        "lacks label disk=ssd",
        "cpu 2 is less than 4",
        "memory 0 is less than 8",
        "gpus 0 is less than 1",
        "not writable",
        "not the leader",
        "full: load 1 of 1",
        "drained: weight 0",
    )
    exact = Candidate("exact", ["backup"], dict(request.labels), cpu=4, memory=8, gpus=1, leader=True)
    assert select(request, [poor, exact]).winner == "exact"


def test_a_decision_prints_as_a_table_of_plain_text():
    assert str(select(Request(), [Candidate("a"), Candidate("b\x1b[2J", healthy=False)])).splitlines() == [
        "NODE      SCORE  VERDICT",
        "a         0.500  winner",
        "b\\x1b[2J      -  unhealthy",
    ]


def test_what_cannot_be_ranked_is_refused():
    with pytest.raises(ValueError, match="load must be finite"):
        Candidate("a", load=float("nan"))
    with pytest.raises(ValueError, match="two candidates"):
        select(Request(), [Candidate("a"), Candidate("a")])
