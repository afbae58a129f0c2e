import asyncio
import gc
import threading

import pytest
from jobs.helpers import Gate, fail, nothing, rest, until
from programs import output_of

from taskreg import RetryPolicy
from taskreg.jobs import JobState, Scheduler, SchedulerClosed, current_job


def test_what_is_due_finishes_with_its_dependants_and_the_rest_is_cancelled(jobs):
    gate = Gate.blocking(jobs)
    queued = jobs.submit(nothing)
    dependant = jobs.submit(nothing, after=queued)
    later, recurring = jobs.submit(nothing, delay=60), jobs.submit(nothing, every=60, delay=0)
    stranded = jobs.submit(nothing, after=later)
    verdict = []
    closer = threading.Thread(target=lambda: verdict.append(jobs.shutdown()))
    closer.start()
    until(later.done)
    with pytest.raises(SchedulerClosed):
        jobs.submit(nothing)
    assert not gate.run.is_cancelled()
    gate.open()
    closer.join()
    assert verdict == [True]
    states = [job.state for job in (gate.job, queued, dependant, later, recurring, stranded)]
    assert states == ["succeeded", "succeeded", "succeeded", "cancelled", "cancelled", "blocked"]


def test_with_cancel_all_are_told_to_stop_at_once(jobs):
    running = jobs.submit(lambda: until(current_job().is_cancelled))
    queued = jobs.submit(nothing)
    assert jobs.shutdown(cancel=True)
    assert running.state is queued.state is JobState.CANCELLED


def test_leaving_the_block_ends_the_threads_and_entering_reopens():
    before = set(threading.enumerate())
    jobs = Scheduler(3)
    assert set(threading.enumerate()) <= before
    for _ in range(2):
        with jobs:
            job = jobs.submit(int)
        assert job.result(0) == 0 and jobs.stats().worker_thread_count == 0
        until(lambda: set(threading.enumerate()) <= before)


def test_a_stuck_job_is_named_and_the_process_exits():
    program = """if True:
        import logging, sys, threading
        from taskreg.jobs import Scheduler
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        jobs = Scheduler(1)
        jobs.submit(threading.Event().wait, name="stuck")
        print(jobs.shutdown(0.05))
    """
    assert output_of("-c", program) == [
        "job 1 (stuck) abandoned: it was still running when the scheduler shut down",
        "False",
    ]


def test_a_coroutine_that_outstays_the_timeout_is_cancelled():
    async def main():
        jobs = await Scheduler().__aenter__()
        job = jobs.submit(asyncio.Event().wait)
        assert not await jobs.shutdown_async(0.01)
        assert job.state is JobState.CANCELLED and asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


def test_closing_a_shared_registry_ends_the_jobs_that_wait_on_it(jobs, tasks):
    job = jobs.submit(nothing, delay=60)
    tasks.close()
    assert job.state is JobState.CANCELLED


def test_a_forked_child_has_an_empty_scheduler_that_works():
    program = """if True:
        import os, warnings
        from taskreg.jobs import Scheduler
        warnings.simplefilter("ignore", DeprecationWarning)
        with Scheduler() as jobs:
            jobs.submit(print, args=("the parent's",), delay=3600)
            if os.fork() == 0:
                print(len(jobs.snapshot()), jobs.submit(int, delay=0.001).result(), flush=True)
                os._exit(0)
            os.wait()
            print(len(jobs.snapshot()), jobs.submit(int).result())
    """
    assert output_of("-c", program) == ["0 0", "1 0"]


def test_a_job_that_loses_its_retry_is_abandoned(jobs, events):
    job = jobs.submit(fail, retry=RetryPolicy(initial=10))
    rest(jobs)
    assert not jobs.shutdown() and job.cancelled()
    assert [event.job_id for event in events if event.kind == "abandoned"] == [job.id]
    assert jobs.__enter__().shutdown()


def test_a_scheduler_that_is_dropped_finishes_its_jobs_and_lets_its_threads_go(tmp_path):
    def drop():
        jobs = Scheduler(2, store=f"sqlite:///{tmp_path}/jobs.db")
        jobs.handler("work")(lambda: jobs.stats())
        return jobs.submit(int, delay=0.05)

    before = set(threading.enumerate())
    job = drop()
    gc.collect()
    assert job.result(30) == 0
    until(lambda: set(threading.enumerate()) <= before)
