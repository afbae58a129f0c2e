"""Mixed load with faults, on loopback. `soak.py [SECONDS]`; the default is ten minutes.

One process makes quorum writes over TCP and NATS, runs every kind of wait across threads, and runs jobs in memory and
on SQLite, durable quorums among them. Meanwhile nodes are killed, frozen and overloaded, and the broker is restarted.
It exits with 1 unless every task ended once, no success was false, and its memory, threads and descriptors stayed flat.
"""

import asyncio
import contextlib
import gc
import itertools
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

from harness import heading, shared

from taskreg import Message, RetryPolicy, TaskError, TaskRegistry, all_of, majority
from taskreg.cli.demo_fleet import Fleet
from taskreg.cluster import Limits, Node
from taskreg.jobs import JobError, Scheduler, current_job, open_store

NAMES = list("abcde")
RETRY = RetryPolicy(initial=0.02)
SAMPLES = 40
# How far the median of the last quarter of the samples may be above that of the second. The first is warm-up.
SLACK = {"MiB": 10, "objects": 20_000, "threads": 1, "descriptors": 2}

chance = random.Random(0)


class Ledger:
    """Each task is written in when it is made, and struck out when it ends."""

    def __init__(self):
        self.open = {}
        self.ended = Counter()
        self.wrong = []
        self.numbers = itertools.count()

    def enter(self, kind):
        number = next(self.numbers)
        self.open[number] = kind

        def on_completion(error=None, received=0):
            if self.open.pop(number, None) is None:
                self.wrong.append(f"{kind} {number} ended twice")
            self.ended[kind, "failed" if error else "ok"] += 1

        return on_completion

    def check(self, holds, problem):
        if not holds:
            self.wrong.append(problem)


class Writes:
    def __init__(self, kind, url, folder, tasks, ledger):
        self.kind, self.ledger = kind, ledger
        self.node = Node("soak", url if kind == "NATS" else None, registry=tasks)
        (folder / kind).mkdir()
        self.fleet = Fleet(self.node, dict.fromkeys(NAMES, url), folder / kind)
        self.numbers = itertools.count()
        # On disk, so that the record does not count as growth.
        self.acknowledged = folder / f"{kind}.acknowledged"

    async def step(self):
        await asyncio.gather(*[self.write(next(self.numbers)) for _ in range(16)])

    async def write(self, number):
        options = chance.choice([{}, {"retry": RETRY}, {"hedge": 0.01}])
        done = self.ledger.enter(f"{self.kind} write")
        with contextlib.suppress(TaskError):
            await self.node.request(majority(NAMES), "put", number, on_completion=done, timeout=0.3, **options)
            with self.acknowledged.open("a") as file:
                print(number, file=file)

    async def fault(self):
        victims = chance.sample(NAMES, chance.randint(1, 3))
        if chance.random() < 0.5:
            self.fleet.kill(victims)
            await asyncio.sleep(chance.uniform(0, 2))
            await self.fleet.start(victims)
        else:
            for pause, number in ((chance.uniform(0, 8), signal.SIGSTOP), (0, signal.SIGCONT)):
                for name in victims:
                    self.fleet.processes[name].send_signal(number)
                await asyncio.sleep(pause)

    def unsafe(self):
        copies = self.fleet.copies()
        return [number for number in self.acknowledged.read_text().split() if copies[int(number)] < 3]


async def bare_tasks(tasks, ledger):
    """Two threads deliver the same lossy answers, racing each other, cancellations and timeouts."""
    work = [[uuid.uuid4() for _ in range(5)] for _ in range(100)]
    waiting = [tasks.schedule_once(tids, 3, on_completion=ledger.enter("task"), timeout=0.005) for tids in work]
    answers = [tid for tids in work for tid in tids if chance.random() < 0.6]

    def deliver():
        for tid in answers:
            tasks.process_response(tid, "ack")

    deliveries = [asyncio.get_running_loop().run_in_executor(None, deliver) for _ in range(2)]
    for task in chance.sample(waiting, 10):
        task.cancel()
    tasks.schedule_delayed(0.01, ledger.enter("timer")).reschedule(0.02)
    await asyncio.gather(*deliveries)


async def gathers(tasks, ledger):
    """Calls that answer, fail or hang. None may outlive its gather, or these would pile up."""

    async def attempt():
        answered = set()

        async def call(name):
            await asyncio.sleep(chance.choice([0, 0, 0.002, 3600]))
            flaky()
            answered.add(name)

        options = chance.choice([{}, {"retry": RETRY}, {"hedge": 0.002}, {"stragglers": "cancel"}])
        with contextlib.suppress(TaskError):
            won = await tasks.gather(
                majority(NAMES), call, on_completion=ledger.enter("gather"), timeout=0.03, **options
            )
            ledger.check(len(won) >= 3 and answered >= set(won), "a gather won without three answers")

    await asyncio.gather(*[attempt() for _ in range(20)])


