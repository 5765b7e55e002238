import pytest
from hypothesis import given
from hypothesis import strategies as st

from promalloc.cluster.free import free
from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.node_table import configured
from promalloc.model.node import NodeState, NodeStatus
from promalloc.model.policy import Policy
from promalloc.model.snapshot import ComputeMode, UntaggedUse
from promalloc.model.units import GIB, MIB
from promalloc.site.demo import Process, SimulatedGpu, SimulatedNode
from promalloc.telemetry.assembler import assemble
from promalloc.telemetry.direct import parse_scrape
from promalloc.telemetry.scrape import IncompleteScrape
from tests.support.cluster import node
from tests.telemetry.nodes import MINIMAL

MIXED = SimulatedNode(
    "mixed",
    [
        SimulatedGpu("GPU-idle"),
        SimulatedGpu("GPU-busy", processes=[Process("someone", 40 * GIB)]),
        SimulatedGpu("GPU-faulty", fault="xid_79"),
        SimulatedGpu(
            "GPU-split",
            slices=[
                SimulatedGpu("MIG-idle", "3g.40gb", 40 * GIB),
                SimulatedGpu("MIG-busy", "3g.40gb", 40 * GIB, processes=[Process("someone", 9 * GIB)]),
            ],
        ),
    ],
    processes=[Process("someone", GIB, "lease1", cpus=2)],
).exposition()
LINES = MIXED.splitlines()
POSITIONS = st.integers(0, len(LINES) - 1)


def assembled(text):
    return assemble(parse_scrape(text), {"instance": "node:10835"}, 0)


def free_of(text):
    spec, sample = assembled(text)
    return spec, free(configured(spec, Policy()), NodeStatus(NodeState.READY, None, sample), (), {})


def free_gpus(text):
    try:
        spec, node = free_of(text)
    except IncompleteScrape:
        return set()
    return {gpu.uuid for gpu, left in zip(spec.gpus, node.gpus, strict=True) if left.state is GpuState.FREE}


def with_values(values):
    """Returns the scrape with these values replaced. None drops the line."""
    lines = (
        f"{line.rpartition(' ')[0]} {values[at]}" if at in values else line for at, line in enumerate(LINES)
    )
    return "\n".join(line for line in lines if not line.endswith(" None"))


def test_the_idle_gpu_and_slice_are_free():
    assert free_gpus(MIXED) == {"GPU-idle", "MIG-idle"}


@given(st.permutations(LINES), st.lists(st.sampled_from(LINES), max_size=9))
def test_order_and_repeats_change_nothing(lines, repeats):
    assert free_of("\n".join(lines + repeats)) == free_of(MIXED)


@given(st.dictionaries(POSITIONS, st.sampled_from([None, "NaN", "+Inf", "-Inf", "-1", "1e300"]), max_size=9))
def test_missing_and_impossible_readings_never_free_a_gpu(values):
    assert free_gpus(with_values(values)) <= {"GPU-idle", "MIG-idle"}


@given(st.dictionaries(POSITIONS, st.floats() | st.integers(0, 2**64), max_size=9))
def test_no_reading_makes_more_free_than_there_is(values):
    try:
        spec, node = free_of(with_values(values))
    except IncompleteScrape as error:
        assert "promalloc_" in str(error) or "collector fails" in str(error) or "contradict" in str(error)
        return
    assert 0 <= node.cpus <= spec.cpus and 0 <= node.memory <= spec.memory < 2**63
    assert all(0 <= left.vram <= (gpu.memory or 0) for gpu, left in zip(spec.gpus, node.gpus, strict=True))


