"""Any sequence of calls ends each task once, as a naive model says it should, and leaves nothing behind."""

import gc
import weakref
from concurrent.futures import Future
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from taskreg import ErrorCode, RegistryClosed, TaskRegistry, majority
from taskreg.testing import VirtualClock

ids = st.sampled_from(["x", "y", "z"])
milliseconds = st.integers(1, 30)


@dataclass(eq=False)
class Reply:
    sender: str | None
    ok: bool


@dataclass(eq=False)
class Model:
    """One task or timer, by the rules and with no thought for speed."""

    number: int
    due: int
    tids: list = field(default_factory=list)
    expected: int = 0
    counts_itself: bool = False
    repeats: bool = False
    heard: list = field(default_factory=list)
    received: int = 0
    handle: object = None

    def takes(self, tid, sender, ok):
        if tid not in self.tids:
            return False
        passes = self.repeats or (sender is None and self.counts_itself and self.expected > len(set(self.tids)))
        if not passes and ((tid, sender, True) in self.heard or (tid, sender, ok) in self.heard):
            return False
        self.heard.append((tid, sender, ok))
        self.received += ok
        return True


@dataclass(eq=False)
class Poll:
    """A majority of `members`: a plain reply if it has an ID, and otherwise a gather."""

    number: int
    due: int
    tids: list
    members: str
    calls: dict = field(default_factory=dict)
    votes: dict = field(default_factory=dict)
    handle: object = None

    @property
    def received(self):
        return list(self.votes.values()).count("yes")

    def verdict(self):
        """The error that it has ended with, or False while it is pending."""
        votes, spare = list(self.votes.values()), (len(self.members) - 1) // 2
        if self.received > len(self.members) // 2:
            return None
        if len(votes) - self.received <= spare:
            return False
        return ErrorCode.REFUSED if votes.count("no") > spare else ErrorCode.UNREACHABLE


@dataclass(eq=False)
class Write:
    number: int
    due: int
    offset: int
    tids: tuple = ()
    handle: object = None


def count(message, current):
    current += message.ok


