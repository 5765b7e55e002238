"""Collects the size and use of the node's CPUs, RAM and disk."""

import re
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from promalloc_exporter import names
from promalloc_exporter.host.cgroup import Cgroup
from promalloc_exporter.host.cpu_usage import RollingRate
from promalloc_exporter.scraper import MetricSet, ScrapeContext

FIRST_SAMPLE_SECONDS = 0.2  # the kernel counts CPU time in 10 ms ticks, so a shorter sample is noise


class _CpuSample(NamedTuple):
    taken_at: float
    cores: float
    used_seconds: float
    limited: bool
    """Whether the figures are those of a cgroup with a CPU limit, and not the host's."""


class CpuCollector:
    """Reports the cores and their use over the last minute, within the cgroup's limit if there is one."""

    name = "cpu"

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._model = _cpu_model()
        self._rate: RollingRate[str] = RollingRate()
        self._previous: _CpuSample | None = None

    def collect(self, context: ScrapeContext, metrics: MetricSet) -> None:
        sample, previous = self._sample(), self._previous
        # A rate needs two samples of the same counter, and the host's differs from the cgroup's.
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
                if key.strip() in ("model name", "cpu"):  # POWER machines use "cpu"
                    return " ".join(value.split())
    except OSError:
        pass
    return None


class MemoryCollector:
    """Reports total and available RAM, within the cgroup's limit if there is one."""

    name = "memory"

    def __init__(self, cgroup: Cgroup, proc: Path = Path("/proc")) -> None:
        self._cgroup = cgroup
        self._proc = proc

    def collect(self, context: ScrapeContext, metrics: MetricSet) -> None:
        host = psutil.virtual_memory()
        total, available = self._cgroup.memory(host.total) or (host.total, host.total)
        metrics.add(names.MEMORY_TOTAL, total)
        # The host may have less available than the cgroup's limit allows.
        metrics.add(names.MEMORY_AVAILABLE, min(available, host.available + evictable_arc_bytes(self._proc)))


def evictable_arc_bytes(proc: Path) -> int:
    """Returns the RAM that ZFS's cache, the ARC, would give back on demand, or 0 without ZFS.

    Linux does not count this memory as available.
    """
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
    """Reports the size and free space of the file system that jobs write to."""

    name = "disk"

    def __init__(self, path: Path) -> None:
        self._path = path

    def collect(self, context: ScrapeContext, metrics: MetricSet) -> None:
        usage = psutil.disk_usage(str(self._path))
        metrics.add(names.DISK_TOTAL, usage.total)
        metrics.add(names.DISK_FREE, usage.free)
