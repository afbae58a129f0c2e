import asyncio
import logging

import pytest
from cluster.rigs import failure

from taskreg import ErrorCode, RetryPolicy, TaskError, TaskRegistry, all_of
from taskreg.testing import SimNetwork


def test_time_is_virtual_for_handlers_timers_and_asyncio_alike(sim):
    @sim.run
    async def scenario():
        sim.network.set_faults(delay=1)
        a, b = await sim.start("ab")
        b.handler("nap")(lambda request: asyncio.sleep(100))
        fired = []
        a.registry.schedule_delayed(50, lambda: fired.append(asyncio.get_running_loop().time()))
        await a.call("b", "nap", timeout=200)
        assert (fired, sim.network.time()) == ([50], pytest.approx(102))


def test_frames_are_lost_duplicated_and_reordered(sim):
    @sim.run
    async def scenario():
        a, b = await sim.start("ab")
        seen = []
        b.handler("note")(lambda request: seen.append(request.body))
        sim.network.set_faults(loss=0.25, duplication=0.5)
        await asyncio.gather(*[a.call("b", "note", number) for number in range(400)], return_exceptions=True)
        assert 260 < len(seen) == len(set(seen)) < 340 and seen != sorted(seen)
        assert 110 < b.stats().replayed < 190


def test_a_partition_is_silent_and_a_cut_goes_one_way(sim):
    @sim.run
    async def scenario():
        a, b, c = await sim.start("abc")
        sim.network.partition(["a"])
        assert (await failure(a.call("b", "echo"))).code is ErrorCode.TIMED_OUT
        await c.call("b", "echo")
        sim.network.heal()
        sim.network.cut("b", "a")
        await failure(a.call("b", "echo"))
        assert b.stats().ok == 2


def test_a_crash_loses_requests_timers_and_the_replay_cache(sim):
    @sim.run
    async def scenario():
        a, b = await sim.start("ab")
        await a.call("b", "echo", "first", tid=bytes(range(16)))
        own, timer = b.call("a", "echo"), b.registry.schedule_delayed(1, print)
        b.registry.schedule_delayed(0, lambda: asyncio.wait_for(asyncio.Event().wait(), 600))
        await asyncio.sleep(0.0005)
        sim.network.crash("b")
        assert (own.error, timer.cancelled(), b.running) == (ErrorCode.SHUTDOWN, True, False)
        await sim.network.restart("b")
        assert (await a.call("b", "echo", "second", tid=bytes(range(16)))).body == "second"
        await asyncio.wait_for(b.registry.drain(), 1)


def test_a_frozen_node_stands_still_and_then_finds_what_came_due(sim):
    @sim.run
    async def scenario():
        a, b = await sim.start("ab")
        sim.network.set_faults(delay=0)
        events = {}

        async def note(event, after=0):
            await asyncio.sleep(after)
            events[event] = round(sim.network.time(), 2)

        b.handler("note")(lambda request: note(*request.body))
        running = a.call("b", "note", ["running handler", 1])
        b.registry.schedule_delayed(0, note, "timer's coroutine", 1)
        b.registry.schedule_delayed(1, note, "timer")
        b.registry.schedule_delayed(10, note, "later timer")
        cancelled = b.registry.schedule_delayed(1, note, "cancelled timer")
        a.registry.schedule_delayed(1, note, "another node's timer")
        await asyncio.sleep(0.5)
        sim.network.freeze("b")
        sim.network.freeze("b")
        arriving, own = a.call("b", "note", ["new request"]), b.call("a", "echo")
        await asyncio.sleep(2.5)
        cancelled.cancel()
        assert (events, a.stats().ok) == ({"another node's timer": 1}, 0)
        sim.network.resume("b")
        await asyncio.gather(running, arriving, own, b.registry.drain())
        resumed = dict.fromkeys(["running handler", "timer's coroutine", "timer", "new request"], 3)
        assert events == {"another node's timer": 1, **resumed, "later timer": 10}


def test_a_node_that_stays_frozen_is_given_up_and_runs_a_resent_request_once(sim):
    @sim.run
    async def scenario():
        a, b = await sim.start("ab")
        first = a.call("b", "echo", retry=RetryPolicy(attempts=None, initial=0.001, maximum=0.1), timeout=1)
        await asyncio.sleep(0.006)
        sim.network.freeze("b")
        await first.settled()
        assert "no answer to pings" in str(await failure(a.call("b", "echo", timeout=7.5)))
        await asyncio.sleep(5)
        assert not a.stats().peers["b"].up
        sim.network.resume("b")
        await asyncio.sleep(1)
        assert a.stats().peers["b"].up and b.stats().ok == 1
        await a.call("b", "echo")


def test_a_frozen_node_can_crash_and_restart_or_be_left_so(sim):
    @sim.run
    async def scenario():
        a, b = await sim.start("ab")
        sim.network.freeze("b")
        lost = a.call("b", "echo")
        await asyncio.sleep(1)
        sim.network.crash("b")
        assert (await failure(lost)).code is ErrorCode.UNREACHABLE
        await sim.network.restart("b")
        await b.call("a", "echo")
        assert b.stats().ok == 0
        sim.network.freeze("a")


