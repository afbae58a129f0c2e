"""Two-phase commit: money moves between banks, in all of them or in none. `python two_phase_commit.py`

A real coordinator would write its decision to disk before it announces it, and a bank its holds before it votes.
"""

import asyncio
import uuid

from taskreg import Message, RetryPolicy, TaskError, all_of
from taskreg.cluster import Node, Refuse

RETRY = RetryPolicy(attempts=None, initial=0.05, maximum=1)


class Bank:
    def __init__(self, node: Node, balance: int) -> None:
        self.node = node
        self.balance = balance
        self.holds: dict[uuid.UUID, int] = {}
        self.decided: set[uuid.UUID] = set()
        node.handler("prepare")(self.prepare)
        node.handler("decide")(self.decide)

    def prepare(self, request: Message) -> None:
        change = request.body[self.node.name]
        if request.transaction_id in self.decided:
            raise Refuse("the abort got here first")
        if self.balance + change + sum(min(0, held) for held in self.holds.values()) < 0:
            raise Refuse("insufficient funds")
        self.holds[request.transaction_id] = change

    def decide(self, request: Message) -> None:
        self.decided.add(request.transaction_id)
        change = self.holds.pop(request.transaction_id, 0)
        if request.body == "commit":
            self.balance += change


async def transfer(coordinator: Node, changes: dict[str, int]) -> str:
    """Both phases share one ID. A handler runs once for each action, however often it is resent."""
    tid, banks = uuid.uuid4(), all_of(changes)
    try:
        await coordinator.request(banks, "prepare", changes, tid=tid, retry=RETRY, timeout=1)
        decision, outcome = "commit", "committed"
    except TaskError as error:
        decision, outcome = "abort", f"aborted: {error}"
    # A bank that has voted yes can only wait, so the decision is repeated until all have it.
    while True:
        try:
            await coordinator.request(banks, "decide", decision, tid=tid, retry=RETRY, timeout=10)
            return outcome
        except TimeoutError:
            continue


async def main() -> None:
    north, south = Bank(Node("north", "tcp://127.0.0.1:0"), 100), Bank(Node("south", "tcp://127.0.0.1:0"), 0)
    async with north.node, south.node:
        peers = {bank.node.name: bank.node.url for bank in (north, south)}
        async with Node("coordinator", peers=peers) as coordinator:
            for _ in range(2):
                print(await transfer(coordinator, {"north": -70, "south": 70}))
                print(f"north has {north.balance}, south has {south.balance}")


if __name__ == "__main__":
    asyncio.run(main())