class Log:
    """One watermark for the whole run, which threads advance while its members change."""

    def __init__(self, tasks, ledger):
        self.ledger = ledger
        self.watermark = tasks.watermark(majority(NAMES))
        self.copied = dict.fromkeys([*NAMES, "f"], 0)
        self.length = 0

    async def step(self):
        offsets = range(self.length + 1, self.length + 51)
        self.length += 50
        self.watermark.reached(2**62, on_completion=self.ledger.enter("offset"), timeout=0.01)
        copying = [asyncio.to_thread(self.copy, name, offsets) for name in self.copied if chance.random() < 0.7]
        await asyncio.gather(*copying, *map(self.wait_for, chance.sample(offsets, 20)))
        self.watermark.reconfigure(majority(chance.sample(list(self.copied), 5)))
        self.watermark.forget(chance.choice(NAMES))
        if chance.random() < 0.1:
            self.watermark.cancel("as planned")

    def copy(self, name, offsets):
        for offset in offsets[4::5]:
            self.copied[name] = offset
            self.watermark.advance(name, offset)

    async def wait_for(self, offset):
        with contextlib.suppress(TaskError):
            await self.watermark.reached(offset, on_completion=self.ledger.enter("offset"), timeout=0.02)
            self.ledger.check(sorted(self.copied.values())[-3] >= offset, f"offset {offset} is not on three nodes")


async def replies(tasks, ledger):
    """A thread delivers some replies as frames, racing cancellations by ID and timeouts."""
    tids = [uuid.uuid4() for _ in range(50)]
    waiting = [tasks.expect(tid, on_completion=ledger.enter("reply"), timeout=0.005) for tid in tids]
    frames = [Message(tid, body=tid, status=chance.choice([0, 0, 1])).encode() for tid in chance.sample(tids, 40)]
    delivery = asyncio.get_running_loop().run_in_executor(None, tasks.process_frames, frames)
    tasks.cancel(chance.choice(tids), "as planned")
    tasks.snapshot(10)
    for tid, reply in zip(tids, await asyncio.gather(*waiting, return_exceptions=True), strict=True):
        ledger.check(isinstance(reply, TaskError) or (reply.ok and reply.body == tid), "a wait got the wrong reply")
    await delivery


class Overload:
    """A node that is sent bursts of far more than it can serve in time, and must serve again after each."""

    def __init__(self, caller, ledger):
        self.caller, self.ledger = caller, ledger
        self.node = Node("busy", "tcp://127.0.0.1:0", limits=Limits(handlers=200))
        self.node.handler("work", thread=True)(lambda request: time.sleep(0.02))

    def call(self, timeout):
        done = self.ledger.enter("call under overload")
        return self.caller.call("busy", "work", bytes(2000), on_completion=done, timeout=timeout)

    async def step(self):
        self.caller.add_peer("busy", self.node.url)
        for _ in range(10):
            await asyncio.gather(*[self.call(0.05) for _ in range(300)], return_exceptions=True)
        await asyncio.sleep(1)
        [after] = await asyncio.gather(self.call(5), return_exceptions=True)
        self.ledger.check(not isinstance(after, TaskError), f"a second after a burst: {after}")


def flaky():
    if chance.random() < 0.3:
        raise OSError("as planned")


async def jobs_in_memory(jobs, ledger):
    async def finish(job, done):
        try:
            await job
        except (JobError, OSError) as error:
            done(error)
        else:
            done()

    first = jobs.submit(flaky, retry=RETRY, needs={"db": 1})
    batch = [
        first,
        jobs.submit(flaky, after=[first], priority=1),
        jobs.submit(asyncio.sleep, args=(chance.uniform(0, 0.02),), deadline=0.01),
        jobs.submit(flaky, delay=0.01),
    ]
    chance.choice(batch).cancel()
    await asyncio.gather(*[finish(job, ledger.enter("job")) for job in batch])


async def durable_job(jobs, ledger):
    done = ledger.enter("durable job")
    job = await asyncio.to_thread(jobs.schedule_durable, uuid.uuid4().hex, flaky, retry=RetryPolicy(None, 0.01, 1))
    await job
    done()


