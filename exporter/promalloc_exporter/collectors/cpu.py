"""Cores and their use."""

import time
from pathlib import Path
from typing import NamedTuple

import psutil

from promalloc_exporter import names
from promalloc_exporter.host.cgroup import Cgroup
from promalloc_exporter.host.minute_mean import MinuteMean
from promalloc_exporter.readings import Readings
from promalloc_exporter.scraper import Scrape

FIRST_SPAN = 0.2  # the kernel counts in hundredths of a second, so a shorter mean is noise


class _Sample(NamedTuple):
    taken: float
    cores: float
    used_seconds: float
    limited: bool


class CpuCollector:
    name = "cpu"

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._model = _cpu_model()
        self._mean: MinuteMean[str] = MinuteMean()
        self._previous: _Sample | None = None

    def collect(self, scrape: Scrape, readings: Readings) -> None:
        sample, previous = self._sample(), self._previous
        # The host's and the cgroup's counters cannot be compared.
        if previous is None or previous.limited != sample.limited:
            time.sleep(FIRST_SPAN)
            sample, previous = self._sample(), sample
        self._previous = sample
        spent = max(0.0, sample.used_seconds - previous.used_seconds)
        used = self._mean.add(sample.taken - previous.taken, {"used": spent})["used"]

        readings.add(names.CPU_CORES, sample.cores)
        readings.add(names.CPU_USED, min(round(used, 3), sample.cores))
        readings.add(names.CPU_LOAD, round(psutil.getloadavg()[0], 2))
        if self._model:
            readings.add(names.CPU_INFO, 1, model=self._model)

    def _sample(self) -> _Sample:
        cores = psutil.cpu_count()
        if not cores:
            raise OSError("cannot count the cores")
        if limit := self._cgroup.cpu(cores):
            return _Sample(time.monotonic(), limit.cores, limit.used_seconds, limited=True)
        times = psutil.cpu_times()._asdict()
        # Guest time is already part of user time.
        busy = sum(times.get(kind, 0.0) for kind in ("user", "nice", "system", "irq", "softirq", "steal"))
        return _Sample(time.monotonic(), cores, busy, limited=False)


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
