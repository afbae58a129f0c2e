import pytest
from cluster.rigs import failure
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from taskreg import TaskRegistry, all_of
from taskreg.cluster import Node
from taskreg.prometheus import Collector


def scraper(*sources):
    metrics = CollectorRegistry()
    metrics.register(Collector(*sources))

    def scrape(name, **labels):
        families = text_string_to_metric_families(generate_latest(metrics).decode())
        samples = [sample for family in families for sample in family.samples if sample.name == f"taskreg_{name}"]
        [value] = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return value

    return scrape


def test_registries_are_read_at_scrape_time(tasks, clock):
    scrape = scraper(tasks, TaskRegistry(), tasks)
    tasks.schedule_once("id", 1, timeout=1)
    assert (scrape("pending", registry="default"), scrape("pending", registry="default-2")) == (1, 0)
    clock.advance(1)
    assert scrape("tasks_total", registry="default", outcome="timed_out") == 1


def test_nodes_give_their_outcomes_and_each_peers_replies_silences_and_latency(sim):
    @sim.run
    async def scenario():
        sim.network.set_faults(delay=0.004)
        a, b = await sim.start("ab")
        scrape = scraper(a, b, a.registry)
        await a.request(all_of(["a", "b"]), "echo")
        sim.network.partition("a")
        await failure(a.call("b", "echo", timeout=0.1))
        of_b = {"node": "a", "peer": "b"}
        assert [scrape(f"peer_{name}", **of_b) for name in ("replies_total", "silences_total", "up")] == [1, 1, 0]
        assert [scrape("peer_latency_seconds_bucket", le=le, **of_b) for le in ("0.005", "0.01", "+Inf")] == [0, 1, 1]
        assert scrape("node_requests_total", node="b", outcome="ok") == 1
        assert scrape("tasks_total", registry="a", outcome="completed") == 1


def test_a_scheduler_is_a_source_too(tasks):
    from taskreg.jobs import Scheduler

    with Scheduler() as jobs:
        names = {family.name for family in Collector(tasks, jobs).collect()}
    assert "taskreg_pending" in names and any("job" in name for name in names)


def test_what_cannot_be_read_is_refused():
    with pytest.raises(TypeError, match="not str"):
        Collector("node")
    with pytest.raises(ValueError, match="same name"):
        Collector(Node("a"), Node("a"))
