"""After an outage, a lease gets time to renew before it can expire."""

import pytest

from promalloc.store.errors import StoreError
from tests.support.cluster import node


def restart(cluster, monkeypatch):
    cluster.now += 3600
    cluster.restart()


def freeze(cluster, monkeypatch):
    cluster.service.reaper.expect_steady_calls()
    cluster.now += 3600


def lose_the_database(cluster, monkeypatch):
    def fail():
        raise StoreError("gone")

    with monkeypatch.context() as patch:
        patch.setattr(cluster.service.store, "write", fail)
        assert cluster.ask(cpus=1).status_code == 503
        cluster.now += 3600


def run_for(cluster, seconds):
    for _ in range(seconds // 4):
        cluster.scrape(after=4)


@pytest.mark.parametrize("outage", [restart, freeze, lose_the_database])
def test_leases_get_their_ttl_to_renew(make_cluster, monkeypatch, outage):
    cluster = make_cluster(node("a", gpus=3))
    kept, dropped = (cluster.grant(gpus=1, ttl="1m") for _ in range(2))
    over = cluster.grant(gpus=1, ttl="1m", max_runtime="10m")
    waiting = cluster.queue(gpus=3, ttl="1m")
    outage(cluster, monkeypatch)
    run_for(cluster, 56)
    assert [cluster.state_of(each) for each in (kept, dropped, over, waiting)] == [
        "active",
        "active",
        "expired",
        "queued",
    ]
    assert cluster.http.post(kept["renew_url"]).status_code == 200
    run_for(cluster, 12)
    assert [cluster.state_of(each) for each in (kept, dropped, waiting)] == ["active", "expired", "expired"]


def test_the_grace_is_ten_minutes_at_most(make_cluster):
    cluster = make_cluster(node("a", gpus=1))
    lease = cluster.grant(gpus=1, ttl="50m")
    restart(cluster, None)
    cluster.scrape(after=601)
    assert cluster.state_of(lease) == "expired"
