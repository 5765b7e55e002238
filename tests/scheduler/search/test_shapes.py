"""Totals, heads, groups, colocation, `same` and `spread`."""

import pytest

from promalloc.model.units import GIB
from promalloc.scheduler.search import budget
from promalloc.site.demo import Process
from tests.support.cluster import indices, node, nodes_of, reasons

A100 = {"model": "NVIDIA A100-SXM4-80GB"}


def with_free(name, free, **facts):
    host = node(name, 8, **facts)
    for gpu in host.gpus[free:]:
        gpu.processes.append(Process("someone", 70 * GIB))
    return host


def racked(layout, **facts):
    return [
        node(f"{rack}{at}", 8, labels={"rack": rack}, **facts)
        for rack, size in layout.items()
        for at in range(size)
    ]


def gpu_counts(lease):
    return [len(member["gpus"]) for member in lease["members"]]


def test_small_jobs_share_a_node_so_that_a_gang_fits(make_cluster):
    cluster = make_cluster(*(node(name, 8) for name in "abc"))
    assert nodes_of(cluster.grant(gpus=1)) == nodes_of(cluster.grant(gpus=1))
    assert gpu_counts(cluster.grant(workers=2, gpus=8)) == [8, 8]


def test_a_fragmented_cluster_refuses_a_gang_holds_nothing_and_says_so(make_cluster):
    cluster = make_cluster(with_free("a", 7), with_free("b", 7), with_free("c", 8))
    problem = cluster.refusal("busy", workers=2, gpus=8)
    assert "fragmentation" in problem["detail"]
    assert cluster.get("/cluster")["free_gpus"] == 22
    assert cluster.get("/leases")["leases"] == []


def test_a_total_is_split_evenly_unless_it_asks_otherwise(make_cluster):
    cluster = make_cluster(*(with_free(name, free) for name, free in zip("abcd", (4, 2, 2, 2), strict=True)))
    assert gpu_counts(cluster.grant(total={"gpus": 8}, dry_run=True)) == [2, 2, 2, 2]
    assert sorted(gpu_counts(cluster.grant(total={"gpus": 8}, uneven=True, dry_run=True))) == [2, 2, 4]
    problem = cluster.refusal("busy", total={"gpus": 10})
    assert "no even split of 10 GPUs" in problem["detail"] and "4, 2, 2, 2" in problem["detail"]
    assert problem["suggestion"] == {"total": {"gpus": 10}, "uneven": True}


@pytest.mark.parametrize(
    ("total", "workers"),
    [
        ({"gpus": 8, "cpus": 64, "memory": "512GiB"}, 1),
        ({"gpus": 8, "cpus": 65}, 2),
        ({"gpus": 8, "cpus": 8, "memory": "1025GiB"}, 4),
        ({"cpus": 8, "memory": "1025GiB"}, 3),
    ],
)
def test_every_resource_of_a_total_is_met(make_cluster, total, workers):
    members = make_cluster(*racked({"r": 5})).grant(total=total)["members"]
    assert len(members) == workers
    assert sum(each["cpus"] for each in members) == total["cpus"]
    assert sum(each["memory_bytes"] for each in members) == int(total.get("memory", "0GiB")[:-3]) * GIB


def test_a_total_that_is_too_large_names_the_resource(make_cluster):
    problem = make_cluster(*racked({"r": 2})).refusal("never_fits", total={"gpus": 4, "memory": "2TiB"})
    assert "2048GiB of RAM needed in total, and the nodes that suit have 1TiB" in problem["detail"]
    assert problem["suggestion"] == {"total": {"gpus": 4, "memory": "1024GiB"}}


def test_rules_see_a_total_as_the_workers_that_it_makes(make_cluster):
    rules = "version: 1\nrules: [{name: ib, when: {workers: {min: 2}}, require: {label.fabric: ib}}]"
    fast = [node(name, 4, labels={"fabric": "ib"}) for name in "wxyz"]
    cluster = make_cluster(node("a", 8), node("b", 8), *fast, rules=rules)
    assert nodes_of(cluster.grant(total={"gpus": 8}, dry_run=True)) == ["a"]
    assert nodes_of(cluster.grant(total={"gpus": 16})) == list("wxyz")


