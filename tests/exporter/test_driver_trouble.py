"""The driver hangs, or fails and later returns."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from promalloc_exporter import names
from promalloc_exporter.worker import Worker
from tests.support.waiting import wait_until


def gpu_works(metrics):
    return metrics.value(names.COLLECTOR_SUCCESS, collector="gpu") == 1


def test_a_hung_card_loses_its_values_while_the_others_are_served(dgx):
    dgx.append("gpu.1.utilization=!hang")
    metrics = dgx.scrape()
    answering = {dgx.uuid(index) for index in range(8) if index != 1}
    assert not gpu_works(metrics)
    assert set(metrics.by("uuid", names.GPU_MEMORY_FREE)) == answering
    assert set(metrics.by("uuid", names.GPU_HEALTHY)) == answering
    assert metrics.value(names.GPU_INFO, uuid=dgx.uuid(1), index="1") == 1

    # The stuck call had already read the memory: that value must never be served.
    dgx.append("gpu.1.utilization=5", "gpu.1.memory_used_mib=1")
    metrics = dgx.scrape_until(gpu_works)
    assert metrics.value(names.GPU_MEMORY_USED, uuid=dgx.uuid(1)) == 1 << 20
    assert metrics.series(names.GPU_FAULT) == []
    assert dgx.log.count("collector fails: GPU 1") == dgx.log.count("gpu collector works again") == 1


def test_a_hung_driver_costs_one_thread(dgx):
    dgx.append("*=!hang")
    for _ in range(5):
        metrics = dgx.scrape()
        assert not gpu_works(metrics)
        assert metrics.series(names.GPU_MEMORY_FREE) == metrics.series(names.GPU_HEALTHY) == []
        assert metrics.value(names.MEMORY_AVAILABLE) > 0
        assert metrics.value(names.COLLECTOR_SUCCESS, collector="usage") == 1
    wait_until(lambda: psutil.Process(dgx.pid).num_threads() == 3, what="main, HTTP and one stuck thread")


def test_nobody_waits_for_a_source_that_is_already_stuck():
    worker, release = Worker("stuck"), threading.Event()
    stuck = worker.start(release.wait)
    assert isinstance(worker.start(list).exception(timeout=0), TimeoutError)
    release.set()
    assert stuck.result() is True
    assert worker.start(list).result() == []


def test_it_stops_cleanly_while_the_driver_hangs(dgx):
    dgx.append("*=!hang")
    assert dgx.stop(signal.SIGINT) == 0
    assert "Traceback" not in dgx.log


def test_a_driver_mismatch_is_a_failure_until_it_is_mended(start_exporter):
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
def test_a_driver_that_fails_and_returns_leaves_no_fault_and_is_watched_again(dgx, failure):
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
def test_no_driver_on_a_machine_that_had_cards_is_a_failure_until_they_are_forgotten(dgx, line):
    dgx.append(line)
    dgx.restart()
    metrics = dgx.scrape()
    assert not gpu_works(metrics)
    assert (len(metrics.series(names.GPU_INFO)), metrics.series(names.GPU_HEALTHY)) == (8, [])
    assert dgx.clear_fault("all").returncode == 0
    metrics = dgx.scrape()
    assert gpu_works(metrics)
    assert metrics.series(names.GPU_INFO) == []


def test_scrapes_at_the_same_time_are_all_whole(dgx):
    with ThreadPoolExecutor(12) as pool:
        scrapes = list(pool.map(lambda _: dgx.scrape(), range(24)))
    for metrics in scrapes:
        assert set(metrics.by("collector", names.COLLECTOR_SUCCESS).values()) == {1}
        assert len(metrics.series(names.GPU_MEMORY_FREE)) == 8
