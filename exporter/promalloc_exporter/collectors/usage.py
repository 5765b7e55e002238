"""Use per user and lease, of the host and of each GPU."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from promalloc_exporter import names
from promalloc_exporter.background import result_by
from promalloc_exporter.gpu.model import GpuProcess, GpuUse
from promalloc_exporter.gpu.mps import is_control_daemon, served_gpus
from promalloc_exporter.host.cpu_usage import MinuteMean, cpu_spent
from promalloc_exporter.host.memory_usage import Footprints, unshared_bytes
from promalloc_exporter.host.owners import UNKNOWN, Owner, find_owners, with_descendants
from promalloc_exporter.host.processes import Process, ProcessTable
from promalloc_exporter.host.programs import is_idle_login
from promalloc_exporter.scraper import Readings, Scrape


class UsageCollector:
    name = "usage"

    def __init__(self) -> None:
        self._table = ProcessTable()
        self._footprints = Footprints(self._table.proportional_bytes)
        self._mean: MinuteMean[Owner] = MinuteMean()
        self._gpu_job_mean: MinuteMean[Owner] = MinuteMean()
        self._previous: tuple[float, dict[int, Process]] | None = None

    def collect(self, scrape: Scrape, readings: Readings) -> None:
        # The GPUs come first, so that every process they list is older than the scan.
        try:
            gpu_use = result_by(scrape.gpu_use, scrape.handover_deadline)
        except TimeoutError:
            gpu_use = GpuUse([], set(), {})  # the gpu collector is failing, and says so
        processes = self._table.scan()
        uptime = self._table.uptime()
        owners = find_owners(processes)
        gpu_jobs = with_descendants({job.pid for job in gpu_use.jobs}, processes)
        not_work = gpu_jobs | gpu_use.helper_pids | {os.getpid()}
        cores, gpu_job_cores = self._cores_used(uptime, processes, owners, gpu_jobs)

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
            if owner.lease:
                continue
            if cores and any(member.pid in gpu_jobs for member in members):
                readings.add(names.USAGE_GPU_JOB_CPU, round(gpu_job_cores.get(owner, 0.0), 3), **labels)
            if work := _newest_work(member for member in members if member.pid not in not_work):
                readings.add(names.USAGE_WORK_AGE, round(max(0.0, uptime - work.started), 2), **labels)
        _add_gpu_use(readings, gpu_use.jobs, owners, processes, uptime)

        # A control daemon is on no GPU, so only this collector's scan can find it.
        for daemon in filter(is_control_daemon, processes.values()):
            for uuid in served_gpus(self._table.environment(daemon.pid), gpu_use.gpus):
                readings.add(names.GPU_MPS_ENABLED, 1, uuid=uuid)

    def _cores_used(
        self, uptime: float, processes: dict[int, Process], owners: Mapping[int, Owner], gpu_jobs: set[int]
    ) -> tuple[dict[Owner, float], dict[Owner, float]]:
        """Returns the cores that each owner uses in all, and in GPU jobs.

        Both are empty until two scans lie a tick of the kernel's clock apart.
        """
        previous, self._previous = self._previous, (uptime, processes)
        if previous is None:
            return {}, {}
        before_uptime, before = previous
        seconds = uptime - before_uptime
        jobs_before, jobs = (
            {pid: scan[pid] for pid in gpu_jobs & scan.keys()} for scan in (before, processes)
        )
        return (
            self._mean.add(seconds, cpu_spent(before, before_uptime, processes, owners)),
            self._gpu_job_mean.add(seconds, cpu_spent(jobs_before, before_uptime, jobs, owners)),
        )


def _newest_work(processes: Iterable[Process]) -> Process | None:
    """Returns the newest process that may have been started with a lease's environment, to do work."""
    hidden = (process for process in processes if process.hides_environment)
    newest_first = sorted(hidden, key=lambda process: -process.started)
    return next((process for process in newest_first if not is_idle_login(process.program)), None)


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