@pytest.mark.parametrize(("kind", "last"), [("def", 3), ("async def", 3), ("thread", 1)])
def test_a_slow_handler_holds_up_its_own_node_and_no_other(sim, kind, last):
    async def nothing(request):
        pass

    @sim.run
    async def scenario():
        a, b, _ = await sim.start("abc")
        sim.network.set_faults(delay=0)
        b.handler("work", thread=kind == "thread")(nothing if kind == "async def" else lambda request: None)
        sim.network.slow("b", 1)
        times = []
        calls = [a.call(peer, action) for peer, action in [*[("b", "work")] * 3, ("c", "echo")]]
        for call in calls:
            call.add_done_callback(lambda call: times.append(round(sim.network.time(), 2)))
        await asyncio.gather(*calls)
        assert (times[:2], times[-1]) == ([0, 1], last)


def test_a_node_with_a_bounded_rate_keeps_answering_in_time_under_ten_times_the_load(sim):
    @sim.run
    async def scenario():
        a, b = await sim.start("ab")
        lateness, calls = [], []
        b.handler("work")(lambda request: lateness.append(sim.network.time() - request.body))
        sim.network.slow("b", 0.02)
        while sim.network.time() < 4:
            calls += [a.call("b", "work", sim.network.time() + 0.4, timeout=0.4) for _ in range(5)]
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.5)
        await a.call("b", "echo", timeout=0.1)
        capacity = 4.4 / 0.02
        assert 0.7 * capacity < sum(call.error is None for call in calls) <= capacity
        assert max(lateness) < 0.01


def test_a_wrong_address_gives_no_second_vote_until_it_is_healed(sim):
    @sim.run
    async def scenario():
        a, b, c = await sim.start("abc")
        sim.network.misroute("c", "b")
        task = a.request(all_of(["b", "c"]), "echo")
        with pytest.raises(TaskError, match="answered by b"):
            await task
        await task.settled()
        assert (b.stats().ok, c.stats().ok, a.stats().peers["c"].up) == (1, 0, False)
        sim.network.heal()
        await asyncio.sleep(3)
        assert a.stats().peers["c"].up and len(await a.request(all_of(["b", "c"]), "echo")) == 2


def check(*arguments):
    assert not "the invariant"


async def async_check(*arguments):
    await asyncio.sleep(0.1)
    check()


def asking(node, function, **keywords):
    node.handler("check", **keywords)(function)
    node.call(node.name, "check")


@pytest.mark.parametrize(
    "place",
    [
        lambda node: asking(node, check),
        lambda node: asking(node, async_check),
        lambda node: asking(node, check, thread=True),
        lambda node: asking(node, lambda request: pytest.fail("the invariant")),
        lambda node: node.registry.schedule_delayed(1, check),
        lambda node: node.registry.schedule_delayed(1, async_check),
        lambda node: node.call(node.name, "nothing", on_completion=check),
        lambda node: TaskRegistry(on_error=lambda *error: None).schedule_delayed(1, check),
        lambda node: asyncio.get_running_loop().call_later(1, check),
        lambda node: asyncio.create_task(async_check()),
    ],
)
def test_a_failed_assert_anywhere_fails_the_run_at_once_and_names_the_seed(place, caplog):
    caplog.set_level(logging.CRITICAL, "taskreg")
    network = SimNetwork(7)

    async def main():
        async with network.node("a") as node:
            kept = place(node)
            await asyncio.sleep(100)
            return kept

    with pytest.raises((AssertionError, pytest.fail.Exception), match="the invariant") as caught:
        network.run(main())
    assert caught.value.__notes__ == ["on SimNetwork(seed=7)"] and network.time() < 2


def test_a_handlers_other_exceptions_answer_failed_as_they_do_in_production(sim):
    @sim.run
    async def scenario():
        a, b = await sim.start("ab")
        b.handler("divide")(lambda request: 1 / 0)
        assert "ZeroDivisionError" in str(await failure(a.call("b", "divide")))


def test_a_plain_registry_is_on_virtual_time_inside_a_run_and_only_there():
    network = SimNetwork()

    async def main():
        tasks = TaskRegistry()
        async with network.node("a", registry=tasks):
            assert (await failure(tasks.schedule_once([1], 1, timeout=600))).code is ErrorCode.TIMED_OUT
        return network.time()

    assert network.run(main()) == pytest.approx(600, abs=0.01)
    with pytest.raises(ValueError, match=r"network\.clock"):
        network.node("a", registry=TaskRegistry())


def test_a_run_that_never_ends_is_stopped_and_names_its_seed():
    async def forever():
        await asyncio.Event().wait()

    with pytest.raises(TimeoutError, match="3600 virtual seconds") as caught:
        SimNetwork(7).run(forever())
    assert caught.value.__notes__ == ["on SimNetwork(seed=7)"]


def test_mistakes_are_explained():
    network = SimNetwork()
    with pytest.raises(RuntimeError, match=r"network\.run"):
        asyncio.run(network.node("a").start())
    with pytest.raises(ValueError, match="loss"):
        SimNetwork(loss=10)
    for fault in (network.crash, network.freeze, network.resume):
        with pytest.raises(ValueError, match="'a'"):
            fault("a")
