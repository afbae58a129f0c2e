"""A node of release 0.1, built from that commit's source, works in one cluster with today's."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import programs
import pytest
from cluster.rigs import failure

from taskreg import all_of
from taskreg.cluster import Node

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
# Both nodes run this, each on its own taskreg: the same handlers, and the same questions for the other.
PROGRAM = f'''
import asyncio, datetime, json, sys, uuid
import taskreg
from taskreg import RetryPolicy, TaskError, all_of
from taskreg.cluster import Node, Refuse

BODY = {{"id": uuid.UUID(int=7), "at": datetime.datetime(2030, 1, 2, tzinfo=datetime.UTC), "data": [b"x", 1.5, None]}}

def serve(node):
    runs = []

    @node.handler("slow")
    async def slow(request):
        runs.append(request.body)
        await asyncio.sleep(0.05)
        return runs.count(request.body)

    @node.handler("refuse")
    def refuse(request):
        raise Refuse("disk full", request.body)

    node.handler("echo")(lambda request: request.body)
    node.handler("whence")(lambda request: [request.sender, request.traceparent])
    node.handler("fail")(lambda request: 1 / 0)

async def question(node, peer):
    async def refusal(action, body=None):
        try:
            await node.call(peer, action, body)
        except TaskError as error:
            reply = error.task.refused[peer]
            return [error.code.name, reply.status.name, reply.body]

    async def answers(calls):
        return [reply.body for reply in await asyncio.gather(*calls)]

    eager = RetryPolicy(attempts=None, initial=0.005, maximum=0.005)
    tid, bodies = uuid.uuid4(), [BODY, bytes(500_000)]
    return {{
        "bodies": await answers(node.call(peer, "echo", body) for body in bodies) == bodies,
        "batches": await answers(node.call(peer, "echo", number) for number in range(500)) == list(range(500)),
        "quorum": sorted(ack.sender for ack in await node.request(all_of([node.name, peer]), "echo")),
        "whence": (await node.call(peer, "whence", traceparent="{TRACE}")).body,
        "runs with resends": (await node.call(peer, "slow", "resent", retry=eager)).body,
        "runs with one tid": [(await node.call(peer, "slow", "again", tid=tid)).body for _ in range(2)],
        "refused": [await refusal("refuse"), await refusal("refuse", 9)],
        "failed": (await refusal("fail"))[:2],
        "unknown": (await refusal("nothing"))[:2],
    }}

async def main(url):
    node = Node("old", url, cluster=sys.argv[2])
    serve(node)

    @node.handler("question")
    async def ask_back(request):
        node.add_peer("new", request.body)
        return {{**await question(node, "new"), "malformed": node.stats().malformed}}

    async with node:
        print(json.dumps([node.url, taskreg.__file__]), flush=True)
        await asyncio.to_thread(sys.stdin.read)

if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
'''


def expected(caller):
    return {
        "bodies": True,
        "batches": True,
        "quorum": ["new", "old"],
        "whence": [caller, TRACE],
        "runs with resends": 1,
        "runs with one tid": [1, 1],
        "refused": [["REFUSED", "REFUSED", "disk full"], ["REFUSED", "REFUSED", 9]],
        "failed": ["REFUSED", "FAILED"],
        "unknown": ["REFUSED", "UNKNOWN_ACTION"],
        "malformed": 0,
    }


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder with the released source."""
    folder = tmp_path_factory.mktemp("released")
    programs.released(folder, "taskreg")
    (folder / "old_node.py").write_text(PROGRAM)
    return folder


@contextlib.contextmanager
def old_node(folder, url, cluster):
    """Gives its URL. A script's own folder comes first on its path, so it imports the released source."""
    command = [sys.executable, folder / "old_node.py", url, cluster]
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=subprocess.DEVNULL, env=environment) as process:
        try:
            bound, source = json.loads(process.stdout.readline())
            assert source.startswith(str(folder))
            yield bound
        finally:
            process.kill()


@pytest.mark.parametrize("transport", ["tcp", "nats"])
def test_each_answers_the_other_as_its_own_release_would(released, transport, request):
    url = request.getfixturevalue("broker").url if transport == "nats" else "tcp://127.0.0.1:0"
    program = {"__name__": "shared"}
    exec(PROGRAM, program)

    async def main():
        node = Node("new", url, cluster="mixed", peers={"old": old_url})
        program["serve"](node)
        async with node:
            assert {**await program["question"](node, "old"), "malformed": node.stats().malformed} == expected("new")
            assert (await node.call("old", "question", node.url, timeout=60)).body == expected("old")
            assert await node.ping("old", timeout=60) > 0
            assert node.stats().malformed == 0

    with old_node(released, url, "mixed") as old_url:
        asyncio.run(main())


def test_a_released_node_that_is_listed_under_two_names_counts_once(released):
    async def main():
        async with Node("new", peers={"old": url, "twin": url}) as node:
            task = node.request(all_of(["old", "twin"]), "echo", timeout=60)
            await task.settled()
            assert "answered by old" in str(await failure(task))
            assert [reply.sender for reply in task.responses] in ([], ["old"])

    with old_node(released, "tcp://127.0.0.1:0", "taskreg") as url:
        asyncio.run(main())
