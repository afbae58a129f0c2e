"""Plain request and reply, and finding pending tasks without their handles."""

import asyncio
import uuid
from concurrent.futures import Future
from unittest import mock

import pytest

from taskreg import ErrorCode, FrameReader, Message, RetryPolicy, TaskError, TaskRegistry, TaskTimeout, majority
from taskreg.cluster import Node
from taskreg.testing import SimNetwork
from taskreg.wire import size_prefixed

THREE = majority(["a", "b", "c"])


@pytest.mark.parametrize("peer", [None, "a"])
def test_expect_gives_the_one_reply_which_needs_no_sender(tasks, peer):
    tid, ended = uuid.uuid4(), []
    task = tasks.expect(tid, peer=peer, on_completion=lambda *end: ended.append(end))
    assert [tasks.process_frame(Message(tid, body=body).encode()) for body in "12"] == [True, False]
    assert (task.result().body, ended, task.silent) == ("1", [(None, 1)], [])


def test_a_refusal_ends_it_at_once(tasks):
    task = tasks.expect(("order", 1), peer="a")
    tasks.process_response(("order", 1), {"ok": False, "reason": "disk full"})
    with pytest.raises(TaskError, match=r"0 of 1 after 0.0 s: a refused \(disk full\)$") as caught:
        task.result()
    assert caught.value.code is ErrorCode.REFUSED


def test_a_reply_from_another_than_the_peer_is_not_the_reply(tasks, clock):
    task = tasks.expect("x", peer="a", timeout=1)
    assert not tasks.process_response("x", "stored", sender="b")
    clock.advance(1)
    with pytest.raises(TaskTimeout, match=r"a silent$"):
        task.result()


@pytest.mark.parametrize("earlier_call", [False, True])
def test_node_down_reaches_exactly_the_waits_that_name_the_node(tasks, earlier_call):
    if earlier_call:
        tasks.node_down("a")
    hit = [tasks.expect(1, peer="a"), tasks.schedule_quorum(2, majority("a")), tasks.schedule_quorum(2, majority("a"))]
    spared = [tasks.expect(3, peer="b"), tasks.expect(4), tasks.schedule_quorum(5, THREE), tasks.schedule_once("a", 1)]
    tasks.expect(6, peer="a").cancel()
    tasks.node_down("a")
    assert [task.error for task in hit] == [ErrorCode.UNREACHABLE] * 3 and not any(task.done() for task in spared)
    with pytest.raises(TaskError, match=r"a unreachable$"):
        hit[0].result()


@pytest.mark.parametrize(
    ("keywords", "error"), [({"peer": ""}, ValueError), ({"peer": []}, TypeError), ({"tid": []}, TypeError)]
)
def test_bad_input_to_expect_registers_nothing(tasks, keywords, error):
    with pytest.raises(error):
        tasks.expect(**{"tid": "x", **keywords})
    assert tasks.stats().pending == 0


def test_cancel_ends_every_pending_task_that_tracks_the_id(tasks):
    tid = uuid.uuid4()
    decided = tasks.schedule_quorum(tid, majority(["a", "b"]))
    tasks.process_response(tid, None, sender="a", ok=False)
    tracking = [tasks.expect(tid), tasks.schedule_once(["y", tid], 2), tasks.schedule_quorum(tid, THREE)]
    other = tasks.expect("y")
    assert [tasks.cancel(tid.bytes, "client left"), tasks.cancel(tid), tasks.cancel("unknown")] == [3, 0, 0]
    for task in tracking:
        with pytest.raises(TaskError, match=r"; cancelled \(client left\)$"):
            task.result()
    assert decided.error is ErrorCode.REFUSED and not other.done()


@pytest.mark.parametrize("first_seen", [uuid.UUID(int=2**100), bytes(16)], ids=["UUID", "bytes"])
@pytest.mark.parametrize("tid", [None, uuid.UUID(int=7), uuid.UUID(int=2**100 + 7)])
def test_cancel_finds_a_nodes_requests_by_the_ids_that_a_snapshot_shows(first_seen, tid):
    network = SimNetwork()

    async def main():
        async with Node("a", transport=network, peers={}) as node:
            tasks = node.registry
            tasks.expect(first_seen).cancel()
            for action in ("prepare", "commit"):
                node.handler(action)(lambda request: asyncio.sleep(1, "done"))
            calls = [node.call("a", action, tid=tid) for action in ("prepare", "commit")]
            shown = {each.tids[0] for each in tasks.snapshot()}
            spared = node.call("a", "commit", tid=uuid.UUID(int=8))
            assert not tasks.process_response(uuid.UUID(int=8), "not its reply", sender="a")
            assert sum(tasks.cancel(each, "stuck") for each in shown) == 2
            for call in calls:
                with pytest.raises(TaskError, match=r"; cancelled \(stuck\)$"):
                    await call
            assert (await spared).body == "done" and tasks.cancel(uuid.UUID(int=8)) == 0

    network.run(main())


SLOW_CALLBACKS = {
    "send": lambda tasks, slow: tasks.schedule_quorum("x", majority("a"), send=slow, timeout=1),
    "attempt": lambda tasks, slow: tasks.schedule_retry(slow, RetryPolicy(), timeout=1),
}


