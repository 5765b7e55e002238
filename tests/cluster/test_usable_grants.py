"""A grant can be used: its memory is there, the driver lets it run, and its device numbers are right."""

import pytest

from promalloc.model.units import GIB, MIB
from promalloc.site.demo import Process, SimulatedGpu
from tests.support.cluster import indices, node, nodes_of

EXCLUSIVE, PROHIBITED = 3, 2


def devices(lease):
    return [member["env"]["CUDA_VISIBLE_DEVICES"] for member in lease["members"]]


def now(cluster, lease):
    return cluster.get(f"/leases/{lease['lease']}")


def mig_node(*instances):
    """Has a slice for each entry, which names the GPU instance that the slice is part of."""
    host = node("a", 1, gpu={"model": "NVIDIA H200", "memory": 141 * GIB})
    host.gpus[0].slices = [
        SimulatedGpu(f"MIG-{at}", "1c.3g.71gb", 70 * GIB, reserved=0, gpu_instance=instance)
        for at, instance in enumerate(instances)
    ]
    return host


@pytest.mark.parametrize("first", [{"vram": "60GiB"}, {"gpus": 1, "gpu_model": "3g.71gb"}])
@pytest.mark.parametrize("second", [{"vram": "60GiB"}, {"gpus": 1, "gpu_model": "3g.71gb"}])
def test_the_memory_of_a_gpu_instance_is_granted_once(make_cluster, first, second):
    cluster = make_cluster(mig_node(1, 1, 2))
    leases = [cluster.grant(**first), cluster.grant(**second)]
    assert "MIG-2" in devices(leases[0]) + devices(leases[1])
    assert "share its memory" in cluster.refusal("busy", **second)["nearest"][0]["detail"]
    cluster.restart()
    cluster.refusal("busy", **second)