@pytest.mark.parametrize(
    "line",
    [
        'promalloc_gpu_compute_processes{uuid="GPU-plain"} 1',
        'promalloc_gpu_compute_processes{uuid="GPU-plain"} NaN',
        'promalloc_gpu_compute_processes{uuid="GPU-plain"} 0.5',
        'promalloc_usage_gpu_processes{uuid="GPU-plain",user="someone"} 0.5',
        'promalloc_gpu_mig_enabled{uuid="GPU-plain"} NaN',
        'promalloc_gpu_compute_mode{uuid="GPU-plain"} NaN',
        'promalloc_gpu_compute_mode{uuid="GPU-plain"} 7',
        'promalloc_gpu_fault{uuid="GPU-plain",reason="xid_79"} 1',
        'promalloc_gpu_helper_memory_bytes{uuid="GPU-plain"} 1000000000',
        'promalloc_gpu_info{uuid="GPU-plain",index="0",model="NVIDIA T4"} 1',
        'promalloc_collector_success{collector="gpu"} NaN',
        'promalloc_collector_success{collector="memory"} 0',
        'promalloc_gpu_memory_used_bytes{uuid="GPU-plain"} 20000000000',
        'promalloc_gpu_info{uuid="GPU-plain",index="1",model="NVIDIA L4"} 1',
        'promalloc_node_info{node="another"} 1',
    ],
)
def test_a_contradicting_line_blocks_the_gpu_wherever_it_is_in_the_scrape(line):
    assert free_gpus(MINIMAL) == {"GPU-plain"}
    assert free_gpus(f"{line}\n{MINIMAL}") == free_gpus(f"{MINIMAL}{line}\n") == set()


def test_a_slice_with_an_invalid_count_of_processes_is_not_free():
    count = 'promalloc_mig_compute_processes{uuid="MIG-idle"}'
    (position,) = (at for at, line in enumerate(LINES) if line.startswith(count))
    assert free_gpus(with_values({position: "NaN"})) == {"GPU-idle"}


def sample_of(*gpus, **host):
    return assembled(SimulatedNode("a", list(gpus), **host).exposition())[1]


def test_untagged_processes_are_read_by_user():
    processes = [
        Process("ann", GIB, age=40, cpus=1),
        Process("ann", 2 * GIB, age=5, cpus=2.5, gpu_job=True),
        Process("ann", 8 * GIB, "lease1", age=1, cpus=4),
        Process("bob", MIB, idle_login=True),
    ]
    assert sample_of(processes=processes).untagged == {
        "ann": UntaggedUse(3 * GIB, 3500, 2500, 40),
        "bob": UntaggedUse(MIB, 0, 0, None),
    }


@pytest.mark.parametrize(
    ("number", "mps", "mode"),
    [
        (0, False, ComputeMode.SHARED),
        (1, False, ComputeMode.EXCLUSIVE),
        (3, False, ComputeMode.EXCLUSIVE),
        (3, True, ComputeMode.SHARED),
        (2, True, ComputeMode.PROHIBITED),
    ],
)
def test_the_compute_mode_is_read_as_jobs_see_it(number, mps, mode):
    reading = sample_of(SimulatedGpu("GPU-a", compute_mode=number, mps=mps, helper_memory=MIB)).gpus["GPU-a"]
    assert (reading.compute_mode, reading.helper_memory, reading.healthy) == (mode, MIB, True)


@pytest.mark.parametrize(
    ("instances", "pools"),
    [
        ([2, 2, 1, 9, 10], ["GPU-a/2", "GPU-a/2", "GPU-a/1", None, None]),
        ([None] * 5, ["GPU-a/3g.40gb"] * 3 + [None, None]),  # an exporter that does not number them
    ],
)
def test_slices_of_one_gpu_instance_name_one_memory_pool(instances, pools):
    profiles = ["1c.3g.40gb", "2c.3g.40gb", "1c.3g.40gb", "1g.10gb", "1g.10gb"]
    slices = [
        SimulatedGpu(f"MIG-{at}", profile, 10 * GIB, gpu_instance=instances[at])
        for at, profile in enumerate(profiles)
    ]
    spec, _ = assembled(SimulatedNode("a", [SimulatedGpu("GPU-a", slices=slices)]).exposition())
    assert [gpu.memory_pool for gpu in spec.gpus] == [None, *pools]


@pytest.mark.parametrize("health", ["", 'promalloc_gpu_healthy{uuid="GPU-gone"} 0\n'])
def test_a_gpu_with_no_readings_affects_no_other_even_if_another_has_its_index(health):
    gone = 'promalloc_gpu_info{uuid="GPU-gone",index="0",model="NVIDIA L4"} 1\n'
    assert free_gpus(gone + health + MINIMAL) == {"GPU-plain"}


