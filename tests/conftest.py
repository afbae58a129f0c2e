import gc
import os
import random
import signal

import pytest
from hypothesis import HealthCheck, settings

import taskreg
from taskreg.testing import VirtualClock

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def build():
    return "compiled" if taskreg.COMPILED else "pure"


def pytest_report_header():
    return f"taskreg: {build()}, from {os.path.dirname(taskreg.__file__)}"


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and would pass that on to the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    wanted = os.environ.get("TASKREG_EXPECT_BUILD")
    if wanted and wanted != build():
        raise pytest.UsageError(f"the {wanted} build was expected, but the {build()} one is installed")


def pytest_collection_finish():
    # Many tests run the collector, which would otherwise walk every library that any of them imports.
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_skip((yield))


def refuse_skip(report):
    if report.skipped and os.environ.get("TASKREG_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped, though TASKREG_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


@pytest.fixture
def clock():
    return VirtualClock()


@pytest.fixture
def errors():
    """What the `tasks` registry reported. A test that expects some takes them out."""
    reported = []
    yield reported
    assert reported == []


@pytest.fixture
def tasks(clock, errors):
    with taskreg.TaskRegistry(driver=clock, on_error=errors.append) as registry:
        yield registry
