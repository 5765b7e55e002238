"""Tests leases against real scrapes: bursts, releases, and processes that outlive their launcher."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.live.harness import IDLE, gpu_states, granted, refused, release, running_site, wait_for_gpus
from tests.support.cluster import indices
from tests.support.waiting import wait_until

JOBS = {
    "burst": {f"dgx-{number}": "dgx-h100" for number in range(4)},
    **{name: {name: "dgx-h100"} for name in ("settle", "stopped", "orphan")},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with running_site(tmp_path_factory.mktemp("prometheus"), JOBS) as running:
        yield running


@contextmanager
def job_on_all_gpus(allocator, exporter, lease):
    """Yields a launcher whose child has the lease's environment and is listed on every GPU."""
    environment = os.environ | lease["members"][0]["env"]
    # The child runs until the test closes its input, whatever becomes of the launcher.
    script = "exec 3<&0; cat <&3 & echo $!; wait"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], env=environment, **pipes) as launcher:
        child = int(launcher.stdout.readline())
        exporter.append("gpu.*.memory_used_mib=60000", f"gpu.*.compute_processes={child}:60000")
        wait_until(lambda: is_seen_on_gpus(allocator, lease), 60)
        yield launcher


def is_seen_on_gpus(allocator, lease):
    gpus = allocator.get(f"/nodes/{lease['head']['node']}")["gpus"]
    return all(gpu["used_bytes"] and gpu["foreign_bytes"] == 0 for gpu in gpus)


def state_of(allocator, lease):
    return allocator.get(f"/leases/{lease['lease']}")["state"]


def burst(allocator):
    """Sends 40 requests at once. Returns the granted UUIDs and the codes of the refusals."""
    with ThreadPoolExecutor(40) as pool:
        replies = [reply.json() for reply in pool.map(lambda _: allocator.ask(gpus=1), range(40))]
    uuids = [reply["members"][0]["gpus"][0]["uuid"] for reply in replies if "members" in reply]
    return uuids, [reply["code"] for reply in replies if "code" in reply]


def test_a_burst_gets_each_gpu_once_and_a_crash_frees_none(site, tmp_path):
    with site.allocator(tmp_path, "burst", stale_after="5m") as allocator:
        with site.between_scrapes(allocator, lambda: allocator.get("/cluster")["free_gpus"] == 32):
            uuids, refusals = burst(allocator)
        assert (len(uuids), len(set(uuids)), refusals) == (32, 32, ["busy"] * 8)

        allocator.kill()
        allocator.start()
        allocator.wait_for_nodes(4)
        assert burst(allocator) == ([], ["busy"] * 40)
        leases = allocator.get("/leases")["leases"]
        assert sorted(lease["members"][0]["gpus"][0]["uuid"] for lease in leases) == sorted(uuids)

        release(allocator, leases[0], stopped="true")
        assert granted(allocator, gpus=1)["members"][0]["gpus"] == leases[0]["members"][0]["gpus"]


def test_released_gpus_settle_until_a_later_scrape_shows_them_clear(site, tmp_path):
    exporter = site.exporters["settle"]
    with site.allocator(tmp_path, "settle") as allocator:
        lease = granted(allocator, gpus=8)
        with job_on_all_gpus(allocator, exporter, lease):
            with site.between_scrapes(allocator, lambda: is_seen_on_gpus(allocator, lease)):
                release(allocator, lease)
                assert refused(allocator, "busy", "settling", gpus=1).headers["Retry-After"]

            exporter.append("gpu.0.temperature=55")
            wait_until(lambda: allocator.get("/nodes/settle")["gpus"][0]["temperature"] == 55, 60)
            refused(allocator, "busy", "settling", gpus=1)
        exporter.append(*IDLE)
        assert indices(granted(allocator, gpus=8)) == list(range(8))


def test_gpus_of_a_job_that_has_stopped_are_free_before_the_next_scrape(site, tmp_path):
    with site.allocator(tmp_path, "stopped") as allocator:
        lease = granted(allocator, gpus=8)
        with (
            job_on_all_gpus(allocator, site.exporters["stopped"], lease) as launcher,
            site.between_scrapes(allocator, lambda: is_seen_on_gpus(allocator, lease)),
        ):
            launcher.communicate()
            release(allocator, lease, stopped="true")
            assert gpu_states(allocator, "stopped") == ["free"] * 8
            assert indices(allocator.grant(gpus=8)) == list(range(8))


def test_children_of_a_killed_launcher_keep_its_gpus_past_the_deadline(site, tmp_path):
    exporter = site.exporters["orphan"]
    with site.allocator(tmp_path, "orphan") as allocator:
        lease = granted(allocator, gpus=8)
        with job_on_all_gpus(allocator, exporter, lease) as launcher:
            assert allocator.call("POST", lease["renew_url"], json={"ttl": "1s"}).ok
            launcher.kill()
            wait_until(lambda: state_of(allocator, lease) != "active")

            exporter.append("gpu.0.temperature=55")
            wait_until(lambda: allocator.get("/nodes/orphan")["gpus"][0]["temperature"] == 55, 60)
            assert state_of(allocator, lease) == "orphaned"
            wait_for_gpus(allocator, "orphan", ["leased"] * 8)
            refused(allocator, "busy", gpus=1)
        exporter.append(*IDLE)
        assert indices(granted(allocator, gpus=8)) == list(range(8))
        assert state_of(allocator, lease) == "expired"
