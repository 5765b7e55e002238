import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process
from tests.support.cluster import node


@pytest.fixture
def under(make_cluster):
    def make(*quotas, rules=""):
        text = f"version: 1\nquotas: [{', '.join(quotas)}]\n{rules}"
        return make_cluster(node("a", gpus=8, cpus=64), node("b", gpus=8, cpus=64), rules=text)

    return make


@pytest.mark.parametrize(
    ("limit", "half", "worded"),
    [
        ("gpus: 4", {"gpus": 2}, "4 GPUs"),
        ("gpus: 1", {"gpus": 0.5}, "1 GPU"),
        ("gpus: 4", {"gpus": 1, "workers": 2}, "4 GPUs"),
        ("gpus: 4", {"total": {"gpus": 2}}, "4 GPUs"),
        ("cpus: 6", {"cpus": 2, "head": True}, "6 cores"),
        ("cpus: 6", {"groups": [{"name": "x", "cpus": 1}, {"name": "y", "cpus": 2}]}, "6 cores"),
        ("memory: 8GiB", {"memory": "4GiB"}, "8GiB of RAM"),
    ],
)
@pytest.mark.parametrize("kind", ["team", "user"])
def test_a_quota_is_met_exactly(under, kind, limit, half, worded):
    cluster = under(f"{{{kind}: vision, {limit}}}")
    first, _ = (cluster.grant(**half, **{kind: name}) for name in ("vision", "Vision"))
    reply = cluster.ask(**half, **{kind: "VISION"})
    assert (reply.status_code, reply.json["code"]) == (409, "over_quota")
    assert f"quota of {worded}, holds {worded}" in reply.json["detail"]
    assert reply.headers["Retry-After"]
    cluster.grant(**half, **{kind: "speech"})
    cluster.restart()
    cluster.refusal("over_quota", dry_run=True, **half, **{kind: "vision"})
    cluster.release(first)
    cluster.grant(**half, **{kind: "vision"})


def test_vram_counts_as_its_share_of_the_gpu(under):
    cluster = under("{user: ann, gpus: 0.6}")
    cluster.grant(vram="30GiB", user="ann")
    cluster.refusal("over_quota", vram="30GiB", user="ann")
    cluster.grant(vram="10GiB", user="ann")


def test_what_a_rule_adds_counts(under):
    cluster = under("{user: ann, cpus: 4}", rules="rules: [{name: d, defaults: {cpus: 3}}]")
    cluster.grant(gpus=1, user="ann")
    cluster.refusal("over_quota", gpus=1, user="ann")


def test_a_glob_limits_each_and_a_name_beats_it(under):
    cluster = under("{user: ann, gpus: 3}", "{user: '*', gpus: 1, cpus: 2}", "{team: '?*', gpus: 0}")
    for user, gpus in (("ann", 3), ("bo", 1), ("cy", 1)):
        cluster.grant(gpus=gpus, user=user)
        cluster.refusal("over_quota", gpus=1, user=user)
    cluster.refusal("denied", cpus=3, user="ann")


def test_more_than_a_whole_quota_or_the_cluster_never_waits(under):
    cluster = under("{user: ann, gpus: 10}")
    cluster.grant(gpus=8, user="ann")
    assert "quota of 10 GPUs" in cluster.refusal("denied", gpus=6, workers=2, user="ann", wait=True)["detail"]
    cluster.refusal("never_fits", gpus=9, user="ann", wait=True)


def test_a_job_over_quota_waits_holds_no_node_and_blocks_no_other_team(under):
    cluster = under("{team: vision, gpus: 8}")
    first = cluster.grant(gpus=2, workers=2, team="vision")
    waiting = cluster.queue(gpus=6, team="vision", priority=9)
    assert (waiting["queue"]["blocked_by"]["code"], waiting["queue"]["hold"]["nodes"]) == ("over_quota", [])
    cluster.grant(gpus=6)
    cluster.http.delete(f"/leases/{first['lease']}/members/worker-1")
    cluster.wait(0)
    assert cluster.state_of(waiting) == "active"


