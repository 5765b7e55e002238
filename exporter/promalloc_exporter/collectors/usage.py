"""Use per user and lease, of the host and of each GPU."""

from collections import defaultdict
from collections.abc import Mapping

from promalloc_exporter import names
from promalloc_exporter.gpu.model import GpuProcess
from promalloc_exporter.host.cpu_time import cpu_spent
from promalloc_exporter.host.footprint import Footprints, unshared_bytes
from promalloc_exporter.host.minute_mean import MinuteMean
from promalloc_exporter.host.owners import UNKNOWN, Owner, find_owners
from promalloc_exporter.host.processes import Process, ProcessTable
from promalloc_exporter.readings import Readings
from promalloc_exporter.scraper import Scrape
from promalloc_exporter.worker import result_by


class UsageCollector:
    name = "usage"

    def __init__(self) -> None:
        self._table = ProcessTable()
        self._footprints = Footprints(self._table.proportional_bytes)
        self._mean: MinuteMean[Owner] = MinuteMean()
        self._previous: tuple[float, dict[int, Process]] | None = None

    def collect(self, scrape: Scrape, readings: Readings) -> None:
        # The cards come first, so that every process they list is older than the scan.
        try:
            gpu_processes = result_by(scrape.gpu_processes, scrape.handover_deadline)
        except TimeoutError:
            gpu_processes = []  # the gpu collector is failing, and says so
        processes = self._table.scan()
        uptime = self._table.uptime()
        owners = find_owners(processes)
        cores = self._cores_used(uptime, processes, owners)

        groups: dict[Owner, list[Process]] = defaultdict(list)
        for pid, owner in owners.items():
            groups[owner].append(processes[pid])
        self._footprints.begin_scrape(uptime)
        for owner, members in groups.items():
            labels = owner._asdict()
            memory = self._footprints.of(members) if owner.lease else unshared_bytes(members)
            readings.add(names.USAGE_PROCESSES, len(members), **labels)
            readings.add(names.USAGE_MEMORY, memory or None, **labels)  # some kernels give no sizes
            if cores:
                readings.add(names.USAGE_CPU, round(cores.get(owner, 0.0), 3), **labels)
        _add_gpu_use(readings, gpu_processes, owners, processes, uptime)

    def _cores_used(
        self, uptime: float, processes: dict[int, Process], owners: Mapping[int, Owner]
    ) -> dict[Owner, float]:
        """Empty until two scans lie a tick of the kernel's clock apart."""
        previous, self._previous = self._previous, (uptime, processes)
        if previous is None:
            return {}
        before_uptime, before = previous
        return self._mean.add(uptime - before_uptime, cpu_spent(before, before_uptime, processes, owners))


def _add_gpu_use(
    readings: Readings,
    gpu_processes: list[GpuProcess],
    owners: Mapping[int, Owner],
    processes: Mapping[int, Process],
    uptime: float,
) -> None:
    groups: dict[tuple[str, Owner], list[GpuProcess]] = defaultdict(list)
    for process in gpu_processes:
        groups[process.uuid, owners.get(process.pid, UNKNOWN)].append(process)
    for (uuid, owner), members in groups.items():
        labels = {"uuid": uuid, **owner._asdict()}
        sizes = [member.memory_bytes for member in members if member.memory_bytes is not None]
        starts = [processes[member.pid].started for member in members if member.pid in processes]
        readings.add(names.USAGE_GPU_PROCESSES, len(members), **labels)
        if sizes:
            readings.add(names.USAGE_GPU_MEMORY, sum(sizes), **labels)
        if starts:
            readings.add(names.USAGE_GPU_AGE, round(max(0.0, uptime - min(starts)), 2), **labels)
