from datetime import UTC, datetime, timedelta, timezone

import pytest
from jobs.helpers import NOON, Gate, advance, fail, nothing, rest

from taskreg.jobs import InvalidSchedule, JobState, current_job
from taskreg.jobs.calendars import parse_cron, to_instant

DECADE = timedelta(days=3653)


def runs_of(jobs, **schedule):
    runs = []
    jobs.submit(lambda: runs.append(current_job().scheduled_for), **schedule)
    return runs


def upcoming(jobs, clock, start, count, **schedule):
    """The instants of the next runs, found by setting the wall clock to just before each."""
    clock.set_wall(start)
    runs = runs_of(jobs, **schedule)
    for _ in range(count):
        [waiting] = jobs.snapshot()
        clock.set_wall(waiting.next_run - timedelta(seconds=1))
        advance(clock, jobs, 1)
    return [run.strftime("%d %H:%M") for run in runs]


@pytest.mark.parametrize("when", [{"delay": 60}, {"delay": timedelta(minutes=1)}, {"at": NOON + timedelta(minutes=1)}])
def test_a_job_is_never_early(jobs, clock, when):
    job = jobs.submit(nothing, **when)
    clock.advance(59.999)
    assert job.state is JobState.SCHEDULED
    clock.advance(0.001)
    assert job.result(30) is None


def test_a_time_in_the_past_is_now(jobs):
    assert jobs.submit(lambda: current_job().scheduled_for, at=NOON - DECADE).result(30) == NOON - DECADE
    assert jobs.submit(int, delay=-1).result(30) == 0


def test_an_interval_does_not_drift_and_goes_on_after_a_failure(jobs, clock):
    times = []
    job = jobs.submit(lambda: (times.append(clock.time()), fail()), every=10, delay=1)
    advance(clock, jobs, 35)
    assert times == [1, 11, 21, 31] and job.state is JobState.SCHEDULED
    job.cancel()
    advance(clock, jobs, 20)
    assert len(times) == 4


def test_a_recurring_job_never_overlaps_itself_and_missed_runs_merge(scheduler, clock):
    jobs, gate = scheduler(4), Gate()
    jobs.submit(gate, every=10)
    clock.advance(10)
    gate.reached()
    clock.advance(45)
    assert jobs.stats().started == 1
    gate.open()
    rest(jobs)
    assert (jobs.stats().started, gate.run.scheduled_for) == (2, NOON + timedelta(seconds=50))


def test_ten_years_forward_leaves_intervals_alone_and_merges_cron_runs(jobs, clock):
    beats, hours = runs_of(jobs, every=60), runs_of(jobs, cron="@hourly")
    once = runs_of(jobs, at=NOON + timedelta(days=1))
    patient = jobs.submit(nothing, delay=120, deadline=5)
    clock.set_wall(NOON + DECADE + timedelta(minutes=10))
    advance(clock, jobs, 59)
    assert (beats, hours, len(once), patient.state) == ([], [NOON + DECADE], 1, JobState.SCHEDULED)
    advance(clock, jobs, 61)
    assert (len(beats), len(hours), patient.state) == (2, 1, JobState.SUCCEEDED)


def test_ten_years_back_leaves_intervals_alone_and_cron_follows(jobs, clock):
    beats, minutes = runs_of(jobs, every=60), runs_of(jobs, cron="* * * * *")
    once = runs_of(jobs, at=NOON + timedelta(seconds=30))
    clock.set_wall(NOON - DECADE)
    advance(clock, jobs, 60)
    assert (len(beats), minutes, once) == (1, [NOON - DECADE + timedelta(minutes=1)], [])


def test_a_clock_set_back_a_little_repeats_no_run(jobs, clock):
    runs = runs_of(jobs, cron="1 12 * * *")
    advance(clock, jobs, 70)
    clock.set_wall(NOON)
    advance(clock, jobs, 70)
    assert runs == [NOON + timedelta(minutes=1)]


@pytest.mark.parametrize(
    "line", ["0 0 * * 0", "0 0 * * 7", "0 0 * * sun", " 0  0\t* * SUN\n", "0 0 0 * * Sun", "@weekly", " @WEEKLY "]
)
def test_sunday_however_it_is_typed(jobs, line):
    jobs.submit(nothing, cron=line)
    assert jobs.snapshot()[0].next_run == datetime(2030, 6, 9, tzinfo=UTC)


@pytest.mark.parametrize("zone", ["Europe/Oslo", " europe/oslo ", timezone(timedelta(hours=2))])
def test_six_fields_begin_with_seconds_in_the_given_zone(jobs, zone):
    jobs.submit(nothing, cron="30 0, 5 15 * * *", tz=zone)
    assert jobs.snapshot()[0].next_run == NOON + timedelta(hours=1, seconds=30)


