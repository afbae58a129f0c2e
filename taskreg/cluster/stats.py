"""What a node reports about itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields

from taskreg.cluster.counts import HandlerCounts, PeerCounts


@dataclass(frozen=True, slots=True)
class PeerStats:
    """`latency_buckets` pairs a bound in seconds with the number of timed replies that took no longer."""

    up: bool
    replies: int
    silences: int
    queued_bytes: int
    latency_sum: float
    latency_buckets: tuple[tuple[float, int], ...]


@dataclass(frozen=True, slots=True)
class NodeStats:
    """The first eight count what became of the requests received. They go on across `close()` and `start()`."""

    ok: int
    refused: int
    failed: int
    overloaded: int
    unknown_action: int
    replayed: int
    expired: int
    overdue: int
    malformed: int
    running: int
    replay_bytes: int
    peers: Mapping[str, PeerStats]


def node_stats(counts: HandlerCounts, peers: dict[str, PeerStats]) -> NodeStats:
    return NodeStats(**{field.name: getattr(counts, field.name) for field in fields(NodeStats)[:-1]}, peers=peers)


def peer_stats(counts: PeerCounts, unswept_silences: int) -> PeerStats:
    return PeerStats(
        counts.up,
        counts.replies,
        counts.silences + unswept_silences,
        counts.queued_bytes,
        counts.latency.total(),
        counts.latency.buckets(),
    )
