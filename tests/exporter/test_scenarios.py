"""Runs the real exporter and nvidia-ml-py on each machine that the fake NVML models."""

import subprocess
from pathlib import Path

import pytest

from promalloc_exporter import names
from tests.support.exporter import COMMAND, running_exporter
from tests.support.nvml import SCENARIOS, scenario_text
from tests.support.tools import tool

MIB = 1 << 20
HOST_SERIES = (
    names.NODE_INFO,
    names.CPU_CORES,
    names.CPU_USED,
    names.MEMORY_TOTAL,
    names.MEMORY_AVAILABLE,
    names.DISK_FREE,
    names.BOOT_TIME,
)


@pytest.fixture(scope="module")
def shared_dgx():
    with running_exporter("dgx-h100") as exporter:
        yield exporter


@pytest.fixture
def dgx(shared_dgx):
    """Reuses one exporter, which is safe because it remembers only faults and no test here raises one."""
    shared_dgx.scenario_file.write_text(scenario_text("dgx-h100"))
    return shared_dgx


@pytest.mark.parametrize("scenario", [*SCENARIOS, None])
def test_every_fake_machine_is_scraped_in_full_and_passes_promtool(start_exporter, scenario):
    exporter = start_exporter(scenario, "--label", "rack=r1")
    metrics = exporter.scrape(timeout=10)

    check = subprocess.run(
        [tool("promtool"), "check", "metrics"], input=metrics.text, capture_output=True, text=True
    )
    assert (check.returncode, check.stdout + check.stderr) == (0, "")
    failing = {name for name, ok in metrics.by("collector", names.COLLECTOR_SUCCESS).items() if not ok}
    assert failing == ({"gpu"} if scenario == "driver-mismatch" else set())
    assert [name for name in HOST_SERIES if metrics.value(name) is None] == []
    assert exporter.stop() == 0
    assert "Traceback" not in exporter.log


def test_a_busy_gpu_is_reported_in_base_units(dgx):
    metrics, uuid = dgx.scrape(), dgx.uuid(0)
    expected = {
        names.GPU_HEALTHY: 1,
        names.GPU_MEMORY_TOTAL: 81559 * MIB,
        names.GPU_MEMORY_USED: 61440 * MIB,
        names.GPU_MEMORY_FREE: (81559 - 480 - 61440) * MIB,
        names.GPU_UTILIZATION: 0.97,
        names.GPU_COMPUTE_PROCESSES: 1,
        names.GPU_TEMPERATURE: 68,
        names.GPU_POWER: 640,
        names.GPU_POWER_LIMIT: 700,
        names.GPU_COMPUTE_CAPABILITY: 9.0,
        names.GPU_XIDS_WATCHED: 1,
        names.GPU_MIG_ENABLED: None,
        names.GPU_UNIFIED_MEMORY: None,
    }
    assert {name: metrics.value(name, uuid=uuid) for name in expected} == expected
    assert metrics.value(names.GPU_INFO, uuid=uuid, index="0", model="NVIDIA H100 80GB HBM3") == 1
    assert metrics.by("clock", names.GPU_CLOCK, uuid=uuid) == {"sm": 1980e6, "memory": 2619e6}
    assert metrics.value(names.GPU_DRIVER_INFO, driver_version="570.124.06", cuda_version="12.8") == 1
    assert [metrics.value(names.GPU_NUMA_NODE, uuid=dgx.uuid(i)) for i in range(8)] == [0] * 4 + [1] * 4


def test_each_scrape_reads_the_gpus_afresh(dgx):
    for used in (70000, 0, 123):
        dgx.append(f"gpu.2.memory_used_mib={used}")
        assert dgx.scrape().value(names.GPU_MEMORY_USED, uuid=dgx.uuid(2)) == used * MIB


def test_memory_falls_back_to_version_1_which_counts_the_reserve(dgx):
    dgx.append("gpu.2.memory_v2=!function_not_found", "gpu.3.memory_v2=!25")
    used = dgx.scrape().by("uuid", names.GPU_MEMORY_USED)
    assert [used[dgx.uuid(index)] for index in (2, 3, 4)] == [480 * MIB, 480 * MIB, 0]


def test_only_the_failed_or_impossible_reading_is_left_out(dgx):
    cases = [
        ("temperature=4294967295", names.GPU_TEMPERATURE),
        ("temperature=!unknown", names.GPU_TEMPERATURE),
        ("utilization=101", names.GPU_UTILIZATION),
        ("power_mw=4294967295", names.GPU_POWER),
        ("*_mhz=4294967295", names.GPU_CLOCK),
        ("memory_used_mib=90000", names.GPU_MEMORY_FREE),
        ("memory_total_mib=0", names.GPU_MEMORY_USED),
        ("compute_processes=!no_permission", names.GPU_COMPUTE_PROCESSES),
    ]
    dgx.append(*(f"gpu.{index}.{line}" for index, (line, _) in enumerate(cases)))
    metrics = dgx.scrape()
    for index, (line, name) in enumerate(cases):
        assert metrics.series(name, uuid=dgx.uuid(index)) == [], line
        assert metrics.value(names.GPU_POWER_LIMIT, uuid=dgx.uuid(index)) == 700
    assert metrics.series(names.GPU_UNIFIED_MEMORY) == []
    assert metrics.value(names.COLLECTOR_SUCCESS, collector="gpu") == 1


