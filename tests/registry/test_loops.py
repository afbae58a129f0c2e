"""The registry on real event loops. Nothing here waits for a fixed time, or depends on how long it takes."""

import asyncio
import contextvars
import gc
import threading
import time

import pytest
import uvloop

from taskreg import ErrorCode, RetryPolicy, TaskError, TaskRegistry, TaskTimeout, ThreadDriver, majority
from taskreg.drivers import AsyncioDriver


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def new_loop(request):
    return request.param


@pytest.fixture
def run(new_loop):
    def run(coroutine):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            return runner.run(coroutine)

    return run


@pytest.fixture
def tasks(errors):
    with TaskRegistry(on_error=errors.append) as registry:
        yield registry


async def firing_thread(tasks):
    threads = []
    tasks.schedule_delayed(0.001, lambda: threads.append(threading.current_thread()))
    await tasks.drain()
    return threads[0]


def test_drain_waits_for_a_coroutine_that_is_on_its_way_from_another_thread(tasks, run):
    async def main():
        heard = []

        async def on_completion(error, received):
            heard.append(received)

        tasks.expect("x", on_completion=on_completion)
        answering = threading.Thread(target=tasks.process_response, args=("x", "ack"))
        answering.start()
        answering.join()
        await tasks.drain()
        assert heard == [1]

    run(main())


def test_drain_waits_for_what_a_callbacks_coroutine_schedules_as_it_ends(tasks, run):
    async def main():
        fired = []

        async def follow_up():
            tasks.schedule_delayed(0.005, fired.append, "follow-up")

        tasks.schedule_delayed(0, follow_up)
        await tasks.drain()
        assert fired == ["follow-up"]

    run(main())


def test_await_gives_the_responses_or_raises(tasks, run):
    async def main():
        task = tasks.schedule_once("x", 1)
        asyncio.get_running_loop().call_soon(tasks.process_response, "x", "ack")
        assert await task == await task == ["ack"]
        with pytest.raises(TaskTimeout):
            await tasks.schedule_once("y", 1, timeout=0.001)

    run(main())


def test_each_new_loop_takes_the_timers_over(tasks, run):
    assert {run(firing_thread(tasks)) for _ in range(5)} == {threading.current_thread()}


def test_a_thread_driver_keeps_timers_off_the_loop(run):
    with TaskRegistry(driver=ThreadDriver()) as tasks:
        assert run(firing_thread(tasks)) is not threading.current_thread()


@pytest.mark.parametrize("closed", [True, False])
def test_timeouts_fire_after_their_loop_has_ended(tasks, new_loop, closed):
    ended = threading.Event()

    async def main():
        tasks.schedule_once("x", 1, on_completion=lambda *_: ended.set(), timeout=0.02)

    loop = new_loop()
    loop.run_until_complete(main())
    if closed:
        loop.close()
    assert ended.wait(30)
    loop.close()


def test_a_loop_that_moves_to_another_thread_is_not_taken_for_the_callers(tasks, new_loop, run):
    async def callbacks_loop():
        loops = []

        async def note():
            loops.append(asyncio.get_running_loop())

        tasks.schedule_delayed(0, note)
        while not loops:
            await asyncio.sleep(0)
        return loops[0] is asyncio.get_running_loop()

    moved = new_loop()
    assert moved.run_until_complete(callbacks_loop())
    thread = threading.Thread(target=moved.run_forever)
    thread.start()
    try:
        assert run(callbacks_loop())
        assert asyncio.run_coroutine_threadsafe(callbacks_loop(), moved).result(30)
        assert run(callbacks_loop())
    finally:
        moved.call_soon_threadsafe(moved.stop)
        thread.join()
        moved.close()


def test_a_timer_from_another_thread_fires_on_the_loop(tasks, run):
    async def main():
        threads = []
        async with tasks:
            await asyncio.to_thread(tasks.schedule_delayed, 0, lambda: threads.append(threading.current_thread()))
            await tasks.drain()
        return threads

    assert run(main()) == [threading.current_thread()]


def test_any_loop_may_await_any_task(tasks, run):
    task = tasks.schedule_once("x", 1, timeout=60)

    async def wait():
        return await task

    async def main():
        elsewhere = asyncio.create_task(asyncio.to_thread(run, wait()))
        here = asyncio.create_task(wait())
        await asyncio.to_thread(tasks.process_response, "x", "ack")
        return await asyncio.gather(here, elsewhere)

    assert run(main()) == [["ack"], ["ack"]]


def test_cancelling_the_last_waiter_cancels_the_task(tasks, run):
    async def main():
        task = tasks.schedule_once("x", 1)
        first, second = asyncio.ensure_future(task), task.as_future()
        await asyncio.sleep(0)
        second.cancel()
        await asyncio.sleep(0)
        assert not task.done()
        first.cancel()
        await asyncio.wait([first])
        assert first.cancelled() and task.cancelled()

    run(main())


