"""What both stores promise, one exchange at a time, on a clock that the test moves."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from jobs.helpers import NOON, PATIENCE, until

from taskreg import RetryPolicy
from taskreg.jobs import Fenced, JobConflict, JobNotFound, JobState, Scheduler, Urgency
from taskreg.jobs.calendars import to_datetime
from taskreg.jobs.stores.protocol import Action, Capacity, Holder, Report

HOUR = 3600
LEASE = 30
RECEIPT_ACTIONS = [Action.RENEW, Action.RELEASE, Action.SUCCEED, Action.FAIL]


class Owner:
    """A holder with a lease of 30 s and a skew of 1 s, whose every step is the test's."""

    def __init__(self, site, name, **keywords):
        self.store = site.store(**keywords)
        self.jobs = Scheduler(store=self.store)
        self._holder = Holder(name, LEASE * 10**6, 10**6)

    def declare(self, job_id, handler="work", **keywords):
        return self.jobs.schedule_durable(job_id, handler, **keywords)

    def ask(self, workers=1, **room):
        return self.store.exchange(self._holder, [], Capacity(["work"], workers, **room))

    def claim(self, workers=1, **room):
        return self.ask(workers, **room).claims

    def report(self, claim, action):
        error = ("OSError: disk full", ("builtins:OSError", "builtins:Exception")) if action is Action.FAIL else ()
        report = Report(claim, action, b"\x2a" if action is Action.SUCCEED else None, *error)
        return self.store.exchange(self._holder, [report], Capacity()).fenced.get(claim.epoch)

    def work(self, action=Action.SUCCEED, **room):
        """Claim and finish until nothing is due. Returns the claims."""
        done = []
        while claims := self.claim(**room):
            assert self.report(claims[0], action) is None
            done += claims
        return done


@pytest.fixture
def a(site):
    site.freeze(NOON)
    return Owner(site, "a")


@pytest.fixture
def b(site, a):
    return Owner(site, "b")


def ids(claims):
    return [claim.id for claim in claims]


def seconds_due(claims):
    return [(to_datetime(claim.scheduled_for) - NOON).total_seconds() for claim in claims]


def test_a_six_hour_delay_is_not_claimed_until_due_and_runs_once(site, a, b):
    job = a.declare("late", args=(1, "two"), kwargs={"three": [3]}, delay=6 * HOUR)
    site.advance(6 * HOUR - 0.5)
    assert a.claim() == [] and job.stored().owner is None
    site.advance(0.5)
    assert a.claim(0) == [] and job.state is JobState.QUEUED
    [claim] = b.claim(4)
    assert (claim.args, claim.kwargs, claim.attempt) == ([1, "two"], {"three": [3]}, 1)
    assert a.claim() == [] and (job.state, job.stored().owner) == (JobState.RUNNING, "b")
    assert b.report(claim, Action.SUCCEED) is None
    site.advance(HOUR)
    assert a.claim() == [] and job.result(0) == 42
    assert job.stored().receipt.scheduled_for == NOON + timedelta(hours=6)


def test_a_takeover_waits_for_the_renewed_lease_and_the_skew(site, a, b):
    a.declare("job")
    [first] = a.claim()
    site.advance(15)
    assert a.report(first, Action.RENEW) is None
    site.advance(LEASE + 0.5)
    assert b.claim() == []
    site.advance(0.5)
    [second] = b.claim()
    assert second.epoch > first.epoch and (second.scheduled_for, second.attempt) == (first.scheduled_for, 2)


@pytest.mark.parametrize("action", RECEIPT_ACTIONS)
def test_an_old_epoch_is_refused_even_from_the_same_owner(site, a, action):
    job = a.declare("job")
    [old] = a.claim()
    site.advance(LEASE + 1)
    [new] = a.claim()
    before = job.stored()
    assert isinstance(a.report(old, action), Fenced)
    assert job.stored() == before and a.report(new, Action.SUCCEED) is None


def test_the_epoch_goes_on_when_an_id_is_removed_and_used_again(a):
    a.declare("job")
    [old] = a.claim()
    a.store.remove("job")
    a.declare("job")
    assert isinstance(a.report(old, Action.SUCCEED), Fenced)
    assert a.claim()[0].epoch > old.epoch


def test_a_receipt_that_is_sent_again_changes_nothing(a):
    job = a.declare("job", every=60, delay=0)
    [claim] = a.claim()
    a.report(claim, Action.SUCCEED)
    before = job.stored()
    assert a.report(claim, Action.SUCCEED) is None and job.stored() == before