class Orders:
    """Durable quorums whose votes come early, late or never. Each order is either shipped or undone."""

    def __init__(self, jobs, ledger):
        self.jobs, self.ledger = jobs, ledger
        self.loop = asyncio.get_running_loop()
        self.outcomes = {}
        jobs.handler("ship")(lambda order: self.report(order, set(current_job().responses) == {"payment", "stock"}))
        jobs.handler("undo")(lambda order: self.report(order, None))

    def report(self, order, has_every_vote):
        self.ledger.check(has_every_vote is not False, "an order was shipped without its votes")
        self.loop.call_soon_threadsafe(self.settle, order, None if has_every_vote else "undone")

    def settle(self, order, failure):
        outcome = self.outcomes.pop(order, None)
        self.ledger.check(outcome is not None, "an order was handled twice")
        if outcome is not None:
            outcome.set_result(failure)

    async def step(self):
        await asyncio.gather(*[self.order(uuid.uuid4().hex) for _ in range(5)])

    async def order(self, order):
        done = self.ledger.enter("durable quorum")
        outcome = self.outcomes[order] = self.loop.create_future()
        votes = {sender: chance.random() < 0.9 for sender in ("payment", "stock") if chance.random() < 0.9}

        async def vote(sender, ok):
            await asyncio.sleep(chance.choice([0, 0.01, 0.2]))
            await self.jobs.process_response_async(order, sender=sender, ok=ok)

        wait = {"wait_for": all_of(["payment", "stock"]), "wait_timeout": 0.2, "on_failure": "undo"}
        declaring = self.jobs.schedule_durable_async(order, "ship", args=(order,), **wait)
        await asyncio.gather(*[vote(*each) for each in votes.items()], declaring)
        failure = await outcome
        self.ledger.check(failure or list(votes.values()) == [True, True], "an order was shipped against a vote")
        done(failure)


def sample():
    gc.collect()
    return {
        "MiB": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 2**20,
        "objects": sys.getallocatedblocks(),
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


async def soak(seconds, folder, broker):
    ledger, samples = Ledger(), []
    tasks = TaskRegistry(on_error=ledger.wrong.append)
    tcp, nats = (Writes(*way, folder, tasks, ledger) for way in (("TCP", "tcp://127.0.0.1:0"), ("NATS", broker.url)))
    jobs = Scheduler(resources={"db": 1}, store=open_store(f"sqlite:///{folder}/jobs.db", keep_receipts=10))
    jobs.handler(flaky)
    overload = Overload(tcp.node, ledger)

    async def repeat(pause, step, *args):
        while len(samples) < SAMPLES:
            await asyncio.sleep(pause)
            try:
                await asyncio.wait_for(step(*args), 60)
            except TimeoutError:
                raise RuntimeError(f"{step.__qualname__} hung, with {Counter(ledger.open.values())} open") from None

    async def nats_fault():
        if chance.random() < 0.7:
            return await nats.fault()
        broker.stop()
        await asyncio.sleep(chance.uniform(0, 2))
        await asyncio.to_thread(broker.start)

    async def measure():
        samples.append(sample())
        print(f"{ledger.ended.total():>12,} ended", *(f"{count:>9,} {name}" for name, count in samples[-1].items()))

    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(jobs)
        await stack.enter_async_context(overload.node)
        for writes in (tcp, nats):
            await stack.enter_async_context(writes.node)
            stack.callback(lambda fleet=writes.fleet: fleet.kill(list(fleet.processes)))
            await writes.fleet.start(NAMES)
        async with asyncio.TaskGroup() as group:
            for arguments in (
                (0.002, tcp.step),
                (0.002, nats.step),
                (0.005, bare_tasks, tasks, ledger),
                (0.005, gathers, tasks, ledger),
                (0.005, Log(tasks, ledger).step),
                (0.005, replies, tasks, ledger),
                (3, overload.step),
                (0, Orders(jobs, ledger).step),
                (0, jobs_in_memory, jobs, ledger),
                (0, durable_job, jobs, ledger),
                (4, tcp.fault),
                (4, nats_fault),
                (seconds / SAMPLES, measure),
            ):
                group.create_task(repeat(*arguments))
        await asyncio.wait_for(tasks.drain(), 10)

    for (kind, outcome), count in sorted(ledger.ended.items()):
        print(f"{count:>12,} {kind}, {outcome}")
    problems = [*ledger.wrong, *(f"a {kind} never ended" for kind in ledger.open.values())]
    problems += [f"{each.kind} write {number} is not on a majority" for each in (tcp, nats) for number in each.unsafe()]
    quarters = samples[SAMPLES // 4 : SAMPLES // 2], samples[-SAMPLES // 4 :]
    for name, slack in SLACK.items():
        early, late = (statistics.median(each[name] for each in quarter) for quarter in quarters)
        print(f"{name}: {early:,.0f} in the second quarter, {late:,.0f} in the last")
        if late > early + slack:
            problems.append(f"{name} grew")
    return problems


def main(seconds="600"):
    heading(f"Soak for {seconds} s")
    sys.stdout.reconfigure(line_buffering=True)
    # Failed jobs and a lost broker are part of the plan.
    logging.getLogger("taskreg").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder, shared("servers").NatsServer() as broker:
        problems = asyncio.run(soak(float(seconds), Path(folder), broker))
    print(*problems[:20] or ["Steady."], sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
