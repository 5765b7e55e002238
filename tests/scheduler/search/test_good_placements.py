"""NVLink and NUMA, `near`, `largest`, `resident` and ports."""

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process
from tests.support.cluster import indices, node, nodes_of, reasons

SITES = {
    "amsterdam": (52.37, 4.9),
    "paris": (48.86, 2.35),
    "auckland": (-36.85, 174.76),
    "apia": (-13.8, -171.8),
}


def two_domains(pairs=()):
    host = node("a", 8)
    for index, gpu in enumerate(host.gpus):
        gpu.numa = index // 4
    for first, second in pairs:
        host.gpus[first].links, host.gpus[second].links = (second,), (first,)
    return host


def at(site, name=None, gpus=8, **facts):
    labels = dict(zip(("latitude", "longitude"), map(str, SITES[site]), strict=True))
    return node(name or site, gpus, labels=labels, **facts)


def test_single_gpus_share_a_domain_and_leave_the_other_whole(make_cluster):
    host = two_domains()
    host.gpus[5].processes.append(Process("someone", 70 * GIB))
    cluster = make_cluster(host)
    assert [indices(cluster.grant(gpus=1)) for _ in range(2)] == [[4], [6]]
    assert indices(cluster.grant(gpus=4)) == [0, 1, 2, 3]


def test_a_pair_is_linked_and_single_gpus_break_one_pair_only(make_cluster):
    cluster = make_cluster(two_domains([(0, 2), (1, 3), (4, 7), (5, 6)]))
    assert [indices(cluster.grant(gpus=1)) for _ in range(2)] == [[0], [2]]
    assert [indices(cluster.grant(gpus=2)) for _ in range(3)] == [[1, 3], [4, 7], [5, 6]]
    gpu = cluster.get("/nodes/a")["gpus"][4]
    assert (gpu["numa"], gpu["nvlink_peers"]) == (1, [7])


def test_unlinked_gpus_are_granted_when_no_others_are_free(make_cluster):
    host = two_domains([(0, 1), (4, 5)])
    for index in (1, 2, 3, 5, 6, 7):
        host.gpus[index].processes.append(Process("someone", 70 * GIB))
    assert indices(make_cluster(host).grant(gpus=2)) == [0, 4]


def test_a_node_with_many_gpus_gives_a_linked_set(make_cluster):
    host = node("a", 16)
    for index, gpu in enumerate(host.gpus):
        gpu.links = tuple(peer for peer in range(index % 2, 16, 2) if peer != index)
    assert len({index % 2 for index in indices(make_cluster(host).grant(gpus=8))}) == 1


@pytest.mark.parametrize(
    ("near", "order"),
    [
        ({"latitude": 48, "longitude": 2}, ["paris", "amsterdam"]),
        ("52, 5", ["amsterdam", "paris"]),
        ("-14,179", ["apia", "auckland"]),
    ],
)
def test_near_takes_the_closest_nodes(make_cluster, near, order):
    cluster = make_cluster(node("a-nowhere", 8), *map(at, SITES))
    assert nodes_of(cluster.grant(workers=2, gpus=8, near=near)) == order


def test_a_node_with_no_coordinates_comes_last_but_is_used(make_cluster):
    cluster = make_cluster(node("a-nowhere", 8, labels={"latitude": "north"}), at("apia"))
    assert nodes_of(cluster.grant(workers=2, gpus=1, near="52,5")) == ["apia", "a-nowhere"]


@pytest.mark.parametrize("head", [None, {"own_node": True}])
def test_near_head_keeps_the_job_at_one_site(make_cluster, head):
    cluster = make_cluster(at("amsterdam"), at("apia"), *(at("paris", f"paris-{n}") for n in range(3)))
    lease = cluster.grant(workers=2, gpus=8, near="head", head=head)
    assert {name.partition("-")[0] for name in nodes_of(lease)} == {"paris"}


def test_largest_goes_by_cores_then_ram_then_distance(make_cluster):
    nodes = [
        at("paris", "a", cpus=32, memory=2048 * GIB),
        at("paris", "b", memory=256 * GIB),
        at("apia", "c"),
        at("amsterdam", "d"),
    ]
    cluster = make_cluster(*nodes, rules="version: 1\nrules: [{strategy: largest}]")
    assert nodes_of(cluster.grant(workers=4, cpus=1, near="48.86,2.35")) == ["d", "c", "b", "a"]


def test_resident_prefers_a_node_that_has_the_model_and_follows_it(make_cluster):
    cluster = make_cluster(node("a", 1), node("b", 1, resident=["Org/Model-7B"]), node("c", 1))
    assert nodes_of(cluster.grant(gpus=1, resident="org/model-7b", dry_run=True)) == ["b"]
    cluster.nodes["c"].resident, cluster.nodes["b"].resident = ["Org/Model-7B"], []
    cluster.scrape()
    assert cluster.get("/nodes/c")["resident"] == ["org/model-7b"]
    assert [nodes_of(cluster.grant(gpus=1, resident="Org/Model-7B")) for _ in range(2)] == [["c"], ["a"]]


def test_an_operator_s_preference_comes_before_a_request_s_preference(make_cluster):
    rules = "version: 1\nrules: [{prefer: [{match: {name: a}}]}]"
    cluster = make_cluster(node("a", 1), node("b", 1, resident=["m"]), rules=rules)
    assert nodes_of(cluster.grant(gpus=1, resident="m")) == ["a"]


def test_no_port_of_a_node_is_leased_twice(make_cluster):
    cluster = make_cluster(node("a"))
    first = cluster.grant(workers=2, colocate=True, head=True, ports=3)
    cluster.restart()
    members = first["members"] + cluster.grant(cpus=1)["members"]
    assert [each["ports"] for each in members] == [
        *([port, port + 1, port + 2] for port in (29500, 29503, 29506)),
        [29509],
    ]


def test_a_port_that_something_listens_on_is_skipped(make_cluster):
    cluster = make_cluster(node("a", listening="29500,29502-29504,8-70,garbled"))
    assert cluster.grant(ports=2)["members"][0]["ports"] == [29505, 29506]
    assert cluster.grant()["head"]["port"] == 29501


def test_a_node_can_run_out_of_ports(make_cluster):
    cluster = make_cluster(node("a", listening="29500-32765"))
    assert reasons(cluster.refusal("busy", ports=3)) == {"ports_busy": 1}
    lease = cluster.grant(ports=2)
    cluster.release(lease)
    cluster.refusal("busy")
    cluster.scrape()
    assert cluster.grant()["head"]["port"] == 32766
