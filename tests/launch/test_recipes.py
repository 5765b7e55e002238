"""GET /leases/ID/launch/KIND, with each command run by a real shell."""

import csv
import json
from dataclasses import replace

import pytest

from tests.launch.recipes import ask, ranks_of, recipe, why_not
from tests.launch.stand_ins import HOSTILE
from tests.support.cluster import node

KINDS = ("env", "torchrun", "ray", "mpi", "docker", "swarm")


def test_env_tells_each_worker_its_rank_gpus_and_where_to_meet(cluster, stand_ins):
    lease = cluster.grant(workers=2, gpus=2)
    for rank, member in enumerate(recipe(cluster, lease, "env")):
        env = stand_ins.run(member, "job", "program").env
        assert (env["RANK"], env["WORLD_SIZE"]) == (str(rank), "2")
        assert (env["MASTER_ADDR"], int(env["MASTER_PORT"])) == (lease["head"]["address"], 29500)
        assert lease["members"][rank]["env"].items() <= env.items()


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"gpus": 1}, {"NODE_RANK", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}),
        ({"gpus": 4}, {"NODE_RANK"}),
        ({"gpus": 4, "workers": 2}, {"NODE_RANK", "RANK", "WORLD_SIZE"}),
    ],
)
def test_local_rank_is_set_only_for_a_process_with_one_gpu(cluster, stand_ins, asked, expected):
    lease = cluster.grant(**asked)
    plain = recipe(cluster, lease, "env")[0]["env"]
    argv = recipe(cluster, lease, "docker")[0]["commands"][0]["argv"]
    in_docker = [word.split("=")[1] for word in argv if word.startswith("--env=")]
    for names in (plain, in_docker):
        assert {name for name in names if name.endswith(("RANK", "SIZE")) and "PET" not in name} == expected


def test_torchrun_gets_static_ranks_and_a_port_that_no_other_job_has(cluster, stand_ins):
    other, lease = (cluster.grant(workers=2, gpus=3) for _ in range(2))
    assert other["head"] != lease["head"]
    for rank, member in enumerate(recipe(cluster, lease, "torchrun")):
        assert stand_ins.run(member, "job", "train.py").flags == {
            "nnodes": "2",
            "node-rank": str(rank),
            "nproc-per-node": "3",
            "rdzv-backend": "static",
            "rdzv-id": lease["lease"],
            "master-addr": lease["head"]["address"],
            "master-port": str(lease["head"]["port"]),
            "local-addr": member["address"],
        }


def test_ray_offers_the_grant_and_joins_the_leader(cluster, stand_ins):
    lease = cluster.grant(workers=2, gpus=2, cpus=6.5, memory="10GiB")
    members = recipe(cluster, lease, "ray")
    leader, other = (stand_ins.run(member, "start") for member in members)
    for flags in (leader.flags, other.flags):
        assert (flags["num-cpus"], flags["num-gpus"]) == ("6", "2")
        assert int(flags["memory"]) + int(flags["object-store-memory"]) == 10 << 30
    assert {"--head", "--disable-usage-stats"} <= set(leader.argv) and "--head" not in other.argv
    assert other.flags["address"] == f"{lease['head']['address']}:{leader.flags['port']}"
    assert leader.flags["temp-dir"] != other.flags["temp-dir"]
    assert stand_ins.run(members[0], "wait").argv[-1] == "2"


def test_ray_says_when_it_has_too_little_memory(cluster):
    assert "at least 256MiB" in why_not(cluster, cluster.grant(memory="100MiB"), "ray")


def test_mpi_has_a_rank_for_each_gpu_with_its_own_hosts_gpus(cluster, stand_ins):
    cluster.grant(gpus=1)
    lease = cluster.grant(workers=2, gpus=2)
    leader, other = recipe(cluster, lease, "mpi")
    assert leader["files"] == {"hostfile": f"{leader['address']} slots=2\n{other['address']} slots=2\n"}
    assert other["commands"] == []
    ranks = ranks_of(stand_ins, stand_ins.run(leader, "job", "program", HOSTILE))
    first, second = (member["env"]["CUDA_VISIBLE_DEVICES"] for member in lease["members"])
    assert first != second
    assert [(each.env["CUDA_VISIBLE_DEVICES"], each.env["LOCAL_RANK"]) for each in ranks] == [
        (first, "0"),
        (first, "1"),
        (second, "0"),
        (second, "1"),
    ]
    assert [each.argv for each in ranks] == [["program", HOSTILE]] * 4


