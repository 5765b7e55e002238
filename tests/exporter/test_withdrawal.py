"""Tests `withdraw` and `rejoin`, which take a machine out of service and put it back."""

import os
import secrets
import shutil
import threading
from pathlib import Path

import pytest

from promalloc_exporter import names
from promalloc_exporter.cli import main
from promalloc_exporter.collectors.node import NodeCollector
from promalloc_exporter.scraper import Scraper
from promalloc_exporter.withdrawal import Withdrawal
from tests.support.exporter import Metrics
from tests.support.waiting import wait_until


def run_command(state_dir, *arguments):
    return main([*arguments, "--state-dir", str(state_dir)])


def reasons(metrics):
    return metrics.by("reason", names.NODE_WITHDRAWN)


def scraper_of(withdrawal):
    return Scraper([NodeCollector("ws-1", "127.0.0.1", "127.0.0.1", {}, withdrawal)])


def scrape(withdrawal, budget=3):
    return Metrics(scraper_of(withdrawal).scrape(budget).decode())


def test_a_withdrawal_needs_no_restart_and_survives_one(start_exporter, capsys):
    exporter, reason = start_exporter(None), 'new "fan" \\n {é} <b>'
    assert reasons(exporter.scrape()) == {}
    assert run_command(exporter.state_dir, "withdraw") == 0
    assert reasons(exporter.scrape()) == {"": 1}
    assert run_command(exporter.state_dir, "withdraw", "--reason", reason) == 0
    exporter.kill()

    assert run_command(exporter.state_dir, "rejoin") == 1
    assert "--offline" in capsys.readouterr().err
    exporter.start()
    assert reasons(exporter.scrape()) == {reason: 1}
    assert run_command(exporter.state_dir, "rejoin") == 0
    assert reasons(exporter.scrape()) == {}
    assert run_command(exporter.state_dir, "rejoin") == 0
    assert capsys.readouterr().out.splitlines() == ["Back in service.", "This machine was not withdrawn."]


def has_nvml_open(exporter):
    """Returns whether /dev/zero is open, which the fake NVML holds in place of the driver's device files."""
    return any(os.path.realpath(each) == "/dev/zero" for each in Path(f"/proc/{exporter.pid}/fd").iterdir())


def test_a_withdrawn_exporter_closes_the_gpus_and_keeps_them_listed(start_exporter, start_job, capsys):
    exporter = start_exporter("mig-a100", lines=["*.compute_processes="])
    before = exporter.scrape()
    assert has_nvml_open(exporter)
    exporter.append("gpu.1.xid=48")
    assert run_command(exporter.state_dir, "withdraw") == 0
    assert not has_nvml_open(exporter)
    assert "can be reset" in capsys.readouterr().out

    lease = secrets.token_hex(5)
    start_job(lease=lease)
    for _ in range(2):
        metrics = exporter.scrape()
        assert not has_nvml_open(exporter)
        assert set(metrics.by("collector", names.COLLECTOR_SUCCESS).values()) == {1}
        assert all(metrics.series(name) == before.series(name) for name in (names.GPU_INFO, names.MIG_INFO))
        assert metrics.series(names.GPU_FAULT) == [({"uuid": exporter.uuid(1), "reason": "xid_48"}, 1)]
        assert metrics.series(names.MIG_COMPUTE_PROCESSES) == metrics.series(names.GPU_MEMORY_USED) == []
        assert metrics.value(names.USAGE_PROCESSES, lease=lease) == 1
        exporter.restart()

    exporter.append("gpu.0.mig_mode=0")
    assert run_command(exporter.state_dir, "rejoin") == 0
    wait_until(lambda: has_nvml_open(exporter))
    assert exporter.scrape().series(names.MIG_INFO) == []
    exporter.append("gpu.0.xid=62")
    assert exporter.scrape().value(names.GPU_FAULT, uuid=exporter.uuid(0), reason="xid_62") == 1


