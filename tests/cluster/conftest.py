import asyncio

import pytest
from cluster.rigs import Rig
from servers import NatsServer

from taskreg.cluster import session


@pytest.fixture(scope="session")
def broker():
    with NatsServer() as server:
        yield server


def loop_runner(name):
    return pytest.importorskip("uvloop").run if name == "uvloop" else asyncio.run


@pytest.fixture(params=["sim", "tcp", "tcp-uvloop", "nats"])
def rig(request):
    kind, _, loop = request.param.partition("-")
    return Rig(kind, request.getfixturevalue("broker").url if kind == "nats" else None, loop_runner(loop))


@pytest.fixture(params=["asyncio", "uvloop"])
def tcp(request):
    return Rig("tcp", run=loop_runner(request.param))


@pytest.fixture
def sim():
    return Rig("sim")


@pytest.fixture
def quick_ticks(monkeypatch):
    """Pings and the limit on silence count ticks, so this runs them twenty times as fast."""
    monkeypatch.setattr(session, "TICK", 0.05)
