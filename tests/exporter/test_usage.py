"""Tests usage per lease and user, with real processes."""

import os
import pwd
import secrets
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from promalloc_exporter import names
from tests.support.exporter import Exporter, running_exporter
from tests.support.nvml import scenario_text

MIB = 1 << 20
ME = pwd.getpwuid(os.getuid()).pw_name
BURN = "import time\nend = time.process_time() + 0.4\nwhile time.process_time() < end: pass"


def forks(count, then=""):
    """Returns code that forks children, and waits until each has run `then`."""
    return f"""
done, tell = os.pipe()
for _ in range({count}):
    if os.fork() == 0:
        {then}
        os.write(tell, b"x")
        sys.stdin.read()
        os._exit(0)
    os.read(done, 1)
"""


@pytest.fixture
def lease():
    """Returns a unique lease id, since an exporter also sees the jobs of tests that run in parallel."""
    return secrets.token_hex(5)


@pytest.fixture(scope="module")
def host():
    with running_exporter(None) as exporter:
        yield exporter


def test_a_tagged_process_counts_to_its_lease_until_it_exits(dgx, start_job, lease):
    first, second, untagged = start_job(lease=lease), start_job(lease=lease), start_job()
    dgx.append(f"gpu.2.compute_processes={first.pid}:1000 {second.pid}:24 {untagged.pid}:7 4100009:5")
    metrics, uuid = dgx.scrape(), dgx.uuid(2)
    on_gpu = metrics.series(names.USAGE_GPU_MEMORY, uuid=uuid)
    assert {(labels["user"], labels["lease"]): size / MIB for labels, size in on_gpu} == {
        (ME, lease): 1024,
        (ME, ""): 7,
        ("", ""): 5,
    }
    assert metrics.value(names.USAGE_GPU_PROCESSES, uuid=uuid, lease=lease) == 2
    assert metrics.value(names.USAGE_PROCESSES, user=ME, lease=lease) == 2
    assert 0 <= metrics.value(names.USAGE_GPU_AGE, uuid=uuid, lease=lease) < 60
    assert metrics.value(names.USAGE_GPU_AGE, uuid=uuid, user="") is None
    assert not any("pid" in sample.labels for sample in metrics.samples)

    for job in (first, second):
        job.kill()
        os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)  # a zombie holds nothing
    dgx.append("gpu.2.compute_processes=")
    metrics = dgx.scrape()
    assert lease not in metrics.text
    assert metrics.series(names.USAGE_GPU_PROCESSES, uuid=uuid) == []


def test_a_process_with_unknown_gpu_memory_counts_but_gives_no_size(dgx, start_job, lease):
    dgx.append(f"gpu.2.compute_processes={start_job(lease=lease).pid}:na")
    metrics = dgx.scrape()
    assert metrics.value(names.USAGE_GPU_PROCESSES, lease=lease) == 1
    assert metrics.value(names.USAGE_GPU_MEMORY, lease=lease) is None


# Imports come first, as another user may have no right to read the interpreter or the checkout.
WITHOUT_ROOT = """
import ctypes, encodings.idna, os
from promalloc_exporter.cli import main
ctypes.CDLL("libnvidia-ml.so.1")
if os.getuid() == 0:
    os.setgroups([])
    os.setgid(65534)
    os.setuid(65534)
raise SystemExit(main())
"""
# Hides the process's environment and page tables, even from its own user.
PRIVATE = "import ctypes\nctypes.CDLL(None).prctl(4, 0, 0, 0, 0)"


def test_without_root_usage_is_measured_and_a_lease_is_found_by_its_argument(start_job, lease):
    by_argument = start_job(PRIVATE, names.LEASE_ARGUMENT_PREFIX + lease)
    by_variable = start_job(PRIVATE, lease=f"hidden-{lease}")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o777)
        exporter = Exporter(Path(directory), scenario_text("dgx-h100"), [])
        exporter.command = (sys.executable, "-c", WITHOUT_ROOT)
        try:
            exporter.start()
            assert 0 not in psutil.Process(exporter.pid).uids()
            exporter.append(
                f"gpu.2.compute_processes={by_argument.pid}:9 {by_variable.pid}:5", "gpu.3.xid=48"
            )
            exporter.restart()
            metrics, uuids = exporter.scrape(), [exporter.uuid(index) for index in range(8)]
        finally:
            exporter.kill()
    assert set(metrics.by("collector", names.COLLECTOR_SUCCESS).values()) == {1}
    assert metrics.by("uuid", names.GPU_FAULT) == {uuids[3]: 1}
    on_gpu = metrics.by("lease", names.USAGE_GPU_MEMORY, uuid=uuids[2], user=ME)
    assert on_gpu == {lease: 9 * MIB, "": 5 * MIB}
    assert metrics.value(names.USAGE_MEMORY, lease=lease) > 0


