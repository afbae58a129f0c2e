"""Nodes that reach one another by name, through a NATS broker."""

from taskreg.cluster.transports.nats.transport import NatsTransport

__all__ = ["NatsTransport"]