def test_the_slices_of_a_gpu_instance_share_what_is_left_of_it(make_cluster):
    cluster = make_cluster(mig_node(1, 1))
    cluster.refusal("never_fits", vram="60GiB", workers=2, colocate=True)
    cluster.refusal("never_fits", vram="60GiB", head={"vram": "60GiB"})
    lease = cluster.grant(vram="30GiB", workers=2, colocate=True)
    cluster.start(lease, vram=25 * GIB)
    cluster.scrape()
    assert [gpu["free_vram_bytes"] // GIB for gpu in cluster.get("/nodes/a")["gpus"][1:]] == [9, 9]


def test_a_hand_started_job_on_one_slice_takes_memory_from_its_siblings(make_cluster):
    host = mig_node(1, 1)
    host.gpus[0].slices[0].processes.append(Process("u1", 40 * GIB))
    cluster = make_cluster(host)
    assert cluster.gpus("a") == ["split", "foreign", "foreign"]
    cluster.refusal("busy", vram="31GiB")


def test_a_hold_on_one_slice_keeps_its_siblings_memory(make_cluster):
    cluster = make_cluster(mig_node(1, 1))
    cluster.grant(vram="30GiB")
    cluster.queue(vram="60GiB")
    cluster.refusal("busy", vram="30GiB")


@pytest.mark.parametrize("share", [{"gpus": 0.5}, {"vram": "1GiB"}])
def test_an_exclusive_gpu_takes_one_process_unless_mps_shares_it(make_cluster, share):
    cluster = make_cluster(node("a", 1, gpu={"compute_mode": EXCLUSIVE}))
    cluster.refusal("busy", **share, head=share)
    lease = cluster.grant(**share)
    assert "exclusive compute mode" in cluster.refusal("busy", **share)["nearest"][0]["detail"]
    cluster.release(lease, stopped=True)
    cluster.nodes["a"].gpus[0].processes.append(Process("u1", GIB))
    cluster.scrape()
    cluster.refusal("busy", **share)
    cluster.nodes["a"].gpus[0].mps = True
    cluster.scrape()
    assert indices(cluster.grant(**share)) == [0]


def test_a_prohibited_gpu_is_never_granted(make_cluster):
    host = node("a", 2)
    host.gpus[0].compute_mode = PROHIBITED
    cluster = make_cluster(host)
    assert cluster.gpus("a") == ["unavailable", "free"]
    assert indices(cluster.grant(gpus=1)) == [1]
    for request in ({"gpus": 1}, {"gpus": 0.1}, {"vram": "1GiB"}):
        assert "prohibited compute mode" in cluster.refusal("busy", **request)["nearest"][0]["detail"]


@pytest.mark.parametrize(
    ("helper_memory", "state"), [(25 * MIB, "free"), (2 * GIB, "free"), (8 * GIB, "foreign")]
)
def test_helper_programs_leave_a_gpu_free_unless_they_fill_it(make_cluster, helper_memory, state):
    cluster = make_cluster(node("a", 1, gpu={"memory": 16 * GIB, "helper_memory": helper_memory}))
    assert cluster.gpus("a") == [state]
    assert cluster.get("/nodes/a")["gpus"][0]["free_vram_bytes"] == 16 * GIB - 480 * MIB - helper_memory


def test_a_helper_does_not_keep_a_lease_alive(make_cluster):
    cluster = make_cluster(node("a", 1))
    lease = cluster.grant(gpus=1, ttl="10s")
    cluster.nodes["a"].gpus[0].helper_memory = 2 * GIB
    cluster.scrape()
    assert cluster.state_of(lease) == "expired"


def test_device_numbers_follow_the_uuid_wherever_a_lease_is_shown(make_cluster):
    cluster = make_cluster(node("a", 4))
    leases = [
        cluster.http.post("/allocate", json={"gpus": 1}, headers={"Idempotency-Key": key}).json
        for key in "xyz"
    ]
    del cluster.nodes["a"].gpus[0]
    cluster.scrape()
    leases.append(cluster.grant(gpus=1))
    expected = [["GPU-a-0"], ["0"], ["1"], ["2"]]
    assert [devices(now(cluster, lease)) for lease in leases] == expected
    assert [devices(lease) for lease in cluster.get("/leases")["leases"]] == expected
    assert [devices(cluster.http.post(lease["renew_url"]).json) for lease in leases] == expected
    assert [devices(cluster.get(f"/leases/{lease['lease']}/launch/env")) for lease in leases] == expected
    assert [indices(now(cluster, lease)) for lease in leases] == [[None], [0], [1], [2]]
    assert devices(
        cluster.http.post("/allocate", json={"gpus": 1}, headers={"Idempotency-Key": "z"}).json
    ) == ["1"]


def test_device_numbers_follow_a_machine_that_was_renamed_too(make_cluster):
    cluster = make_cluster(node("a", 2))
    lease = cluster.grant(gpus=1)
    cluster.nodes["a"].name = "b"
    cluster.nodes["a"].gpus.reverse()
    cluster.scrape()
    assert devices(now(cluster, lease)) == ["1"]


def test_a_faulty_gpu_that_still_answers_shifts_no_number(make_cluster):
    cluster = make_cluster(node("a", 3))
    cluster.nodes["a"].gpus[1].fault = "xid_48"
    cluster.scrape()
    assert devices(cluster.grant(gpus=2)) == ["0,2"]


@pytest.mark.parametrize("strategy", ["pack", "balance"])
@pytest.mark.parametrize("share", [{"gpus": 0.4}, {"vram": "32GiB"}])
def test_a_gpu_in_foreign_use_is_the_last_resort(make_cluster, strategy, share):
    hosts = node("a", 1), node("b", 2), node("c", 1)
    for host in hosts[:2]:
        host.gpus[0].processes.append(Process("u1", 30 * GIB))
    rules = (
        f"version: 1\nrules: [{{strategy: {strategy}, prefer: [{{match: {{name: a}}}}, {{low: gpu.index}}]}}]"
    )
    cluster = make_cluster(*hosts, rules=rules)
    together = cluster.grant(workers=2, colocate=True, dry_run=True, **share)
    assert sorted(member["gpus"][0]["uuid"] for member in together["members"]) == ["GPU-b-1", "GPU-c-0"]
    got = [cluster.grant(**share)["members"][0]["gpus"][0]["uuid"] for _ in range(6)]
    assert sorted(got[:4]) == ["GPU-b-1"] * 2 + ["GPU-c-0"] * 2
    assert got[4:] == ["GPU-a-0", "GPU-b-0"]


def test_a_rack_is_chosen_so_as_to_spare_a_hand_started_job(make_cluster):
    small, large = node("a", 2, labels={"rack": "x"}), node("b", 8, labels={"rack": "y"})
    small.gpus[0].processes.append(Process("u1", GIB))
    assert nodes_of(make_cluster(small, large).grant(gpus=0.5, workers=2, colocate=True, same="rack")) == [
        "b",
        "b",
    ]


def test_a_refusal_does_not_call_a_gpu_free_that_a_rule_keeps_out(make_cluster):
    host = node("a", 1, gpu={"temperature": 95})
    cluster = make_cluster(host, rules="version: 1\nrules: [{require: {gpu.temperature: {max: 80}}}]")
    assert "ready nodes: 1 unused but kept out by a rule." in cluster.refusal("busy", gpus=1)["detail"]


@pytest.mark.parametrize("shape", [{"gpus": 8}, {"gpus": 8, "memory": "0GiB"}, {"total": {"gpus": 8}}, {}])
def test_a_node_with_no_ram_left_gets_no_worker(make_cluster, shape):
    cluster = make_cluster(node("a", 8, memory=64 * GIB))
    cluster.grant(memory="63.5GiB")
    assert "512MiB of RAM free" in cluster.refusal("busy", **shape)["nearest"][0]["detail"]


def test_a_node_with_no_free_core_comes_last(make_cluster):
    cluster = make_cluster(node("a", 8, cpus=8), node("b", 8, cpus=8))
    cluster.grant(cpus=8, select={"node": "a"})
    assert nodes_of(cluster.grant(gpus=8)) + nodes_of(cluster.grant(gpus=8)) == ["b", "a"]


def test_a_hold_keeps_ram_for_a_job_that_asked_for_none(make_cluster):
    cluster = make_cluster(node("a", 1, memory=64 * GIB))
    running, waiting = cluster.grant(gpus=1), cluster.queue(gpus=1)
    cluster.refusal("busy", memory="64GiB")
    cluster.grant(memory="63GiB")
    cluster.release(running, stopped=True)
    cluster.wait(1)
    assert cluster.state_of(waiting) == "active"


def mixed_desktop():
    host = node("a", 2, gpu={"model": "NVIDIA GeForce RTX 4090", "memory": 24 * GIB, "reserved": 0})
    host.gpus[1].model, host.gpus[1].memory = "NVIDIA GeForce RTX 3060", 12 * GIB
    return host


@pytest.mark.parametrize("model", ["RTX4090", "A100,4090", ["A100, rtx-4090"]])
def test_a_model_is_found_as_people_type_it(make_cluster, model):
    assert indices(make_cluster(mixed_desktop()).grant(gpus=1, gpu_model=model)) == [0]


def test_a_refusal_quotes_only_gpus_that_the_request_could_use(make_cluster):
    host = mixed_desktop()
    host.gpus[0].processes.append(Process("u1", 20 * GIB))
    cluster = make_cluster(host)

    def detail(code, **request):
        return cluster.refusal(code, **request)["nearest"][0]["detail"]

    assert "the most free on one GPU is 4GiB" in detail("busy", vram="8GiB", gpu_model="4090")
    assert "up to 12288MiB" in detail("never_fits", gpus=1, gpu_model="3060", min_gpu_memory="40GiB")
    cluster.grant(gpus=1, gpu_model="3060")
    assert "leased by" not in detail("busy", gpus=1, gpu_model="4090")