def test_a_gpu_whose_faults_or_processes_were_missed_is_not_called_healthy(dgx):
    working = dgx.scenario_file.read_text()
    missed = ["compute_processes=!unknown", "mps_processes=!10", "ecc_unc*=!unknown", "remap_*=!unknown"]
    never_given = ["compute_processes=!no_permission", "mps_processes=!not_supported", "remap_*=!3"]
    dgx.append(*(f"gpu.{index}.{line}" for index, line in enumerate(missed + never_given, start=1)))
    dgx.scrape()
    metrics = dgx.scrape()
    assert metrics.by("uuid", names.GPU_HEALTHY) == {dgx.uuid(index): 1 for index in (0, 5, 6, 7)}
    counts = [metrics.value(names.GPU_COMPUTE_PROCESSES, uuid=dgx.uuid(index)) for index in (1, 2, 5, 6)]
    assert counts == [None, None, None, 0]
    assert metrics.value(names.COLLECTOR_SUCCESS, collector="gpu") == 1
    assert dgx.log.count("the health of GPU 3 is unknown: cannot read ECC errors") == 1

    dgx.append("event_wait=!unknown")
    assert dgx.scrape().series(names.GPU_HEALTHY) == []
    dgx.scenario_file.write_text(working)
    assert list(dgx.scrape().by("uuid", names.GPU_HEALTHY).values()) == [1] * 8


def test_throttling_is_reported_by_reason_and_idling_is_not_throttling(dgx):
    dgx.append("gpu.0.clock_reasons=0x4", "gpu.1.clock_reasons=0x48")
    metrics = dgx.scrape()
    active = [
        {reason for reason, on in metrics.by("reason", names.GPU_THROTTLED, uuid=dgx.uuid(i)).items() if on}
        for i in range(3)
    ]
    assert active == [{"power"}, {"thermal", "hardware"}, set()]


def test_mps_clients_count_once_and_graphics_processes_not_at_all(dgx):
    dgx.append(
        "gpu.2.compute_processes=4100001:30 4100002:na",
        "gpu.2.mps_processes=4100002:100 4100003:200",
        "gpu.2.graphics_processes=4100004:400",
    )
    metrics = dgx.scrape()
    assert metrics.value(names.GPU_COMPUTE_PROCESSES, uuid=dgx.uuid(2)) == 3
    assert metrics.value(names.USAGE_GPU_MEMORY, uuid=dgx.uuid(2)) == 330 * MIB


def peers(exporter):
    found = {labels["uuid"]: labels["peers"] for labels, _ in exporter.scrape().series(names.GPU_NVLINK_INFO)}
    return [found.get(exporter.uuid(index)) for index in range(4)]


def test_gpus_on_an_nvswitch_are_peers_of_all_that_have_a_link(dgx):
    dgx.append("gpu.0.nvlink.0=0", "gpu.1.nvlink.*=0")
    assert peers(dgx) == ["2,3,4,5,6,7", None, "0,3,4,5,6,7", "0,2,4,5,6,7"]


def test_bridged_gpus_reach_only_their_partner(start_exporter):
    assert peers(start_exporter("pcie-pairs")) == ["1", "0", "3", "2"]


def test_mig_slices_are_listed_at_each_scrape(start_exporter):
    exporter = start_exporter("mig-a100")
    metrics, parent = exporter.scrape(), exporter.uuid(0)
    slices = {labels["profile"]: labels for labels, _ in metrics.series(names.MIG_INFO, parent=parent)}
    assert set(slices) == {"3g.40gb", "2g.20gb", "1g.10gb"}
    assert slices["3g.40gb"]["model"] == "NVIDIA A100 80GB PCIe MIG 3g.40gb"
    busy = slices["3g.40gb"]["uuid"]
    assert metrics.value(names.MIG_MEMORY_FREE, uuid=busy) == (40192 - 20518) * MIB
    assert metrics.value(names.MIG_COMPUTE_PROCESSES, uuid=busy) == 1
    assert metrics.by("uuid", names.GPU_MIG_ENABLED) == {parent: 1}
    assert metrics.series(names.GPU_MEMORY_FREE, uuid=parent) == []

    # With more rights the GPU lists its slices' processes too; an old driver gives no profile in the name.
    exporter.append("gpu.0.compute_processes=4100020:20480", "mig.0.1.gpu_instance=", "mig.0.3.name=A100")
    metrics = exporter.scrape()
    assert set(metrics.by("profile", names.MIG_INFO)) == {"3g.40gb", "1g.10gb"}
    assert metrics.by("uuid", names.USAGE_GPU_MEMORY) == {busy: 20480 * MIB}

    exporter.append("mig.0.0.compute_processes=!unknown")
    assert exporter.scrape().by("uuid", names.GPU_HEALTHY) == {exporter.uuid(1): 1}


