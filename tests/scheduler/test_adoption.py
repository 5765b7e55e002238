"""Turning hand-started use into a lease."""

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process
from tests.support.cluster import indices, node, nodes_of


def used_by(name, *users):
    host = node(name, len(users))
    for gpu, on_gpu in zip(host.gpus, users, strict=True):
        gpu.processes += [Process(user, 10 * GIB) for user in on_gpu.split()]
    return host


def adopt(cluster, status=201, headers=None, **request):
    reply = cluster.http.post("/adopt", json={"user": "me", **request}, headers=headers)
    assert reply.status_code == status, reply.json
    return reply.json


def test_a_plain_request_is_refused_and_an_adoption_makes_a_lease(make_cluster):
    cluster = make_cluster(used_by("a", *["me"] * 8))
    assert "8 in unleased use" in cluster.refusal("busy", gpus=8, user="me")["detail"]
    lease = adopt(cluster, job="server", ttl="1m")
    assert (indices(lease), lease["attributed"], lease["job"]) == (list(range(8)), True, "server")
    assert lease["usage"]["vram_bytes"] == 80 * GIB
    cluster.restart()
    cluster.scrape(after=120)
    assert cluster.state_of(lease) == "orphaned"
    cluster.http.post(lease["renew_url"])
    for gpu in cluster.nodes["a"].gpus:
        gpu.processes.clear()
    cluster.scrape()
    assert cluster.gpus("a") == ["leased"] * 8


def test_only_gpus_that_are_the_user_s_alone_are_taken(make_cluster):
    cluster = make_cluster(used_by("a", "me", "me other", "other", ""), used_by("b", "", "me me"))
    lease = adopt(cluster)
    assert (nodes_of(lease), indices(lease, 0), indices(lease, 1)) == (["a", "b"], [0], [1])
    problem = adopt(cluster, 409)
    assert problem["code"] == "nothing_to_adopt"
    assert "GPU 0 of a is leased; GPU 1 of a has use that is not known to be theirs" in problem["detail"]


@pytest.mark.parametrize(("cards", "words"), [([0, 1], "GPU 1 of a is free"), ([0, 7], "a has no GPU 7")])
def test_named_gpus_are_all_or_nothing(make_cluster, cards, words):
    cluster = make_cluster(used_by("a", "me", "", "me"))
    assert words in adopt(cluster, 409, nodes="a", cards=cards)["detail"]
    assert indices(adopt(cluster, nodes="a", cards=[2])) == [2]


def test_a_gpu_that_another_lease_holds_is_never_adopted(make_cluster):
    cluster = make_cluster(node("a", 1))
    cluster.grant(gpus=0.5, user="other")
    cluster.nodes["a"].gpus[0].processes.append(Process("me", GIB))
    cluster.scrape()
    assert "is shared" in adopt(cluster, 409, nodes="a")["detail"]


def test_nothing_is_adopted_on_a_drained_node_or_from_old_readings(make_cluster):
    cluster = make_cluster(used_by("a", "me"))
    cluster.http.post("/nodes/a/drain")
    assert "maintenance" in adopt(cluster, 409)["detail"]
    cluster.wait(60)
    assert adopt(cluster, 503)["code"] == "telemetry_stale"


@pytest.mark.parametrize(
    ("rule", "status"),
    [("deny: not here", 403), ("require: {name: b}", 403), ("require: {gpu.free_memory: {min: 75GiB}}", 201)],
)
def test_starting_by_hand_is_no_way_around_a_rule(make_cluster, rule, status):
    rules = f"version: 1\nrules: [{{max_runtime: 2h, {rule}}}]"
    reply = adopt(make_cluster(used_by("a", "me"), rules=rules), status)
    assert reply.get("max_runtime_seconds", 7200) == 7200


def test_a_repeat_with_a_key_gives_the_same_lease(make_cluster):
    cluster, key = make_cluster(used_by("a", "me")), {"Idempotency-Key": "k"}
    assert adopt(cluster, 201, key)["lease"] == adopt(cluster, 200, key)["lease"]


def test_bad_input_is_named(make_cluster):
    cluster = make_cluster(used_by("a", "me"))
    assert "no node" in adopt(cluster, 404, nodes=["b"])["detail"]
    assert adopt(cluster, 400, cards=[0])["errors"][0]["field"] == "cards"
    assert adopt(cluster, 400, user=None)["errors"][0]["field"] == "user"
