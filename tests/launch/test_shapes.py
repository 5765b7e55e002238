"""Recipes for leases with a head, groups, shared nodes, ports, or a member given back."""

import re

import pytest

from tests.launch.recipes import ask, ranks_of, recipe
from tests.support.cluster import node


def test_a_head_runs_no_torchrun_and_rank_0_has_a_port_of_its_own(cluster):
    lease = cluster.grant(workers=3, gpus=1, head=True, colocate=True)
    assert [member["ports"] for member in lease["members"]] == [[29500], [29501], [], []]
    lease = cluster.http.delete(f"/leases/{lease['lease']}/members/worker-0").json
    head, *workers = recipe(cluster, lease, "torchrun")
    first = lease["members"][1]
    assert head["commands"] == [] and len(workers) == 2
    for worker in workers:
        wanted = {"--nnodes=2", f"--master-addr={first['address']}", f"--master-port={first['ports'][0]}"}
        assert wanted <= set(worker["commands"][0]["argv"])


def test_ranks_close_up_after_a_member_is_given_back(cluster):
    lease = cluster.grant(workers=3, gpus=1, colocate=True)
    assert cluster.http.delete(f"/leases/{lease['lease']}/members/worker-1").status_code == 200
    seen = [
        (each["id"], each["env"]["RANK"], each["env"]["WORLD_SIZE"]) for each in recipe(cluster, lease, "env")
    ]
    assert seen == [("worker-0", "0", "2"), ("worker-2", "1", "2")]


def test_each_worker_knows_its_group_and_ports(cluster):
    lease = cluster.grant(groups=[{"name": "train", "gpus": 2}, {"name": "feed", "cpus": 4}], ports=2)
    envs = [member["env"] for member in recipe(cluster, lease, "env")]
    assert [env["PROMALLOC_GROUP"] for env in envs] == ["train", "feed"]
    assert [env["PROMALLOC_PORTS"] for env in envs] == ["29500,29501"] * 2


def test_colocated_mpi_workers_are_one_host_and_keep_their_own_gpus(make_cluster, stand_ins):
    cluster = make_cluster(node("a", 4, address="198.51.100.1"))
    leader, *_ = recipe(cluster, cluster.grant(workers=2, gpus=2, colocate=True, head=True), "mpi")
    assert leader["files"]["hostfile"] == "198.51.100.1 slots=4\n"
    ranks = ranks_of(stand_ins, stand_ins.run(leader, "job", "program"))
    assert [each.env["CUDA_VISIBLE_DEVICES"] for each in ranks] == ["0,1", "0,1", "2,3", "2,3"]


def test_colocated_containers_differ_in_name_and_their_node_joins_a_swarm_once(make_cluster, stand_ins):
    cluster = make_cluster(node("a", 2))
    lease = cluster.grant(workers=2, gpus=1, colocate=True)
    assert len({stand_ins.run(each, "job").flags["name"] for each in recipe(cluster, lease, "docker")}) == 2
    assert [len(member["commands"]) for member in recipe(cluster, lease, "swarm")] == [3, 0]


@pytest.mark.parametrize("has_grpc", [True, False])
def test_ray_keeps_to_leased_ports_given_as_many_as_it_asks_for(cluster, stand_ins, has_grpc):
    request = {"workers": 2, "gpus": 1, "head": True}
    notes = ask(cluster, cluster.grant(**request), "ray").json["notes"]
    lease = cluster.grant(**request, ports=int(re.search(r'"ports": (\d+)', " ".join(notes))[1]))
    reply = ask(cluster, lease, "ray").json
    assert "ports" not in " ".join(reply["notes"])
    stand_ins.write("python3", f"#!/bin/sh\nexit {0 if has_grpc else 1}\n")
    starts = [stand_ins.call(["sh", "-c", each["commands"][0]["shell"]]).flags for each in reply["members"]]
    for flags, member in zip(starts, lease["members"], strict=True):
        used = [value for name, value in flags.items() if "port" in name.split("-")]
        ports = sorted(map(int, ",".join(used).split(",")))
        assert len(set(ports)) == len(ports) and set(ports) <= set(member["ports"])
    assert (starts[0]["num-cpus"], starts[0]["num-gpus"], starts[0]["memory"]) == ("0", "0", "0")
    assert ("ray-client-server-port" in starts[0]) == has_grpc
