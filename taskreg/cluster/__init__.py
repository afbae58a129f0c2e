"""Quorum requests between nodes, over TCP or NATS."""

from taskreg.cluster.errors import MessageTooLarge, NodeClosed, Refuse
from taskreg.cluster.limits import Limits
from taskreg.cluster.node import Node
from taskreg.cluster.stats import NodeStats, PeerStats
from taskreg.cluster.transports.nats import NatsTransport
from taskreg.cluster.transports.tls import mutual_tls

__all__ = [
    "Limits",
    "MessageTooLarge",
    "NatsTransport",
    "Node",
    "NodeClosed",
    "NodeStats",
    "PeerStats",
    "Refuse",
    "mutual_tls",
]