def test_a_head_is_a_member_of_its_own_that_leads(make_cluster):
    lease = make_cluster(node("a", 8), node("b", 8)).grant(workers=2, gpus=8, head=True)
    head, *workers = lease["members"]
    assert (head["id"], head["role"], head["rank"], head["gpus"]) == ("head", "head", None, [])
    assert (head["cpus"], head["memory_bytes"], head["env"]["CUDA_VISIBLE_DEVICES"]) == (1, 2 * GIB, "")
    assert [(each["id"], each["rank"]) for each in workers] == [("worker-0", 0), ("worker-1", 1)]
    assert lease["head"] == {"node": head["node"], "address": head["address"], "port": head["ports"][0]}


def test_a_head_never_takes_the_room_that_the_workers_need(make_cluster):
    cluster = make_cluster(node("a", 8, cpus=16), node("b", 8, cpus=16), node("c", cpus=200))
    assert nodes_of(cluster.grant(workers=2, gpus=8, cpus=16, head=True)) == ["c", "a", "b"]


def test_workers_make_way_where_the_head_has_only_one_place(make_cluster):
    rules = "version: 1\nnodes: [{match: {name: b}, head_eligible: false}]"
    cluster = make_cluster(node("a", 4), node("b", 8), rules=rules)
    assert nodes_of(cluster.grant(gpus=4, head={"own_node": True}, dry_run=True)) == ["a", "b"]
    assert nodes_of(cluster.grant(gpus=8, head=True, dry_run=True)) == ["a", "b"]
    problem = cluster.refusal("never_fits", gpus=4, workers=2, head={"own_node": True})
    assert reasons(problem) == {"not_head_eligible": 1, "head": 1}
    assert problem["suggestion"]["head"] == {"cpus": 1, "memory": "2GiB"}


def test_a_hopeless_place_for_the_head_does_not_use_up_the_search(make_cluster):
    cluster = make_cluster(*(node(f"n{at}", 2) for at in range(120)), node("other", 2, gpu=A100, cpus=128))
    lease = cluster.grant(workers=120, gpus=2, head={"gpus": 2})
    assert lease["head"]["node"] == "other" and "search_exhausted" not in lease


def test_without_a_head_an_eligible_worker_leads(make_cluster):
    rules = "version: 1\nnodes: [{match: {name: a}, head_eligible: false}]"
    assert nodes_of(make_cluster(node("a", 8), node("b", 8), rules=rules).grant(gpus=1, workers=2)) == [
        "b",
        "a",
    ]


def test_a_default_for_workers_gives_the_head_no_gpu(make_cluster):
    cluster = make_cluster(node("a", 8), rules="version: 1\nrules: [{defaults: {gpus: 1}}]")
    assert gpu_counts(cluster.grant(head=True)) == [0, 1]


@pytest.mark.parametrize("as_mapping", [False, True])
def test_groups_get_their_own_resources_in_order(make_cluster, as_mapping):
    cluster = make_cluster(node("a", 8, cpus=96), node("b", 8), node("c", cpus=96))
    groups = {"load": {"cpus": 90}, "train": {"workers": 2, "gpus": 8}}
    listed = [{"name": name, **group} for name, group in groups.items()]
    members = cluster.grant(groups=groups if as_mapping else listed, gpu_model="H100")["members"]
    assert [(each["rank"], each["group"], len(each["gpus"])) for each in members] == [
        (0, "load", 0),
        (1, "train", 8),
        (2, "train", 8),
    ]
    assert members[0]["node"] == "c"


def test_a_refusal_names_the_group(make_cluster):
    groups = [{"name": "small", "gpus": 1}, {"name": "large", "gpus": 9}]
    problem = make_cluster(node("a", 8), node("b", 8)).refusal("never_fits", groups=groups)
    assert "group large" in problem["detail"]
    assert problem["suggestion"] == {"groups": [groups[0], {"name": "large", "gpus": 8}]}