@pytest.mark.parametrize("kind", SLOW_CALLBACKS)
def test_a_task_whose_timeout_waits_for_its_callback_is_still_shown_and_closed(tasks, clock, kind):
    seen = []

    def slow(*node):
        clock.advance(2)
        seen.extend([[(each.age, each.time_left) for each in tasks.snapshot()], clock.next_deadline()])
        tasks.close()

    assert SLOW_CALLBACKS[kind](tasks, slow).error is ErrorCode.SHUTDOWN
    assert seen == [[(2, 0)], None]


@pytest.mark.parametrize(("node", "code"), [("a", ErrorCode.UNREACHABLE), ("other", ErrorCode.TIMED_OUT)])
def test_the_first_node_down_may_come_while_a_timeout_waits_for_a_callback(tasks, clock, node, code):
    task = SLOW_CALLBACKS["send"](tasks, lambda _: (clock.advance(2), tasks.node_down(node)))
    assert (task.done(), task.error, tasks.stats().pending) == (True, code, 0)


def test_a_snapshot_shows_the_oldest_pending_tasks_of_every_kind(tasks, clock):
    tid = uuid.uuid4()
    quorum = tasks.schedule_quorum(tid, majority(list("abcde")), timeout=60)
    tasks.process_response(tid, None, sender="a")
    tasks.process_response(tid, "disk full", sender="b", ok=False)
    clock.advance(2)
    tasks.schedule_delayed(1, print)
    tasks.expect("ended").cancel()
    tasks.schedule_once(["x", "y"], 2, timeout=5)
    tasks.gather(THREE, lambda node: Future(), hedge=1)
    tasks.watermark(THREE).reached(7)
    tasks.schedule_retry(lambda: 1 / 0, RetryPolicy())

    [first], everything = tasks.snapshot(1), tasks.snapshot()
    assert (first.id, first.tids, first.age, first.time_left) == (quorum.id, [tid], 2, 58)
    assert (first.received, first.refused, first.silent) == (1, {"b": "disk full"}, ["c", "d", "e"])
    assert [str(each).partition(": ")[2] for each in everything] == [
        "1 of 3 after 2.0 s: a ok, b refused (disk full), c, d and e silent",
        "0 of 2 after 0.0 s: x and y silent",
        "0 of 2 after 0.0 s: a and b silent, c not asked",
        "offset 7 on 0 of 2 after 0.0 s: a, b and c silent",
        "1 attempt and no success after 0.0 s: the last failed (ZeroDivisionError: division by zero)",
    ]
    assert everything[-1].time_left is None and tasks.snapshot(0) == []
    with pytest.raises(ValueError, match="limit"):
        tasks.snapshot(-1)


def test_process_frames_takes_what_a_reader_returns_and_goes_on_past_junk(tasks):
    tid = uuid.uuid4()
    task = tasks.schedule_quorum(tid, THREE)
    frames = [Message(tid, sender=sender).encode() for sender in "aaxb"]
    stream = b"".join(map(size_prefixed, [frames[0], b"junk", *frames[1:]]))
    assert tasks.process_frames(FrameReader().feed(stream)) == 2
    stats = tasks.stats()
    assert (task.received, stats.malformed, stats.duplicates, stats.unmatched) == (2, 1, 1, 1)
    with pytest.raises(TypeError, match="FrameReader"):
        tasks.process_frames(stream)


def test_a_subclass_or_a_mock_may_replace_any_call(clock):
    class Logging(TaskRegistry):
        def process_response(self, tid, message, **keywords):
            return super().process_response(tid, message.upper(), **keywords)

    tasks = Logging(driver=clock)
    task = tasks.expect("x")
    assert tasks.process_response("x", "ack") and task.result() == "ACK"
    with mock.patch.object(TaskRegistry, "expect", return_value="mocked"):
        assert TaskRegistry(driver=clock).expect("x") == "mocked"


def test_the_documented_methods_do_what_the_bound_ones_do(tasks, clock):
    tid, fired = uuid.uuid4(), []
    waits = [
        TaskRegistry.schedule_once(tasks, tid, 1, timeout=1, repeats=True),
        TaskRegistry.schedule_quorum(tasks, tid, majority("a"), send=fired.append, accept=bool, timeout=1),
        TaskRegistry.expect(tasks, tid, peer="a", timeout=1),
        TaskRegistry.collect(tasks, tid, 1, limit=1),
        TaskRegistry.gather(tasks, majority("b"), str, on_answer=lambda node, _: fired.append(node), timeout=1),
        TaskRegistry.schedule_retry(tasks, int, RetryPolicy(), timeout=1),
    ]
    TaskRegistry.schedule_delayed(tasks, 0, fired.append, "c")
    frame = Message(tid, sender="a").encode()
    assert TaskRegistry.process_frames(tasks, [frame]) == 1 and not TaskRegistry.process_frame(tasks, frame)
    clock.advance(0)
    assert [(wait.done(), wait.error) for wait in waits] == [(True, None)] * 6 and fired == ["a", "b", "c"]
