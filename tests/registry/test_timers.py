import random
from datetime import timedelta

import pytest

from taskreg import TaskRegistry

DAY = 24 * 3600


def test_each_timer_fires_at_its_own_instant_and_ties_keep_their_order(tasks, clock):
    chance = random.Random(1)
    delays = [chance.randrange(1, 300_000) for _ in range(2000)]
    fired = []
    for index, microseconds in enumerate(delays):
        tasks.schedule_delayed(
            microseconds / 1e6, lambda index: fired.append((round(clock.time() * 1000), index)), index
        )
    clock.advance(1)
    assert fired == sorted((-(-microseconds // 1000), index) for index, microseconds in enumerate(delays))


@pytest.mark.parametrize("delay", [0.07, 30 * DAY, 100 * 365.25 * DAY, timedelta(days=30), 10**12])
def test_never_early(tasks, clock, delay):
    timer = tasks.schedule_delayed(delay, int)
    seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
    clock.advance(seconds - (1 if seconds > 1 else 0.0005))
    assert not timer.done()
    clock.advance(1 if seconds > 1 else 0.0005)
    assert timer.done() and not timer.cancelled()


def test_a_negative_delay_is_due_now(tasks, clock):
    fired = []
    clock.advance(0.0004)
    tasks.schedule_delayed(-5, lambda *args: fired.append(args), 1, 2)
    tasks.schedule_delayed(0, fired.append, (3,))
    assert fired == []
    clock.advance(0)
    assert fired == [(1, 2), (3,)]


@pytest.mark.parametrize(("delay", "error"), [(float("nan"), ValueError), (float("inf"), ValueError), ("1", TypeError)])
def test_a_bad_delay_is_refused_and_changes_nothing(tasks, clock, delay, error):
    timer = tasks.schedule_delayed(1, int)
    for call in (lambda: tasks.schedule_delayed(delay, int), lambda: timer.reschedule(delay)):
        with pytest.raises(error):
            call()
    assert (tasks.stats().pending, clock.poll()) == (1, 1)


def test_a_timer_cancelled_within_its_own_millisecond_does_not_run(tasks, clock):
    seen = []
    tasks.schedule_delayed(1, lambda: seen.append(second.cancel()))
    second = tasks.schedule_delayed(1, seen.append, "ran")
    clock.advance(1)
    assert seen == [True] and second.cancelled() and not second.cancel()


def test_reschedule_works_in_any_state(tasks, clock):
    fired = []
    timer = tasks.schedule_delayed(1, lambda: fired.append(clock.time()))
    first_id = timer.id
    assert timer.reschedule(2)
    clock.advance(3)
    assert not timer.reschedule(1)
    assert timer.cancel()
    assert not timer.reschedule(2) and not timer.cancelled() and not timer.done()
    clock.advance(3)
    assert (fired, timer.id, tasks.stats().pending) == ([2, 5], first_id, 0)


def test_a_watchdog_is_cancelled_on_leaving_its_block(tasks, clock):
    barks = []
    for work in (0.5, 2):
        with tasks.schedule_delayed(1, barks.append, work):
            clock.advance(work)
    clock.advance(5)
    assert barks == [2]


def test_beats_do_not_drift(tasks, clock):
    beats = []
    timer = tasks.schedule_every(0.0015, lambda: beats.append(clock.time()))
    clock.advance(15)
    assert (len(beats), beats[-1], timer.done()) == (10_000, 15, False)


def test_missed_beats_merge_into_one_and_keep_their_phase(tasks, clock):
    beats = []

    def beat():
        beats.append(clock.time())
        if len(beats) == 1:
            clock.advance(4.5)

    tasks.schedule_every(1, beat)
    clock.advance(7)
    assert beats == [1, 5.5, 6, 7]


def test_a_repeating_timer_survives_errors_and_can_cancel_itself(tasks, clock, errors):
    def beat():
        if clock.time() == 3:
            timer.cancel()
        raise ValueError

    timer = tasks.schedule_every(1, beat)
    clock.advance(10)
    assert len(errors) == 3 and tasks.join(0)
    errors.clear()


def test_an_interval_must_be_positive(tasks):
    with pytest.raises(ValueError, match="interval"):
        tasks.schedule_every(0, print)


def test_a_coroutine_callback_with_no_loop_is_a_type_error(tasks, clock, errors):
    async def later():
        raise AssertionError

    tasks.schedule_delayed(1, later)
    clock.advance(1)
    assert "no event loop" in str(errors.pop())


def test_a_callback_may_return_a_task_with_no_loop(tasks, clock):
    tasks.schedule_delayed(1, tasks.schedule_once, "x", 1)
    clock.advance(1)
    assert tasks.process_response("x", None)


def test_registries_that_share_a_clock_fire_in_one_order(tasks, clock):
    fired = []
    other = TaskRegistry(driver=clock)
    for delay, registry in enumerate([tasks, other, tasks, other], 1):
        registry.schedule_delayed(delay, fired.append, delay)
    clock.run()
    assert (fired, clock.time()) == ([1, 2, 3, 4], 4)


def test_time_does_not_go_back(clock):
    with pytest.raises(ValueError, match="back"):
        clock.advance(-1)
