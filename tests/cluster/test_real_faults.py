"""Processes that are killed, frozen and restarted under load, with their files as the judge."""

import asyncio
import gc
import itertools
import signal
import sys

import pytest
from cluster.rigs import until
from servers import NatsServer

from taskreg import RetryPolicy, TaskError, all_of, majority
from taskreg.cli.demo_fleet import Fleet
from taskreg.cluster import Node

NAMES = list("abcde")
PERSISTENT = RetryPolicy(attempts=None, initial=0.05, maximum=0.1)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")


class Load:
    def __init__(self, client):
        self.client = client
        self.numbers = itertools.count()
        self.acknowledged = bytearray(10_000_000)
        self.won = self.failed = 0
        self.is_over = False

    async def write(self, retry):
        while not self.is_over:
            number = next(self.numbers)
            try:
                await self.client.request(majority(NAMES), "put", number, retry=retry, timeout=0.3)
            except TaskError:
                self.failed += 1
            else:
                self.won += 1
                self.acknowledged[number] = 1

    async def wins(self, count):
        goal = self.won + count
        await until(lambda: self.won >= goal, 60)

    async def only_fails(self):
        """Once every writer has failed, nothing that was in flight can still win."""
        goal = self.failed + 64
        await until(lambda: self.failed >= goal)
        won = self.won
        await until(lambda: self.failed >= goal + 32)
        assert self.won == won


def objects():
    gc.collect()
    return sys.getallocatedblocks()


async def torment(url, folder, server):
    async with Node("client", url if server else None) as client:
        fleet = Fleet(client, dict.fromkeys(NAMES, url), folder)
        load = Load(client)
        try:
            await fleet.start(NAMES)
            writers = asyncio.gather(*[load.write(retry) for retry in [None, RetryPolicy(initial=0.05)] * 16])
            await load.wins(1000)
            before = objects()

            fleet.kill(["a"])
            fleet.processes["b"].send_signal(signal.SIGSTOP)
            await load.wins(5000)
            fleet.kill(["c"])
            await load.only_fails()
            assert objects() - before < 10_000
            fleet.processes["b"].send_signal(signal.SIGCONT)
            await load.wins(500)
            await fleet.start(["a", "c"])
            if server:
                server.stop()
                await load.only_fails()
                server.start()
            await load.wins(1000)

            load.is_over = True
            await asyncio.wait_for(writers, 15)
            await client.request(all_of(NAMES), "fault", ["", 0], retry=PERSISTENT, timeout=30)
            assert client.registry.stats().pending == 0
        finally:
            load.is_over = True
            fleet.kill(list(fleet.processes))
    copies = fleet.copies()
    assert all(copies[number] >= 3 for number in range(next(load.numbers)) if load.acknowledged[number])


def test_over_tcp_nothing_hangs_leaks_or_succeeds_falsely(tmp_path):
    asyncio.run(torment("tcp://127.0.0.1:0", tmp_path, None))


def test_over_nats_likewise_with_the_broker_restarted(tmp_path):
    with NatsServer() as server:
        asyncio.run(torment(server.url, tmp_path, server))
