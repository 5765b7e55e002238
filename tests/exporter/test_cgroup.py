"""Tests cgroup limits on directory trees that copy the kernel's layout."""

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promalloc_exporter import names
from promalloc_exporter.collectors.resources import CpuCollector, MemoryCollector
from promalloc_exporter.host.cgroup import Cgroup, count_cpus
from promalloc_exporter.scraper import Scraper
from tests.support.exporter import Metrics

MIB = 1 << 20
HOST_BYTES, HOST_CORES = 1 << 40, 64
V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup ro,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"

V2_CONTAINER = {
    "/proc/self/mountinfo": V2_MOUNT,
    "/proc/self/cgroup": "0::/",
    "memory.max": 100 * MIB,
    "memory.current": 70 * MIB,
    "memory.stat": f"anon {40 * MIB}\nactive_file {10 * MIB}\ninactive_file {20 * MIB}",
    "cpu.max": "50000 100000",
    "cpu.stat": "usage_usec 7000000\nuser_usec 1",
    "cpuset.cpus.effective": "0-63",
}
V1_CONTAINER = {
    "/proc/self/mountinfo": "".join(
        f"31 25 0:27 /docker/abc /sys/fs/cgroup/{name} ro - cgroup cgroup rw,{name}\n"
        for name in ("memory", "cpu,cpuacct", "cpuset")
    )
    + "35 25 0:31 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw",
    "/proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/docker/abc\n0::/",
    "memory/memory.limit_in_bytes": 100 * MIB,
    "memory/memory.usage_in_bytes": 70 * MIB,
    "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {20 * MIB}\ntotal_active_file {10 * MIB}",
    "cpu,cpuacct/cpu.cfs_quota_us": 50000,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
    "cpu,cpuacct/cpuacct.usage": 7_000_000_000,
    "cpuset/cpuset.effective_cpus": "0-63",
}


def lay_out(root, files, *, own=False):
    for name, content in files.items():
        path = root / (name[1:] if name.startswith("/") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    return Cgroup.find(own=own, root=root)


def limits(cgroup):
    return cgroup.memory(HOST_BYTES), cgroup.cpu(HOST_CORES)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("files", [V1_CONTAINER, V2_CONTAINER], ids=["v1", "v2"])
def test_a_container_reports_its_limits_and_counts_page_cache_as_available(tmp_path, files, own):
    assert limits(lay_out(tmp_path, files, own=own)) == ((100 * MIB, 60 * MIB), (0.5, 7))


@pytest.mark.parametrize(
    "files",
    [
        V1_CONTAINER | {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu,cpuacct/cpu.cfs_quota_us": -1},
        V2_CONTAINER | {"memory.max": "max", "cpu.max": "max 100000"},
        V2_CONTAINER | {"memory.max": 2 * HOST_BYTES, "cpu.max": "9900000 100000"},
        {},
    ],
    ids=["v1", "v2", "larger than the host", "no cgroups"],
)
def test_without_a_limit_the_hosts_totals_apply(tmp_path, files):
    assert limits(lay_out(tmp_path, files)) == (None, None)


def test_pinned_cores_are_a_limit(tmp_path):
    files = V2_CONTAINER | {"cpu.max": "800000 100000", "cpuset.cpus.effective": "0-3,8"}
    assert lay_out(tmp_path, files).cpu(HOST_CORES) == (5, 7)


def test_the_exporters_own_cgroup_counts_only_on_request_and_the_tightest_level_wins(tmp_path):
    files = {
        "/proc/self/mountinfo": V2_MOUNT,
        "/proc/self/cgroup": "0::/job/step",
        "job/memory.max": 100 * MIB,
        "job/memory.current": 90 * MIB,
        "job/cpu.max": "400000 100000",
        "job/cpu.stat": "usage_usec 9000000",
        "job/step/memory.max": 50 * MIB,
        "job/step/memory.current": 10 * MIB,
        "job/step/cpu.max": "max 100000",
        "job/step/cpu.stat": "usage_usec 1000000",
    }
    assert limits(lay_out(tmp_path, files)) == (None, None)
    assert limits(lay_out(tmp_path, files, own=True)) == ((50 * MIB, 10 * MIB), (4, 9))


def scraper_of(cgroup):
    scraper = Scraper([CpuCollector(cgroup), MemoryCollector(cgroup)])
    return lambda: Metrics(scraper.scrape().decode())


def test_the_collectors_serve_the_limits_and_follow_a_resize(tmp_path):
    scrape = scraper_of(lay_out(tmp_path, V2_CONTAINER))
    served = (names.CPU_CORES, names.CPU_USED, names.MEMORY_TOTAL, names.MEMORY_AVAILABLE)
    assert list(map(scrape().value, served)) == [0.5, 0, 100 * MIB, 60 * MIB]

    lay_out(tmp_path, {"cpu.stat": "usage_usec 900000000", "memory.max": 20 * MIB})
    assert list(map(scrape().value, served)) == [0.5, 0.5, 20 * MIB, 0]

    lay_out(tmp_path, {"cpu.max": "max 100000", "cpuset.cpus.effective": "", "memory.max": "max"})
    metrics = scrape()
    assert metrics.value(names.CPU_CORES) == psutil.cpu_count()
    assert metrics.value(names.MEMORY_TOTAL) == psutil.virtual_memory().total


def test_unreadable_cgroup_usage_fails_only_its_collector(tmp_path):
    metrics = scraper_of(lay_out(tmp_path, V2_CONTAINER | {"memory.current": ""}))()
    assert metrics.by("collector", names.COLLECTOR_SUCCESS) == {"cpu": 1, "memory": 0}
    assert metrics.value(names.MEMORY_AVAILABLE) is None


@given(st.sets(st.integers(0, 60)))
def test_a_cpu_list_is_counted(cpus):
    firsts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    lasts = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    text = ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
    assert count_cpus(text) == len(cpus)


@given(st.sampled_from(sorted(V2_CONTAINER)), st.text("0123456789 -:/,\\\nmax", max_size=30))
def test_any_file_content_gives_a_sane_limit_or_an_os_error(tmp_path_factory, name, content):
    cgroup = lay_out(tmp_path_factory.mktemp("cgroup"), V2_CONTAINER | {name: content}, own=True)
    try:
        memory, cpu = limits(cgroup)
    except OSError:
        assert name in ("memory.current", "cpu.stat")
    else:
        assert memory is None or 0 <= memory.available <= memory.total < HOST_BYTES
        assert cpu is None or 0 < cpu.cores < HOST_CORES
