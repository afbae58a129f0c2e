"""Passes one default limit, under a cap on memory, and prints the refusal. `past_limits.py CASE MIB`"""

import asyncio
import itertools
import resource
import socket
import sys
import uuid

from taskreg import FrameReader, Message, TaskRegistry, all_of, majority
from taskreg.cluster import Node
from taskreg.jobs import Scheduler

TID = uuid.UUID(int=1)
MIB = 2**20


def read(payload):
    return Message.decode(Message(TID, payload=payload).encode()).body


def frame_size():
    FrameReader().feed(b"\xff\xff\xff\x7f")


def nesting_received():
    read(b"\x91" * 15 * MIB + b"\xc0")


def lengths_that_lie():
    read(b"\xdd\x00\xe0\x00\x00" * 90 + bytes(15 * MIB))


def containers_received():
    read(b"\xdd\x00\xf0\x00\x00" + b"\x80" * 15 * MIB)


def nesting_sent():
    body = []
    body.append(body)
    Message(TID, body=body)


def containers_sent():
    Message(TID, body=[[[]] * 2000] * 2000)


def quorum_depth():
    rule = quorum = majority(["a", "b", "c"])
    while True:
        quorum = quorum & rule | rule


def quorum_groups():
    quorum = majority(["a", "b", "c"])
    while True:
        quorum &= quorum


def pending_tasks():
    tasks = TaskRegistry()
    for tid in itertools.count():
        tasks.schedule_once(tid, 1, timeout=3600)


def unfinished_jobs():
    with Scheduler() as jobs:
        while True:
            jobs.submit(print, delay=3600)


def batch():
    jobs = Scheduler(store="sqlite:///jobs.db")
    with jobs.batch():
        for number in itertools.count():
            jobs.schedule_durable(str(number), "job")


def arguments():
    Scheduler(store="sqlite:///jobs.db").schedule_durable("id", "job", args=[bytes(17 * MIB)])


async def request_size():
    async with Node("a") as node:
        node.call("a", "put", bytes(17 * MIB))


async def send_queue():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        async with Node("a", peers={"b": f"tcp://127.0.0.1:{deaf.getsockname()[1]}"}) as node:
            calls = [node.call("b", "put", bytes(MIB), timeout=3600) for _ in range(2000)]
            await calls[-1]


async def handlers():
    async with Node("a") as node:
        node.handler("wait")(lambda request: asyncio.Event().wait())
        calls = [node.call("a", "wait", timeout=3600) for _ in range(20_000)]
        await calls[-1]


async def replay_cache():
    async with Node("a") as node:
        node.handler("get")(lambda request: bytes(MIB))
        for number in [*range(1, 1000), 1]:
            await node.request(all_of(["a"]), "get", tid=uuid.UUID(int=number), timeout=3600)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[2]) * MIB,) * 2)
    try:
        if running := globals()[sys.argv[1]]():
            asyncio.run(running)
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
