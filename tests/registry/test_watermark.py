import weakref
from functools import reduce
from operator import and_, or_

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskreg import ErrorCode, RegistryClosed, TaskError, TaskRegistry, TaskTimeout, at_least, majority, weighted
from taskreg.testing import VirtualClock

THREE = majority(["a", "b", "c"])


@pytest.fixture
def log(tasks):
    return tasks.watermark(THREE)


def test_one_follower_cannot_fake_a_quorum(log):
    write = log.reached(3)
    assert [log.advance(*ack) for ack in [("b", 3), ("b", 3), ("b", 2), ("x", 9), ("b", 5)]] == [1, 0, 0, 0, 1]
    assert (log.value, write.done()) == (0, False)
    log.advance("c", 4)
    assert (write.result(), write.received, log.offsets) == (4, 4, {"a": 0, "b": 5, "c": 4})
    assert (log.reached(0).result(), log.reached(4).result(), log.reached(5).done()) == (4, 4, False)


def test_a_timeout_says_who_lagged_then(log, clock):
    write = log.reached(1040, timeout=1)
    log.advance("a", 1042)
    log.advance("b", 998)
    clock.advance(1)
    log.advance("c", 2000)
    with pytest.raises(TaskTimeout) as caught:
        write.result()
    assert str(caught.value) == "offset 1040 on 1 of 2 after 1.0 s: a at 1042, b at 998, c silent"
    assert (write.silent, write.received) == (["b", "c"], 998)


def test_of_many_nodes_the_error_names_those_that_lag_most(tasks):
    log = tasks.watermark(majority(range(1, 102)))
    for node in range(2, 102):
        log.advance(node, 200 - node)
    write = log.reached(500)
    write.cancel()
    with pytest.raises(TaskError, match=r": 101 at 99, .*, 88 more at 110 or past it, 1 silent; cancelled$"):
        write.result()


def test_cancel_ends_every_wait_before_any_callback_and_quotes_the_reason(log):
    first = log.reached(1, on_completion=lambda *_: [log.advance(node, 9) for node in "ab"])
    second = log.reached(2)
    assert [log.cancel("stepped down"), log.cancel()] == [2, 0]
    assert first.cancelled()
    with pytest.raises(TaskError, match=r"cancelled \(stepped down\)"):
        second.result()


def test_a_node_that_lost_its_data_counts_no_more(log):
    write = log.reached(5)
    log.advance("a", 5)
    log.forget("a")
    log.forget("outsider")
    log.advance("b", 5)
    assert not write.done() and log.advance("a", 1) and log.value == 1


def test_a_callback_that_raises_or_exits_strands_no_later_wait(log, errors):
    waits = [
        log.reached(1, on_completion=lambda *_: 1 / 0),
        log.reached(2, on_completion=lambda *_: exit()),
        log.reached(3),
    ]
    log.advance("a", 3)
    with pytest.raises(SystemExit):
        log.advance("b", 3)
    assert [wait.result() for wait in waits] == [3] * 3 and isinstance(errors.pop(), ZeroDivisionError)


def test_an_ended_wait_is_let_go_though_earlier_ones_are_pending(log):
    log.reached(1)
    waits = [log.reached(offset) for offset in (5, 3)]
    gone = [weakref.ref(wait) for wait in waits if wait.cancel()]
    waits.clear()
    assert [reference() for reference in gone] == [None, None]


def test_a_wait_outlives_its_watermark_and_ends_with_the_registry(tasks):
    write = tasks.watermark(THREE).reached(2**80)
    tasks.close()
    assert write.error is ErrorCode.SHUTDOWN
    with pytest.raises(RegistryClosed):
        tasks.watermark(THREE).reached(0)


@pytest.mark.parametrize(
    ("offset", "error"), [(-1, ValueError), (1.5, TypeError), (2.0, TypeError), ("3", TypeError), (True, TypeError)]
)
def test_a_bad_offset_changes_nothing(tasks, log, offset, error):
    for call in (lambda: log.reached(offset), lambda: log.advance("a", offset)):
        with pytest.raises(error, match="offset must be"):
            call()
    assert (tasks.stats().pending, log.offsets["a"]) == (0, 0)


def test_other_bad_input_names_its_cause(tasks, log):
    for call, named in [
        (lambda: tasks.watermark(["a"]), "uorum"),
        (lambda: log.reconfigure(["a"]), "uorum"),
        (lambda: log.advance(["a"], 1), "hashable"),
        (lambda: log.reached(1, on_completion=1), "on_completion"),
        (lambda: log.reached(1, timeout=None), "timeout"),
        (lambda: log.cancel(1), "str"),
    ]:
        with pytest.raises(TypeError, match=named):
            call()
    assert tasks.stats().pending == 0


nodes = st.sampled_from("abcdef")
weights = st.dictionaries(nodes, st.integers(0, 3), min_size=1)
groups = st.lists(nodes, min_size=1).map(majority) | weights.flatmap(
    lambda shares: st.integers(0, sum(shares.values())).map(lambda needed: weighted(shares, needed))
)
quorums = st.recursive(
    groups,
    lambda parts: st.builds(reduce, st.sampled_from([and_, or_]), st.lists(parts, min_size=2, max_size=3)),
    max_leaves=5,
)
offsets = st.integers(0, 12)
moves = st.one_of(
    *[st.tuples(st.just("advance"), nodes, offsets)] * 3,
    st.tuples(st.just("reached"), offsets),
    st.tuples(st.just("forget"), nodes),
    st.tuples(st.just("reconfigure"), quorums),
    st.tuples(st.just("give up"), offsets),
)


@given(quorums, st.lists(moves, min_size=10, max_size=60))
def test_the_value_and_the_order_of_endings_agree_with_brute_force(quorum, script):
    log = TaskRegistry(driver=VirtualClock()).watermark(quorum)
    at, value = dict.fromkeys(quorum.members, 0), 0
    waiting, ended, predicted = {}, [], []
    for number, (move, *given_) in enumerate(script):
        if move == "advance":
            node, offset = given_
            assert log.advance(node, offset) == (offset > at.get(node, offset))
            at = {other: max(old, offset) if other == node else old for other, old in at.items()}
        elif move == "reached":
            wait = given_[0], number
            waiting[wait] = log.reached(wait[0], on_completion=lambda error, n, w=wait: error or ended.append((w, n)))
        elif move == "forget":
            log.forget(*given_)
            at = {other: 0 if other == given_[0] else old for other, old in at.items()}
        elif move == "reconfigure":
            [quorum] = given_
            log.reconfigure(quorum)
            at = {node: at.get(node, 0) for node in quorum.members}
        elif waiting:
            assert waiting.pop(list(waiting)[given_[0] % len(waiting)]).cancel()
        held = [offset for offset in at.values() if quorum.is_won_by(node for node in at if at[node] >= offset)]
        value = max([value, *held])
        for wait in sorted(waiting):
            if wait[0] <= value:
                assert waiting.pop(wait).result() == value
                predicted.append((wait, value))
        assert (log.value, log.offsets, ended) == (value, at, predicted)


@pytest.mark.parametrize("size", [63, 64, 101])
def test_more_nodes_than_a_word_has_bits(tasks, size):
    log = tasks.watermark(at_least(size - 1, range(1, size + 1)))
    for node in range(size, 0, -1):
        log.advance(node, node)
        assert log.value == (2 if node <= 2 else 0)
