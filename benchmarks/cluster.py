"""Quorums between processes, against nats-py and pyzmq by hand. `cluster.py [SECTION...]`; all run on uvloop."""

import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import time

import cluster_peers
import uvloop
from harness import BUILD, figure, heading, medians, percentile, row, run_sections, shared

from taskreg import RetryPolicy, at_least
from taskreg.cluster import Node

NatsServer = shared("servers").NatsServer

SECONDS = 0.5
ROUNDS = 3
PROCESSES = 5
SMALL = {"key": "k", "value": "v" * 16}
PLAIN_NATS, ZMQ = "nats-py requests", "pyzmq fan-out"


class NodeClient:
    def __init__(self, action="def", **keywords):
        self.action = action
        self.keywords = keywords

    async def open(self, url, urls):
        self.node = Node("client", url if url.startswith("nats") else None, peers=urls)
        self.names = list(urls)
        self.quorum = at_least(len(urls) // 2 + 1, urls)
        await self.node.start()

    def ask(self, needed, body):
        return self.node.request(self.quorum, self.action, body, **self.keywords)

    async def close(self):
        await self.node.close()


class CallClient(NodeClient):
    def ask(self, needed, body):
        return self.node.call(self.names[0], self.action, body)


class ThreadClient(NodeClient):
    """Each worker is a thread that blocks on `result()`."""

    def work(self, body, stop, latencies):
        while (began := time.perf_counter()) < stop:
            self.ask(0, body).result()
            latencies.append(time.perf_counter() - began)


@contextlib.contextmanager
def process(*command, **keywords):
    with subprocess.Popen(command, **keywords) as child:
        try:
            yield child
        finally:
            child.kill()


class Servers:
    """`count` members of one kind, spread over five processes."""

    def __init__(self, stack, kind, url, count):
        self.url = url
        names = [f"n{number}" for number in range(count)]
        command = [sys.executable, cluster_peers.__file__, kind, url]
        self.children = [
            stack.enter_context(process(*command, *names[first::PROCESSES], stdin=-1, stdout=-1))
            for first in range(min(count, PROCESSES))
        ]
        self.urls = {}
        for child in self.children:
            self.urls.update(json.loads(child.stdout.readline()))

    def first(self, count):
        return dict(list(self.urls.items())[:count])


@contextlib.contextmanager
def everybody(count=5):
    """Servers for a Node over TCP, pyzmq, a Node over NATS, and nats-py."""
    with contextlib.ExitStack() as stack:
        broker = stack.enter_context(NatsServer()).url
        kinds = [("node", "tcp://127.0.0.1:0"), ("zmq", "-"), ("node", broker), ("nats", broker)]
        yield [Servers(stack, kind, url, count) for kind, url in kinds]


async def load(client, servers, count, in_flight, body):
    """Quorums a second, and each one's latency. The clock stops once every member has caught up."""
    urls = servers.first(count)
    needed = len(urls) // 2 + 1
    await client.open(servers.url, urls)
    latencies = []

    async def work(stop):
        if isinstance(client, ThreadClient):
            return await asyncio.to_thread(client.work, body, stop, latencies)
        while (began := time.perf_counter()) < stop:
            await client.ask(needed, body)
            latencies.append(time.perf_counter() - began)

    for seconds in (SECONDS / 5, SECONDS):
        latencies.clear()
        began = time.perf_counter()
        await asyncio.gather(*[work(began + seconds) for _ in range(in_flight)])
        await catch_up(client, servers, urls)
        rate = len(latencies) / (time.perf_counter() - began)
    await client.close()
    return rate, latencies


async def catch_up(client, servers, urls):
    alive = len(urls) - sum(child.poll() is not None for child in servers.children)
    if isinstance(client, NodeClient):
        await client.node.request(at_least(alive, urls), "def", SMALL)
    else:
        await client.ask(alive, SMALL)


def rate_of(client, servers, count=None, in_flight=128, body=SMALL):
    return lambda: uvloop.run(load(client, servers, count, in_flight, body))[0]


def contestants(servers, make=NodeClient):
    return zip([make(), cluster_peers.ZmqFanout(), make(), cluster_peers.NatsRequests()], servers, strict=True)


def compare(work, servers, make=NodeClient, rounds=ROUNDS, goals=(None, None), **shape):
    rates = medians(*[rate_of(client, each, **shape) for client, each in contestants(servers, make)], rounds=rounds)
    row(f"{work}, TCP", rates[0], rates[1], ZMQ, unit="/s", goal=goals[0])
    row(f"{work}, NATS", rates[2], rates[3], PLAIN_NATS, unit="/s", goal=goals[1])
    return rates


def headline():
    heading("3-of-5 quorums between processes, 128 in flight")
    goal = 1 if BUILD == "compiled" else None
    with everybody() as servers:
        for action in ("def", "async def"):
            work = f"3 of 5, {action} handler"
            rates = compare(work, servers, lambda action=action: NodeClient(action), 5, (goal and 2, goal and 2))
            row(f"{work}, TCP", rates[0], rates[3], PLAIN_NATS, unit="/s", goal=goal and 4)


def latency():
    heading("3-of-5 quorums between processes, 1 in flight")
    with everybody() as servers:
        rounds = [[uvloop.run(load(*each, None, 1, SMALL))[1] for each in contestants(servers)] for _ in range(ROUNDS)]
    for name, share in (("p50", 0.5), ("p99", 0.99)):
        times = [statistics.median(percentile(run, share) * 1e6 for run in runs) for runs in zip(*rounds, strict=True)]
        row(f"3 of 5, {name}, TCP", times[0], times[1], ZMQ)
        row(f"3 of 5, {name}, NATS", times[2], times[3], PLAIN_NATS)


def interfaces():
    heading("A node's other calls and options, 128 in flight")
    with everybody() as servers:
        compare("call, 1 node", servers, CallClient, count=1)
        compare("3 of 5, retry=", servers, lambda: NodeClient(retry=RetryPolicy()), rounds=1)
        for work, client, in_flight in (
            ("3 of 5, hedge=, TCP", NodeClient(hedge=0.05), 128),
            ("3 of 5, thread=True handler, TCP", NodeClient("thread"), 128),
            ("3 of 5, result() in 4 threads, TCP", ThreadClient(), 4),
        ):
            figure(work, *medians(rate_of(client, servers[0], in_flight=in_flight), rounds=ROUNDS), "/s")


def bodies():
    heading("3-of-5 quorums by size of body")
    with everybody() as servers:
        # The last is just under the broker's limit of 1 MiB.
        for name, size, in_flight in (("1 KiB", 2**10, 128), ("64 KiB", 2**16, 32), ("1 MiB", 2**20 - 256, 4)):
            body = {"key": "k", "value": bytes(size)}
            compare(f"3 of 5, {name}, {in_flight} in flight", servers, rounds=2, in_flight=in_flight, body=body)


def sizes():
    heading("Majorities by number of nodes, in five processes, 128 in flight")
    for count in (21, 101):
        with everybody(count) as servers:
            compare(f"{count // 2 + 1} of {count}", servers, rounds=1)


def dead():
    heading("3-of-5 quorums with one node killed, 128 in flight")
    with everybody() as servers:
        for each in servers:
            each.children[0].kill()
            each.children[0].wait()
        compare("3 of 5, one dead", servers)


if __name__ == "__main__":
    run_sections(headline, latency, interfaces, bodies, sizes, dead)
