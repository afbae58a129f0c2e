import pytest
from jobs.helpers import NOON

from taskreg.jobs import Scheduler


@pytest.fixture
def events():
    return []


@pytest.fixture
def scheduler(tasks, clock, events):
    """Makes schedulers on the virtual clock, with one worker unless told otherwise."""
    clock.set_wall(NOON)
    made = []

    def make(workers=1, **keywords):
        made.append(Scheduler(workers, **{"registry": tasks, "on_event": events.append} | keywords))
        return made[-1].__enter__()

    yield make
    for each in made:
        each.shutdown(10, cancel=True)


@pytest.fixture
def jobs(scheduler):
    return scheduler()
