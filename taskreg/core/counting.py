# Compiled by mypyc.
"""Tasks that count responses to a set of IDs: `schedule_once` and `collect`.

A response is known by its ID and its sender, and counts once. A refusal does not use up that sender's OK.
"""

from __future__ import annotations

from typing import Any, Final

from taskreg.core import explain
from taskreg.core.checks import require_callable, whole_number
from taskreg.core.durations import nanoseconds
from taskreg.core.events import Event
from taskreg.core.hub import Hub
from taskreg.core.ids import id_key, id_list, id_of
from taskreg.core.router import MUST_RUN, REPEAT, TAKEN
from taskreg.core.tally import Tally
from taskreg.core.task import FAILED, PENDING, SUCCESS, Task
from taskreg.core.timers import NEVER, tick_after

_NOBODY: Final = object()


class Rarities:
    """What most tasks never need, kept apart so that they stay small."""

    def __init__(self) -> None:
        # (key, sender) -> whether it was OK, for each response that `CountingTask._heard` does not name.
        self.others: dict[object, bool] = {}
        self.refusals: dict[object, object] = {}
        self.repeats = 0


class CountingTask(Task[list[Any]]):
    """With no callback to consult, a response is counted there and then, under the lock."""

    _keys: tuple[object, ...] = ()
    _expected: int = 0
    # Key -> the sender of its first response, if that was OK.
    _heard: dict[object, object] | None = None
    _counted: list[Any] | None = None
    _rarities: Rarities | None = None
    _ids_are_bytes: bool = False

    def _track(self, tids: list[Any], expected: int) -> None:
        self._keys = tuple(id_key(tid) for tid in tids)
        self._ids_are_bytes = len(tids) > 0 and isinstance(tids[0], bytes)
        self._expected = expected

    def _start(self, delay: int, complete: bool) -> None:
        hub = self._hub
        now = self._time = hub.now_ns()
        with hub.lock:
            self.id = hub.admit(True)
            hub.router.add(self._keys, self)
            if complete:
                self._end(SUCCESS)
            else:
                hub.arm(self, tick_after(now, delay))
        if complete:
            self._run()
        elif hub.attention:
            hub.attend()

    def _offer(self, key: object, message: object, sender: object, ok: bool) -> int:
        heard = self._heard
        if heard is None:
            heard = self._heard = {}
        if ok and key not in heard:
            heard[key] = sender
        elif not self._note_further(heard, key, message, sender, ok):
            return REPEAT
        return self._take(message, ok)

    def _take(self, message: object, ok: bool) -> int:
        if not ok:
            return TAKEN
        counted = self._counted
        if counted is None:
            counted = self._counted = [message]
        else:
            counted.append(message)
        if len(counted) >= self._expected and self._end(SUCCESS):
            return TAKEN | MUST_RUN
        return TAKEN

    def _note_further(
        self, heard: dict[object, object], key: object, message: object, sender: object, ok: bool
    ) -> bool:
        """Record a refusal, or a further response to one ID. False if it is a repeat to ignore."""
        rarities = self._rarities
        if rarities is None:
            rarities = self._rarities = Rarities()
        mark: object = (key, sender)
        before = True if heard.setdefault(key, _NOBODY) == sender else rarities.others.get(mark)
        if before is None or (ok and not before):
            rarities.others[mark] = ok
        elif not self._passes_repeat(sender):
            rarities.repeats += 1
            return False
        if not ok:
            rarities.refusals.setdefault(mark, message)
        return True

    def _passes_repeat(self, sender: object) -> bool:
        return False

    def _detach(self) -> None:
        self._hub.unroute(self, self._keys)

    def _received(self) -> int:
        return 0 if self._counted is None else len(self._counted)

    def _responses(self) -> list[Any]:
        return [] if self._counted is None else self._counted.copy()

    def _name(self, mark: Any) -> object:
        return id_of(mark[0], self._ids_are_bytes) if mark[1] is None else mark[1]

    def _refused(self) -> dict[Any, Any]:
        rarities = self._rarities
        if rarities is None:
            return {}
        # An OK withdraws its sender's refusal, unless each response stands for itself.
        return {
            self._name(mark): message
            for mark, message in rarities.refusals.items()
            if not rarities.others.get(mark) or self._passes_repeat(_sender(mark))
        }

    def _silent(self) -> list[Any]:
        heard = self._heard or {}
        return [id_of(key, self._ids_are_bytes) for key in dict.fromkeys(self._keys) if key not in heard]

    def _explain(self) -> str:
        rarities = self._rarities or Rarities()
        marks: list[object] = [(key, sender) for key, sender in (self._heard or {}).items() if sender is not _NOBODY]
        marks += [mark for mark, ok in rarities.others.items() if ok]
        clauses = explain.answers([self._name(mark) for mark in marks], self._refused())
        clauses += explain.together(self._silent(), "silent")
        score = (
            f"{self._received()} collected" if self._expected == NEVER else f"{self._received()} of {self._expected}"
        )
        return explain.account(score, self._time, self.error, clauses, rarities.repeats)


