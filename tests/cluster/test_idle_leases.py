"""A lease's measured use, its idleness, and rules that take idle leases back."""

from promalloc.model.units import GIB
from promalloc.site.demo import Process
from tests.support.cluster import node

RECLAIM = "version: 1\nrules: [{name: no-hoarding, when: {team: vision}, reclaim_idle: 1h}]"


def renew_for(cluster, minutes, *leases):
    """Returns the replies to the last renewals."""
    for _ in range(minutes // 10):
        cluster.scrape(after=600)
        replies = [cluster.http.post(lease["renew_url"]).json for lease in leases]
    return replies


def test_a_lease_shows_its_measured_use(make_cluster):
    cluster = make_cluster(node("a", 2, gpu={"utilization": 0.5}), node("b", 2, gpu={"utilization": 1}))
    lease = cluster.grant(workers=2, gpus=2)
    assert set(lease["usage"].values()) == {None} and lease["idle_seconds"] is None
    cluster.start(lease, vram=3 * GIB, memory=5 * GIB, cpus=1.5)
    cluster.scrape()
    (shown,) = cluster.get("/leases")["leases"]
    assert shown["usage"] == {
        "cpus": 3,
        "memory_bytes": 10 * GIB,
        "vram_bytes": 12 * GIB,
        "gpu_utilization": 0.75,
    }
    assert shown["idle_seconds"] == 0


def test_a_renewed_but_empty_lease_is_shown_idle_and_no_default_takes_it(make_cluster):
    cluster = make_cluster(node("a", 1))
    lease = cluster.grant(gpus=1)
    renew_for(cluster, 120, lease)
    cluster.restart()
    (shown,) = renew_for(cluster, 60, lease)
    assert (shown["state"], shown["idle_seconds"]) == ("active", 3 * 3600)


def test_work_on_any_member_starts_the_count_again(make_cluster):
    cluster = make_cluster(node("a", 1), node("b", 1), rules=RECLAIM)
    lease = cluster.grant(workers=2, gpus=1, team="vision")
    renew_for(cluster, 50, lease)
    cluster.nodes["b"].processes.append(Process("anonymous", GIB, lease["lease"], cpus=1))
    assert renew_for(cluster, 70, lease)[0]["idle_seconds"] == 0
    cluster.stop(lease)
    assert renew_for(cluster, 30, lease)[0]["idle_seconds"] == 20 * 60


def test_a_rule_takes_back_the_idle_leases_that_it_fits(make_cluster):
    cluster = make_cluster(node("a", 3), rules=RECLAIM)
    leases = [cluster.grant(gpus=1, team=team) for team in ("vision", "vision", "speech")]
    cluster.start(leases[1])
    assert [each["state"] for each in renew_for(cluster, 50, *leases)] == ["active"] * 3
    ended, *others = renew_for(cluster, 10, *leases)
    assert ended["code"] == "lease_ended" and "rule no-hoarding took it back after 1h idle" in ended["detail"]
    assert [each["state"] for each in others] == ["active"] * 2
    assert "no-hoarding" in cluster.get(f"/leases/{leases[0]['lease']}")["end_reason"]
    cluster.scrape()
    assert cluster.gpus("a") == ["free", "leased", "leased"]


def test_what_was_not_seen_does_not_count_as_idle(make_cluster):
    cluster = make_cluster(node("a", 1), node("b"), rules=RECLAIM)
    lease = cluster.grant(gpus=1, team="vision")
    renew_for(cluster, 50, lease)
    cluster.frozen.add("a")
    assert renew_for(cluster, 120, lease)[0]["idle_seconds"] is None
    cluster.frozen.clear()
    assert renew_for(cluster, 20, lease)[0]["idle_seconds"] == 600


def test_untagged_work_may_be_a_cpu_lease_s(make_cluster):
    cluster = make_cluster(node("a"), rules=RECLAIM)
    lease = cluster.grant(cpus=4, team="vision")
    cluster.nodes["a"].processes.append(Process("root", GIB, cpus=4))
    (shown,) = renew_for(cluster, 120, lease)
    assert (shown["state"], shown["idle_seconds"]) == ("active", None)
