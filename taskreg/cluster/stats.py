"""What a node reports about itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import accumulate

from taskreg.cluster.counts import LATENCY_BOUNDS, HandlerCounts, PeerCounts
from taskreg.core.durations import NS_PER_SECOND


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
    bounds = [*(bound / NS_PER_SECOND for bound in LATENCY_BOUNDS), float("inf")]
    return PeerStats(
        counts.up,
        counts.replies,
        counts.silences + unswept_silences,
        counts.queued_bytes,
        counts.latency_ns / NS_PER_SECOND,
        tuple(zip(bounds, accumulate(counts.latencies), strict=True)),
    )
