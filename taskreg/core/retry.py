# Compiled by mypyc.
"""A task that calls `attempt()` until it succeeds."""

from __future__ import annotations

from typing import Any

from taskreg.common.checks import require_callable
from taskreg.common.durations import nanoseconds
from taskreg.core.attempts import Alarm, follow
from taskreg.core.backoff import RetryPolicy
from taskreg.core.events import Call
from taskreg.core.reactor import Reactor
from taskreg.core.task import FAILED, PENDING, SUCCESS, Task
from taskreg.core.timers import NEVER, tick_after
from taskreg.quorum import explain


class RetryTask(Task[Any]):
    def __init__(self, reactor: Reactor, attempt: Any, policy: RetryPolicy) -> None:
        super().__init__(reactor, None)
        self._attempt = attempt
        self._policy = policy
        self._made = 0
        self._current: Any = None
        self._alarm: Alarm | None = None
        self._result: object = None
        self._failure: BaseException | None = None
        self._out_of_budget = False

    def _try(self) -> None:
        if self._state != PENDING:
            return
        self._made += 1
        try:
            result = self._own_context().run(self._attempt)
        except (KeyboardInterrupt, SystemExit) as interrupt:
            self._fail(interrupt)
            raise
        except BaseException as error:
            self._attempt_ended(None, error)
            return
        try:
            self._current = follow(self, result, self._attempt_ended)
        except TypeError as error:
            # Trying again cannot bring a loop.
            self._fail(error)
            return
        if self._current is None:
            self._attempt_ended(result, None)

    def _attempt_ended(self, value: object, error: BaseException | None) -> None:
        self._current = None
        if self._state != PENDING:
            return
        if error is None:
            self._result = value
            self._try_end(SUCCESS)
        elif not self._policy.permits(self._made, error):
            self._fail(error)
        elif not self._policy.spend_retry():
            self._out_of_budget = True
            self._fail(error)
        else:
            self._failure = error
            alarm = self._alarm = Alarm(self, self._try)
            wait = self._policy.delay(self._made, self._reactor.driver.chance)
            with self._reactor.lock:
                if self._state == PENDING:
                    alarm.set(wait)

    def _fail(self, error: BaseException) -> None:
        self._failure = error
        self._try_end(FAILED)

    def _detach(self) -> None:
        self._reactor.timers.remove(self)
        if self._alarm is not None:
            self._reactor.timers.remove(self._alarm)

    def _release(self) -> None:
        current = self._current
        self._current = None
        self._attempt = None
        self._alarm = None
        if self._code == SUCCESS:
            self._failure = None
        if current is not None:
            current.cancel()

    def _responses(self) -> list[Any]:
        return [self._result] if self._state != PENDING and self._code == SUCCESS else []

    def _value(self) -> Any:
        return self._result

    def _cause(self) -> BaseException | None:
        return self._failure

    def _explain(self) -> str:
        clauses = [] if self._failure is None else [f"the last failed{explain.aside(self._failure)}"]
        if self._out_of_budget:
            clauses.append("the retry budget is spent")
        score = f"{self._made} attempt{'' if self._made == 1 else 's'} and no success"
        return explain.account(score, self._time, None if self._code == FAILED else self.error, clauses)


def schedule_retry(reactor: Reactor, attempt: object, policy: object, timeout: object) -> Task[Any]:
    require_callable(attempt, "attempt")
    if not isinstance(policy, RetryPolicy):
        raise TypeError(f"policy must be a RetryPolicy, not {type(policy).__name__}")
    task = RetryTask(reactor, attempt, policy)
    now = task._time = reactor.now_ns()
    # With no timeout it still waits on the heap, which is where `close` finds it.
    tick = NEVER if timeout is None else tick_after(now, nanoseconds(timeout, "timeout"))
    with reactor.lock:
        task.id = reactor.admit(True)
        reactor.arm(task, tick)
        task._post(Call(task._try, ()))
    policy.note_first_attempt()
    task._run()
    return task
