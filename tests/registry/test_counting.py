import contextvars
import enum
import logging
import pickle
import types
import uuid
from datetime import timedelta

import pytest

from taskreg import (
    CapacityExceeded,
    ErrorCode,
    Kind,
    Message,
    RegistryClosed,
    Status,
    Tally,
    TaskError,
    TaskRegistry,
    TaskTimeout,
    fbs,
)

TID = uuid.UUID(int=2**100 + 7)


def count_oks(message, current):
    if message.ok:
        current += 1


def ack(sender="", status=Status.OK, **fields):
    return Message(TID, sender=sender, status=status, **fields)


def test_callbacks_in_the_order_of_the_cpp_api(tasks):
    ended = []
    task = tasks.schedule_once(
        [1, 2, 3, 4], 2, lambda current, expected: current >= expected, count_oks, lambda *end: ended.append(end), 10
    )
    messages = [ack("a"), ack("b", Status.REFUSED), ack("c"), ack("d")]
    assert [tasks.process_response(tid, message) for tid, message in enumerate(messages, 1)] == [1, 1, 1, 0]
    assert ended == [(None, 2)] and type(ended[0][1]) is int
    assert (task.responses, task.refused, task.silent) == ([messages[0], messages[2]], {"b": messages[1]}, [4])


def test_a_timeout_ends_it_once_and_says_who_was_silent(tasks, clock):
    ended = []
    task = tasks.schedule_once(["x", "y", "z"], 3, on_completion=lambda *end: ended.append(end), timeout=0.25)
    tasks.process_response("x", ack("a"))
    tasks.process_response("x", ack("a"))
    clock.advance(1)
    assert not task.cancel()
    assert ended == [(ErrorCode.TIMED_OUT, 1)]
    with pytest.raises(TaskTimeout) as caught:
        task.result()
    assert str(caught.value) == "1 of 3 after 0.25 s: a ok, y and z silent; 1 repeat ignored"
    assert isinstance(caught.value, TimeoutError) and caught.value.task is task
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.code) == (TaskTimeout, str(caught.value), ErrorCode.TIMED_OUT)


def test_every_error_code_is_truthy():
    assert all(ErrorCode)


def test_a_late_ack_does_not_reach_the_next_task(tasks, clock):
    tasks.schedule_once("A", 1, timeout=1)
    clock.advance(1)
    second = tasks.schedule_once("B", 1)
    assert not tasks.process_response("A", "late")
    assert (second.done(), tasks.stats().unmatched) == (False, 1)


def test_repeats_cannot_fake_a_quorum(tasks):
    task = tasks.schedule_once(TID, 3, on_response=count_oks)
    assert [tasks.process_frame(ack(sender).encode()) for sender in "aaabb"] == [1, 0, 0, 1, 0]
    assert (task.received, tasks.stats().duplicates) == (2, 3)


def test_a_refusal_is_no_ack_and_does_not_use_up_the_later_ok(tasks):
    task = tasks.schedule_once(TID, 2)
    refusal = ack("a", Status.REFUSED)
    assert [tasks.process_response(TID, refusal) for _ in range(2)] == [True, False]
    assert (task.received, task.refused, task.silent) == (0, {"a": refusal}, [])
    assert [tasks.process_response(TID, message) for message in (ack("a"), ack("a"), refusal)] == [True, False, False]
    assert (task.received, task.refused) == (1, {})


@pytest.mark.parametrize(
    ("expected", "keywords", "passed"),
    [
        (3, {}, 1),
        (3, {"condition": lambda *_: False}, 1),
        (2, {"on_response": count_oks}, 1),
        (3, {"on_response": count_oks}, 2),
        (3, {"repeats": True}, 2),
    ],
)
def test_nameless_responses_count_once_for_each_id_unless_the_caller_counts(tasks, expected, keywords, passed):
    task = tasks.schedule_once(["x", "y", "y"], expected, **keywords)
    assert sum(tasks.process_response("x", ack()) for _ in range(2)) == task.received == passed


def test_repeats_true_passes_on_a_reply_in_parts(tasks):
    parts = []
    task = tasks.schedule_once(TID, 1, lambda *_: parts[-1] == "end", lambda m, _: parts.append(m.body), repeats=True)
    for body in ("one", "one", "end"):
        tasks.process_response(TID, ack("a", body=body))
    assert (parts, task.done(), task.error) == (["one", "one", "end"], True, None)


def test_expecting_nothing_completes_at_once(tasks):
    ended = []
    assert tasks.schedule_once([], 0, on_completion=lambda *end: ended.append(end)).result() == []
    assert ended == [(None, 0)]
    assert not tasks.schedule_once("x", 0, condition=lambda *_: 1).done()


class Colour(enum.IntEnum):
    RED = 1


SMALL = uuid.UUID(int=5)


