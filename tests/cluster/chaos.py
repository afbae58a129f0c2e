"""Faults drawn from a simulation's seed, and the seeds to run."""

import asyncio
import os
import runpy
from pathlib import Path

from taskreg.testing import SimNetwork

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = list("abcde")
_FIRST = int(os.environ.get("TASKREG_SIM_FIRST_SEED", 0))
SEEDS = range(_FIRST, _FIRST + int(os.environ.get("TASKREG_SIM_SEEDS", 200)))
# Each is one test, so that none grows with the number of seeds.
SEED_GROUPS = [SEEDS[at : at + 100] for at in range(0, len(SEEDS), 100)]


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def stormy(seed):
    network = SimNetwork(seed)
    choose = network.random.choice
    network.set_faults(
        loss=choose([0, 0.05, 0.3]), duplication=choose([0, 0.1, 0.6]), delay=(0, choose([0.002, 0.03, 0.12]))
    )
    return network


async def storm(network, seconds, restart):
    """Partition, cut, crash and restart at random, and then mend everything."""
    random, crashed = network.random, []
    end = network.time() + seconds
    while network.time() < end:
        await asyncio.sleep(random.uniform(0.02, 0.5))
        name, other = random.sample(NAMES, 2)
        match random.choice(["partition", "cut", "heal", "crash", "crash"]):
            case "partition":
                network.partition(random.sample(NAMES, random.randint(1, 2)))
            case "cut":
                network.cut(name, other)
            case "heal":
                network.heal()
            case _ if name in crashed:
                crashed.remove(name)
                await restart(name)
            case _:
                crashed.append(name)
                network.crash(name)
    network.heal()
    network.set_faults(loss=0, delay=(0, 0.005))
    for name in crashed:
        await restart(name)
