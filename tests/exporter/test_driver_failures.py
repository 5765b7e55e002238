"""Tests a driver that hangs, or that fails and later recovers."""

import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pynvml
import pytest

from promalloc_exporter import names
from promalloc_exporter.background import TaskRunner
from promalloc_exporter.gpu import driver
from tests.support.waiting import wait_until


def gpu_works(metrics):
    return metrics.value(names.COLLECTOR_SUCCESS, collector="gpu") == 1


def test_a_hung_gpu_loses_its_values_while_the_others_are_served(dgx):
    dgx.append("gpu.1.utilization=!hang")
    metrics = dgx.scrape()
    answering = {dgx.uuid(index) for index in range(8) if index != 1}
    assert gpu_works(metrics)
    assert set(metrics.by("uuid", names.GPU_MEMORY_FREE)) == answering
    assert set(metrics.by("uuid", names.GPU_HEALTHY)) == answering
    assert metrics.value(names.GPU_INFO, uuid=dgx.uuid(1), index="1") == 1

    # The stuck call had already read the memory: that value must never be served.
    dgx.append("gpu.1.utilization=5", "gpu.1.memory_used_mib=1")
    metrics = dgx.scrape_until(lambda metrics: metrics.value(names.GPU_HEALTHY, uuid=dgx.uuid(1)))
    assert metrics.value(names.GPU_MEMORY_USED, uuid=dgx.uuid(1)) == 1 << 20
    assert metrics.series(names.GPU_FAULT) == []
    assert dgx.log.count("GPU 1 cannot be read: no answer in time") == 1


def test_a_gpu_that_cannot_be_opened_does_not_affect_the_others(start_exporter):
    exporter = start_exporter("pcie-pairs", "--node", "n1", lines=["gpu.1.handle=!insufficient_power"])
    metrics = exporter.scrape()
    assert gpu_works(metrics)
    healthy = {exporter.uuid(index): 1 for index in (0, 2, 3)}
    assert metrics.by("uuid", names.GPU_HEALTHY) == healthy | {"unknown-n1-1": 0}
    assert metrics.by("reason", names.GPU_FAULT) == {"insufficient_power": 1}

    # Every error of nvmlReturn_t that does not say "lost", from the handle and from a required reading.
    working = exporter.scenario_file.read_text() + "\ngpu.1.handle=ok"
    for key in ("handle", "mig_mode"):
        for code in sorted(set(range(1, 31)) - {3, 13, 15, 28}):
            exporter.scenario_file.write_text(f"{working}\ngpu.1.{key}=!{code}")
            metrics = exporter.scrape()
            assert gpu_works(metrics), code
            assert {u: ok for u, ok in metrics.by("uuid", names.GPU_HEALTHY).items() if ok} == healthy, code
            assert "1" in metrics.by("index", names.GPU_INFO) or (key, code) in [
                ("handle", 4),
                ("handle", 17),
            ]

    exporter.scenario_file.write_text(working)
    assert exporter.scrape().by("uuid", names.GPU_HEALTHY) == healthy | {exporter.uuid(1): 1}


def test_a_lost_gpu_that_fails_every_xid_read_does_not_affect_the_others(dgx):
    dgx.append("gpu.3.*=!gpu_lost", "event_wait=!gpu_lost")
    assert dgx.scrape().by("uuid", names.GPU_HEALTHY) == {dgx.uuid(index): index != 3 for index in range(8)}


# Runs the exporter with a pynvml that lacks the names listed in a file, which is read at each call.
INCOMPLETE_BINDING = """
import pathlib, sys, pynvml
listed = pathlib.Path(sys.argv.pop(1))

class Binding:
    def __getattr__(self, name):
        if name in listed.read_text().split() or name.startswith(("NVML_", "nvmlMemory_", "nvmlEventType")):
            raise AttributeError(name)
        return getattr(pynvml, name)

sys.modules["pynvml"] = Binding()
from promalloc_exporter.cli import main
main()
"""