def test_a_released_claim_is_free_at_once_and_used_no_attempt(a, b):
    a.declare("job")
    a.report(a.claim()[0], Action.RELEASE)
    assert b.claim()[0].attempt == 1


def test_a_job_that_keeps_killing_its_process_fails_and_takes_no_bystander_along(site, a):
    killer, bystander = (a.declare(name, retry=RetryPolicy(attempts=1)) for name in ("killer", "bystander"))
    lives = []
    while claims := a.claim(2):
        lives.append(ids(claims))
        if "killer" not in lives[-1]:
            a.report(claims[0], Action.SUCCEED)
        site.advance(LEASE + 1)
    assert lives == [["killer", "bystander"]] * 2 + [["killer"]] * 3 + [["bystander"]]
    assert (killer.state, bystander.state) == (JobState.FAILED, JobState.SUCCEEDED)
    assert "stopped without a receipt (5 of 5)" in killer.stored().last_error


def test_retries_follow_the_stored_policy(site, a):
    job = a.declare("job", retry=RetryPolicy(attempts=2, initial=6 * HOUR, maximum=6 * HOUR, jitter=0, on=OSError))
    a.declare("other", retry=RetryPolicy(on=KeyError))
    assert ids(a.work(Action.FAIL)) == ["job", "other"]
    assert job.stored().next_run == NOON + timedelta(hours=6)
    site.advance(6 * HOUR)
    [second] = a.work(Action.FAIL)
    assert (second.id, second.attempt, seconds_due([second])) == ("job", 2, [0])
    assert (job.state, job.stored().last_error) == (JobState.FAILED, "OSError: disk full")


@pytest.mark.parametrize("schedule", [{"every": 60}, {"cron": "* * * * *"}])
@pytest.mark.parametrize(("misfire", "runs"), [("once", [180]), (" Skip", []), ("all", [60, 120, 180])])
def test_misfire(site, a, schedule, misfire, runs):
    a.declare("job", misfire=misfire, **schedule)
    site.advance(210)
    assert seconds_due(a.work() + a.work()) == runs
    site.advance(30)
    assert seconds_due(a.work(Action.FAIL)) == [240]
    assert a.store.get("job").next_run == NOON + timedelta(minutes=5)


@pytest.mark.parametrize(("by_deadline", "expected"), [(True, "dcbea"), (False, "cbeda")])
def test_both_orders(a, by_deadline, expected):
    terms = {"a": {}, "b": {"priority": 5}, "c": {"priority": 5, "deadline": 9}, "d": {"deadline": 8}}
    for name, keywords in (terms | {"e": {"priority": 5, "needs": {"db": 1}}}).items():
        a.declare(name, **keywords)
    assert "".join(ids(a.claim(5, by_deadline=by_deadline, free={"db": 1}, limits={"db": 1}))) == expected


def test_only_what_fits_is_claimed_and_a_large_request_keeps_its_turn(a):
    for name, amount in {"large": 2, "small": 1, "none": 0}.items():
        a.declare(name, needs={"db": amount})
    assert ids(a.claim(3, free={"db": 1}, limits={"db": 2})) == ["none"]
    assert ids(a.claim(3, free={"db": 2}, limits={"db": 2})) == ["large"]


def test_a_job_that_passes_its_deadline_in_the_queue_never_starts(site, a):
    job = a.declare("job", deadline=10)
    site.advance(9)
    assert job.urgency is Urgency.CRITICAL
    site.advance(1)
    assert a.claim() == [] and (job.state, job.urgency) == (JobState.FAILED, Urgency.EXCEEDED)


def test_a_failure_blocks_a_chain_and_a_retry_revives_it(a):
    with a.jobs.batch():
        last = a.declare("3", after=["2", "1"])
        a.declare("2", after=a.declare("1"))
    assert last.stored().waiting_for == ("1", "2")
    assert ids(a.work(Action.FAIL)) == ["1"]
    assert last.stored().last_error == "it depends on job '1', which failed: OSError: disk full"
    assert a.declare("4", after=last).state is JobState.BLOCKED
    with pytest.raises(JobConflict, match="depends on job '1'"):
        a.store.retry("3")
    a.store.retry("1")
    assert ids(a.work()) == ["1", "2", "3", "4"]


def test_removing_a_job_blocks_those_that_wait_for_it(a):
    child = a.declare("child", after=a.declare("parent"))
    a.store.remove("parent")
    assert child.state is JobState.BLOCKED and "was removed" in child.stored().last_error
    with pytest.raises(JobNotFound):
        a.store.get("parent")


