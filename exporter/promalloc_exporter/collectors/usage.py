"""Collects how much CPU, RAM and GPU memory each user and lease is using."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from promalloc_exporter import names
from promalloc_exporter.background import wait_for_result
from promalloc_exporter.gpu.model import GpuActivity, GpuProcess
from promalloc_exporter.gpu.mps import is_control_daemon, served_gpus
from promalloc_exporter.host.cpu_usage import RollingRate, cpu_seconds_by_owner
from promalloc_exporter.host.memory_usage import LeaseMemoryEstimator, unshared_memory_bytes
from promalloc_exporter.host.owners import UNKNOWN_OWNER, ProcessOwner, find_owners, with_descendants
from promalloc_exporter.host.processes import ProcessInfo, ProcessTable
from promalloc_exporter.host.programs import is_idle_login
from promalloc_exporter.scraper import MetricSet, ScrapeContext


class UsageCollector:
    """Scans the process table, and sums the processes' usage by user and lease."""

    name = "usage"

    def __init__(self) -> None:
        self._process_table = ProcessTable()
        self._lease_memory = LeaseMemoryEstimator(self._process_table.pss_bytes)
        self._cpu_rate: RollingRate[ProcessOwner] = RollingRate()
        self._gpu_job_cpu_rate: RollingRate[ProcessOwner] = RollingRate()
        self._previous: tuple[float, dict[int, ProcessInfo]] | None = None

    def collect(self, context: ScrapeContext, metrics: MetricSet) -> None:
        # Wait for the GPUs first, so that the scan below sees every process that they list.
        try:
            gpu_activity = wait_for_result(context.gpu_activity, context.wait_deadline)
        except TimeoutError:
            gpu_activity = GpuActivity([], set(), {})  # the gpu collector is failing, and reports that itself
        processes = self._process_table.scan()
        uptime = self._process_table.uptime()
        owners = find_owners(processes)
        gpu_jobs = with_descendants({job.pid for job in gpu_activity.jobs}, processes)
        not_cpu_jobs = gpu_jobs | gpu_activity.helper_pids | {os.getpid()}
        cores, gpu_job_cores = self._cores_used(uptime, processes, owners, gpu_jobs)

        groups: dict[ProcessOwner, list[ProcessInfo]] = defaultdict(list)
        for pid, owner in owners.items():
            groups[owner].append(processes[pid])
        self._lease_memory.begin_scrape(uptime)
        for owner, members in groups.items():
            labels = owner._asdict()
            memory = self._lease_memory.estimate(members) if owner.lease else unshared_memory_bytes(members)
            metrics.add(names.USAGE_PROCESSES, len(members), **labels)
            metrics.add(names.USAGE_MEMORY, memory or None, **labels)  # some kernels give no sizes
            if cores:
                metrics.add(names.USAGE_CPU, round(cores.get(owner, 0.0), 3), **labels)
            if owner.lease:
                continue
            if cores and any(member.pid in gpu_jobs for member in members):
                metrics.add(names.USAGE_GPU_JOB_CPU, round(gpu_job_cores.get(owner, 0.0), 3), **labels)
            if newest := _newest_possible_job(member for member in members if member.pid not in not_cpu_jobs):
                metrics.add(names.USAGE_WORK_AGE, round(max(0.0, uptime - newest.started), 2), **labels)
        _add_gpu_usage(metrics, gpu_activity.jobs, owners, processes, uptime)

        # An MPS control daemon is not listed on any GPU, so only a scan of all processes finds it.
        for daemon in filter(is_control_daemon, processes.values()):
            for uuid in served_gpus(self._process_table.environment(daemon.pid), gpu_activity.gpus):
                metrics.add(names.GPU_MPS_ENABLED, 1, uuid=uuid)

    def _cores_used(
        self,
        uptime: float,
        processes: dict[int, ProcessInfo],
        owners: Mapping[int, ProcessOwner],
        gpu_jobs: set[int],
    ) -> tuple[dict[ProcessOwner, float], dict[ProcessOwner, float]]:
        """Returns the cores that each owner uses in total, and the part of that used by GPU jobs.

        Both are empty until there have been two scans at least one kernel clock tick apart.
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
            self._cpu_rate.add(seconds, cpu_seconds_by_owner(before, before_uptime, processes, owners)),
            self._gpu_job_cpu_rate.add(
                seconds, cpu_seconds_by_owner(jobs_before, before_uptime, jobs, owners)
            ),
        )


def _newest_possible_job(processes: Iterable[ProcessInfo]) -> ProcessInfo | None:
    """Returns the newest process that could belong to a lease without the exporter being able to tell.

    That is a process whose environment cannot be read, and which is not just part of an idle login.
    """
    unreadable = (process for process in processes if process.environment_unreadable)
    newest_first = sorted(unreadable, key=lambda process: -process.started)
    return next((process for process in newest_first if not is_idle_login(process.program)), None)


def _add_gpu_usage(
    metrics: MetricSet,
    gpu_processes: list[GpuProcess],
    owners: Mapping[int, ProcessOwner],
    processes: Mapping[int, ProcessInfo],
    uptime: float,
) -> None:
    groups: dict[tuple[str, ProcessOwner], list[GpuProcess]] = defaultdict(list)
    for process in gpu_processes:
        groups[process.uuid, owners.get(process.pid, UNKNOWN_OWNER)].append(process)
    for (uuid, owner), members in groups.items():
        labels = {"uuid": uuid, **owner._asdict()}
        sizes = [member.memory_bytes for member in members if member.memory_bytes is not None]
        starts = [processes[member.pid].started for member in members if member.pid in processes]
        metrics.add(names.USAGE_GPU_PROCESSES, len(members), **labels)
        if sizes:
            metrics.add(names.USAGE_GPU_MEMORY, sum(sizes), **labels)
        if starts:
            metrics.add(names.USAGE_GPU_AGE, round(max(0.0, uptime - min(starts)), 2), **labels)
