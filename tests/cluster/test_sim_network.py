import asyncio

import pytest
from cluster.rigs import failure

from taskreg import ErrorCode, TaskRegistry
from taskreg.cluster import Node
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
    with pytest.raises(ValueError, match=r"network\.clock"):
        Node("a", transport=network, registry=TaskRegistry())
    with pytest.raises(ValueError, match="loss"):
        SimNetwork(loss=10)
    with pytest.raises(ValueError, match="'a'"):
        network.crash("a")
