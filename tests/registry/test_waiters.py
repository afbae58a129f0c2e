"""However often and by whatever means a handle is waited for, each waiter gets the true outcome."""

import asyncio
import concurrent.futures
import threading

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from taskreg import ErrorCode, RetryPolicy, TaskError, TaskRegistry, all_of, majority
from taskreg.cluster import Node, Refuse
from taskreg.jobs import JobCancelled, JobError, Scheduler

KINDS = ["once", "quorum", "expect", "gather", "watermark", "retry", "request", "call", "job", "durable job"]
WAYS = ["await", "wait_for", "shield", "gather", "ensure_future", "as_future", "thread", "other loop", "callback"]


class World:
    """Makes a handle of any kind, whose work ends well or badly when `finish` says so."""

    def __init__(self, folder):
        self.tasks = TaskRegistry()
        self.node = Node("a", registry=self.tasks)
        self.jobs = Scheduler(2, store=f"sqlite:///{folder}/jobs.db")
        self.gates = []

        @self.node.handler("work")
        async def answer(request):
            if not await asyncio.shield(asyncio.wrap_future(self.gates[request.body])):
                raise Refuse("no")
            return "value"

        self.jobs.handler("work")(self.work)

    def work(self, number):
        if not self.gates[number].result(60):
            raise OSError("no")
        return "value"

    def make(self, kind):
        """The handle, a function that ends it, and a test of its value."""
        tasks, number, gate = self.tasks, len(self.gates), concurrent.futures.Future()
        gate.set_running_or_notify_cancel()
        self.gates.append(gate)
        one, long = all_of(["a"]), {"timeout": 3600}

        def respond(ok):
            tasks.process_response(number, "value", sender="a", ok=ok)

        def fill(ok):
            gate.set_result("value") if ok else gate.set_exception(OSError("no"))

        if kind == "once":
            task = tasks.schedule_once(number, 1, **long)
            return task, lambda ok: respond(ok) if ok else tasks.cancel(number), ["value"].__eq__
        if kind == "quorum":
            return tasks.schedule_quorum(number, one, **long), respond, ["value"].__eq__
        if kind == "expect":
            return tasks.expect(number, **long), respond, "value".__eq__
        if kind == "gather":
            return tasks.gather(one, lambda node: gate, **long), fill, {"a": "value"}.__eq__
        if kind == "watermark":
            log = tasks.watermark(one)
            return log.reached(3, **long), lambda ok: log.advance("a", 4) if ok else log.cancel(), (4).__eq__
        if kind == "retry":
            return tasks.schedule_retry(lambda: gate, RetryPolicy(attempts=1)), fill, "value".__eq__
        if kind == "request":
            task = self.node.request(one, "work", number, **long)
            return task, gate.set_result, lambda acks: [ack.body for ack in acks] == ["value"]
        if kind == "call":
            return self.node.call("a", "work", number, **long), gate.set_result, lambda reply: reply.body == "value"
        if kind == "job":
            return self.jobs.submit(self.work, (number,)), gate.set_result, "value".__eq__
        return self.jobs.schedule_durable(None, "work", args=(number,)), gate.set_result, "value".__eq__


async def plainly(handle):
    return await handle


async def wait_by(way, handle, pool):
    if way == "wait_for":
        return await asyncio.wait_for(handle, 3600)
    if way == "shield":
        return await asyncio.wait_for(asyncio.shield(handle), 3600)
    if way == "gather":
        return (await asyncio.gather(handle, plainly(handle)))[0]
    if way == "ensure_future":
        return await asyncio.ensure_future(handle)
    if way == "as_future":
        return await handle.as_future()
    if way == "thread":
        return await asyncio.wrap_future(pool.submit(handle.result, 60))
    if way == "other loop":
        return await asyncio.wrap_future(pool.submit(lambda: asyncio.run(plainly(handle))))
    if way == "callback":
        ended = concurrent.futures.Future()
        ended.set_running_or_notify_cancel()
        handle.add_done_callback(ended.set_result)
        return (await asyncio.wrap_future(ended)).result(0)
    return await handle


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("waiters"))
    with asyncio.Runner() as runner, concurrent.futures.ThreadPoolExecutor(16) as pool, world.jobs:
        runner.run(world.node.start())
        yield world, runner, pool
        runner.run(world.node.close())


