"""The list of waste, the warnings for holders, and `reclaim_unused`."""

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process
from tests.support.cluster import node

RECLAIM = (
    "version: 1\nrules: [{name: no-parking, reclaim_unused: {below: 5%, warn_after: 1h, after: 2h TRIAL}}]"
)


def pass_minutes(cluster, minutes):
    for _ in range(minutes // 5):
        cluster.scrape(after=300)


def cases(cluster, query=""):
    return [(each["kind"], each["user"], each["gpus"]) for each in cluster.get(f"/waste{query}")["waste"]]


def lease_now(cluster, lease):
    return cluster.get(f"/leases/{lease['lease']}")


@pytest.fixture
def parked(make_cluster):
    """Returns a cluster, and a lease that holds memory on both of its GPUs with no load."""

    def make(rules="version: 1"):
        cluster = make_cluster(node("a", gpus=2), rules=rules.replace(" TRIAL", ""))
        cluster.start(lease := cluster.grant(gpus=2, user="ann", ttl="30d"))
        cluster.scrape()
        return cluster, lease

    return make


def test_each_kind_is_listed_with_its_user_and_the_hours_lost(make_cluster):
    cluster = make_cluster(*(node(name, gpus=2) for name in "abcdefg"))
    leases = {
        name: cluster.grant(user=name, team="t", select={"node": name}, ttl="1d", **request)
        for name, request in zip(
            "abcdef",
            [*[{"gpus": 2}] * 3, {"gpus": 0.25}, {"gpus": 2, "max_runtime": "30m"}, {"gpus": 2}],
            strict=True,
        )
    }
    for name in "acdef":
        cluster.start(leases[name], vram=40 * GIB)
    for gpu in (gpu for name in "cdef" for gpu in cluster.nodes[name].gpus):
        gpu.utilization = 0.9
    cluster.nodes["c"].gpus[0].processes.append(Process("mallory", GIB))
    cluster.nodes["f"].gpus[1].processes, cluster.nodes["f"].gpus[1].utilization = [], 0
    cluster.nodes["g"].gpus[0].processes.append(Process("bob", GIB))
    cluster.scrape()
    assert {kind for kind, *_ in cases(cluster)} == {"intruder", "overuse"}  # the others take a warm-up
    pass_minutes(cluster, 60)
    lost = {(each["kind"], each["user"]): each["gpu_hours"] for each in cluster.get("/waste")["waste"]}
    expected = {("parked", "a"): 2, ("idle", "b"): 2, ("intruder", "mallory"): 1, ("overuse", "d"): 0.255}
    assert lost == pytest.approx(
        expected | {("overtime", "e"): 1, ("idle", "f"): 1, ("parked", "bob"): 1}, abs=0.02
    )
    assert cases(cluster, "?kind=parked,intruder&team=t") == [("parked", "a", 2)]
    metrics = cluster.http.get("/metrics").text
    assert 'promalloc_allocator_wasted_gpus{kind="parked",user="bob"} 1.0' in metrics
    assert f'waste_seconds{{kind="parked",lease="{leases["a"]["lease"]}",node="a",user="a"}} 3600' in metrics


def test_by_default_a_parked_lease_is_only_warned_and_load_ends_that(parked):
    cluster, lease = parked()
    pass_minutes(cluster, 25)
    assert lease_now(cluster, lease)["warnings"] == []
    pass_minutes(cluster, 600)
    now = lease_now(cluster, lease)
    assert (now["state"], now["reclaim_at"], now["warnings"][0]["kind"]) == ("active", None, "parked")
    cluster.nodes["a"].gpus[0].utilization = 0.06
    cluster.scrape()
    assert cases(cluster) == [("parked", "ann", 1)]
    cluster.release(lease)
    assert cases(cluster) == []


def test_an_unused_lease_is_warned_then_taken_back_and_its_gpus_stay_taken(parked):
    cluster, lease = parked(RECLAIM)
    pass_minutes(cluster, 55)
    assert lease_now(cluster, lease)["reclaim_at"] is None
    pass_minutes(cluster, 60)
    assert (
        "rule no-parking takes this lease back in 4m59s"
        in lease_now(cluster, lease)["warnings"][-1]["detail"]
    )
    pass_minutes(cluster, 10)
    assert "rule no-parking took it back after 2h" in lease_now(cluster, lease)["end_reason"]
    assert [each["action"] for each in cluster.get("/events?kind=lease")["events"]] == [
        "granted",
        "warned",
        "expired",
    ]
    cluster.refusal("busy", gpus=1)


def test_load_on_one_gpu_lifts_the_warning_and_starts_the_count_again(parked):
    cluster, lease = parked(RECLAIM)
    pass_minutes(cluster, 110)
    for load in (0.5, 0):
        cluster.nodes["a"].gpus[1].utilization = load
        cluster.scrape()
    assert lease_now(cluster, lease)["reclaim_at"] is None
    pass_minutes(cluster, 110)
    assert cluster.state_of(lease) == "active"


@pytest.mark.parametrize("gap", ["node down", "restart", "no reading"])
def test_time_that_was_not_watched_takes_nothing_back(parked, gap):
    cluster, lease = parked(RECLAIM)
    pass_minutes(cluster, 70)
    host = cluster.nodes["a"]
    if gap == "restart":
        cluster.now += 7200
        cluster.restart()
    else:
        host.up, host.gpus[0].utilization = gap != "node down", None
        pass_minutes(cluster, 120)
        host.up, host.gpus[0].utilization = True, 0
    pass_minutes(cluster, 60)
    assert cluster.state_of(lease) == "active"


def test_a_trial_only_reports_and_its_end_gives_the_whole_warning(parked):
    cluster, lease = parked(RECLAIM.replace(" TRIAL", ", trial: true"))
    pass_minutes(cluster, 240)
    now, [case] = lease_now(cluster, lease), cluster.get("/waste")["waste"]
    assert (now["state"], now["reclaim_at"], case["reclaim_is_trial"]) == ("active", None, True)
    assert [each["action"] for each in cluster.get("/events?kind=lease")["events"]][1:] == [
        "would_warn",
        "would_reclaim",
    ]
    cluster.set_rules(RECLAIM.replace(" TRIAL", ""))
    pass_minutes(cluster, 60)
    assert cluster.state_of(lease) == "active"
    pass_minutes(cluster, 10)
    assert cluster.state_of(lease) == "expired"


def test_the_deadline_follows_an_edit_to_the_rule(parked):
    cluster, lease = parked(RECLAIM)
    pass_minutes(cluster, 90)
    deadlines, rules = [lease_now(cluster, lease)["reclaim_at"]], cluster.rules_file.read_text()
    for after in ("24h", "3h"):
        cluster.set_rules(rules.replace("after: 2h", f"after: {after}"))
        pass_minutes(cluster, 5)
        deadlines.append(lease_now(cluster, lease)["reclaim_at"])
    assert deadlines[0] < deadlines[2] < deadlines[1]
    pass_minutes(cluster, 110)
    assert lease_now(cluster, lease)["state"] == "active"
    pass_minutes(cluster, 15)
    assert lease_now(cluster, lease)["state"] == "expired"
