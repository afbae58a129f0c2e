import asyncio
import subprocess
import sys

import pytest
from cluster.chaos import EXAMPLES, example

from taskreg.testing import SimNetwork


def output(name, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_each_example_runs_as_a_program(broker):
    assert (
        output("kv_store") == output("kv_store", broker.url) == "c has lost its data, and reads red\nc now holds red\n"
    )
    assert output("election").count("leads term") == 2
    moved = output("two_phase_commit")
    assert moved.startswith("committed") and "north refused (insufficient funds)" in moved
    assert moved.count("north has 30, south has 70") == 2


@pytest.mark.parametrize("seed", range(10))
def test_a_read_finds_the_latest_write_and_repairs_the_node_that_missed_it(seed):
    network = SimNetwork(seed, loss=0.1, duplication=0.1)
    store_class = example("kv_store")["Store"]

    async def main():
        a, b, c = stores = [store_class(network.node(name), list("abc")) for name in "abc"]
        async with a.node, b.node, c.node:
            await c.put("key", "old")
            network.partition("c")
            await a.put("key", "new")
            await asyncio.sleep(3)
            network.heal()
            assert c.data["key"]["value"] == "old"
            assert await stores[seed % 3].get("key") == "new"
            await asyncio.sleep(3)
            assert [store.data["key"]["value"] for store in stores] == ["new"] * 3

    network.run(main())


@pytest.mark.parametrize("seed", range(10))
def test_money_moves_in_every_bank_or_in_none(seed):
    network = SimNetwork(seed, loss=0.3, duplication=0.3, delay=(0, 0.2))
    program = example("two_phase_commit")

    async def main():
        north, south = [program["Bank"](network.node(name), 100) for name in ("north", "south")]
        async with north.node, south.node, network.node("coordinator") as node:
            outcomes = await asyncio.gather(*[program["transfer"](node, {"north": -9, "south": 9}) for _ in range(20)])
        moved = 9 * outcomes.count("committed")
        assert 0 < moved <= 100
        assert (north.balance, south.balance, north.holds, south.holds) == (100 - moved, 100 + moved, {}, {})

    network.run(main())