@pytest.mark.parametrize(
    ("line", "start", "expected"),
    [
        ("30 2 * * *", datetime(2030, 3, 30), ["30 01:30", "31 01:00", "01 00:30"]),
        ("30 2 * * *", datetime(2030, 10, 26), ["26 00:30", "27 00:30", "28 01:30"]),
        ("30 2 * * *", datetime(2030, 10, 27, 1, 10), ["28 01:30"]),
        ("*/30 * * * *", datetime(2030, 3, 31, 0, 10), ["31 00:30", "31 01:00", "31 01:30"]),
        ("*/30 * * * *", datetime(2030, 10, 27, 0, 10), ["27 00:30", "27 01:00", "27 01:30", "27 02:00"]),
        ("*/30 * * * *", datetime(2030, 10, 27, 1, 10), ["27 01:30", "27 02:00"]),
    ],
    ids=["skipped", "repeated", "started in the repeat", "spring", "autumn", "autumn, in the repeat"],
)
def test_cron_across_daylight_saving_in_utc(jobs, clock, line, start, expected):
    assert upcoming(jobs, clock, start.replace(tzinfo=UTC), len(expected), cron=line, tz="Europe/Oslo") == expected


@pytest.mark.parametrize("schedule", [{"cron": "@yearly"}, {"every": timedelta(days=400), "delay": 1}])
def test_a_job_whose_next_time_cannot_be_represented_ends(jobs, clock, schedule):
    clock.set_wall(datetime(9998, 12, 31, 23, 59, 59, tzinfo=UTC))
    job = jobs.submit(int, **schedule)
    advance(clock, jobs, 2)
    assert job.result(30) == 0


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        ({"at": datetime(2030, 1, 1)}, "naive"),
        ({"at": datetime.max.replace(tzinfo=timezone(timedelta(hours=-5)))}, "cannot be represented"),
        ({"delay": 1e18}, "cannot be represented"),
        ({"every": timedelta.max}, "cannot be represented"),
        ({"delay": float("nan")}, "finite"),
        ({"every": 0}, "every"),
        ({"cron": "0 0 30 2 *"}, "day-of-month"),
        ({"cron": "61 * * * *"}, "minute"),
        ({"cron": "* * *"}, "fields"),
        ({"cron": "@reboot"}, "@daily"),
        ({"cron": "@daily", "tz": "Mars/Olympus"}, "time zone"),
        ({"cron": "@daily", "every": 5}, "combined"),
        ({"delay": 1, "at": NOON}, "not both"),
        ({"every": 1, "tz": "UTC"}, "goes with cron"),
    ],
)
def test_an_impossible_schedule_names_its_cause(jobs, schedule, words):
    with pytest.raises(InvalidSchedule, match=words):
        jobs.submit(nothing, **schedule)
    assert jobs.snapshot() == []


@pytest.mark.parametrize(
    ("line", "same"),
    [
        ("0 8 ? * MON", "0 8 * * 1"),
        ("0 0 8 15 * ?", "0 8 15 * *"),
        ("0 8 * * mon-sun", "0 8 * * *"),
        ("0 8 * * Fri-Mon,wed", "0 8 * * 5,6,0,1,3"),
        ("0 8 * * 7-2", "0 8 * * 0,1,2"),
        ("0 22-2/2 * * *", "0 22,0,2 * * *"),
        ("0 0 30-2 nov-feb *", "0 0 30,31,1,2 11,12,1,2 *"),
    ],
)
def test_a_question_mark_is_a_star_and_a_range_may_wrap_round(line, same):
    ours, theirs, instant = parse_cron(line, None), parse_cron(same, None), to_instant(NOON)
    for _ in range(40):
        assert ours.after(instant) == (instant := theirs.after(instant))


@pytest.mark.parametrize("line", ["0 25-2 * * *", "0 8 * * 9-1", "0 8 * * fri-xyz", "0 8 5-0 * *", "0 22-2/0 * * *"])
def test_a_range_with_an_impossible_end_is_refused(line):
    with pytest.raises(InvalidSchedule, match="not valid"):
        parse_cron(line, None)


def test_a_pytz_zone_is_the_zone_of_that_name(jobs):
    pytz = pytest.importorskip("pytz")
    for zone in (pytz.timezone("Europe/Amsterdam"), pytz.FixedOffset(120), pytz.utc):
        jobs.submit(int, cron="0 8 * * 1", tz=zone)
    assert [f"{job.next_run:%a %H:%M}" for job in jobs.snapshot()] == ["Mon 06:00", "Mon 06:00", "Mon 08:00"]
