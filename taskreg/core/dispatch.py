# Compiled by mypyc.
"""From a response, or the bytes of one, to the tasks that wait for it."""

from __future__ import annotations

from typing import Any

from taskreg.common.checks import attribute
from taskreg.core.ids import id_key
from taskreg.core.reactor import Reactor
from taskreg.core.router import MUST_RUN, NAMELESS, REPEAT, TAKEN, Route, Shared
from taskreg.errors import ProtocolError
from taskreg.wire.message import Message, decode


def process_response(reactor: Reactor, tid: object, message: Any, sender: object, ok: object) -> bool:
    key = id_key(tid)
    own_sender: object = None
    own_ok: object = True
    if isinstance(message, Message):
        if not message.is_response:
            return _unmatched(reactor)
        own_sender = message.sender
        own_ok = message.ok
    elif message is not None and type(message) is not dict:
        if attribute(message, "TransactionId", None) is None:
            own_sender = attribute(message, "sender", None)
            own_ok = attribute(message, "ok", True)
        elif message.Kind() != 0:
            return _unmatched(reactor)
        else:
            # flatc's bindings, known by their shape so that they need not be imported.
            own_sender = (message.Sender() or b"").decode()
            own_ok = message.Status() == 0
    if sender is None:
        sender = own_sender
    if isinstance(sender, str):
        if not sender:
            sender = None
    elif sender is not None:
        hash(sender)
    outcome = route(reactor, key, message, sender, bool(own_ok if ok is None else ok))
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
    outcome = route(reactor, id_key(message.raw_id), message, message.sender or None, message.ok)
    if outcome & NAMELESS:
        _malformed(reactor)
    return outcome & TAKEN != 0


def route(reactor: Reactor, key: object, message: object, sender: object, ok: bool) -> int:
    """Offer a response to whatever tracks `key`, and return the router's flags."""
    sharers: list[Route] | None = None
    outcome = 0
    with reactor.lock:
        target = reactor.router.table.get(key)
        if target is None:
            reactor.counts.unmatched += 1
            return 0
        if isinstance(target, Shared):
            sharers = list(target.routes)
        else:
            outcome = target._offer(key, message, sender, ok)
            if not outcome & TAKEN:
                _count_miss(reactor, outcome)
    if sharers is not None:
        return _route_to_each(reactor, sharers, key, message, sender, ok)
    if outcome & MUST_RUN:
        target._run()
    return outcome


def _route_to_each(
    reactor: Reactor, targets: list[Route], key: object, message: object, sender: object, ok: bool
) -> int:
    combined = 0
    for target in targets:
        with reactor.lock:
            # An earlier task's callback may have ended this one.
            shared = reactor.router.table.get(key)
            listening = isinstance(shared, Shared) and target in shared.routes
            outcome = target._offer(key, message, sender, ok) if listening else 0
        if outcome & MUST_RUN:
            target._run()
        combined |= outcome
    if not combined & TAKEN:
        with reactor.lock:
            _count_miss(reactor, combined)
    return combined


def _count_miss(reactor: Reactor, outcome: int) -> None:
    if outcome & REPEAT:
        reactor.counts.duplicates += 1
    elif not outcome & NAMELESS:
        reactor.counts.unmatched += 1


def _unmatched(reactor: Reactor) -> bool:
    with reactor.lock:
        reactor.counts.unmatched += 1
    return False


def _malformed(reactor: Reactor) -> bool:
    with reactor.lock:
        reactor.counts.malformed += 1
    return False
