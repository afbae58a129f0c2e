"""A Raft log on three nodes, whose clients wait until their entry is safe. `python replicated_log.py`

It adds replication to election.py. A follower's ack covers every entry up to an offset, so the leader feeds those
offsets to a `Watermark`, and each client waits on that.

A real member would write `term`, `voted_for` and `log` to disk before it answers. A client that asks again after a
timeout may have its entry appended twice.
"""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass
from random import Random

from taskreg import Message, TaskError, Timer, Watermark, majority
from taskreg.cluster import Node, Refuse

HEARTBEAT = 0.05
PATIENCE = (0.15, 0.3)
BATCH = 100


@dataclass
class Entry:
    term: int
    value: str | None


@dataclass
class Candidacy:
    term: int
    last: tuple[int, int]  # the term of its last entry, and the length of its log


@dataclass
class Append:
    term: int
    after: int  # how many entries precede these
    after_term: int
    entries: list[Entry]
    committed: int


class Member:
    timer: Timer

    def __init__(self, node: Node, names: list[str], random: Random) -> None:
        self.node = node
        self.others = [name for name in names if name != node.name]
        self.quorum = majority(names)
        self.random = random
        self.term = 0
        self.voted_for: str | None = None
        self.log: list[Entry] = []
        self.committed = 0  # this many entries will be in every later leader's log
        self.copies: Watermark | None = None  # while it leads: how much of its log each member has
        self.grown = asyncio.Event()
        node.handler("vote")(self.on_vote)
        node.handler("append")(self.on_append)
        node.handler("write")(self.on_write)

    async def start(self) -> None:
        self.copies = None
        await self.node.start()
        self.timer = self.node.registry.schedule_delayed(self.random.uniform(*PATIENCE), self.campaign)

    def term_at(self, length: int) -> int:
        return self.log[length - 1].term if length else 0

    def be_patient(self) -> None:
        self.timer.reschedule(self.random.uniform(*PATIENCE))

    def follow(self, term: int) -> None:
        """Refuse an older term, and step down for a newer one."""
        if term < self.term:
            raise Refuse("stale term", self.term)
        if term > self.term:
            self.term, self.voted_for = term, None
            copies, self.copies = self.copies, None
            if copies is not None:
                # The next leader may put other entries at these offsets, so no client may go on waiting for them.
                copies.cancel("no longer the leader")
                self.be_patient()

    def on_answer(self, name: str, reply: Message) -> None:
        if not reply.ok and isinstance(reply.body, int) and reply.body > self.term:
            self.follow(reply.body)

    # As a follower

    def on_vote(self, request: Message) -> None:
        candidacy = request.body_as(Candidacy)
        self.follow(candidacy.term)
        if self.voted_for not in (None, request.sender):
            raise Refuse(f"voted for {self.voted_for}")
        if candidacy.last < (self.term_at(len(self.log)), len(self.log)):
            raise Refuse("its log is behind")
        self.voted_for = request.sender
        self.be_patient()

    def on_append(self, request: Message) -> tuple[bool, int]:
        """Whether the entries fit onto its log, and the offset from which the leader should go on."""
        append = request.body_as(Append)
        self.follow(append.term)
        self.be_patient()
        if append.after > len(self.log) or self.term_at(append.after) != append.after_term:
            return False, self.committed
        for index, entry in enumerate(append.entries, append.after):
            # Only a conflict cuts the log: this may be an old request that was overtaken.
            if index == len(self.log) or self.log[index].term != entry.term:
                self.log[index:] = [entry]
        matched = append.after + len(append.entries)
        self.committed = max(self.committed, min(append.committed, matched))
        return True, matched

    # As a candidate, and then the leader

    async def campaign(self) -> None:
        if not self.node.running:
            return
        self.follow(term := self.term + 1)
        self.voted_for = self.node.name
        self.be_patient()
        candidacy = Candidacy(term, (self.term_at(len(self.log)), len(self.log)))
        try:
            await self.node.request(self.quorum, "vote", candidacy, on_answer=self.on_answer, timeout=PATIENCE[0])
        except TaskError:
            return
        if term == self.term:
            self.timer.cancel()
            # A new watermark for each term: offsets from an earlier one were about another log.
            self.copies = copies = self.node.registry.watermark(self.quorum)
            self.add(copies, None)  # older entries are safe only behind one of this term
            await asyncio.gather(*[self.replicate(name, copies) for name in self.others])

    def add(self, copies: Watermark, value: str | None) -> int:
        self.log.append(Entry(self.term, value))
        self.note_copy(copies, self.node.name, len(self.log))
        self.grown.set()
        return len(self.log)

    def note_copy(self, copies: Watermark, name: str, offset: int) -> None:
        copies.advance(name, offset)
        if self.term_at(copies.value) == self.term:
            self.committed = max(self.committed, copies.value)

    async def replicate(self, name: str, copies: Watermark) -> None:
        after = len(self.log) - 1
        while self.copies is copies and self.node.running:
            append = Append(self.term, after, self.term_at(after), self.log[after : after + BATCH], self.committed)
            try:
                reply = await self.node.call(name, "append", append, on_answer=self.on_answer, timeout=2 * HEARTBEAT)
            except TaskError:
                await asyncio.sleep(HEARTBEAT / 2)
                continue
            fits, after = reply.body
            if fits and self.copies is copies:
                self.note_copy(copies, name, after)
            if after == len(self.log):
                self.grown.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.grown.wait(), HEARTBEAT)

    async def on_write(self, request: Message) -> int:
        if self.copies is None:
            raise Refuse("not the leader")
        offset = self.add(self.copies, request.body_as(str))
        try:
            await self.copies.reached(offset, timeout=request.time_left() or 1)
        except TaskError as error:
            raise Refuse(str(error)) from None  # it says who lags. The entry may still be committed later.
        return offset


async def write(client: Node, names: list[str], value: str) -> int:
    """Ask each member in turn until one has committed `value`, and give its offset."""
    members = itertools.cycle(names)
    while True:
        try:
            return (await client.call(next(members), "write", value, timeout=0.5)).body_as(int)
        except TaskError:
            await asyncio.sleep(HEARTBEAT / 2)


async def main() -> None:
    names = ["a", "b", "c"]
    members = [Member(Node(name, "tcp://127.0.0.1:0"), names, Random()) for name in names]
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(Node("client"))
        for member in members:
            await member.start()
            stack.push_async_callback(member.node.close)
        for node in [client, *(member.node for member in members)]:
            for member in members:
                node.add_peer(member.node.name, member.node.url)

        print("red is at offset", await write(client, names, "red"))
        leader = max(members, key=lambda member: (member.copies is not None, member.term))
        await leader.node.close()
        members.remove(leader)
        print(f"{leader.node.name}, the leader, has stopped")
        print("green is at offset", offset := await write(client, names, "green"))
        for member in members:
            while member.committed < offset:
                await asyncio.sleep(HEARTBEAT)
            print(f"{member.node.name} has", *[entry.value for entry in member.log[:offset] if entry.value])


if __name__ == "__main__":
    asyncio.run(main())
