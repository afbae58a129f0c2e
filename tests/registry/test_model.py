"""Any sequence of calls ends each task once, as a naive model says it should, and leaves nothing behind."""

import gc
import weakref
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from taskreg import ErrorCode, RegistryClosed, TaskRegistry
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

    def end(self, model, error):
        self.pending.remove(model)
        if model.tids:
            self.predicted.append((model.number, error, model.received))
            heard = {tid for tid, _, _ in model.heard}
            assert set(model.handle.silent) == set(model.tids) - heard
            assert len(model.handle.responses) == model.received
        elif error is ErrorCode.TIMED_OUT:
            self.predicted.append(model.number)

    def begin(self, delay, *details):
        self.made += 1
        self.pending.append(Model(self.made, self.now + delay, *details))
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
        number = model.number

        def on_completion(error, received):
            self.actual.append((number, error, received))

        on_response = count if counts_itself else None
        model.handle = self.tasks.schedule_once(
            tids, expected, None, on_response, on_completion, timeout / 1000, repeats=repeats
        )
        self.references += [weakref.ref(model.handle), weakref.ref(on_completion)]
        if expected == 0:
            self.end(model, None)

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
            takers = [model for model in self.pending if model.takes(tid, sender, ok)]
            assert self.tasks.process_response(tid, reply) == bool(takers)
            for model in takers:
                if model.received >= model.expected:
                    self.end(model, None)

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

    def teardown(self):
        self.advance(30)
        self.agrees_with_the_model()
        assert self.clock.poll() is None and self.tasks.join(0)
        assert not any(self.tasks.process_response(tid, None) for tid in "xyz")
        if any(reference() for reference in self.references):
            gc.collect()
        assert not any(reference() for reference in self.references)


TestRegistry = Registry.TestCase
TestRegistry.settings = settings(max_examples=150, stateful_step_count=40)
