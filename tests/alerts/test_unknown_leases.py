"""Tests the report of running jobs whose lease ids are not in the database."""

import pytest

from promalloc.model.units import GIB
from promalloc.service.upkeep.unknown_leases import MAX_REPORTED
from promalloc.site.demo import Process
from tests.support.cluster import node
from tests.support.exporter import Metrics

DAY = 86_400


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(node("a", gpus=2), node("b", gpus=2))


def reported(cluster, after=15):
    """Returns the metric and the warnings."""
    cluster.scrape(after=after)
    cluster.run_loops("unknown leases")
    count = Metrics(cluster.http.get("/metrics").text).value("promalloc_allocator_unknown_leases")
    return count, cluster.get("/-/ready")["warnings"]


def test_an_empty_database_beside_running_jobs_is_reported_until_they_end(cluster, caplog):
    leases = [cluster.grant(gpus=2), cluster.grant(cpus=1)]
    for lease in leases:
        cluster.start(lease)
    assert reported(cluster) == (0, [])

    cluster.database = cluster.database.with_name("another.db")
    cluster.restart()
    count, (warning,) = reported(cluster)
    assert count == 2 and warning.startswith("unknown leases") and "promalloc db copy" in warning
    cluster.stop(leases[0])
    assert reported(cluster, after=1800)[0] == 1
    assert caplog.text.count("unknown leases") == 1
    cluster.stop(leases[1])
    assert reported(cluster) == (0, [])


def test_the_tag_of_an_ended_lease_is_not_reported_as_unknown(cluster):
    lease = cluster.grant(gpus=1)
    cluster.start(lease)
    cluster.release(lease)
    cluster.scrape(after=DAY)
    cluster.restart()
    assert reported(cluster) == (0, [])


def test_invented_and_pruned_lease_ids_are_not_reported_for_long(cluster):
    processes = cluster.nodes["a"].gpus[0].processes
    processes += [Process("ada", GIB, "my-test"), Process("ada", GIB, "abcdefghjk", age=40 * DAY)]
    assert reported(cluster) == (0, [])
    cluster.scrape(after=600)
    processes += [Process("ada", 1, f"{number:010}") for number in range(MAX_REPORTED + 20)]
    assert reported(cluster) == (0, [])

    cluster.restart()
    assert 0 < reported(cluster)[0] <= MAX_REPORTED
    assert reported(cluster, after=3601) == (0, [])
