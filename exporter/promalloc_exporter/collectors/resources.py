"""Cores and their use."""

import re
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from promalloc_exporter import names
from promalloc_exporter.host.cgroup import Cgroup
from promalloc_exporter.host.cpu_usage import RollingRate
from promalloc_exporter.scraper import MetricSet, ScrapeContext

FIRST_SAMPLE_SECONDS = 0.2  # the kernel counts in hundredths of a second, so a shorter mean is noise


class _CpuSample(NamedTuple):
    taken_at: float
    cores: float
    used_seconds: float
    limited: bool


class CpuCollector:
    name = "cpu"

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._model = _cpu_model()
        self._rate: RollingRate[str] = RollingRate()
        self._previous: _CpuSample | None = None

    def collect(self, context: ScrapeContext, metrics: MetricSet) -> None:
        sample, previous = self._sample(), self._previous
        # The host's and the cgroup's counters cannot be compared.
        if previous is None or previous.limited != sample.limited:
            time.sleep(FIRST_SAMPLE_SECONDS)
            sample, previous = self._sample(), sample
        self._previous = sample
        spent = max(0.0, sample.used_seconds - previous.used_seconds)
        used = self._rate.add(sample.taken_at - previous.taken_at, {"used": spent})["used"]

        metrics.add(names.CPU_CORES, sample.cores)
        metrics.add(names.CPU_USED, min(round(used, 3), sample.cores))
        metrics.add(names.CPU_LOAD, round(psutil.getloadavg()[0], 2))
        if self._model:
            metrics.add(names.CPU_INFO, 1, model=self._model)

    def _sample(self) -> _CpuSample:
        cores = psutil.cpu_count()
        if not cores:
            raise OSError("cannot count the cores")
        if limit := self._cgroup.cpu(cores):
            return _CpuSample(time.monotonic(), limit.cores, limit.used_seconds, limited=True)
        times = psutil.cpu_times()._asdict()
        # Guest time is already part of user time.
        busy = sum(times.get(kind, 0.0) for kind in ("user", "nice", "system", "irq", "softirq", "steal"))
        return _CpuSample(time.monotonic(), cores, busy, limited=False)


def _cpu_model() -> str | None:
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as lines:
            for line in lines:
                key, _, value = line.partition(":")
                if key.strip() in ("model name", "cpu"):  # POWER has the second
                    return " ".join(value.split())
    except OSError:
        pass
    return None


class MemoryCollector:
    name = "memory"

    def __init__(self, cgroup: Cgroup, proc: Path = Path("/proc")) -> None:
        self._cgroup = cgroup
        self._proc = proc

    def collect(self, context: ScrapeContext, metrics: MetricSet) -> None:
        host = psutil.virtual_memory()
        total, available = self._cgroup.memory(host.total) or (host.total, host.total)
        metrics.add(names.MEMORY_TOTAL, total)
        # A limit is no promise: the host may have less to give.
        metrics.add(names.MEMORY_AVAILABLE, min(available, host.available + evictable_arc_bytes(self._proc)))


def evictable_arc_bytes(proc: Path) -> int:
    """Returns the ARC's size above its minimum, or 0 on a machine without ZFS."""
    try:
        statistics = (proc / "spl/kstat/zfs/arcstats").read_text(errors="replace")
        mounts = (proc / "self/mountinfo").read_text(errors="replace")
    except OSError:
        return 0
    # In an LXC container /proc/meminfo shows the container's own limit, of which the ARC takes nothing.
    if re.search(r" /proc/meminfo .* - fuse\.lxcfs ", mounts):
        return 0
    sizes = dict(re.findall(r"(?m)^(size|c_min)\s+[0-9]+\s+([0-9]+)\s*$", statistics))
    return max(0, int(sizes["size"]) - int(sizes["c_min"])) if len(sizes) == 2 else 0


class DiskCollector:
    name = "disk"

    def __init__(self, path: Path) -> None:
        self._path = path

    def collect(self, context: ScrapeContext, metrics: MetricSet) -> None:
        usage = psutil.disk_usage(str(self._path))
        metrics.add(names.DISK_TOTAL, usage.total)
        metrics.add(names.DISK_FREE, usage.free)
