# Compiled by mypyc.
"""From a response, or the bytes of one, to the tasks that wait for it."""

from __future__ import annotations

from typing import Any

from mypy_extensions import i64

from taskreg.common.checks import attribute
from taskreg.common.keys import key_of
from taskreg.core.reactor import Reactor
from taskreg.core.router import MUST_RUN, NAMELESS, REPEAT, TAKEN, Route, SharedRoute
from taskreg.errors import ProtocolError
from taskreg.quorum.answers import is_bare, is_ok
from taskreg.wire.message import Message, decode


def process_response(reactor: Reactor, tid: object, message: Any, sender: object, ok: object) -> bool:
    key = reactor.ids.key(tid)
    if isinstance(message, Message):
        if not message.is_response:
            return _unmatched(reactor)
        if sender is None:
            sender = message.sender
        is_yes = message.ok if ok is None else bool(ok)
    elif is_bare(message):
        is_yes = ok is None or bool(ok)
    elif type(message) is dict or attribute(message, "TransactionId", None) is None:
        if sender is None and type(message) is not dict:
            sender = attribute(message, "sender", None)
        is_yes = is_ok(message) if ok is None else bool(ok)
    else:
        # flatc's bindings, known by their shape so that they need not be imported.
        if message.Kind() != 0:
            return _unmatched(reactor)
        if sender is None:
            sender = (message.Sender() or b"").decode()
        is_yes = bool(message.Status() == 0 if ok is None else ok)
    if isinstance(sender, str) and not sender:
        sender = None
    elif sender is not None and type(sender) is not str:
        sender = key_of(sender, "a sender")
    outcome = route(reactor, key, message, sender, is_yes)
    if outcome & NAMELESS:
        raise TypeError("a quorum needs to know who answered: give the message a sender, or pass sender=")
    return outcome & TAKEN != 0


def process_frame(reactor: Reactor, data: object) -> bool:
    try:
        message = decode(data)
    except ProtocolError:
        return _malformed(reactor)
    if not message.is_response:
        return _unmatched(reactor)
    outcome = route(reactor, reactor.ids.bytes_key(message.raw_id), message, message.sender or None, message.ok)
    if outcome & NAMELESS:
        _malformed(reactor)
    return outcome & TAKEN != 0


def route(reactor: Reactor, key: object, message: object, sender: object, ok: bool) -> i64:
    """Offer a response to whatever tracks `key`, and return the router's flags."""
    sharers: list[Route] | None = None
    outcome: i64 = 0
    with reactor.lock:
        target = reactor.router.find(key)
        if target is None:
            reactor.counts.note_unmatched()
            return 0
        if isinstance(target, SharedRoute):
            sharers = list(target.routes)
        else:
            outcome = target._offer(key, message, sender, ok)
            if not outcome & TAKEN:
                _count_miss(reactor, outcome)
    if sharers is not None:
        return _route_to_each(reactor, sharers, key, message, sender, ok)
    if outcome & MUST_RUN:
        target._run()
    else:
        reactor.attend()
    return outcome


def _route_to_each(
    reactor: Reactor, targets: list[Route], key: object, message: object, sender: object, ok: bool
) -> i64:
    combined: i64 = 0
    for target in targets:
        with reactor.lock:
            # An earlier task's callback may have ended this one.
            outcome = target._offer(key, message, sender, ok) if reactor.router.tracks(key, target) else 0
        if outcome & MUST_RUN:
            target._run()
        combined |= outcome
    if not combined & TAKEN:
        with reactor.lock:
            _count_miss(reactor, combined)
    reactor.attend()
    return combined


def _count_miss(reactor: Reactor, outcome: i64) -> None:
    if outcome & REPEAT:
        reactor.counts.note_duplicate()
    elif not outcome & NAMELESS:
        reactor.counts.note_unmatched()


def _unmatched(reactor: Reactor) -> bool:
    with reactor.lock:
        reactor.counts.note_unmatched()
    return False


def _malformed(reactor: Reactor) -> bool:
    with reactor.lock:
        reactor.counts.note_malformed()
    return False
