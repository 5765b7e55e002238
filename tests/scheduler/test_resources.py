"""What each field of a request gets."""

import pytest

from promalloc.model.units import GIB, MIB
from promalloc.site.demo import SimulatedGpu
from tests.support.cluster import indices, node, nodes_of, reasons

USABLE = (81559 - 480) * MIB


def split_node(name):
    """GPU 0 is cut into two slices, and GPU 1 is whole."""
    host = node(name, 2, gpu={"model": "NVIDIA A100-SXM4-40GB", "memory": 40 * GIB})
    host.gpus[0].slices = [
        SimulatedGpu("MIG-large", "3g.20gb", 20 * GIB, reserved=0),
        SimulatedGpu("MIG-small", "1g.5gb", 5 * GIB, reserved=0),
    ]
    return host


def test_a_grant_has_all_that_a_launcher_needs(make_cluster):
    cluster = make_cluster(node("dgx-1", 8, address="10.0.0.1"))
    reply = cluster.ask(gpus=2, cpus=8, memory="64GiB", job="train", user="u1")
    lease = reply.json["lease"]
    assert (reply.status_code, reply.headers["Location"]) == (201, f"/leases/{lease}")
    assert reply.json["state"] == "active"
    assert reply.json["expires_at"] == "2027-01-15T09:00:00Z"
    assert reply.json["renew_url"] == f"/leases/{lease}/renew"
    assert reply.json["head"] == {"node": "dgx-1", "address": "10.0.0.1", "port": 29500}
    gpu = {"model": "NVIDIA H100 80GB HBM3", "share": 1, "vram_bytes": USABLE}
    expected = {
        "id": "worker-0",
        "rank": 0,
        "role": "worker",
        "node": "dgx-1",
        "address": "10.0.0.1",
        "cpus": 8,
        "memory_bytes": 64 * GIB,
        "gpus": [{"uuid": "GPU-dgx-1-0", "index": 0, **gpu}, {"uuid": "GPU-dgx-1-1", "index": 1, **gpu}],
        "env": {"CUDA_VISIBLE_DEVICES": "0,1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "PROMALLOC_LEASE": lease},
    }
    (member,) = reply.json["members"]
    assert {key: member[key] for key in expected} == expected
    assert cluster.get(f"/leases/{lease}") == reply.json


def test_a_member_without_gpus_sees_none_and_spares_the_gpu_nodes(make_cluster):
    cluster = make_cluster(node("a-gpu", 8), node("b-cpu"))
    (member,) = cluster.grant(cpus=0.5)["members"]
    assert (member["node"], member["cpus"], member["env"]["CUDA_VISIBLE_DEVICES"]) == ("b-cpu", 0.5, "")


def test_workers_are_all_placed_or_none_is(make_cluster):
    cluster = make_cluster(node("a", 2), node("b", 2), node("c", 2))
    cluster.grant(gpus=1)
    cluster.refusal("busy", gpus=2, workers=3)
    assert cluster.get("/cluster")["free_gpus"] == 5
    lease = cluster.grant(gpus=2, workers=2)
    assert [(each["rank"], each["node"]) for each in lease["members"]] == [(0, "b"), (1, "c")]


def test_shares_are_exact(make_cluster):
    cluster = make_cluster(node("a", 1))
    for share in (0.1, 0.2, 0.3, 0.399, 0.001):
        assert cluster.grant(gpus=share)["members"][0]["gpus"][0]["share"] == share
    cluster.refusal("busy", gpus=0.001)


def test_shares_fill_one_gpu_and_keep_it_from_being_granted_whole(make_cluster):
    cluster = make_cluster(node("a", 2))
    assert indices(cluster.grant(gpus=0.5)) == indices(cluster.grant(vram="20GiB")) == [0]
    assert indices(cluster.grant(gpus=1)) == [1]
    cluster.refusal("busy", gpus=1)
    assert cluster.gpus("a") == ["shared", "leased"]


def test_vram_and_shares_convert_through_usable_memory(make_cluster):
    cluster = make_cluster(node("a", 1))
    (half,) = cluster.grant(gpus=0.5)["members"][0]["gpus"]
    (part,) = cluster.grant(vram="20GiB")["members"][0]["gpus"]
    assert half["vram_bytes"] == USABLE // 2
    assert (part["share"], part["vram_bytes"]) == (0.253, 20 * GIB)
    cluster.refusal("busy", vram="20GiB")
    cluster.refusal("never_fits", vram="81559MiB")


@pytest.mark.parametrize(
    ("wanted", "found"),
    [("a10", "a10"), ("A100", "a100"), ("a100*", "a100"), ("rtx 4090", "desk"), (["T4", "4090"], "desk")],
)
def test_a_model_matches_whole_words_or_a_glob(make_cluster, wanted, found):
    models = {"a100": "NVIDIA A100-SXM4-80GB", "a10": "NVIDIA A10", "desk": "NVIDIA GeForce RTX 4090"}
    cluster = make_cluster(*(node(name, 1, gpu={"model": model}) for name, model in models.items()))
    placed = cluster.grant(gpus=1, gpu_model=wanted, dry_run=True)
    assert (nodes_of(placed), placed["candidates"]) == ([found], 1)


def test_an_80_gb_gpu_is_not_80_gib_and_the_refusal_says_so(make_cluster):
    cluster = make_cluster(node("a", 1), node("b", 1, gpu={"memory": 24 * GIB}))
    assert nodes_of(cluster.grant(gpus=1, min_gpu_memory="80GB", dry_run=True)) == ["a"]
    problem = cluster.refusal("never_fits", gpus=1, min_gpu_memory="80GiB")
    assert "81559MiB" in problem["nearest"][0]["detail"]
    assert "81920MiB" in problem["nearest"][0]["detail"]
    assert problem["suggestion"] == {"gpus": 1, "min_gpu_memory": "79GiB"}


def test_cpus_and_memory_are_reserved_and_disk_only_filters(make_cluster):
    cluster = make_cluster(node("a", cpus=4, memory=8 * GIB, disk_free=100 * GIB))
    cluster.grant(cpus=2.5, memory="6GiB", disk="100GiB")
    assert reasons(cluster.refusal("busy", cpus=1.501)) == {"cpus_busy": 1}
    assert reasons(cluster.refusal("busy", memory="2049MiB")) == {"memory_busy": 1}
    assert reasons(cluster.refusal("busy", disk="101GiB")) == {"disk_full": 1}
    cluster.grant(cpus=1.5, memory="2GiB", disk="100GiB")


def test_select_is_literal_text_in_any_case(make_cluster):
    cluster = make_cluster(node("a", labels={"pool": "Train"}), node("b", labels={"pool": "t*"}), node("c"))
    assert nodes_of(cluster.grant(select={"POOL": "train"})) == ["a"]
    assert nodes_of(cluster.grant(select={"pool": "t*"})) == ["b"]
    assert nodes_of(cluster.grant(select={"node": "c"})) == ["c"]
    assert sorted(nodes_of(cluster.grant(select={"pool": ["train", "t*"]}, workers=2))) == ["a", "b"]
    assert reasons(cluster.refusal("never_fits", select={"rack": "r1"})) == {"select": 3}


def test_a_slice_is_granted_by_its_profile_and_named_by_its_uuid(make_cluster):
    cluster = make_cluster(split_node("a"))
    (member,) = cluster.grant(gpus=1, gpu_model="1g.5gb")["members"]
    assert member["env"]["CUDA_VISIBLE_DEVICES"] == "MIG-small"
    assert member["gpus"][0]["parent"] == "GPU-a-0"
    cluster.refusal("busy", gpus=1, gpu_model="1g.5gb")


def test_a_split_gpu_is_never_granted_and_a_worker_gets_one_slice_at_most(make_cluster):
    cluster = make_cluster(split_node("a"))
    cluster.refusal("never_fits", gpus=2)
    cluster.refusal("never_fits", gpus=2, gpu_model="MIG")
    assert indices(cluster.grant(gpus=1, gpu_model="A100")) == [1]
    suggestion = cluster.refusal("busy", gpus=1)["suggestion"]
    assert cluster.grant(**suggestion)["members"][0]["gpus"][0]["uuid"] == "MIG-large"
    assert cluster.grant(vram="4GiB")["members"][0]["gpus"][0]["uuid"] == "MIG-small"


def test_splitting_a_leased_gpu_frees_none_of_it(make_cluster):
    cluster = make_cluster(node("a", 1))
    lease = cluster.grant(gpus=1)
    cluster.nodes["a"].gpus[0].slices = [SimulatedGpu("MIG-new", "1g.10gb", 10 * GIB)]
    cluster.scrape()
    cluster.refusal("busy", vram="1GiB")
    cluster.release(lease, stopped=True)
    cluster.grant(vram="1GiB")


def test_a_dry_run_decides_like_a_grant_and_holds_nothing(make_cluster):
    cluster = make_cluster(node("a", 2), node("b", 1))
    placed = cluster.grant(gpus=1, dry_run=True)
    assert (placed["lease"], placed["state"], placed["candidates"]) == (None, None, 2)
    assert "PROMALLOC_LEASE" not in placed["members"][0]["env"]
    assert cluster.get("/leases")["leases"] == []
    assert cluster.grant(gpus=1)["members"][0]["gpus"] == placed["members"][0]["gpus"]
    cluster.refusal("never_fits", gpus=3, dry_run=True)


def test_two_jobs_on_one_node_get_two_ports(make_cluster):
    cluster = make_cluster(node("a"))
    assert cluster.grant()["head"]["port"] != cluster.grant()["head"]["port"]