@pytest.mark.parametrize(
    ("tracked", "same", "other"),
    [
        (TID, TID.bytes, TID.int),
        (TID.bytes, TID, str(TID)),
        (TID, bytearray(TID.bytes), TID.bytes[:15]),
        (SMALL, SMALL.bytes, 5),
        (5, 5.0, SMALL),
        (Colour.RED, 1, "1"),
        (TID.int, TID.int, TID),
        (2**70, float(2**70), uuid.UUID(int=2**70)),
        ("abc", "abc", "a"),
        (b"abc", b"abc", 97),
        (None, None, 0),
    ],
)
def test_a_lone_id_of_any_kind(tasks, tracked, same, other):
    task = tasks.schedule_once(tracked, 1)
    assert task.silent == [tracked]
    assert not tasks.process_response(other, None)
    assert tasks.process_response(same, None)


def test_ids_come_from_any_iterable_and_are_copied(tasks):
    ids = [("log", 1), ("log", 2)]
    from_list, from_generator = tasks.schedule_once(ids, 2), tasks.schedule_once((tid for tid in ids), 2)
    ids.clear()
    tasks.process_response(("log", 1), None)
    assert from_list.silent == from_generator.silent == [("log", 2)]


def test_each_task_on_a_shared_id_gets_the_response(tasks):
    first = tasks.schedule_once("x", 1, on_completion=lambda *_: second.cancel())
    second, third = tasks.schedule_once("x", 1), tasks.schedule_once(["x", "y"], 2)
    assert tasks.process_response("x", "hello")
    assert (first.responses, second.responses, third.responses) == (["hello"], [], ["hello"])


def test_keywords_override_the_message_and_any_object_can_vote(tasks):
    task = tasks.schedule_once("x", 9)
    tasks.process_response("x", {"json": 1}, sender=0)
    tasks.process_response("x", ack("claimed", Status.FAILED), sender="b", ok=True)
    tasks.process_response("x", ack("c"), ok=False)
    tasks.process_response("x", types.SimpleNamespace(sender="d", ok=0))
    assert (task.received, list(task.refused)) == (2, ["c", "d"])


def test_flatcs_message_has_a_sender_and_a_status(tasks):
    task = tasks.schedule_once(TID, 9)
    for message in (ack("a"), ack("a"), ack("b", Status.OVERLOADED), ack("c", kind=Kind.REQUEST)):
        tasks.process_response(TID, fbs.Message.GetRootAs(message.encode()))
    assert (task.received, list(task.refused)) == (1, ["b"])


def test_requests_and_bad_frames_complete_nothing(tasks):
    task = tasks.schedule_once(TID, 1)
    request, frame = ack("a", kind=Kind.REQUEST), ack("a", payload=b"1234").encode()
    assert not tasks.process_response(TID, request, ok=True)
    assert not any(map(tasks.process_frame, [request.encode(), bytes(64), frame[:20], b""]))
    assert (task.done(), tasks.stats().malformed, tasks.stats().unmatched) == (False, 3, 2)
    assert tasks.process_frame(memoryview(frame))


def test_what_an_ended_task_shows_cannot_be_changed(tasks):
    task = tasks.schedule_once(["x", "y"], 1)
    tasks.process_response("x", 1)
    task.result().append(2)
    task.silent.clear()
    assert (task.responses, task.silent) == ([1], ["y"])


def test_collect_succeeds_at_the_end_of_its_window_or_at_its_limit(tasks, clock):
    everyone, first_two = tasks.collect("x", timedelta(seconds=1)), tasks.collect("x", 1, limit=2)
    for sender in "aabc":
        tasks.process_response("x", sender, sender=sender)
    assert (everyone.done(), first_two.result()) == (False, ["a", "b"])
    clock.advance(1)
    assert (everyone.result(), tasks.stats().timed_out) == (["a", "b", "c"], 0)


def test_events_for_a_running_task_are_queued_not_nested(tasks):
    depth = deepest = 0

    def on_response(message, current):
        nonlocal depth, deepest
        depth += 1
        deepest = max(depth, deepest)
        current += 1
        tasks.process_response("x", None)
        depth -= 1

    task = tasks.schedule_once("x", 50_000, on_response=on_response)
    tasks.process_response("x", None)
    assert (task.error, task.received, deepest) == (None, 50_000, 1)


def test_a_timeout_waits_for_the_response_that_came_before_it(tasks, clock):
    def slow(message, current):
        clock.advance(5)
        current += 1

    task = tasks.schedule_once("x", 1, on_response=slow, timeout=1)
    tasks.process_response("x", None)
    assert (task.done(), task.error) == (True, None)


def test_cancelling_from_a_callback_completes_after_that_callback(tasks):
    seen = []

    def on_response(message, current):
        current += 1
        seen.append(task.cancel())

    task = tasks.schedule_once("x", 1, None, on_response, lambda *end: seen.append(end))
    tasks.process_response("x", None)
    assert seen == [True, (ErrorCode.CANCELLED, 0)] and task.cancelled()