def test_docker_gets_gpus_by_uuid_and_no_host_indices(cluster, stand_ins):
    lease = cluster.grant(gpus=2, cpus=4, memory="1GiB")
    [member] = recipe(cluster, lease, "docker")
    call = stand_ins.run(member, "job", "image")
    uuids = ",".join(gpu["uuid"] for gpu in lease["members"][0]["gpus"])
    assert list(csv.reader([call.argv[call.argv.index("--gpus") + 1]])) == [[f"device={uuids}"]]
    assert (call.flags["cpus"], call.flags["memory"]) == ("4", str(1 << 30))
    assert f"--env=PROMALLOC_LEASE={lease['lease']}" in call.argv
    assert "CUDA_VISIBLE_DEVICES" not in " ".join(call.argv)
    assert stand_ins.run(member, "stop").argv == ["docker", "stop", call.flags["name"]]


def test_a_container_without_gpus_sees_none(cluster, stand_ins):
    [member] = recipe(cluster, cluster.grant(cpus=1), "docker")
    argv = stand_ins.run(member, "job").argv
    assert "--gpus" not in argv and "--env=NVIDIA_VISIBLE_DEVICES=void" in argv


def test_a_swarm_is_joined_with_a_token_that_the_caller_adds(cluster, stand_ins):
    manager, worker = recipe(cluster, cluster.grant(workers=2, gpus=8), "swarm")
    assert stand_ins.run(manager, "init").flags == {"advertise-addr": manager["address"]}
    assert stand_ins.run(worker, "join", "T").argv[-3:] == [f"{manager['address']}:2377", "--token", "T"]


def test_a_swarm_needs_whole_nodes(cluster, make_cluster):
    assert "all 8 GPUs" in why_not(cluster, cluster.grant(gpus=7), "swarm")
    plain = make_cluster(node("a", cpus=8), node("b", cpus=8))
    assert "all 8 cpus" in why_not(plain, plain.grant(cpus=4), "swarm")
    assert recipe(plain, plain.grant(cpus=8), "swarm")


@pytest.mark.parametrize("kind", KINDS)
def test_names_labels_and_arguments_stay_text(make_cluster, stand_ins, kind):
    nodes = [replace(node(n, 1, labels={"rack": HOSTILE}), name=n + HOSTILE) for n in "ab"]
    cluster = make_cluster(*nodes)
    lease = cluster.grant(workers=2, gpus=1, job=HOSTILE, user=HOSTILE)
    members = recipe(cluster, lease, kind)
    assert all(HOSTILE in member["node"] for member in members)
    assert "pwned" not in json.dumps([member["files"] for member in members])
    calls = [
        stand_ins.run(member, command["name"], "program", HOSTILE)
        for member in members
        for command in member["commands"]
    ]
    assert calls and all(call.argv[-1] == HOSTILE for call in calls)


@pytest.mark.parametrize("address", [HOSTILE, "-oProxyCommand=false", "a,b", "a slots=9", "fe80::1%$(id)"])
def test_an_address_that_a_launcher_would_parse_is_refused(make_cluster, address):
    cluster = make_cluster(node("a", 1, address=address))
    lease = cluster.grant(gpus=1)
    assert all("--address" in why_not(cluster, lease, kind) for kind in KINDS)


def test_a_uuid_that_docker_would_parse_is_refused(make_cluster):
    odd = node("a", 1)
    odd.gpus[0].uuid = 'GPU-1",count=all'
    cluster = make_cluster(odd)
    assert "not a UUID" in why_not(cluster, cluster.grant(gpus=1), "docker")


def test_a_loopback_address_beside_others_is_refused(make_cluster):
    cluster = make_cluster(node("a", address="127.0.0.1"), node("b", address="198.51.100.2"))
    assert "cannot reach" in why_not(cluster, cluster.grant(workers=2, cpus=1), "env")


def test_ipv6_addresses_get_brackets_where_a_port_follows(make_cluster):
    cluster = make_cluster(node("a", address="2001:db8::1"))
    lease = cluster.grant(cpus=1)
    assert recipe(cluster, lease, "ray")[0]["env"]["RAY_ADDRESS"] == "[2001:db8::1]:29500"
    assert recipe(cluster, lease, "env")[0]["env"]["MASTER_ADDR"] == "2001:db8::1"
    assert "IPv6" in why_not(cluster, lease, "mpi")


def test_an_unknown_launcher_or_lease_and_an_ended_lease_are_told_apart(cluster):
    lease = cluster.grant(gpus=1)
    unknown = ask(cluster, lease, "slurm")
    assert unknown.status_code == 404 and ", ".join(KINDS) in unknown.json["detail"]
    assert ask(cluster, {"lease": "nothing"}, "env").json["code"] == "not_found"
    cluster.release(lease)
    assert ask(cluster, lease, "env").json["code"] == "lease_ended"
