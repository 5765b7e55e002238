"""Tests GPU faults, which last until an operator clears them or the driver stops reporting them."""

import json

import pytest

from promalloc_exporter import names
from promalloc_exporter.gpu.state_file import GpuStateFile
from tests.support.waiting import wait_until


def faults(exporter):
    """Returns each GPU's faults by index.

    It also checks that exactly the faulty GPUs are unhealthy, and that the collector works.
    """
    metrics = exporter.scrape()
    indices = {labels["uuid"]: int(labels["index"]) for labels, _ in metrics.series(names.GPU_INFO)}
    found = {}
    for labels, _ in metrics.series(names.GPU_FAULT):
        found.setdefault(labels["uuid"], set()).add(labels["reason"])
    assert metrics.by("uuid", names.GPU_HEALTHY) == {uuid: uuid not in found for uuid in indices}
    assert metrics.value(names.COLLECTOR_SUCCESS, collector="gpu") == 1
    return {indices[uuid]: reasons for uuid, reasons in found.items()}


@pytest.mark.parametrize("loss", ["gpu.3.*=!gpu_lost", "gpu.3.*=!unknown", "gpu.3.temperature=!gpu_lost"])
def test_a_gpu_that_falls_off_the_bus_stays_listed_and_the_rest_stay_usable(dgx, loss):
    dgx.append(loss)
    for _ in range(2):
        assert faults(dgx) == {3: {"lost"}}
        metrics = dgx.scrape()
        assert metrics.value(names.GPU_INFO, uuid=dgx.uuid(3), model="NVIDIA H100 80GB HBM3") == 1
        assert set(metrics.by("uuid", names.GPU_MEMORY_FREE)) == {dgx.uuid(i) for i in range(8) if i != 3}
        dgx.restart()


def test_a_lost_gpu_that_returns_stays_faulty_until_cleared(dgx):
    working = dgx.scenario_file.read_text()
    dgx.append("gpu.3.*=!gpu_lost")
    assert faults(dgx) == {3: {"lost"}}
    dgx.clear_fault("3")
    assert dgx.scrape().by("uuid", names.GPU_FAULT) == {dgx.uuid(3): 1}

    dgx.scenario_file.write_text(working)
    assert faults(dgx) == {3: {"lost"}}
    dgx.clear_fault("3")
    assert faults(dgx) == {}


def test_a_gpu_that_the_driver_no_longer_counts_is_lost_until_cleared(dgx):
    dgx.stop()
    dgx.append("count=7", *(f"gpu.{index}.uuid={dgx.uuid(index + 1)}" for index in range(3, 7)))
    dgx.start()
    assert dgx.scrape().by("uuid", names.GPU_FAULT, reason="lost") == {dgx.uuid(3): 1}
    assert faults(dgx) == {7: {"lost"}}  # index 3 now belongs to a GPU that works
    dgx.clear_fault(dgx.uuid(3))
    assert faults(dgx) == {}
    assert len(dgx.scrape().series(names.GPU_INFO)) == 7


def test_a_gpu_that_was_never_identified_is_listed_under_a_placeholder(start_exporter):
    exporter = start_exporter("lost-gpu", "--node", "n1")
    assert faults(exporter) == {1: {"lost"}, 2: {"lost"}}
    assert set(exporter.scrape().by("uuid", names.GPU_FAULT)) == {"unknown-n1-1", "unknown-n1-2"}


def test_a_hardware_xid_outlasts_later_xids_and_restarts_until_cleared(dgx):
    dgx.append("gpu.0.xid=31", "gpu.1.xid=62", "gpu.1.xid=45")
    assert faults(dgx) == {1: {"xid_62"}}
    dgx.kill()
    dgx.start()
    assert faults(dgx) == {1: {"xid_62"}}

    cleared = dgx.clear_fault(dgx.uuid(1))
    assert (cleared.returncode, cleared.stdout) == (0, f"{dgx.uuid(1)}: cleared xid_62\n")
    assert faults(dgx) == {}
    dgx.restart()
    assert faults(dgx) == {}


def test_the_xids_that_call_for_a_reset_are_faults_whatever_the_driver_says(dgx):
    codes = [109, 110, 136, 143, 155, 156, 158]
    dgx.append("gpu.[0-3].recovery_action=0", "gpu.7.xid=94", "gpu.7.xid=154")
    dgx.append(*(f"gpu.{index}.xid={code}" for index, code in enumerate(codes)))
    assert faults(dgx) == {index: {f"xid_{code}"} for index, code in enumerate(codes)}