def test_memory_that_no_process_holds_is_free_only_where_linux_caches_files_in_it():
    job = [Process("ann", 2 * GIB)]
    gpus = [
        SimulatedGpu("GPU-idle", unlisted_use=20 * GIB, coherent_memory=True),
        SimulatedGpu("GPU-busy", unlisted_use=20 * GIB, coherent_memory=True, processes=job),
        SimulatedGpu("GPU-plain", unlisted_use=20 * GIB),
    ]
    text = SimulatedNode("a", gpus).exposition()
    assert free_gpus(text) == {"GPU-idle"}
    assert [gpu.used for gpu in assembled(text)[1].gpus.values()] == [0, 2 * GIB, 20 * GIB]
    unsized = "\n".join(line for line in text.splitlines() if "usage_gpu_memory" not in line)
    assert assembled(unsized)[1].gpus["GPU-busy"].used == 22 * GIB


def alter(host, old, new):
    text = host.exposition()
    assert old in text
    host.exposition = lambda: text.replace(old, new)


CONTRADICTIONS = {
    "too little": (
        lambda host: setattr(host.gpus[1], "reserved", 78 * GIB),
        "0B used and 1.64GiB free, of 79.64GiB",
    ),
    "too much": (lambda host: setattr(host.gpus[1], "reserved", -GIB), "80.64GiB free, of 79.64GiB"),
    "processes": (
        lambda host: vars(host.gpus[1]).update(processes=[Process("ann", GIB)], unlisted_use=-GIB),
        "its processes hold 1GiB, but it reports only 0B used",
    ),
    "one index": (lambda host: alter(host, 'index="1"', 'index="2"'), "also reported for another GPU"),
}


@pytest.mark.parametrize("name", CONTRADICTIONS)
def test_a_contradiction_makes_its_gpu_unknown_and_changes_no_stored_hardware(make_cluster, name):
    contradict, reason = CONTRADICTIONS[name]
    cluster = make_cluster(node("a", 3))
    before = cluster.service.store.inventory()
    contradict(cluster.nodes["a"])
    cluster.scrape()
    assert cluster.gpus("a") == ["free", "unknown", "unknown" if name == "one index" else "free"]
    assert reason in cluster.get("/nodes/a")["reason"]
    assert cluster.service.store.inventory() == before


@pytest.mark.parametrize(
    ("total", "reserve"), [(81559, 0), (16376, 434), (24512, 2280), (2048, 300), (71424, -1)]
)
def test_a_drivers_reserve_is_no_contradiction(total, reserve):
    gpu = SimulatedGpu("GPU-a", memory=total * MIB, reserved=reserve * MIB)
    assert free_gpus(SimulatedNode("a", [gpu]).exposition()) == {"GPU-a"}


def test_a_slice_that_is_larger_than_its_gpu_is_not_free():
    slices = [SimulatedGpu("MIG-huge", "3g.40gb", 90 * GIB), SimulatedGpu("MIG-fine", "3g.40gb", 39 * GIB)]
    assert free_gpus(SimulatedNode("a", [SimulatedGpu("GPU-a", slices=slices)]).exposition()) == {"MIG-fine"}


def test_more_free_than_there_is_makes_the_hosts_reading_invalid():
    with pytest.raises(IncompleteScrape, match="65GiB of RAM is available, and 64GiB is installed"):
        assembled(MINIMAL.replace("34359738368", str(65 * GIB)))
    assert sample_of(disk_free=2**50).disk_free is None


def test_a_node_with_gpus_that_cannot_be_read_says_so_and_runs_cpu_jobs(make_cluster):
    cluster = make_cluster(node("a", unreadable_gpus={"AMD": 2}))
    shown = cluster.get("/nodes/a")
    assert shown["state"] == "ready" and "it has 2 AMD GPUs which promalloc cannot read" in shown["reason"]
    cluster.grant(cpus=1)