def test_a_gpu_with_unknown_mig_mode_is_not_offered_as_a_whole_gpu(dgx):
    dgx.append("gpu.2.mig_mode=!unknown")
    metrics = dgx.scrape()
    assert metrics.value(names.GPU_HEALTHY, uuid=dgx.uuid(2)) is None
    assert metrics.value(names.GPU_MEMORY_FREE, uuid=dgx.uuid(2)) is None
    assert len(metrics.series(names.GPU_HEALTHY)) == 7
    assert metrics.value(names.COLLECTOR_SUCCESS, collector="gpu") == 1


def test_slices_name_their_gpu_instance_and_stay_listed_while_their_gpu_fails(start_exporter):
    exporter = start_exporter("mig-h200", lines=["mig.0.0.memory_used_mib=16925"])
    metrics = exporter.scrape()
    infos = metrics.series(names.MIG_INFO)
    used = metrics.by("uuid", names.MIG_MEMORY_USED)
    assert {each["profile"]: (each["gpu_instance"], used[each["uuid"]] / MIB) for each, _ in infos} == {
        "1c.3g.71gb": ("2", 16925),
        "2c.3g.71gb": ("2", 16925),
        "2g.35gb": ("3", 17),
        "1g.18gb": ("9", 9),
    }
    assert metrics.value(names.GPU_HEALTHY) == 1 and metrics.value(names.GPU_UTILIZATION) is None

    exporter.append("gpu.0.utilization=!not_supported")
    for failure in ("mig.0.2.uuid=!unknown", "gpu.0.mig_max=!timeout", "gpu.0.mig_mode=!function_not_found"):
        exporter.append(failure)
        metrics = exporter.scrape()
        assert metrics.series(names.MIG_INFO) == infos, failure
        assert metrics.value(names.GPU_HEALTHY) is None, failure


def test_a_compute_mode_is_served_unless_it_is_the_default(dgx):
    dgx.append("gpu.2.compute_mode=3", "gpu.3.compute_mode=2", "gpu.4.compute_mode=!unknown")
    metrics = dgx.scrape()
    assert metrics.by("uuid", names.GPU_COMPUTE_MODE) == {dgx.uuid(2): 3, dgx.uuid(3): 2}
    assert metrics.value(names.GPU_HEALTHY, uuid=dgx.uuid(4)) is None


def test_coherent_memory_is_served_only_while_every_process_is_counted(dgx, start_exporter):
    dgx.append(
        "gpu.[1-6].own_numa_node=2",
        "gpu.3.compute_processes=!no_permission",
        "gpu.4.graphics_processes=4100009:9000",
        "gpu.5.graphics_processes=!unknown",
        "gpu.6.mps_processes=!no_permission",
    )
    in_a_container = Path("/proc/self/ns/pid").readlink().name != "pid:[4026531836]"
    served = set(dgx.scrape().by("uuid", names.GPU_COHERENT_MEMORY))
    assert served == (set() if in_a_container else {dgx.uuid(1), dgx.uuid(2)})

    own_pids = ("unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child", *COMMAND)
    contained = start_exporter("consumer", lines=["gpu.1.own_numa_node=2"], command=own_pids)
    assert contained.scrape().series(names.GPU_COHERENT_MEMORY) == []


def test_a_gpu_with_unified_memory_is_flagged_and_has_no_memory_series(start_exporter):
    metrics = start_exporter("unified-memory").scrape()
    assert metrics.value(names.GPU_UNIFIED_MEMORY) == 1
    assert metrics.value(names.GPU_MEMORY_TOTAL) is None
    assert metrics.value(names.USAGE_GPU_MEMORY) == 30720 * MIB


def test_a_gpu_that_this_user_may_not_open_is_not_listed(start_exporter):
    metrics = start_exporter("pcie-pairs", lines=["gpu.[12].handle=!no_permission"]).scrape()
    assert set(metrics.by("index", names.GPU_INFO)) == {"0", "3"}
    assert metrics.value(names.COLLECTOR_SUCCESS, collector="gpu") == 1


@pytest.mark.parametrize("lines", [[], ["count=0"], ["init=!12"]], ids=["no driver", "no GPU", "no library"])
def test_a_machine_without_a_gpu_is_healthy(start_exporter, lines):
    exporter = start_exporter(None, lines=lines)
    metrics = exporter.scrape()
    assert metrics.value(names.COLLECTOR_SUCCESS, collector="gpu") == 1
    assert [sample.name for sample in metrics.samples if "_gpu_" in sample.name] == []
    assert 0 < metrics.value(names.MEMORY_AVAILABLE) <= metrics.value(names.MEMORY_TOTAL)
    assert 0 <= metrics.value(names.CPU_USED) <= metrics.value(names.CPU_CORES)
    assert not (exporter.state_dir / "gpus.json").exists()