def test_the_drivers_recovery_action_is_a_fault_for_as_long_as_it_lasts(dgx):
    dgx.append(*(f"gpu.{action}.recovery_action={action}" for action in range(8)))
    reset, reboot, other = {"needs_reset"}, {"needs_reboot"}, {"needs_recovery"}
    assert faults(dgx) == {1: reset, 2: reboot, 3: other, 4: reset, 5: other, 6: reset, 7: reboot}
    dgx.clear_fault("all")
    dgx.append("gpu.[2-6].recovery_action=0", "gpu.0.temperature=!reset_required")
    assert faults(dgx) == {0: reset, 1: reset, 7: reboot}
    dgx.append("gpu.0.temperature=30", "gpu.1.recovery_action=!unknown", "gpu.7.recovery_action=1")
    assert faults(dgx) == {1: reset, 7: reset}


def test_a_reset_that_the_driver_asked_for_clears_the_faults_that_it_repairs(dgx):
    dgx.append("gpu.[012].recovery_action=1", "gpu.3.recovery_action=3", "gpu.[0-4].xid=48")
    dgx.append("gpu.0.ecc_uncorrected=1", "gpu.1.xid=64")
    assert faults(dgx)[0] == {"needs_reset", "xid_48", "ecc_uncorrected"}
    dgx.stop()
    dgx.append("gpu.[0134].recovery_action=0", "gpu.0.ecc_uncorrected=0")
    dgx.start()
    assert faults(dgx) == {1: {"xid_64"}, 2: {"needs_reset", "xid_48"}, 3: {"xid_48"}, 4: {"xid_48"}}


def test_an_xid_is_saved_without_a_scrape_so_that_a_crash_does_not_lose_it(dgx):
    dgx.append("gpu.4.xid=119")
    wait_until(lambda: "xid_119" in (dgx.state_dir / "gpus.json").read_text())
    dgx.kill()
    dgx.start()
    assert faults(dgx) == {4: {"xid_119"}}


def test_a_state_file_without_the_slices_key_still_loads(dgx):
    dgx.stop()
    record = {"index": 2, "model": "H100", "faults": ["xid_79"], "ecc_errors": 0, "cleared": False}
    (dgx.state_dir / "gpus.json").write_text(json.dumps({"format": 1, "gpus": {dgx.uuid(2): record}}))
    dgx.start()
    assert faults(dgx) == {2: {"xid_79"}}


def test_an_xid_that_no_scrape_saw_is_saved_at_shutdown(dgx):
    dgx.append("gpu.4.xid=119")
    dgx.restart()
    assert faults(dgx) == {4: {"xid_119"}}


def test_the_xid_of_a_gpu_that_then_vanishes_is_kept(start_exporter):
    exporter = start_exporter("xid-79")
    exporter.scrape_until(lambda metrics: metrics.series(names.GPU_FAULT, reason="xid_79"))
    assert faults(exporter) == {1: {"xid_79", "lost"}}


def test_a_flag_sets_which_xids_are_faults(start_exporter):
    exporter = start_exporter("pcie-pairs", "--fault-xids", "63,94")
    exporter.append("gpu.0.xid=79", "gpu.1.xid=94")
    assert faults(exporter) == {1: {"xid_94"}}


def test_a_gpu_whose_xids_cannot_be_watched_says_so_and_is_tried_again(start_exporter):
    exporter = start_exporter("consumer", lines=["gpu.0.event_types=0"])
    assert exporter.scrape().by("uuid", names.GPU_XIDS_WATCHED) == {exporter.uuid(0): 0, exporter.uuid(1): 1}
    assert faults(exporter) == {}
    exporter.append("gpu.0.event_types=8")
    assert exporter.scrape().value(names.GPU_XIDS_WATCHED, uuid=exporter.uuid(0)) == 1