def test_an_exporter_that_first_starts_withdrawn_lists_its_gpus_and_closes_them(start_exporter, tmp_path):
    assert run_command(tmp_path, "withdraw", "--offline") == 0
    exporter = start_exporter("consumer", "--state-dir", str(tmp_path))
    wait_until(lambda: not has_nvml_open(exporter))
    assert len(exporter.scrape().series(names.GPU_INFO)) == 2


def test_withdrawing_without_a_running_exporter_needs_the_offline_flag(tmp_path, capsys):
    state = tmp_path / "state"
    assert run_command(state, "withdraw") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert str(state) in line and "--state-dir" in line
    assert not state.exists()

    assert run_command(state, "withdraw", "--offline", "--reason", "repair") == 0
    assert str(state) in capsys.readouterr().out
    assert reasons(scrape(Withdrawal(state))) == {"repair": 1}


def test_the_exporter_watches_a_state_directory_that_was_deleted(tmp_path):
    state = tmp_path / "state"
    scraper = scraper_of(Withdrawal(state))
    scraper.scrape()
    shutil.rmtree(state)
    scraper.scrape()
    assert run_command(state, "withdraw") == 0
    assert reasons(Metrics(scraper.scrape().decode())) == {"": 1}


@pytest.mark.parametrize("make", [os.mkdir, lambda path: path.symlink_to("gone")])
def test_a_marker_that_cannot_be_read_counts_as_withdrawn(tmp_path, make):
    make(tmp_path / "withdrawn")
    metrics = scrape(Withdrawal(tmp_path))
    (reason,) = reasons(metrics)
    assert reason.startswith(f"cannot read {tmp_path / 'withdrawn'}: ")
    assert metrics.value(names.NODE_INFO) == 1
    assert metrics.value(names.COLLECTOR_SUCCESS, collector="node") == 0


def test_a_state_directory_that_hangs_never_leaves_the_node_in_service(tmp_path):
    withdrawal, released = Withdrawal(tmp_path), threading.Event()
    withdrawal.reason = released.wait
    metrics = scrape(withdrawal, budget=0.5)
    released.set()
    assert reasons(metrics) or metrics.value(names.NODE_INFO) is None


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"", ""), (b"a\r\nb\xff\n", "a  b\ufffd"), (b"x" * 100_000, "x" * 253)],
    ids=range(3),
)
def test_a_marker_created_by_hand_withdraws_the_node(tmp_path, content, reason):
    (tmp_path / "withdrawn").write_bytes(content)
    assert reasons(scrape(Withdrawal(tmp_path))) == {reason: 1}


def test_a_marker_that_cannot_be_changed_gives_a_one_line_error(tmp_path, capsys):
    (tmp_path / "withdrawn").mkdir()
    assert [run_command(tmp_path, action, "--offline") for action in ("withdraw", "rejoin")] == [1, 1]
    assert [line.endswith("remove it by hand") for line in capsys.readouterr().err.splitlines()] == [True] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["withdrawn"]


def test_a_withdrawn_exporter_measures_remaining_jobs_and_closes_nvml_between_scrapes(start_exporter):
    exporter = start_exporter("dgx-h100")
    assert run_command(exporter.state_dir, "withdraw") == 0
    assert exporter.scrape().value(names.GPU_MEMORY_USED, uuid=exporter.uuid(0)) > 0
    assert not has_nvml_open(exporter)
    exporter.append("gpu.*.compute_processes=")
    exporter.scrape_until(lambda metrics: not metrics.series(names.GPU_MEMORY_USED))


def test_a_renamed_machine_keeps_its_withdrawal_and_faults(start_exporter, tmp_path):
    old, new, other = (tmp_path / "promalloc-exporter" / name for name in ("old", "new", "other"))
    exporter = start_exporter("consumer", "--state-dir", str(old))
    exporter.append("gpu.0.xid=79")
    assert run_command(old, "withdraw", "--reason", "repair") == 0
    exporter.stop()
    metrics = start_exporter("consumer", "--state-dir", str(new)).scrape()
    assert (reasons(metrics), metrics.by("reason", names.GPU_FAULT)) == ({"repair": 1}, {"xid_79": 1})
    assert reasons(start_exporter("consumer", "--state-dir", str(other), lines=["seed=99"]).scrape()) == {}