def test_a_batch_is_all_or_nothing(a):
    a.declare("taken")
    faults = {"not in the store": {"after": "nobody"}, "one another": {"after": "second"}}
    for words, keywords in faults.items():
        with pytest.raises(ValueError, match=words), a.jobs.batch():
            a.declare("first", **keywords)
            a.declare("second", after="first")
    with pytest.raises(JobConflict), a.jobs.batch():
        a.declare("first")
        a.declare("taken", priority=1)
    assert ids(a.store.jobs()) == ["taken"]


def test_the_same_definition_changes_nothing_and_another_needs_replace(site, a, b):
    job = a.declare("job", args=[{"x": 1, "y": 2}], delay=60)
    site.advance(10)
    before = job.stored()
    b.declare("job", args=({"y": 2, "x": 1},), delay=timedelta(minutes=1), replace=True)
    with pytest.raises(JobConflict, match="other delay, arguments; replace=True"):
        b.declare("job", delay=5)
    assert job.stored() == before
    b.declare("job", delay=5, replace=True)
    assert job.stored().next_run == NOON + timedelta(seconds=15)


@pytest.mark.parametrize("edit", ["replace", "cancel and retry"])
def test_a_job_that_is_edited_while_it_runs_does_not_overlap_itself(a, b, edit):
    job = a.declare("job")
    [claim] = a.claim()
    if edit == "replace":
        b.declare("job", priority=1, replace=True)
    else:
        assert job.cancel() and not job.cancel()
        b.store.retry("job")
    assert b.claim() == []
    assert isinstance(a.report(claim, Action.SUCCEED), Fenced)
    assert ids(b.claim()) == ["job"]


def test_a_row_that_cannot_run_stays_and_holds_nothing_up(site, a):
    a.declare("foreign", "other", priority=9)
    a.declare("greedy", needs={"gpu": 1}, priority=9)
    for name in ("garbled", "strange", "fine"):
        a.declare(name, args=[name])
    site.sql("UPDATE taskreg_jobs SET arguments = 'junk' WHERE id = 'garbled'")
    site.sql("UPDATE taskreg_jobs SET options = '{\"colour\": 1}' WHERE id = 'strange'")
    reply = a.ask(3)
    assert ids(reply.claims) == ["fine"]
    assert {change.id: change.kind for change in reply.stranded + reply.changes} == {
        "foreign": "unknown_handler",
        "greedy": "unmet_needs",
        "garbled": "failed",
        "strange": "failed",
    }
    assert len(a.store.jobs()) == 5


def test_receipts_are_pruned_and_failures_stay(site):
    site.freeze(NOON)
    owner = Owner(site, "a", keep_receipts=HOUR)
    owner.declare("failed")
    owner.work(Action.FAIL)
    owner.declare("done")
    owner.work()
    owner.declare("stopped", every=60).cancel()
    site.advance(HOUR - 1)
    owner.ask()
    assert ids(owner.store.jobs()) == ["failed", "done", "stopped"]
    site.advance(1)
    owner.ask()
    assert ids(owner.store.jobs()) == ["failed", "stopped"]


def test_text_stays_text(a):
    names = ["'; DROP TABLE taskreg_jobs; --", "{now} ? $1 %s", 'a","b', "NULL", "Ω\n\\", "ω\n\\"]
    with a.jobs.batch():
        for name, parent in zip(names, [None, *names], strict=False):
            a.declare(name, args=[name], after=parent)
    assert [(claim.id, claim.args) for claim in a.work()] == [(name, [name]) for name in names]


def test_calls_that_share_a_commit_each_get_their_own_answer(a):
    a.declare("taken", priority=1)
    line = a.store._line
    with ThreadPoolExecutor(4) as pool:
        with line.lock:
            calls = [pool.submit(a.declare, name) for name in ("first", "taken", "second", "first")]
            until(lambda: len(line.riders) == 4)
        assert [type(call.exception()) for call in calls] == [type(None), JobConflict, type(None), type(None)]
    assert sorted(ids(a.store.jobs())) == ["first", "second", "taken"] and not line.riders


def test_racing_owners_make_one_store_one_row_and_one_claim_each(site):
    owners, line = [Owner(site, name) for name in "abcd"], threading.Barrier(4)

    def race(owner):
        line.wait(PATIENCE)
        for number in range(30):
            owner.declare(f"job {number}", deadline=HOUR if number % 2 else None)
        return owner.work()

    with ThreadPoolExecutor(4) as pool:
        claims = [claim for each in pool.map(race, owners) for claim in each]
    assert len(claims) == len(set(ids(claims))) == len({claim.epoch for claim in claims}) == 30
