from contextlib import ExitStack, closing
from itertools import count

import pytest

from promalloc.store.store import Store
from tests.support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres_server(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres"), "fsync=off") as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    yield postgres_server
    postgres_server.drop_databases()


@pytest.fixture(params=["sqlite", "postgres"])
def new_location(request, tmp_path):
    """Gives empty databases. A test that takes it runs on both kinds."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database
    numbers = count()
    return lambda: str(tmp_path / f"leases-{next(numbers)}.db")


@pytest.fixture
def location(new_location):
    return new_location()


@pytest.fixture
def open_store():
    with ExitStack() as stack:
        yield lambda location: stack.enter_context(closing(Store(location)))


@pytest.fixture
def cluster_on(make_cluster):
    def make(location, *nodes):
        cluster = make_cluster(*nodes)
        cluster.database = location
        cluster.restart()
        return cluster

    return make
