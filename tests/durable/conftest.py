import pytest
from durable.owners import Owner
from durable.sites import PostgresSite, SqliteSite
from jobs.helpers import NOON
from servers import PostgresServer


@pytest.fixture(scope="session")
def postgres_server():
    pytest.importorskip("psycopg")
    with PostgresServer() as server:
        yield server


@pytest.fixture
def sqlite(tmp_path):
    with SqliteSite(tmp_path / "jobs.db") as site:
        yield site


@pytest.fixture
def postgres(postgres_server):
    with PostgresSite(postgres_server) as site:
        yield site


@pytest.fixture(params=["sqlite", "postgres"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def a(site):
    """An owner on a store whose clock stands at NOON."""
    site.freeze(NOON)
    return Owner(site, "a")


@pytest.fixture
def b(site, a):
    return Owner(site, "b")
