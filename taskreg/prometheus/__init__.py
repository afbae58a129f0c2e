"""Statistics for Prometheus, read at scrape time: `REGISTRY.register(Collector(node))`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

try:
    from prometheus_client import Metric
    from prometheus_client.registry import Collector as _Base
except ImportError:
    raise ImportError("taskreg.prometheus needs the prometheus extra: pip install 'taskreg[prometheus]'") from None

from taskreg.cluster import Node
from taskreg.prometheus import multiprocess, nodes, registries
from taskreg.registry import TaskRegistry

if TYPE_CHECKING:
    from taskreg.jobs import Scheduler

__all__ = ["Collector"]


class Collector(_Base):
    """Takes any mix of registries, nodes and schedulers. A node brings its registry along.

    With PROMETHEUS_MULTIPROC_DIR set, it gives a scrape nothing itself: its values are among `MultiProcessCollector`'s.
    """

    def __init__(self, *sources: TaskRegistry | Node | Scheduler) -> None:
        unique = list({id(source): source for source in sources}.values())
        if not unique:
            raise TypeError("give the collector a registry, a node or a scheduler to read")
        self._nodes = [source for source in unique if isinstance(source, Node)]
        self._schedulers = [_scheduler(source) for source in unique if not isinstance(source, Node | TaskRegistry)]
        if len({(node.cluster, node.name) for node in self._nodes}) < len(self._nodes):
            raise ValueError("two of these nodes have the same name and cluster, so their series would be one")
        wanted = [(source, "default") for source in unique if isinstance(source, TaskRegistry)]
        self._registries = registries.labelled([*((node.registry, node.name) for node in self._nodes), *wanted])
        self._publisher = None
        if multiprocess.is_enabled():
            self._publisher = multiprocess.publisher_for(frozenset(map(id, unique)), self._families)

    def collect(self) -> Iterator[Metric]:
        if self._publisher is None:
            return self._families()
        self._publisher.publish()
        return iter(())

    def _families(self) -> Iterator[Metric]:
        if self._registries:
            yield from registries.families(self._registries)
        if self._nodes:
            yield from nodes.families(self._nodes)
        if self._schedulers:
            from taskreg.prometheus import jobs

            yield from jobs.families(self._schedulers)


def _scheduler(source: object) -> Scheduler:
    from taskreg.jobs import Scheduler

    if not isinstance(source, Scheduler):
        raise TypeError(f"a source must be a TaskRegistry, a Node or a Scheduler, not {type(source).__name__}")
    return source
