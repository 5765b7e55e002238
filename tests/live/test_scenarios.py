"""Follows hardware and telemetry faults from the driver to the answer of POST /allocate."""

import subprocess

import pytest

from tests.live.harness import IDLE, gpu_states, granted, refused, release, running_site, wait_for_gpus
from tests.support.allocator import Allocator
from tests.support.cluster import indices, nodes_of
from tests.support.exporter import running_exporter
from tests.support.waiting import wait_until
from tests.telemetry.proxy import Query, error, running_proxy, with_series, with_values

JOBS = {name: {name: "dgx-h100"} for name in ("outage", "by-hand", "bus", "xid", "hang")} | {
    "mismatch": {"mismatch": "driver-mismatch"},
    "no-gpu": {"no-gpu": None},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with running_site(tmp_path_factory.mktemp("prometheus"), JOBS) as running:
        yield running


def test_bad_telemetry_stops_grants_but_not_renewals_and_releases(site, tmp_path):
    with (
        running_proxy(site.prometheus.url) as proxy,
        site.allocator(tmp_path, "outage", proxy.url, stale_after="4s") as allocator,
    ):
        leases = [granted(allocator, gpus=1) for _ in range(3)]
        proxy.answer = lambda _: error(500, "out of memory")
        wait_until(lambda: allocator.ask(gpus=1, dry_run=True).status_code == 503)
        for answer, cause in [
            (proxy.answer, "answered 500"),
            (with_series(lambda _: []), "has no up"),
            (with_values("NaN"), "outage is stale"),
        ]:
            proxy.answer = answer
            assert refused(allocator, "telemetry_stale", cause, gpus=1).headers["Retry-After"]
            lease = leases.pop()
            assert allocator.call("POST", lease["renew_url"]).json()["state"] == "active"
            release(allocator, lease)

        proxy.answer = Query.forward
        assert indices(granted(allocator, gpus=8)) == list(range(8))


def test_gpus_filled_by_hand_are_not_granted_until_the_process_exits(site, tmp_path):
    exporter = site.exporters["by-hand"]
    on_gpus = 'promalloc_usage_gpu_memory_bytes{job="by-hand"}'
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as server:
        exporter.append("gpu.[0-3].memory_used_mib=70000", f"gpu.[0-3].compute_processes={server.pid}:70000")
        site.prometheus.wait_for(f"count({on_gpus}) == 4", 60)
        with site.allocator(tmp_path, "by-hand") as allocator:
            assert indices(granted(allocator, gpus=4)) == [4, 5, 6, 7]
            refused(allocator, "busy", "unleased use", gpus=1)

            server.communicate()
            exporter.append("gpu.*.memory_used_mib=0", "gpu.*.compute_processes=")
            assert indices(granted(allocator, gpus=4)) == [0, 1, 2, 3]
            assert site.prometheus.query(on_gpus) == []


def test_seven_gpus_stay_usable_when_one_falls_off_the_bus(site, tmp_path):
    exporter = site.exporters["bus"]
    with site.allocator(tmp_path, "bus") as allocator:
        wait_for_gpus(allocator, "bus", ["free"] * 8)
        exporter.append("gpu.3.*=!gpu_lost")
        wait_for_gpus(allocator, "bus", ["free"] * 3 + ["faulty"] + ["free"] * 4)
        refused(allocator, "busy", "faulty", gpus=8)
        assert indices(granted(allocator, gpus=7)) == [0, 1, 2, 4, 5, 6, 7]
        assert allocator.get("/nodes/bus")["gpus"][3]["uuid"] == exporter.uuid(3)


def test_only_a_hardware_xid_keeps_a_gpu_out_and_only_clearing_ends_that(site, tmp_path):
    exporter = site.exporters["xid"]
    with site.allocator(tmp_path, "xid") as allocator:
        wait_for_gpus(allocator, "xid", ["free"] * 8)
        exporter.append("gpu.0.xid=31", "gpu.1.xid=62", "gpu.1.xid=45")
        wait_for_gpus(allocator, "xid", ["free", "faulty"] + ["free"] * 6)
        assert indices(granted(allocator, gpus=7)) == [0, 2, 3, 4, 5, 6, 7]

        exporter.kill()
        exporter.arguments.append("--label=run=second")
        exporter.start()
        wait_until(lambda: allocator.get("/nodes/xid")["labels"].get("run") == "second", 60)
        refused(allocator, "busy", "faulty", gpus=1)

        assert exporter.clear_fault(exporter.uuid(1)).returncode == 0
        assert indices(granted(allocator, gpus=1)) == [1]


def test_a_driver_that_hangs_takes_out_the_gpus_but_not_the_host(site, tmp_path):
    exporter = site.exporters["hang"]
    with site.allocator(tmp_path, "hang") as allocator:
        wait_for_gpus(allocator, "hang", ["free"] * 8)
        working = exporter.scenario_file.read_text()
        exporter.append("*=!hang")
        # Only a scrape that was answered in time can say this.
        wait_until(lambda: "driver does not answer" in (allocator.get("/nodes/hang")["reason"] or ""), 60)
        refused(allocator, "busy", "unknown", gpus=1)
        assert nodes_of(granted(allocator, memory="1MiB")) == ["hang"]

        (draft := tmp_path / "scenario").write_text(working)
        draft.replace(exporter.scenario_file)
        assert indices(granted(allocator, gpus=8)) == list(range(8))


def test_a_driver_that_fails_at_first_is_used_once_it_returns(site, tmp_path):
    with site.allocator(tmp_path, "mismatch") as allocator:
        assert nodes_of(granted(allocator, memory="1MiB")) == ["mismatch"]
        assert not allocator.ask(gpus=1).ok
        site.exporters["mismatch"].append("init=ok")
        assert indices(granted(allocator, gpus=1)) == [0]


def test_a_node_with_no_gpu_gets_cpu_jobs(site, tmp_path):
    with site.allocator(tmp_path, "no-gpu") as allocator:
        # Whether a core is free depends on what else this machine runs, so `busy` is a valid answer too.
        (member,) = granted(allocator, memory="1MiB")["members"]
        assert (member["node"], member["env"]["CUDA_VISIBLE_DEVICES"]) == ("no-gpu", "")
        assert allocator.ask(cpus=0.1).status_code in (201, 409)
        refused(allocator, "never_fits", gpus=1)


def test_device_numbers_follow_the_uuid_when_a_gpu_is_taken_out(tmp_path):
    lines = [*IDLE, "count=4"]
    with (
        running_exporter("dgx-h100", lines=lines) as exporter,
        Allocator(tmp_path, "--scrape", exporter.target) as allocator,
    ):
        leases = [granted(allocator, gpus=1) for _ in range(3)]
        assert [indices(lease) for lease in leases] == [[0], [1], [2]]
        exporter.stop()
        exporter.append("count=3", *(f"gpu.{index}.uuid={exporter.uuid(index + 1)}" for index in range(3)))
        exporter.start()
        wait_until(lambda: "faulty" in gpu_states(allocator, leases[0]["head"]["node"]), 60)
        leases.append(granted(allocator, gpus=1))
        shown = [allocator.get(f"/leases/{lease['lease']}")["members"][0] for lease in leases]
        assert [each["env"]["CUDA_VISIBLE_DEVICES"] for each in shown] == [exporter.uuid(0), "0", "1", "2"]


@pytest.mark.parametrize("error", ["gpu_lost", "no_permission"])
def test_gpus_after_one_that_cuda_cannot_open_are_named_by_uuid(tmp_path, error):
    with (
        running_exporter("dgx-h100", lines=[*IDLE, "count=3", f"gpu.1.*=!{error}"]) as exporter,
        Allocator(tmp_path, "--scrape", exporter.target) as allocator,
    ):
        members = [granted(allocator, gpus=1)["members"][0] for _ in range(2)]
        assert {each["env"]["CUDA_VISIBLE_DEVICES"] for each in members} == {"0", exporter.uuid(2)}