moves = st.lists(st.sampled_from(WAYS) | st.integers(0, 9) | st.none(), max_size=12)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(before=moves, ok=st.booleans(), after=moves)
def test_no_waiter_sees_anything_but_the_true_outcome(stage, kind, before, ok, after):
    world, runner, pool = stage

    async def main():
        handle, finish, is_value = world.make(kind)
        waiters, given_up = [], set()

        async def play(script):
            """A word adds a waiter, a number cancels one, and None lets the loop turn."""
            for move in script:
                if isinstance(move, str):
                    waiters.append(asyncio.create_task(wait_by(move, handle, pool)))
                elif move is None:
                    await asyncio.sleep(0)
                elif waiters:
                    given_up.add(waiters[move % len(waiters)])
                    waiters[move % len(waiters)].cancel()

        await play(before)
        assert not any(waiter.done() and not waiter.cancelled() and not waiter.exception() for waiter in waiters)
        finish(ok)
        await play([*after, "await"])
        *others, truth = await asyncio.gather(*waiters, return_exceptions=True)
        if isinstance(truth, Exception):
            assert isinstance(truth, TaskError | JobError | OSError)
            assert not ok or (given_up and handle.cancelled())
        else:
            assert ok and is_value(truth) is True
        for waiter, seen in zip(waiters, others, strict=False):
            if not (waiter in given_up and isinstance(seen, asyncio.CancelledError)):
                assert (type(seen), str(seen)) == (type(truth), str(truth))

    runner.run(main())


@pytest.mark.parametrize("kind", ["request", "call"])
def test_a_request_that_is_polled_twice_is_not_a_success(stage, kind):
    world, runner, _ = stage

    async def main():
        request, finish, _ = world.make(kind)
        for _ in range(2):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.shield(request), 0.001)
        finish(False)
        with pytest.raises(TaskError, match="a refused"):
            await request

    runner.run(main())


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("request", "call")])
@pytest.mark.parametrize("ok", [True, False])
def test_trio_may_await_any_handle(stage, kind, ok):
    async def main():
        handle, finish, is_value = stage[0].make(kind)

        async def wait():
            if ok:
                assert is_value(await handle) is True
            else:
                with pytest.raises((TaskError, JobError, OSError)):
                    await handle

        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(wait)
            await trio.lowlevel.checkpoint()
            await trio.to_thread.run_sync(finish, ok)

    trio.run(main)


def test_cancelling_the_last_trio_waiter_cancels_a_task_or_a_job(tasks):
    async def main(handle):
        async def wait(scope):
            with scope:
                await handle

        scopes = [trio.CancelScope(), trio.CancelScope()]
        async with trio.open_nursery() as nursery:
            for scope in scopes:
                nursery.start_soon(wait, scope)
            for scope in scopes:
                await trio.testing.wait_all_tasks_blocked()
                assert not handle.done()
                scope.cancel()

    with Scheduler(1) as jobs:
        task, job = tasks.expect("x"), jobs.submit(print, delay=3600)
        for handle in (task, job):
            trio.run(main, handle)
        assert task.error is ErrorCode.CANCELLED
        with pytest.raises(JobCancelled):
            job.result(0)


def test_trio_hears_timeouts_and_stragglers_and_can_drain():
    async def main():
        async with TaskRegistry() as tasks:
            with pytest.raises(TimeoutError, match="x silent"):
                await tasks.expect("x", timeout=0.001)
            task = tasks.schedule_quorum("y", majority(["a", "b"]), timeout=3600)
            tasks.process_response("y", 1, sender="a", ok=False)
            threading.Thread(target=lambda: tasks.process_response("y", 2, sender="b")).start()
            await tasks.drain()
            return await task.settled()

    assert trio.run(main) == {"a": 1, "b": 2}


def test_a_coroutine_under_trio_is_refused_as_needing_asyncio(tasks, errors):
    async def main():
        with pytest.raises(TaskError, match="asyncio"):
            await tasks.gather(majority("a"), lambda node: trio.sleep(0))

    trio.run(main)
    assert "asyncio" in str(errors.pop())