def test_an_ack_just_after_a_cancelled_wait_raises_nothing(tasks, run):
    async def main():
        waiting = asyncio.ensure_future(tasks.schedule_once("x", 1))
        await asyncio.sleep(0)
        waiting.cancel()
        tasks.process_response("x", "last")
        await asyncio.wait([waiting])
        following = tasks.schedule_once("x", 1)
        tasks.process_response("x", "next")
        return await following

    assert run(main()) == ["next"]


def test_a_waiter_that_was_not_cancelled_gets_a_task_error(tasks, run):
    async def main():
        task = tasks.schedule_once("x", 1)
        asyncio.get_running_loop().call_soon(task.cancel)
        return await asyncio.gather(task, task.as_future(), return_exceptions=True)

    assert [(type(error), error.code) for error in run(main())] == [(TaskError, ErrorCode.CANCELLED)] * 2


def test_blocking_on_the_loop_raises_at_once(tasks, run):
    async def main():
        task = tasks.schedule_once("x", 1)
        for blocking in (task.result, tasks.join):
            with pytest.raises(RuntimeError, match="await"):
                blocking()

    run(main())


def test_a_coroutine_callback_survives_the_collector_and_keeps_its_context(tasks, run, errors):
    variable = contextvars.ContextVar("variable")

    async def callback():
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        loop.call_soon(gc.collect)
        loop.call_soon(future.set_result, None)
        await future
        raise LookupError(variable.get())

    async def main():
        variable.set("mine")
        tasks.schedule_delayed(0, callback)
        await tasks.drain()

    run(main())
    assert errors.pop().args == ("mine",)


@pytest.mark.parametrize("closes", ["before", "after"])
def test_a_coroutine_whose_loop_has_closed_is_reported(clock, new_loop, closes):
    errors = []
    tasks = TaskRegistry(driver=clock, on_error=errors.append)

    async def main():
        tasks.schedule_delayed(1, asyncio.sleep, 0)

    loop = new_loop()
    loop.run_until_complete(main())
    if closes == "before":
        loop.close()
    clock.advance(1)
    loop.close()
    assert [type(error) for error in errors] == [TypeError]


def test_a_slow_coroutine_misses_beats_instead_of_piling_up(clock, run):
    tasks = TaskRegistry(driver=clock)

    async def main():
        began, release = [], asyncio.Event()

        async def beat():
            began.append(clock.time())
            await release.wait()

        tasks.schedule_every(1, beat)
        for second in range(1, 6):
            clock.advance(1)
            if second == 4:
                release.set()
            for _ in range(3):
                await asyncio.sleep(0)
        return began

    assert run(main()) == [1, 5]


def test_leaving_async_with_lets_coroutines_hear_of_the_shutdown(tasks, run):
    heard = []

    async def on_completion(error, received):
        await asyncio.to_thread(int)
        heard.append(error)

    async def main():
        async with tasks:
            tasks.schedule_once("x", 1, on_completion=on_completion)

    run(main())
    assert heard == [ErrorCode.SHUTDOWN]


def test_a_loop_that_wakes_early_fires_nothing_and_does_not_spin():
    now = 0
    driver = AsyncioDriver()
    driver.now_ns = lambda: now
    delays = []

    class EarlyLoop(asyncio.SelectorEventLoop):
        def call_later(self, delay, *call, context=None):
            nonlocal now
            delays.append(delay)
            now += round(delay * 1e9) - 500_000
            return self.call_soon(*call)

    async def main():
        fired = []
        async with TaskRegistry(driver=driver) as tasks:
            tasks.schedule_delayed(0.010, lambda: fired.append(now))
            await tasks.drain()
        return fired

    with asyncio.Runner(loop_factory=EarlyLoop) as runner:
        assert runner.run(main()) == [10_000_000]
    assert delays == [0.010, 0.001]


def test_timers_are_never_early_on_a_real_loop(tasks, run):
    margins = []

    async def main():
        for step in range(200):
            delay = step / 9000
            tasks.schedule_delayed(delay, lambda due: margins.append(time.monotonic() - due), time.monotonic() + delay)
        tasks.schedule_delayed(100 * 365 * 24 * 3600, print).cancel()
        await tasks.drain()

    run(main())
    assert len(margins) == 200 and min(margins) >= 0


def test_the_loop_gets_turns_during_a_flood_of_timeouts(tasks, run):
    async def main():
        for tid in range(100_000):
            tasks.schedule_once(tid, 1, timeout=0)
        seen = set()
        while pending := tasks.stats().pending:
            seen.add(pending)
            await asyncio.sleep(0)
        return seen

    assert len(run(main())) > 1


def test_cancelling_a_wait_for_stragglers_or_an_attempts_future_is_clean():
    async def main():
        async with TaskRegistry() as tasks:
            quorum = tasks.schedule_quorum("tid", majority(["a"]))
            settling = asyncio.create_task(quorum.settled())
            future = asyncio.get_running_loop().create_future()
            retry = tasks.schedule_retry(lambda: future, RetryPolicy())
            await asyncio.sleep(0)
            settling.cancel()
            retry.cancel()
            await asyncio.wait([settling, future])
            return settling.cancelled(), future.cancelled(), quorum.done()

    assert asyncio.run(main()) == (True, True, False)