def test_descendants_inherit_a_lease_from_an_argument(host, start_job, lease):
    code = "subprocess.Popen(['/bin/sh', '-c', '/bin/cat; exit'], env={})"
    start_job(code, names.LEASE_ARGUMENT_PREFIX + lease, lease=f"outer-{lease}")
    metrics = host.scrape_until(lambda metrics: metrics.value(names.USAGE_PROCESSES, lease=lease) == 3)
    assert f"outer-{lease}" not in metrics.text


def test_a_process_that_execs_into_a_lease_moves_to_it(host, start_job, lease):
    code = f"""
print('ready', flush=True)
sys.stdin.readline()
os.execve('/bin/cat', ['cat'], {{'PAD': 'x' * 50_000, '{names.LEASE_VARIABLE}': '{lease}'}})
"""
    job = start_job(code)
    assert lease not in host.scrape().text
    job.stdin.write(b"\n")
    job.stdin.flush()
    host.scrape_until(lambda metrics: metrics.value(names.USAGE_PROCESSES, lease=lease) == 1)


def test_text_that_is_no_lease_id_never_becomes_a_label(host, start_job, lease):
    for text in (f'{lease}"}} 1\nup 0', lease * 7, f"{lease}\udcff", f"{lease} b"):
        start_job(lease=text)
    start_job("open('/proc/self/comm', 'wb').write(b'a) Z 1 (\\xff\\n')", lease=f"ok-{lease}")
    metrics = host.scrape()
    assert [found for found in metrics.by("lease", names.USAGE_PROCESSES) if lease in found] == [
        f"ok-{lease}"
    ]
    assert metrics.value(names.COLLECTOR_SUCCESS, collector="usage") == 1


@pytest.mark.parametrize(
    ("code", "mib"),
    [
        ("data = b'x' * (100 << 20)", 100),
        ("data = b'x' * (100 << 20)" + forks(3), 100),
        (forks(3, "data = b'x' * (50 << 20)"), 150),
        ("import mmap\ndata = mmap.mmap(-1, 100 << 20)" + forks(3, "data[:] = b'x' * (100 << 20)"), 100),
    ],
    ids=["alone", "forks that share", "forks with their own", "shared memory"],
)
def test_a_page_shared_within_a_lease_counts_once(host, start_job, lease, code, mib):
    start_job(code, lease=lease)
    interpreters = 30
    assert mib - 1 <= host.scrape().value(names.USAGE_MEMORY, lease=lease) / MIB <= mib + interpreters


def test_mapped_files_do_not_count_because_they_are_available_memory(host, start_job, lease, tmp_path):
    (tmp_path / "weights").write_bytes(b"x" * (64 * MIB))
    code = (
        "import mmap\nf = open(sys.argv[1])\nm = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)\nm.find(b'y')"
    )
    job = start_job(code, str(tmp_path / "weights"), lease=lease)
    assert psutil.Process(job.pid).memory_info().rss > 64 * MIB
    on_tmpfs = any(
        p.fstype == "tmpfs" and tmp_path.is_relative_to(p.mountpoint) for p in psutil.disk_partitions(True)
    )
    counted = host.scrape().value(names.USAGE_MEMORY, lease=lease) > 32 * MIB
    assert counted == on_tmpfs  # there the file is RAM


def test_cpu_use_counts_to_the_lease_even_from_children_that_no_scan_saw(host, start_job, lease):
    in_a_child = f"subprocess.run([sys.executable, '-S', '-c', {BURN!r}])"
    programs = {lease: in_a_child, f"own-{lease}": BURN, f"idle-{lease}": ""}
    jobs = {name: start_job(code, lease=name) for name, code in programs.items()}
    metrics = host.scrape()
    cores = metrics.by("lease", names.USAGE_CPU, user=ME)
    # All rates cover the same interval, so their ratios equal those of the kernel's own counts.
    seconds = {name: sum(psutil.Process(job.pid).cpu_times()[:4]) for name, job in jobs.items()}
    assert seconds[lease] > 0.3
    for name in jobs:
        assert cores[name] / cores[lease] == pytest.approx(seconds[name] / seconds[lease], abs=0.15)
    assert metrics.value(names.CPU_USED) > 0
