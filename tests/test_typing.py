"""Users' programs pass `mypy --strict` against the installed package, which also catches their mistakes."""

import shutil
import subprocess
import sys

from programs import ROOT

PROGRAM = """
from concurrent.futures import Future
from typing import Any, assert_type
from uuid import uuid4

from taskreg import ErrorCode, Message, QuorumTask, RetryPolicy, Tally, Task, TaskRegistry, Timer, all_of, majority
from taskreg.cluster import Node
from taskreg.jobs import DurableJob, Job, Scheduler
from taskreg.testing import SimNetwork, VirtualClock


def on_response(message: Message, current: Tally) -> None:
    current += 1


def on_completion(error: ErrorCode | None, received: int) -> None: ...


async def fetch() -> bytes:
    return b""


async def fetch_from(node: str) -> bytes:
    return b""


def submit_to(node: str) -> Future[int]:
    return Future()


async def main(node: Node, jobs: Scheduler) -> int:
    tasks = TaskRegistry(driver=VirtualClock())
    task = tasks.schedule_once([uuid4()], 3, lambda current, expected: current >= expected, on_response, on_completion)
    assert_type(await task, list[Any])
    assert_type(task.error, ErrorCode | None)
    assert_type(tasks.schedule_delayed(1, print, "later"), Timer)
    assert_type(tasks.schedule_retry(fetch, RetryPolicy()), Task[bytes])
    assert_type(await node.request(majority(["a", "b"]) & all_of(["c"]), "put").settled(), dict[Any, Any])
    assert_type(await node.request(majority(["a"]), "put"), list[Message])
    assert_type(await tasks.gather(majority(["a"]), fetch_from), dict[Any, bytes])
    assert_type(await tasks.gather(majority(["a"]), submit_to), dict[Any, int])
    assert_type(await tasks.watermark(majority(["a"])).reached(1), int)
    assert_type(tasks.snapshot()[0].time_left, float | None)
    bare: QuorumTask = tasks.schedule_quorum("x", majority(["a"]))
    assert_type(await bare, list[Any])
    assert_type(await node.call("a", "get"), Message)
    assert_type(jobs.submit(fetch), Job[bytes])
    assert_type(jobs.submit(len, args=("text",)).result(), int)
    assert_type(jobs.schedule_durable("id", "handler"), DurableJob)

    tasks.schedule_once("tid", "three")  # type: ignore[arg-type]
    node.request(["a", "b"], "put")  # type: ignore[arg-type]
    jobs.submit(fetch, cron=5)  # type: ignore[call-overload]
    tasks.gather(majority(["a"]), len, stragglers="wait")  # type: ignore[call-overload]
    tasks.watermark(majority(["a"])).advance("a", 1.5)  # type: ignore[arg-type]
    return 0


assert_type(SimNetwork().run(main(Node("a"), Scheduler())), int)
"""


def test_users_programs_pass_strict_checking(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    for name in ("web_service", "kv_store", "election", "two_phase_commit"):
        shutil.copy(ROOT / "examples" / f"{name}.py", tmp_path)
    checked = subprocess.run([sys.executable, "-m", "mypy", "--strict", "."], cwd=tmp_path, capture_output=True)
    assert checked.stdout.decode() == "Success: no issues found in 5 source files\n"
