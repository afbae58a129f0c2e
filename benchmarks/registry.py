"""The registry's headline figures, against a hand-rolled table and uvloop's own timers."""

import asyncio
import gc
import time
import tracemalloc
import uuid

import uvloop
from harness import BUILD, Stopwatch, heading, medians, row
from peers import HandRolled, HandRolledAwait

from taskreg import Message, TaskRegistry

IN_FLIGHT = 100
ACK = Message(uuid.uuid4(), sender="a")


def ignore(*args):
    pass


def batches(count=100, width=5, make_id=uuid.uuid4, in_flight=IN_FLIGHT):
    return [[[make_id() for _ in range(width)] for _ in range(in_flight)] for _ in range(count)]


def on_uvloop(work, *args):
    return lambda: uvloop.run(work(*args))


def registry():
    return TaskRegistry(max_pending=10_000_000)


def hand_rolled():
    return HandRolled(asyncio.get_running_loop())


async def quorums(make_table, work, needed=3, answering=5, condition=None, on_response=None):
    """Schedule a batch, deliver every answer (the late ones too), and let the loop turn."""
    table = make_table()
    outcomes = []

    def done(error, received):
        outcomes.append(error)

    answers = [[tid for tids in batch for tid in tids[:answering]] for batch in work]
    count = sum(map(len, work))
    with Stopwatch(count) as watch:
        for batch, acks in zip(work, answers, strict=True):
            for tids in batch:
                table.schedule_once(tids, needed, condition, on_response, done, 10)
            for tid in acks:
                table.process_response(tid, ACK)
            await asyncio.sleep(0)
    assert outcomes == [None] * count
    return watch.each


async def awaited(ours, work):
    """Long-lived clients each wait for one quorum after another, as request handlers do."""
    table = registry() if ours else HandRolledAwait(asyncio.get_running_loop())
    sent = []

    async def client(waits):
        for tids in waits:
            sent.append(tids)
            if ours:
                await table.schedule_once(tids, 3, timeout=10)
            else:
                await table.wait(tids, 3, 10)

    clients = asyncio.gather(*[client(waits) for waits in zip(*work, strict=True)])
    with Stopwatch(sum(map(len, work))) as watch:
        while not clients.done():
            await asyncio.sleep(0)
            for tids in sent:
                for tid in tids:
                    table.process_response(tid, ACK)
            sent.clear()
    await clients
    return watch.each


def timer_call(ours):
    return registry().schedule_delayed if ours else asyncio.get_running_loop().call_later


async def cancelled_timers(ours, delays=(10,) * IN_FLIGHT, rounds=500):
    later = timer_call(ours)
    with Stopwatch(rounds * len(delays)) as watch:
        for _ in range(rounds):
            for timer in [later(delay, ignore) for delay in delays]:
                timer.cancel()
            await asyncio.sleep(0)
    return watch.each


async def fired_timers(ours, count=100_000):
    later = timer_call(ours)
    fired = []
    note = fired.append
    with Stopwatch(count, time.process_time) as watch:
        for index in range(count):
            later(0.05, note, index)
        while len(fired) < count:
            await asyncio.sleep(0.01)
    return watch.each


async def bytes_per_task(make_table, work):
    table = make_table()
    gc.collect()
    tracemalloc.start()
    for tids in work:
        table.schedule_once(tids, 3, None, None, ignore, 10)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size / len(work)


def main():
    heading("The registry")
    compiled = BUILD == "compiled"
    work = batches()

    def compare(name, peer_name, goal, ours, peer, unit="us", rounds=11):
        row(name, *medians(ours, peer, rounds=rounds), peer_name, unit=unit, goal=goal if compiled else None)

    ours, peer = medians(on_uvloop(quorums, registry, work), on_uvloop(quorums, hand_rolled, work), rounds=11)
    row("3-of-5 quorum, callbacks", ours, peer, "HandRolled", goal=2 if compiled else 0.8)
    for name, peer_name, goal, measure, *args in [
        ("3-of-5 quorum, awaited", "HandRolledAwait", 2, awaited, work),
        ("schedule and cancel a timer", "uvloop call_later", 2, cancelled_timers),
        ("schedule and fire a timer, CPU time", "uvloop call_later", 4, fired_timers),
    ]:
        compare(name, peer_name, goal, on_uvloop(measure, True, *args), on_uvloop(measure, False, *args))
    [pending] = batches(1, in_flight=100_000)
    ours, peer = (on_uvloop(bytes_per_task, table, pending) for table in (registry, hand_rolled))
    compare("memory of a pending 5-ID task", "HandRolled", 2, ours, peer, "bytes", 1)


if __name__ == "__main__":
    main()