def test_a_rule_that_denies_one_group_denies_the_job(make_cluster):
    cluster = make_cluster(
        *racked({"r": 2}), rules="version: 1\nrules: [{when: {gpus: {min: 5}}, deny: too many}]"
    )
    cluster.refusal("denied", groups=[{"name": "a", "gpus": 1}, {"name": "b", "gpus": 5}])
    cluster.refusal("denied", gpus=1, head={"gpus": 5})
    assert gpu_counts(cluster.grant(total={"gpus": 8})) == [4, 4]


def test_colocated_workers_get_disjoint_gpus(make_cluster):
    cluster = make_cluster(node("a", 8), node("b", 4))
    lease = cluster.grant(workers=3, gpus=2, colocate=True)
    assert nodes_of(lease) == ["a"] * 3
    seen = [member["env"]["CUDA_VISIBLE_DEVICES"] for member in lease["members"]]
    assert seen == ["0,1", "2,3", "4,5"] == [",".join(map(str, indices(lease, at))) for at in range(3)]


def test_colocated_use_counts_once(make_cluster):
    cluster = make_cluster(node("a", 2, memory=100 * GIB))
    lease = cluster.grant(workers=2, gpus=0.25, memory="20GiB", colocate=True)
    cluster.start(lease, vram=15 * GIB, memory=15 * GIB)
    cluster.scrape()
    shown = cluster.get("/nodes/a")
    assert (shown["free_memory_bytes"], shown["gpus"][0]["free_share"]) == (60 * GIB, 0.75)


@pytest.mark.parametrize(
    "shape",
    [
        {"gpus": 0.5, "workers": 2},
        {"vram": "1GiB", "workers": 2},
        {"groups": [{"name": "x", "gpus": 0.25}, {"name": "y", "vram": "1GiB"}]},
    ],
)
def test_colocated_workers_each_get_a_gpu_of_their_own(make_cluster, shape):
    lease = make_cluster(node("a", 2)).grant(colocate=True, **shape)
    assert sorted(indices(lease, 0) + indices(lease, 1)) == [0, 1]
    make_cluster(node("a", 1)).refusal("never_fits", colocate=True, **shape)


def test_a_group_has_one_model_unless_it_allows_a_mix(make_cluster):
    cluster = make_cluster(node("a", 8), node("b", 8, gpu=A100))
    problem = cluster.refusal("never_fits", workers=2, gpus=8)
    assert reasons(problem) == {"one_model": 2}
    assert nodes_of(cluster.grant(**problem["suggestion"], dry_run=True)) == ["a", "b"]
    assert problem["suggestion"]["mix_models"] is True
    cluster.grant(groups=[{"name": "x", "gpus": 8}, {"name": "y", "gpus": 8}])


def test_same_takes_the_rack_with_least_to_spare(make_cluster):
    cluster = make_cluster(*racked({"a": 1, "b": 4, "c": 2}), node("unlabelled", 8))
    assert nodes_of(cluster.grant(workers=2, gpus=8, same="Rack")) == ["c0", "c1"]
    problem = cluster.refusal("never_fits", workers=5, gpus=8, same="rack")
    assert "the best, rack 'b', has room for 4" in problem["detail"].replace('"', "'")
    assert reasons(problem)["missing_label"] == 1


def test_a_rule_s_same_cannot_be_asked_away(make_cluster):
    rules = "version: 1\nrules: [{when: {workers: {min: 2}}, same: label.rack}]"
    cluster = make_cluster(*racked({"a": 1, "b": 2}), rules=rules)
    assert cluster.refusal("never_fits", workers=3, gpus=1)["suggestion"] == {"gpus": 1, "workers": 2}
    assert nodes_of(cluster.grant(total={"gpus": 16})) == ["b0", "b1"]


def test_spread_puts_each_worker_in_another_rack(make_cluster):
    cluster = make_cluster(*racked({"a": 3, "b": 1, "c": 1}))
    assert nodes_of(cluster.grant(workers=3, gpus=1, spread="rack")) == ["a0", "b0", "c0"]
    assert reasons(cluster.refusal("never_fits", workers=4, gpus=1, spread="rack")) == {"spread": 5}


