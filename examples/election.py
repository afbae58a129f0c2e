"""Raft's leader election, run here on a simulated network. `python election.py [SEED]`

A real member would write `term` and `voted_for` to disk before it answers.
"""

import asyncio
import sys
from random import Random

from taskreg import Message, TaskError, Timer, majority
from taskreg.cluster import Node, Refuse
from taskreg.testing import SimNetwork

HEARTBEAT = 0.05
PATIENCE = (0.15, 0.3)


class Member:
    timer: Timer

    def __init__(self, node: Node, names: list[str], random: Random) -> None:
        self.node = node
        self.quorum = majority(names)
        self.random = random
        self.term = 0
        self.voted_for: str | None = None
        self.is_leader = False
        self.terms_led: list[int] = []
        node.handler("vote")(self.on_vote)
        node.handler("heartbeat")(self.on_heartbeat)

    async def start(self) -> None:
        await self.node.start()
        self.is_leader = False
        self.timer = self.node.registry.schedule_delayed(self.random.uniform(*PATIENCE), self.campaign)

    def follow(self, term: int) -> None:
        """Refuse an older term, and step down for a newer one."""
        if term < self.term:
            raise Refuse("stale term", self.term)
        if term > self.term:
            self.term, self.voted_for, self.is_leader = term, None, False

    def be_patient(self) -> None:
        self.timer.reschedule(self.random.uniform(*PATIENCE))

    def on_vote(self, request: Message) -> None:
        self.follow(request.body)
        if self.voted_for not in (None, request.sender):
            raise Refuse(f"voted for {self.voted_for}", self.term)
        self.voted_for = request.sender
        self.be_patient()

    def on_heartbeat(self, request: Message) -> None:
        self.follow(request.body)
        self.be_patient()

    def on_answer(self, name: str, reply: Message) -> None:
        # Also for answers that come after the quorum was decided.
        if isinstance(reply.body, int) and reply.body > self.term:
            self.follow(reply.body)

    async def ask(self, action: str, term: int) -> bool:
        """Whether a majority agreed, and the term is still this one."""
        if not self.node.running:
            return False
        try:
            await self.node.request(self.quorum, action, term, on_answer=self.on_answer, timeout=PATIENCE[0])
        except TaskError:
            return False
        return term == self.term

    async def campaign(self) -> None:
        if not self.node.running:
            return
        self.follow(term := self.term + 1)
        self.voted_for = self.node.name
        self.be_patient()
        if await self.ask("vote", term):
            self.is_leader = True
            self.terms_led.append(term)
            while self.is_leader and await self.ask("heartbeat", term):
                await asyncio.sleep(HEARTBEAT)
            if term == self.term:
                self.is_leader = False


async def main(network: SimNetwork) -> None:
    names = ["a", "b", "c", "d", "e"]
    members = [Member(network.node(name), names, network.random) for name in names]

    async def leader(other_than: Member | None = None) -> Member:
        while not (leaders := [member for member in members if member.is_leader and member is not other_than]):
            await asyncio.sleep(0.01)
        print(f"{network.time():.2f} s: {leaders[0].node.name} leads term {leaders[0].term}")
        return leaders[0]

    for member in members:
        await member.start()
    first = await leader()
    print(f"{first.node.name} is cut off")
    network.partition(first.node.name)
    await leader(other_than=first)


if __name__ == "__main__":
    network = SimNetwork(int(sys.argv[1]) if sys.argv[1:] else 0, loss=0.05)
    network.run(main(network))