class Registry(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.clock = VirtualClock()
        self.errors = []
        self.tasks = TaskRegistry(driver=self.clock, on_error=self.errors.append)
        self.now = 0
        self.made = 0
        self.pending = []
        self.actual, self.predicted = [], []
        self.references = []
        self.log = self.tasks.watermark(majority(list("abc")))
        self.offsets = dict.fromkeys("abc", 0)

    def end(self, model, error):
        self.pending.remove(model)
        if isinstance(model, Write):
            self.predicted.append((model.number, error, sorted(self.offsets.values())[1]))
        elif isinstance(model, Poll):
            self.predicted.append((model.number, error, model.received))
            assert all(call.done() for call in model.calls.values())
        elif model.tids:
            self.predicted.append((model.number, error, model.received))
            heard = {tid for tid, _, _ in model.heard}
            assert set(model.handle.silent) == set(model.tids) - heard
            assert len(model.handle.responses) == model.received
        elif error is ErrorCode.TIMED_OUT:
            self.predicted.append(model.number)

    def noting(self, model):
        number = model.number
        return lambda error, received: self.actual.append((number, error, received))

    def having(self, kind):
        return [model for model in self.pending if isinstance(model, kind)]

    def vote(self, poll, node, vote):
        if node not in poll.members or node in poll.votes:
            return False
        poll.votes[node] = vote
        if poll.verdict() is not False:
            self.end(poll, poll.verdict())
        return True

    def begin(self, delay, *details, kind=Model):
        self.made += 1
        self.pending.append(kind(self.made, self.now + delay, *details))
        return self.pending[-1]

    @rule(
        tids=st.lists(ids, min_size=1, max_size=4),
        expected=st.integers(0, 4),
        counts_itself=st.booleans(),
        repeats=st.booleans(),
        timeout=milliseconds,
    )
    def schedule(self, tids, expected, counts_itself, repeats, timeout):
        model = self.begin(timeout, tids, expected, counts_itself, repeats)
        on_completion = self.noting(model)
        on_response = count if counts_itself else None
        model.handle = self.tasks.schedule_once(
            tids, expected, None, on_response, on_completion, timeout / 1000, repeats=repeats
        )
        self.references += [weakref.ref(model.handle), weakref.ref(on_completion)]
        if expected == 0:
            self.end(model, None)

    @rule(tid=ids, timeout=milliseconds)
    def expect(self, tid, timeout):
        poll = self.begin(timeout, [tid], "a", kind=Poll)
        poll.handle = self.tasks.expect(tid, peer="a", on_completion=self.noting(poll), timeout=timeout / 1000)
        self.references.append(weakref.ref(poll.handle))

    @rule(timeout=milliseconds)
    def gather(self, timeout):
        poll = self.begin(timeout, [], "abc", {node: Future() for node in "abc"}, kind=Poll)
        options = {"on_completion": self.noting(poll), "timeout": timeout / 1000, "stragglers": "cancel"}
        poll.handle = self.tasks.gather(majority(list("abc")), poll.calls.get, **options)
        self.references.append(weakref.ref(poll.handle))

    @rule(node=st.sampled_from("abc"), vote=st.sampled_from(["yes", "yes", "no", "lost"]))
    def return_from_calls(self, node, vote):
        for poll in self.having(Poll):
            if poll.calls and not (call := poll.calls[node]).done():
                call.set_exception(OSError()) if vote == "lost" else call.set_result({"ok": vote == "yes"})
                self.vote(poll, node, vote)

    @rule(node=st.sampled_from("abc"))
    def node_down(self, node):
        before = len(self.actual)
        self.tasks.node_down(node)
        # The order among quorums of different rules is not promised.
        self.actual[before:] = sorted(self.actual[before:], key=lambda ending: ending[0])
        for poll in self.having(Poll):
            self.vote(poll, node, "lost")

    @rule(ahead=st.integers(1, 3), timeout=milliseconds)
    def write(self, ahead, timeout):
        write = self.begin(timeout, self.log.value + ahead, kind=Write)
        write.handle = self.log.reached(write.offset, on_completion=self.noting(write), timeout=timeout / 1000)
        self.references.append(weakref.ref(write.handle))

    @rule(node=st.sampled_from("abc"), step=st.integers(1, 3))
    def acknowledge(self, node, step):
        self.offsets[node] += step
        assert self.log.advance(node, self.offsets[node])
        for write in sorted(self.having(Write), key=lambda write: write.offset):
            if write.offset <= sorted(self.offsets.values())[1]:
                self.end(write, None)

    @rule(tid=ids)
    def cancel_by_id(self, tid):
        tracking = [model for model in self.pending if tid in model.tids]
        assert self.tasks.cancel(tid) == len(tracking)
        for model in tracking:
            self.end(model, ErrorCode.CANCELLED)

    @rule(delay=milliseconds)
    def delay(self, delay):
        model = self.begin(delay)
        model.handle = self.tasks.schedule_delayed(delay / 1000, self.actual.append, model.number)
        self.references.append(weakref.ref(model.handle))

    @rule(tid=ids, sender=st.sampled_from([None, "a", "b"]), ok=st.booleans(), times=st.integers(1, 2))
    def respond(self, tid, sender, ok, times):
        for _ in range(times):
            reply = Reply(sender, ok)
            self.references.append(weakref.ref(reply))
            was_taken, takers = self.tasks.process_response(tid, reply), 0
            for model in [model for model in self.pending if tid in model.tids]:
                if isinstance(model, Poll):
                    takers += self.vote(model, sender or "a", "yes" if ok else "no")
                elif model.takes(tid, sender, ok):
                    takers += 1
                    if model.received >= model.expected:
                        self.end(model, None)
            assert was_taken == bool(takers)

    @precondition(lambda self: self.pending)
    @rule(pick=st.integers(0, 99))
    def cancel(self, pick):
        model = self.pending[pick % len(self.pending)]
        assert [model.handle.cancel(), model.handle.cancel()] == [True, False]
        self.end(model, ErrorCode.CANCELLED)

    @rule(step=st.integers(0, 12))
    def advance(self, step):
        self.now += step
        self.clock.advance(step / 1000)
        for model in sorted(self.pending, key=lambda model: model.due):
            if model.due <= self.now:
                self.end(model, ErrorCode.TIMED_OUT)

    @precondition(lambda self: len(self.pending) > 3)
    @rule()
    def close_and_reopen(self):
        self.tasks.close()
        for model in sorted(self.pending, key=lambda model: model.due):
            self.end(model, ErrorCode.SHUTDOWN)
        with pytest.raises(RegistryClosed):
            self.tasks.schedule_once("x", 1)
        self.tasks.__enter__()

    @invariant()
    def agrees_with_the_model(self):
        assert self.actual == self.predicted
        assert (self.tasks.stats().pending, self.errors) == (len(self.pending), [])
        waits = [model.handle.id for model in self.pending if model.tids or not isinstance(model, Model)]
        assert [each.id for each in self.tasks.snapshot()] == waits

    def teardown(self):
        self.advance(30)
        self.agrees_with_the_model()
        assert self.clock.poll() is None and self.tasks.join(0)
        assert not any(self.tasks.process_response(tid, None) for tid in "xyz")
        if any(reference() for reference in self.references):
            gc.collect()
        assert not any(reference() for reference in self.references)


TestRegistry = Registry.TestCase
TestRegistry.settings = settings(max_examples=200, stateful_step_count=40)