def test_a_search_that_runs_out_of_budget_says_so_and_never_says_never(make_cluster):
    """No two of these workers fit on one node, but only trying every order shows it."""
    cluster = make_cluster(*(node(f"n{at:02}", cpus=100 + at) for at in range(15)))
    groups = [{"name": f"g{at}", "cpus": 60 + at} for at in range(16)]
    problem = cluster.refusal("busy", groups=groups, colocate=True)
    assert problem["search_exhausted"] is True
    assert "search_exhausted" in reasons(problem) and "budget" in problem["detail"]


def test_a_total_that_may_not_be_on_the_fewest_nodes_says_so(make_cluster, monkeypatch):
    sizes = [(10, 1), (1, 10), (6, 4), (4, 6), (7, 2)]
    cluster = make_cluster(
        *(node(f"n{at}", cpus=cpus, memory=ram * GIB) for at, (cpus, ram) in enumerate(sizes))
    )
    request = {"total": {"cpus": 13, "memory": "7GiB"}}
    assert "search_exhausted" not in cluster.grant(**request, dry_run=True)
    monkeypatch.setattr(budget, "SEARCH_BUDGET", 0)
    assert cluster.grant(total={"cpus": 12, "memory": "9GiB"})["search_exhausted"] is True


@pytest.mark.parametrize(
    ("request_", "field", "words"),
    [
        ({"total": {"gpus": 8}, "gpus": 1}, "gpus", "combined with total"),
        ({"total": {"gpus": 8}, "workers": 2}, "workers", "combined with total"),
        ({"total": {"gpus": 8}, "colocate": True}, "colocate", "one worker on each node"),
        ({"total": {"gpus": 1.5}}, "total.gpus", "whole GPUs"),
        ({"total": {}}, "total", "above 0"),
        ({"total": 8}, "total", "an object"),
        ({"total": {"gpu": 8}}, "total.gpu", "did you mean gpus"),
        ({"total": {"memory": 8}}, "total.memory", "unit"),
        ({"total": {"cpus": 8}, "gpu_model": "H100"}, "gpu_model", "no GPU"),
        ({"uneven": True}, "uneven", "add total"),
        ({"groups": []}, "groups", "at least 1"),
        ({"groups": [1]}, "groups", "a list such as"),
        ({"groups": [{"gpus": 1}]}, "groups.name", "missing"),
        ({"groups": [{"name": "a"}, {"name": "A"}]}, "groups", "twice"),
        ({"groups": [{"name": "a", "gpus": 1, "vram": "1GiB"}]}, "groups.vram", "combined with gpus"),
        ({"groups": [{"name": "a"}], "cpus": 1}, "cpus", "into each group"),
        ({"groups": [{"name": str(at), "workers": 10_000} for at in range(2)]}, "groups", "at most 10000"),
        ({"groups": [{"name": str(at)} for at in range(17)]}, "groups", "at most 16"),
        ({"head": "yes"}, "head", "must be true"),
        ({"head": {"own-node": True}}, "head.own-node", "did you mean own_node"),
        ({"head": {"gpu_model": "H100"}}, "head.gpu_model", "no GPU"),
        ({"same": "rack=r1"}, "same", "name of one label"),
        ({"same": "rack", "spread": "RACK"}, "spread", "keep one"),
        ({"near": "Amsterdam"}, "near", "in degrees"),
        ({"near": {"latitude": 91, "longitude": 0}}, "near", "in degrees"),
        (
            {"groups": [{"name": name, "workers": 3000} for name in "ab"], "colocate": True},
            "colocate",
            "5000",
        ),
        ({"total": {"cpus": 1}, "ports": 101}, "ports", "combined with total"),
        ({"ports": 1001}, "ports", "1000"),
        ({"ports": 1000, "workers": 101}, "ports", "over all workers"),
    ],
)
def test_a_shape_that_makes_no_sense_names_its_field(make_cluster, request_, field, words):
    (error,) = make_cluster(node("a", 8)).refusal("invalid_request", **request_)["errors"]
    assert error["field"] == field and words in error["message"], error