def test_a_function_missing_from_pynvml_loses_only_its_own_reading(start_exporter, tmp_path):
    sources = "".join(path.read_text() for path in Path(driver.__file__).parent.glob("*.py"))
    required = {"nvmlInit", "nvmlDeviceGetCount", "nvmlDeviceGetHandleByIndex", "nvmlDeviceGetUUID"}
    optional = set(re.findall(r'"(nvml\w+)"', sources)) - required
    assert len(optional) > 25 and all(hasattr(pynvml, name) for name in optional)

    lacking = tmp_path / "lacking"
    lacking.touch()
    exporter = start_exporter("pcie-pairs", command=(sys.executable, "-c", INCOMPLETE_BINDING, str(lacking)))
    for name in sorted(optional):
        lacking.write_text(name)
        metrics = exporter.scrape()
        assert gpu_works(metrics), name
        assert list(metrics.by("uuid", names.GPU_HEALTHY).values()) == [1] * 4, name
        assert len(metrics.series(names.GPU_TEMPERATURE)) == 4, name
        assert len(metrics.series(names.GPU_POWER)) == (0 if name == "nvmlDeviceGetPowerUsage" else 4), name


def test_a_hung_driver_ties_up_only_one_thread(dgx):
    dgx.append("*=!hang")
    for _ in range(5):
        metrics = dgx.scrape()
        assert not gpu_works(metrics)
        assert metrics.series(names.GPU_MEMORY_FREE) == metrics.series(names.GPU_HEALTHY) == []
        assert metrics.value(names.MEMORY_AVAILABLE) > 0
        assert metrics.value(names.COLLECTOR_SUCCESS, collector="usage") == 1
    wait_until(lambda: psutil.Process(dgx.pid).num_threads() == 4, what="three of its own and a stuck one")


def test_a_scrape_does_not_wait_for_a_source_that_is_already_stuck():
    runner, release = TaskRunner("stuck"), threading.Event()
    stuck = runner.start(release.wait)
    assert isinstance(runner.start(list).exception(timeout=0), TimeoutError)
    release.set()
    assert stuck.result() is True
    assert runner.start(list).result() == []


def test_the_exporter_stops_cleanly_while_the_driver_hangs(dgx):
    dgx.append("*=!hang")
    assert dgx.stop(signal.SIGINT) == 0
    assert "Traceback" not in dgx.log


def test_a_driver_mismatch_is_a_failure_until_it_is_fixed(start_exporter):
    exporter = start_exporter("driver-mismatch")
    assert not gpu_works(exporter.scrape())
    assert "mismatch" in exporter.log
    exporter.append("init=ok")
    metrics = exporter.scrape()
    assert gpu_works(metrics)
    assert metrics.value(names.GPU_HEALTHY) == 1


@pytest.mark.parametrize(
    "failure", ["*=!unknown", "*=!driver_not_loaded", "gpu.*=!unknown", "gpu.*=!uninitialized"]
)
def test_a_driver_that_recovers_leaves_no_fault_and_reports_xids_again(dgx, failure):
    working = dgx.scenario_file.read_text()
    dgx.append(failure)
    for _ in range(2):
        metrics = dgx.scrape()
        assert not gpu_works(metrics)
        assert metrics.series(names.GPU_HEALTHY) == []
    dgx.scenario_file.write_text(working)
    assert list(dgx.scrape_until(gpu_works).by("uuid", names.GPU_HEALTHY).values()) == [1] * 8

    dgx.append("gpu.5.xid=48")
    assert dgx.scrape().by("uuid", names.GPU_FAULT) == {dgx.uuid(5): 1}


@pytest.mark.parametrize("line", ["init=!driver_not_loaded", "init=!12"], ids=["no module", "no library"])
def test_a_missing_driver_is_a_failure_until_the_recorded_gpus_are_cleared(dgx, line):
    dgx.append(line)
    dgx.restart()
    metrics = dgx.scrape()
    assert not gpu_works(metrics)
    assert (len(metrics.series(names.GPU_INFO)), metrics.series(names.GPU_HEALTHY)) == (8, [])
    assert dgx.clear_fault("all").returncode == 0
    metrics = dgx.scrape()
    assert gpu_works(metrics)
    assert metrics.series(names.GPU_INFO) == []


def test_concurrent_scrapes_are_all_complete(dgx):
    with ThreadPoolExecutor(12) as pool:
        scrapes = list(pool.map(lambda _: dgx.scrape(), range(24)))
    for metrics in scrapes:
        assert set(metrics.by("collector", names.COLLECTOR_SUCCESS).values()) == {1}
        assert len(metrics.series(names.GPU_MEMORY_FREE)) == 8