def test_the_job_with_the_hold_keeps_its_part_of_the_quota(under):
    cluster = under("{team: vision, gpus: 10}")
    cluster.grant(gpus=1, workers=2)
    waiting = cluster.queue(gpus=8, team="vision")
    assert waiting["lease"] in cluster.refusal("over_quota", gpus=3, team="vision")["detail"]
    cluster.grant(gpus=2, team="vision")
    cluster.grant(gpus=3)


def test_an_orphan_keeps_its_quota(under):
    cluster = under("{user: ann, gpus: 1}")
    lease = cluster.grant(gpus=1, user="ann", ttl="10s")
    cluster.start(lease)
    cluster.scrape()
    assert cluster.state_of(lease) == "orphaned"
    cluster.refusal("over_quota", gpus=1, user="ann")


def test_lowering_a_quota_ends_nothing_and_stops_only_that_resource(under):
    cluster = under("{user: ann, gpus: 4}")
    lease = cluster.grant(gpus=4, user="ann")
    cluster.set_rules("version: 1\nquotas: [{user: ann, gpus: 2}]")
    assert cluster.http.post(lease["renew_url"]).json["state"] == "active"
    cluster.refusal("over_quota", gpus=1, user="ann")
    cluster.grant(cpus=1, user="ann")


def test_adopting_is_no_way_around(under):
    cluster = under("{user: ann, gpus: 1}")
    cluster.grant(gpus=1, user="ann", select={"node": "a"})
    cluster.nodes["b"].gpus[0].processes.append(Process("ann", 10 * GIB))
    cluster.scrape()
    assert cluster.http.post("/adopt", json={"user": "ann"}).json["code"] == "over_quota"


def test_no_user_can_take_all_of_a_node_s_ports(under):
    cluster = under("{user: greedy, gpus: 0, cpus: 0, memory: 0B}")
    for ports in (1000, 100, 10, 1):
        while cluster.ask(user="greedy", workers=2, ports=ports).status_code == 201:
            pass
    assert "must leave as many" in cluster.refusal("busy", user="Greedy")["nearest"][0]["detail"]
    assert len(cluster.grant(user="u1", gpus=8, workers=2, ports=500)["members"]) == 2


def test_a_user_with_too_many_ports_holds_up_no_identical_job_in_the_queue(make_cluster):
    cluster = make_cluster(node("a", gpus=1), rules="version: 1\nqueue: {hold_for: 0s}")
    running = cluster.grant(gpus=1)
    for ports in (1000, 633):
        cluster.grant(user="greedy", ports=ports)
    waiting = [cluster.queue(gpus=1, ports=10, user=user) for user in ("greedy", "u1")]
    cluster.release(running, stopped=True)
    cluster.wait(1)
    assert [cluster.state_of(each) for each in waiting] == ["queued", "active"]


def test_tiny_shares_cannot_spread_a_quota_over_the_cluster(under):
    cluster = under("{user: '*', gpus: 1}")
    cluster.refusal("denied", gpus=0.001, workers=11, colocate=True, wait=True)
    cluster.grant(gpus=0.001, workers=10, colocate=True)
    cluster.refusal("over_quota", vram="1MiB")


@pytest.mark.parametrize("shape", [{"workers": 2, "memory": "511.5GiB"}, {"total": {"memory": "1023GiB"}}])
def test_a_quota_that_does_not_count_ram_leaves_enough_of_it_to_use_the_gpus(under, shape):
    cluster = under("{user: greedy, gpus: 0}")
    cluster.refusal("never_fits", user="greedy", wait=True, **shape)
    cluster.grant(user="greedy", workers=2, memory="511GiB")
    assert "keeps for others" in cluster.refusal("busy", user="greedy", memory="1GiB")["nearest"][0]["detail"]
    assert len(cluster.grant(user="u1", gpus=8, workers=2)["members"]) == 2
