"""A replicated key-value store with read repair. `python kv_store.py [nats://HOST:PORT]`

Any two majorities share a node, so a read meets the latest write that was acknowledged.
"""

import asyncio
import sys
import uuid
from typing import Any

from taskreg import Message, QuorumTask, RetryPolicy, majority
from taskreg.cluster import Node

# A version is a counter and a tie-breaker. Lists compare in order, and travel as they are.
NOTHING: dict[str, Any] = {"version": [0, ""], "value": None}
RETRY = RetryPolicy(attempts=None, initial=0.05, maximum=0.2)


class Store:
    def __init__(self, node: Node, names: list[str]) -> None:
        self.node = node
        self.quorum = majority(names)
        self.data: dict[str, dict[str, Any]] = {}
        self.repairs: set[asyncio.Task[None]] = set()
        node.handler("read")(lambda request: self.data.get(request.body, NOTHING))
        node.handler("write")(self.on_write)

    def on_write(self, request: Message) -> None:
        key, entry = request.body
        self.data[key] = newest([self.data.get(key, NOTHING), entry])

    def ask(self, action: str, body: object) -> QuorumTask:
        return self.node.request(self.quorum, action, body, retry=RETRY, timeout=2)

    async def put(self, key: str, value: object) -> None:
        latest = newest([reply.body for reply in await self.ask("read", key)])
        await self.ask("write", [key, {"version": [latest["version"][0] + 1, uuid.uuid4().hex], "value": value}])

    async def get(self, key: str) -> Any:
        reading = self.ask("read", key)
        entries = [reply.body for reply in await reading]
        latest = newest(entries)
        if any(entry != latest for entry in entries):
            # Until a majority has it, a later read could go back in time.
            await self.ask("write", [key, latest])
        else:
            repair = asyncio.create_task(self.repair_stragglers(reading, key, latest))
            self.repairs.add(repair)
            repair.add_done_callback(self.repairs.discard)
        return latest["value"]

    async def repair_stragglers(self, reading: QuorumTask, key: str, latest: dict[str, Any]) -> None:
        for name, reply in (await reading.settled()).items():
            if reply.ok and reply.body["version"] < latest["version"] and self.node.running:
                self.node.call(name, "write", [key, latest], retry=RETRY, timeout=2)


def newest(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return max(entries, key=lambda entry: entry["version"])


async def main(url: str = "tcp://127.0.0.1:0") -> None:
    names = ["a", "b", "c"]
    a, b, c = stores = [Store(Node(name, url, cluster="kv"), names) for name in names]
    async with a.node, b.node, c.node:
        for store in stores:
            for other in stores:
                store.node.add_peer(other.node.name, other.node.url)
        await a.put("colour", "red")
        c.data.clear()
        print("c has lost its data, and reads", await c.get("colour"))
        while "colour" not in c.data:
            await asyncio.sleep(0.01)
        print("c now holds", c.data["colour"]["value"])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
