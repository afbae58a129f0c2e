"""Mixed load with faults, on loopback. `soak.py [SECONDS]`; the default is ten minutes.

One process makes quorum writes over TCP and NATS, runs bare tasks across threads, and runs jobs in memory and on
SQLite. Meanwhile nodes are killed and frozen, and the broker is restarted. It exits with 1 unless every task ended
once, every acknowledged write is on a majority, and its memory, threads and descriptors stayed flat.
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
import uuid
from collections import Counter
from pathlib import Path

from harness import heading, shared

from taskreg import RetryPolicy, TaskError, TaskRegistry, majority
from taskreg.cli.demo_fleet import Fleet
from taskreg.cluster import Node
from taskreg.jobs import JobError, Scheduler, open_store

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
        for writes in (tcp, nats):
            await stack.enter_async_context(writes.node)
            stack.callback(lambda fleet=writes.fleet: fleet.kill(list(fleet.processes)))
            await writes.fleet.start(NAMES)
        async with asyncio.TaskGroup() as group:
            for arguments in (
                (0.002, tcp.step),
                (0.002, nats.step),
                (0.005, bare_tasks, tasks, ledger),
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