@pytest.mark.parametrize("name", ["condition", "on_response"])
def test_a_deciding_callback_that_raises_fails_its_own_task_only(tasks, errors, name):
    broken, healthy = tasks.schedule_once("x", 1, **{name: lambda *_: 1 / 0}), tasks.schedule_once("x", 1)
    tasks.process_response("x", None)
    with pytest.raises(TaskError) as caught:
        broken.result()
    assert (caught.value.code, caught.value.__cause__) == (ErrorCode.FAILED, errors.pop())
    assert (healthy.result(), tasks.stats().failed, tasks.stats().callback_errors) == ([None], 1, 1)


@pytest.mark.parametrize("name", ["condition", "on_response"])
def test_a_coroutine_is_never_taken_as_true(tasks, errors, name):
    async def decide(*args):
        return False

    task = tasks.schedule_once("x", 1, **{name: decide})
    tasks.process_response("x", None)
    assert task.error is ErrorCode.FAILED and isinstance(errors.pop(), TypeError)


def test_errors_are_logged_with_the_tasks_id_even_if_on_error_raises(clock, caplog):
    for on_error in (None, lambda error: [][0]):
        tasks = TaskRegistry(driver=clock, on_error=on_error)
        task = tasks.schedule_once([], 0, on_completion=lambda *_: 1 / 0)
        record = caplog.records[-1]
        assert (record.name, record.levelno, record.exc_info[0]) == ("taskreg", logging.ERROR, ZeroDivisionError)
        assert f"task {task.id}" in record.message and task.error is None


def test_ctrl_c_in_a_callback_goes_up_after_the_task_has_ended(tasks):
    def interrupted(*args):
        raise KeyboardInterrupt

    told = []
    task = tasks.schedule_once("x", 1, on_completion=interrupted)
    task.add_done_callback(told.append)
    with pytest.raises(KeyboardInterrupt):
        tasks.process_response("x", None)
    task.add_done_callback(told.append)
    assert told == [task, task] and tasks.join(0)


def test_callbacks_see_the_context_of_the_scheduling_call(tasks, clock):
    variable = contextvars.ContextVar("variable", default="unset")
    seen = []

    def look(*args):
        seen.append(variable.get())

    def schedule():
        tasks.schedule_once("x", 1, look, look, look, 1)
        tasks.schedule_delayed(1, look)

    def schedule_twice_and_fire():
        schedule()
        variable.set("scheduler")
        schedule()
        variable.set("deliverer")
        tasks.process_response("x", None)
        clock.advance(1)

    contextvars.Context().run(schedule_twice_and_fire)
    assert seen == (["unset"] * 2 + ["scheduler"] * 2) * 2


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"tids": ["x", []]}, TypeError, "hashable"),
        ({"tids": []}, ValueError, "empty"),
        ({"expected": -1}, ValueError, "expected"),
        ({"expected": 1.5}, TypeError, "expected"),
        ({"condition": 10}, TypeError, "condition"),
        ({"on_response": "f"}, TypeError, "on_response"),
        ({"on_completion": 1}, TypeError, "on_completion"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"timeout": float("-inf")}, ValueError, "timeout"),
        ({"timeout": "1"}, TypeError, "timeout"),
        ({"timeout": True}, TypeError, "timeout"),
        ({"timeout": None}, TypeError, "timeout"),
    ],
)
def test_a_refused_call_names_the_cause_and_registers_nothing(tasks, arguments, error, cause):
    with pytest.raises(error, match=cause):
        tasks.schedule_once(**{"tids": ["x"], "expected": 1, **arguments})
    assert (tasks.stats().pending, tasks.process_response("x", None)) == (0, False)


def test_max_pending_counts_tasks_and_timers(clock):
    tasks = TaskRegistry(driver=clock, max_pending=2)
    tasks.schedule_once("x", 1, on_completion=lambda *_: tasks.schedule_once("next", 1))
    tasks.schedule_delayed(1, print)
    with pytest.raises(CapacityExceeded, match="max_pending"):
        tasks.collect("y", 1)
    assert not tasks.process_response("y", None)
    tasks.process_response("x", None)
    assert tasks.process_response("next", None)


def test_close_ends_everything_and_entering_reopens(tasks, clock):
    ended = []
    tasks.schedule_once("x", 1, on_completion=lambda *end: ended.append(end))
    timer = tasks.schedule_delayed(1, ended.append, "timer")
    tasks.close()
    tasks.close()
    for refused in (lambda: tasks.schedule_once("x", 1), lambda: timer.reschedule(1)):
        with pytest.raises(RegistryClosed):
            refused()
    assert timer.cancelled()
    with tasks:
        tasks.schedule_delayed(2, ended.append, "reopened")
        clock.advance(2)
    assert ended == [(ErrorCode.SHUTDOWN, 0), "reopened"]


def test_a_tally_behaves_as_its_number():
    tally = alias = Tally()
    alias += 3
    alias -= True
    assert tally == 2 and tally != 3 and 1 < tally <= 2.0 and 3 > tally >= Tally(2)
    assert (int(tally), tally + 1, 1 + tally, 5 - tally, 2 * tally, tally / 4, f"{tally:02}") == (
        2,
        3,
        3,
        3,
        4,
        0.5,
        "02",
    )
    with pytest.raises(TypeError):
        tally += 0.5