def test_only_new_uncorrectable_ecc_errors_are_a_fault(dgx):
    dgx.append("gpu.0.ecc_corrected=900", "gpu.1.ecc_uncorrected_lifetime=4", "gpu.2.ecc_uncorrected=2")
    assert faults(dgx) == {2: {"ecc_uncorrected"}}
    dgx.clear_fault("2")
    dgx.restart()
    assert faults(dgx) == {}
    dgx.append("gpu.2.ecc_uncorrected=3")
    assert faults(dgx) == {2: {"ecc_uncorrected"}}
    dgx.append("gpu.2.ecc_uncorrected=0")
    assert faults(dgx) == {2: {"ecc_uncorrected"}}


def test_a_cleared_remap_failure_comes_back_while_the_gpu_reports_it(dgx):
    dgx.append("gpu.5.remap_pending=1", "gpu.6.remap_failed=1", "gpu.7.xid=74")
    assert faults(dgx) == {6: {"remap_failed"}, 7: {"xid_74"}}
    dgx.clear_fault("all")
    assert faults(dgx) == {6: {"remap_failed"}}


def test_clear_fault_clears_only_the_named_gpu_and_rejects_an_unknown_one(dgx):
    dgx.append("gpu.[12].xid=48")
    dgx.scrape()
    refused = dgx.clear_fault("9")
    assert refused.returncode == 1
    assert dgx.uuid(2) in refused.stderr
    assert dgx.clear_fault("0").stdout == "No fault to clear.\n"
    dgx.clear_fault("1")
    assert faults(dgx) == {2: {"xid_48"}}


def test_an_unwritable_state_dir_is_logged_once_and_faults_are_saved_once_it_is_writable(
    start_exporter, tmp_path
):
    obstacle = tmp_path / "file"  # unlike file permissions, this also stops root
    obstacle.touch()
    exporter = start_exporter("consumer", "--state-dir", str(obstacle / "state"))
    exporter.append("gpu.1.xid=79")
    assert faults(exporter) == faults(exporter) == {1: {"xid_79"}}
    assert exporter.log.count("give a writable --state-dir") == 1

    obstacle.unlink()
    exporter.restart()
    assert faults(exporter) == {1: {"xid_79"}}


def test_a_fault_raised_while_another_is_being_cleared_is_kept(dgx):
    dgx.append("gpu.1.xid=48")
    dgx.scrape()
    store = GpuStateFile(dgx.state_dir)
    with store.locked(wait=True):
        records = store.load()
        dgx.append("gpu.1.xid=62")
        assert faults(dgx) == {1: {"xid_48", "xid_62"}}
        records[dgx.uuid(1)].faults = []
        store.save(records)
    assert faults(dgx) == {1: {"xid_62"}}
    assert store.load()[dgx.uuid(1)].faults == ["xid_62"]


def test_a_state_file_damaged_between_runs_marks_every_gpu_faulty_until_cleared(dgx):
    dgx.stop()
    cut_short = '{"format": 1, "gpus": {"GPU-1": {"ind'
    (dgx.state_dir / "gpus.json").write_text(cut_short)
    refused = dgx.clear_fault("all")
    (line,) = refused.stderr.splitlines()
    assert refused.returncode == 1 and "damaged" in line

    dgx.append("init=!driver_not_loaded")  # a run that sees no GPU must not replace the damaged file
    dgx.start()
    dgx.scrape()
    assert dgx.log.count("gpus.damaged") == 1
    dgx.stop()
    dgx.append("init=ok")
    dgx.start()
    assert faults(dgx) == {index: {"history_lost"} for index in range(8)}
    assert (dgx.state_dir / "gpus.damaged").read_text() == cut_short
    dgx.clear_fault("all")
    assert faults(dgx) == {}


def test_a_state_file_damaged_under_a_running_exporter_is_rewritten(dgx):
    dgx.append("gpu.1.xid=48")
    dgx.scrape()
    (dgx.state_dir / "gpus.json").write_text("")
    dgx.restart()
    assert faults(dgx) == {1: {"xid_48"}}


def test_no_gpu_is_called_healthy_while_the_state_file_cannot_be_read(dgx):
    dgx.append("gpu.1.xid=48")
    dgx.stop()
    state = dgx.state_dir / "gpus.json"
    saved = state.rename(dgx.state_dir / "saved")
    state.mkdir()  # unlike file permissions, this also stops root
    dgx.start()
    assert dgx.scrape().series(names.GPU_HEALTHY) == []
    assert f"cannot read {state}" in dgx.log

    state.rmdir()
    saved.rename(state)
    assert faults(dgx) == {1: {"xid_48"}}
