"""Operations whose cost should be linear in `size`. Each prepares, yields, and then does what is measured."""

from durable.owners import DAY

from taskreg import all_of
from taskreg.jobs import JobState
from taskreg.jobs.stores.protocol import Action


def declare(owner, size, keywords):
    with owner.jobs.batch():
        for number in range(size):
            owner.declare(str(number), **keywords(number))


def chain(owner, size, **more):
    declare(owner, size, lambda number: {"after": str(number - 1) if number else None, **more})


def replacing_a_chain(site, owner, size):
    chain(owner, size)
    yield
    chain(owner, size, args=[1], replace=True)
    assert owner.store.counts()[JobState.WAITING] == size - 1


def failing_and_reviving_a_chain(site, owner, size):
    chain(owner, size)
    yield
    owner.work(Action.FAIL)
    assert owner.store.counts()[JobState.BLOCKED] == size - 1
    owner.store.retry("0")
    assert owner.store.counts()[JobState.WAITING] == size - 1


def a_job_with_many_parents(site, owner, size):
    declare(owner, size, lambda number: {})
    yield
    owner.declare("last", after=map(str, range(size)))
    assert owner.work(workers=20)[-1].id == "last"
    assert len(owner.declare("last", after=map(str, range(size))).stored().after) == size


def a_job_with_many_children(site, owner, size):
    yield
    declare(owner, size, lambda number: {"after": "0" if number else None})
    assert len(owner.work(workers=20)) == size


def different_amounts(site, owner, size):
    declare(owner, size, lambda number: {"needs": {"memory": 100_000 + number}})
    yield
    assert len(owner.work(workers=20, free={"memory": 2_000_000}, limits={"memory": 2_000_000})) == size


def different_resources(site, owner, size):
    declare(owner, size, lambda number: {"needs": {f"host {number}": 1}})
    limits = {f"host {number}": 1 for number in range(size)}
    yield
    assert len(owner.work(workers=20, free=limits, limits=limits)) == size


def different_locks(site, owner, size):
    declare(owner, size, lambda number: {"lock": str(number // 3)})
    yield
    assert len(owner.work(workers=20)) == size


def answering_timing_out_and_pruning(site, owner, size):
    declare(owner, size, lambda number: {"wait_for": all_of(["p", "q"]), "wait_timeout": DAY, "on_failure": "undo"})
    yield
    with owner.jobs.batch():
        for number in range(size):
            for sender in "pq"[: 1 + number % 2]:
                owner.jobs.process_response(str(number), sender=sender)
    site.advance(DAY)
    assert len(owner.work(workers=100)) == size
    site.advance(8 * DAY)
    owner.work()
    assert len(owner.store.jobs()) == size // 2


WORKLOADS = [
    replacing_a_chain,
    failing_and_reviving_a_chain,
    a_job_with_many_parents,
    a_job_with_many_children,
    different_amounts,
    different_resources,
    different_locks,
    answering_timing_out_and_pruning,
]
