import pytest

from tests.support.cluster import INTERVAL


@pytest.fixture
def make_cluster(make_cluster):
    """These tests let hours pass between two scrapes, which must not be taken for the scrape interval."""

    def make(*nodes, **options):
        cluster = make_cluster(*nodes, **options)
        cluster.reported_interval = INTERVAL
        return cluster

    return make
