import asyncio

import pytest
from jobs.helpers import Gate, advance, fail, nothing, rest, until

from taskreg import RetryPolicy
from taskreg.jobs import DeadlineExceeded, JobState, Scheduler, Urgency, current_job


def test_urgency_rises_from_when_it_is_due_and_a_queued_job_never_starts(jobs, clock, events):
    gate, ran = Gate.blocking(jobs), []
    job = jobs.submit(ran.append, args=(1,), delay=100, deadline=10)
    seen = []
    for step in (104.999, 0.001, 3.999, 0.001, 0.999, 0.001):
        clock.advance(step)
        seen.append(job.urgency.name)
    assert seen == ["NORMAL", "SOON", "SOON", "CRITICAL", "CRITICAL", "EXCEEDED"]
    gate.open()
    assert jobs.shutdown()
    with pytest.raises(DeadlineExceeded, match="deadline of 10 s"):
        job.result()
    assert (job.state, ran) == (JobState.FAILED, [])
    assert [event.urgency for event in events if event.kind == "urgency"] == list(Urgency)[1:]


def test_a_thread_is_told_and_keeps_its_worker_and_resources_until_it_returns(scheduler, clock):
    jobs = scheduler(2, resources={"db": 1})
    gate = Gate.blocking(jobs, deadline=1, needs={"db": 1})
    rival = jobs.submit(int, needs={"db": 1})
    clock.advance(1)
    assert gate.job.state is JobState.FAILED and gate.run.is_cancelled()
    assert rival.state is JobState.QUEUED and jobs.stats().running_task_count == 1
    gate.open()
    assert rival.result() == 0 and gate.job.state is JobState.FAILED


def test_a_coroutine_is_cancelled(tasks, clock):
    async def main():
        began, cleaned = asyncio.Event(), asyncio.Event()

        async def work():
            try:
                began.set()
                await asyncio.Event().wait()
            finally:
                cleaned.set()

        async with Scheduler(1, registry=tasks) as jobs:
            job = jobs.submit(work, deadline=1)
            await began.wait()
            clock.advance(1)
            with pytest.raises(DeadlineExceeded):
                await job
            assert await jobs.submit(cleaned.is_set)

    asyncio.run(main())


def test_a_deadline_covers_retries_and_keeps_the_last_failure(jobs, clock):
    job = jobs.submit(fail, deadline=5, retry=RetryPolicy(attempts=None, initial=2, jitter=0))
    rest(jobs)
    advance(clock, jobs, 5)
    with pytest.raises(DeadlineExceeded, match="after 2 attempts; the last error was OSError: disk full") as caught:
        job.result(0)
    assert isinstance(caught.value.__cause__, OSError) and jobs.stats().started == 2


def test_a_deadline_covers_the_wait_for_a_dependency(jobs, clock):
    job = jobs.submit(nothing, after=jobs.submit(nothing, delay=60), deadline=5)
    clock.advance(5)
    assert job.state is JobState.FAILED


def test_each_run_of_a_recurring_job_has_its_own_deadline(scheduler, clock):
    jobs, gate = scheduler(2), Gate()
    job = jobs.submit(gate, every=10, deadline=2)
    clock.advance(10)
    gate.reached()
    clock.advance(11)
    assert jobs.stats().started == 1
    gate.open()
    rest(jobs)
    assert [run.state for run in jobs.history()] == [JobState.FAILED, JobState.SUCCEEDED]
    assert (job.state, job.urgency) == (JobState.SCHEDULED, Urgency.NORMAL)


def test_a_timeout_counts_from_the_start_of_the_attempt_and_fails_it_at_once(jobs, clock):
    first, gate = Gate.blocking(jobs), Gate()
    job = jobs.submit(gate, timeout=2)
    clock.advance(60)
    first.open()
    gate.reached()
    clock.advance(1.999)
    assert not gate.run.is_cancelled()
    clock.advance(0.001)
    with pytest.raises(TimeoutError, match=r"attempt 1 of job 2 \(Gate\) took over 2 s") as caught:
        job.result(0)
    assert not isinstance(caught.value, DeadlineExceeded)
    assert gate.run.is_cancelled() and jobs.stats().running_task_count == 1
    gate.open()


def test_an_attempt_that_timed_out_is_retried_but_never_beside_its_own_thread(scheduler, clock):
    jobs, gate = scheduler(2), Gate()

    def work():
        if current_job().attempt == 1:
            gate()
        return current_job().attempt

    job = jobs.submit(work, timeout=2, retry=RetryPolicy(initial=1, jitter=0, on=TimeoutError))
    gate.reached()
    clock.advance(60)
    assert (job.state, jobs.stats().started, jobs.stats().retried) == (JobState.WAITING, 1, 1)
    gate.open()
    assert job.result() == 2


def test_a_schedule_goes_on_after_a_timeout(jobs, clock):
    jobs.submit(lambda: until(current_job().is_cancelled), every=10, timeout=1)
    for _ in range(3):
        clock.advance(10 - clock.time() % 10)
        clock.advance(1)
        rest(jobs)
    assert [run.error.partition(":")[0] for run in jobs.history()] == ["TimeoutError"] * 3


def test_a_coroutine_that_times_out_is_cancelled_and_retried(tasks, clock):
    async def main():
        began = asyncio.Event()

        async def work():
            if current_job().attempt == 1:
                began.set()
                await asyncio.Event().wait()
            return "second"

        async with Scheduler(1, registry=tasks) as jobs:
            job = jobs.submit(work, timeout=1, retry=RetryPolicy(initial=0))
            await began.wait()
            clock.advance(1)
            assert await job == "second"

    asyncio.run(main())