def _sender(mark: Any) -> object:
    return mark[1]


class Collection(CountingTask):
    """The end of its window is a success."""

    def _time_out(self) -> bool:
        return self._end(SUCCESS)


class JudgedTask(CountingTask):
    """Each response goes through the caller's `on_response` and `condition`, outside the lock."""

    _condition: Any = None
    _on_response: Any = None
    _tally: Tally | None = None
    _count: int = 0
    _failure: BaseException | None = None
    _passes_all: bool = False

    def _passes_repeat(self, sender: object) -> bool:
        if self._passes_all:
            return True
        # Whoever counts for themselves, and wants more than there are IDs, must see each nameless response.
        return sender is None and self._tally is not None and self._expected > len(set(self._keys))

    def _take(self, message: object, ok: bool) -> int:
        return TAKEN | MUST_RUN if self._post(Response(self, message, ok)) else TAKEN

    def _judge(self, message: object, ok: bool) -> None:
        if self._state != PENDING:
            return
        context = self._own_context()
        tally = self._tally
        try:
            if tally is None:
                count = self._count + 1 if ok else self._count
            else:
                self._decisive(context.run(self._on_response, message, tally), "on_response")
                count = tally.value
            with self._hub.lock:
                if self._state != PENDING:
                    return
                if count > self._count:
                    if self._counted is None:
                        self._counted = []
                    self._counted.append(message)
                self._count = count
            if self._condition is None:
                complete = count >= self._expected
            else:
                complete = bool(self._decisive(context.run(self._condition, count, self._expected), "condition"))
        except BaseException as error:
            self._failure = error
            self._try_end(FAILED)
            self._hub.report(error, self.id)
            return
        if complete:
            self._try_end(SUCCESS)

    def _received(self) -> int:
        return self._count

    def _cause(self) -> BaseException | None:
        return self._failure

    def _release(self) -> None:
        self._condition = None
        self._on_response = None


class Response(Event):
    def __init__(self, task: JudgedTask, message: object, ok: bool) -> None:
        self.task = task
        self.message = message
        self.ok = ok

    def handle(self) -> None:
        self.task._judge(self.message, self.ok)


def schedule_once(
    hub: Hub,
    tids: object,
    expected: object,
    condition: object,
    on_response: object,
    on_completion: object,
    timeout: object,
    repeats: object,
) -> Task[list[Any]]:
    needed = whole_number(expected, "expected")
    delay = nanoseconds(timeout, "timeout")
    ids = id_list(tids)
    complete = needed == 0 and condition is None
    if not ids and not complete:
        raise ValueError("tids is empty, so no response could ever arrive")
    if condition is None and on_response is None and not repeats:
        task = CountingTask(hub, on_completion)
    else:
        task = _judged(hub, condition, on_response, on_completion, bool(repeats))
    task._track(ids, needed)
    task._start(delay, complete)
    return task


def _judged(hub: Hub, condition: object, on_response: object, on_completion: object, repeats: bool) -> JudgedTask:
    task = JudgedTask(hub, on_completion)
    if condition is not None:
        require_callable(condition, "condition")
        task._condition = condition
    if on_response is not None:
        require_callable(on_response, "on_response")
        task._on_response = on_response
        task._tally = Tally()
    task._passes_all = repeats
    return task


def collect(hub: Hub, tid: object, window: object, limit: object) -> Task[list[Any]]:
    needed = NEVER if limit is None else whole_number(limit, "limit")
    task = Collection(hub, None)
    task._track([tid], needed)
    task._start(nanoseconds(window, "window"), needed == 0)
    return task
