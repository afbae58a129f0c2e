"""What both stores promise, one exchange at a time, on a clock that the test moves."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from durable.owners import HOUR, LEASE, Owner, ids, report_of, seconds_due
from jobs.helpers import NOON, PATIENCE

from taskreg import RetryPolicy
from taskreg.jobs import Fenced, JobConflict, JobNotFound, JobState, Urgency
from taskreg.jobs.stores.protocol import Action, Cause, Presence

RECEIPT_ACTIONS = [Action.RENEW, Action.RELEASE, Action.SUCCEED, Action.FAIL]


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
    a.declare("parent")
    a.store.retry("child")
    assert ids(a.work()) == ["parent", "child"]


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
        b.declare("job", args=[1], replace=True)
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


def test_calls_at_the_same_time_each_get_their_own_answer(a):
    a.declare("taken", priority=1)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(a.declare, name) for name in ("first", "taken", "second", "first")]
    assert [type(call.exception()) for call in calls] == [type(None), JobConflict, type(None), type(None)]
    assert sorted(ids(a.store.jobs())) == ["first", "second", "taken"]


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


def test_epochs_still_rise_when_the_store_has_lost_its_latest_commits(site, a):
    """As a promoted standby or a restored backup has."""
    a.declare("first")
    [first] = a.work()
    is_sqlite = site.url.startswith("sqlite")
    site.sql("UPDATE taskreg_meta SET epoch = 0" if is_sqlite else "ALTER SEQUENCE taskreg_epochs RESTART")
    site.advance(1)
    a.declare("second")
    assert first.epoch < a.claim()[0].epoch < 2**53


def test_the_cause_of_a_failure_is_stored_and_not_read_from_its_text(a):
    job = a.declare("job", deadline=10)
    a.report(a.claim()[0], Action.FAIL, error="DeadlineExceeded: \0 \ud800 theirs", traceback="Traceback: here")
    stored = job.stored()
    assert (stored.cause, stored.urgency, stored.traceback) == (Cause.RAISED, Urgency.NORMAL, "Traceback: here")
    assert stored.last_error == r"DeadlineExceeded: \x00 \ud800 theirs"


def test_a_deadline_between_attempts_names_them_and_the_last_error(site, a):
    job = a.declare("job", deadline=10, retry=RetryPolicy(None, initial=6, multiplier=1, jitter=0))
    for seconds in (6, 4):
        assert ids(a.work(Action.FAIL)) == ["job"]
        site.advance(seconds)
    assert a.claim() == [] and job.stored().cause is Cause.DEADLINE
    assert job.stored().last_error.endswith("after 2 attempts; the last error was OSError: disk full")


def test_an_attempt_that_timed_out_is_not_retried_while_it_still_runs(site, a):
    a.declare("job", timeout=1, retry=RetryPolicy(initial=0))
    [claim] = a.claim()
    a.report(claim, Action.FAIL, is_running=True)
    site.advance(LEASE)
    assert a.claim() == []
    a.report(claim, Action.RELEASE)
    assert a.claim()[0].attempt == 2


def test_a_schedule_that_kills_its_process_loses_one_run_which_is_listed(site, a):
    job = a.declare("job", args=[7], every=HOUR, delay=0, on_failure="undo")
    for _ in range(5):
        assert ids(a.claim()) == ["job"]
        site.advance(LEASE + 1)
    [undo] = a.work()
    [failed] = a.store.jobs([JobState.FAILED], handler="work")
    assert (failed.id, failed.cause) == ("job@2030-06-03T12:00:00Z", Cause.CRASHED)
    assert (undo.handler, undo.args, undo.briefing.failure.job_id) == ("undo", [7], failed.id)
    assert job.stored().next_run == NOON + timedelta(hours=1)
    a.store.retry(failed.id)
    assert [(claim.args, *seconds_due([claim])) for claim in a.work()] == [([7], 0)]


def test_a_run_that_a_scheduler_was_there_for_is_not_skipped_however_late(site, a, b):
    with a.jobs.batch():
        for number in range(2500):
            a.declare(str(number), delay=10, misfire="skip")
    a.declare("missed", delay=1, misfire="skip")
    site.advance(20)
    a.ask(0, presence=Presence(4, 15 * 10**6))
    site.advance(5)
    # A newcomer goes by the other's presence.
    assert len(b.work(workers=1000)) == 2500 and a.store.get("missed").state is JobState.CANCELLED


def test_a_schedule_after_a_schedule_needs_a_success_before_each_run(site, a):
    a.declare("extract", every=60)
    load = a.declare("load", every=60, after="extract")
    for action, runs in [(Action.SUCCEED, 2), (Action.SUCCEED, 2), (Action.FAIL, 1), (Action.FAIL, 1)]:
        site.advance(60)
        assert ids(a.work(action)) == ["extract", "load"][:runs]
    assert (load.state, load.stored().waiting_for) == (JobState.WAITING, ("extract",))
    site.advance(60)
    assert ids(a.work()) == ["extract", "load"]
    a.store.cancel("extract")
    assert load.state is JobState.BLOCKED


def test_a_success_during_a_dependants_run_counts_for_its_next(site, a):
    a.declare("extract", every=60)
    a.declare("load", every=90, after="extract")
    site.advance(110)
    a.report(a.claim()[0], Action.SUCCEED)
    [load] = a.claim()
    site.advance(10)
    assert ids(a.work()) == ["extract"] and a.report(load, Action.SUCCEED) is None
    a.store.pause("extract")
    site.advance(60)
    assert ids(a.work()) == ["load"]


def test_one_job_with_a_lock_runs_at_a_time_and_others_pass_it(site, a, b):
    for name, lock in {"first": "x", "second": "x", "other": "y", "free": None}.items():
        a.declare(name, lock=lock)
    [first] = a.claim()
    assert ids(b.work(workers=9)) == ["other", "free"]
    a.store.cancel("first")
    with pytest.raises(JobConflict, match="holds a lock"):
        a.store.remove("first")
    assert b.claim() == []
    a.report(first, Action.RELEASE)
    assert ids(b.claim()) == ["second"]


def test_a_shared_resource_is_counted_across_owners_and_freed_by_a_crash(site, a, b):
    for name in "12345":
        a.declare(name, needs={"api": 1})
    shared = {"shared": {"api": 2}}
    [one], [_] = a.claim(1, **shared), b.claim(9, **shared)
    assert a.claim(9, **shared) == []
    assert ids(a.exchange([report_of(one, Action.SUCCEED)], 9, **shared).claims) == ["3"]
    site.advance(LEASE + 1)
    assert ids(a.claim(9, **shared)) == ["2", "3"]


def test_a_job_too_large_for_one_process_is_left_for_another(a, b):
    for name, amount in {"large": 8, "small": 1}.items():
        a.declare(name, needs={"cpu": amount})
    assert ids(a.claim(2, free={"cpu": 2}, limits={"cpu": 2})) == ["small"]
    assert b.claim(2, free={"cpu": 7}, limits={"cpu": 8}) == []
    assert ids(b.claim(2, free={"cpu": 8}, limits={"cpu": 8})) == ["large"]


@pytest.mark.parametrize("schedule", [{"every": HOUR}, {"cron": "0 * * * *"}])
def test_running_a_schedule_now_keeps_its_next_time(site, a, schedule):
    job = a.declare("job", **schedule)
    site.advance(60)
    a.store.run_now("job")
    with pytest.raises(JobConflict, match="is queued"):
        a.store.run_now("job")
    assert seconds_due(a.work()) == [60] and job.stored().next_run == NOON + timedelta(hours=1)


@pytest.mark.parametrize(("misfire", "runs"), [("once", [180]), ("skip", []), ("all", [60, 120, 180])])
def test_a_paused_job_starts_nothing_and_resumes_by_its_misfire(site, a, misfire, runs):
    job = a.declare("job", every=60, delay=0, misfire=misfire)
    [claim] = a.claim()
    assert a.store.pause("job") and not a.store.pause("job")
    assert a.report(claim, Action.SUCCEED) is None
    site.advance(210)
    a.declare("job", every=60, delay=0, misfire=misfire, priority=1, replace=True)
    assert a.claim() == [] and job.stored().is_paused and a.store.backlog().due == 0
    assert a.store.resume("job") and not a.store.resume("job")
    assert seconds_due(a.work(presence=Presence(1, HOUR * 10**6))) == runs


def test_the_backlog_counts_what_is_due_with_or_without_a_scheduler(site, a):
    assert a.store.backlog() == (0, 0)
    a.declare("later", delay=HOUR)
    a.declare("soon", delay=10)
    site.advance(15)
    a.declare("now")
    site.advance(1)
    assert a.store.backlog() == (2, 6)
    a.ask(0)
    assert a.store.backlog() == (2, 6)


def test_idle_schedulers_are_listed_until_they_leave_or_fall_silent(site, a, b):
    for owner in (a, b):
        owner.ask(presence=Presence(4, 0, True))
    assert [(each.owner, each.workers) for each in a.store.schedulers()] == [("a", 4), ("b", 4)]
    a.ask(presence=Presence(0, 0, True))
    assert [each.owner for each in a.store.schedulers()] == ["b"]
    site.advance(16)
    assert a.store.schedulers() == []


def test_an_exchange_passes_over_what_an_open_transaction_has_locked(postgres):
    psycopg = pytest.importorskip("psycopg")
    a = Owner(postgres, "a")
    for name, parent in {"held": None, "parent": None, "child": "parent", "sibling": "parent"}.items():
        a.declare(name, after=parent)
    held, parent = a.claim(2)
    with psycopg.connect(postgres.url) as theirs:
        assert a.jobs.cancel("held", connection=theirs) and a.jobs.cancel("child", connection=theirs)
        a.declare("unseen", after="parent", connection=theirs)
        reply = a.exchange([report_of(claim, Action.SUCCEED) for claim in (held, parent)], 9)
        assert (reply.deferred, ids(reply.claims)) == ({(held.id, held.epoch)}, ["sibling"])
        theirs.rollback()
    assert a.report(held, Action.SUCCEED) is None and ids(a.claim(9)) == ["child"]


def test_a_parent_that_ends_while_its_dependant_is_uncommitted_is_not_missed(postgres):
    psycopg = pytest.importorskip("psycopg")
    a = Owner(postgres, "a")
    a.declare("parent")
    with psycopg.connect(postgres.url) as theirs:
        a.declare("child", after="parent", connection=theirs)
        assert ids(a.work()) == ["parent"]
    assert ids(a.work()) == ["child"]
