"""Tells the jobs on a GPU from its helpers: resident programs, such as a compositor, that do no work."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from promalloc_exporter.gpu.model import GpuProcess, MemoryInfo, ProcessLists
from promalloc_exporter.host.owners import self_and_ancestors
from promalloc_exporter.host.processes import ProcessInfo
from promalloc_exporter.host.programs import ProgramList
from promalloc_exporter.names import MAX_HELPER_SHARE, MPS_SERVER

MAX_HELPER_UTILIZATION = 0.5  # above this, helpers that are alone on a GPU count as jobs
MAX_WINDOW_BYTES = 512 << 20  # a graphics process that holds more is doing more than showing a window

_MPS_SERVER = ProgramList([MPS_SERVER])


class ClassifiedProcesses(NamedTuple):
    """What is on one GPU or MIG slice."""

    jobs: list[GpuProcess] | None
    """Compute processes that are no helpers, and graphics processes of a lease. None if unknown."""
    helpers: list[GpuProcess]
    has_mps_server: bool
    all_counted: bool
    """Every list of processes was read, and each process in them is in `jobs` or `helpers`."""


def classify_processes(
    lists: ProcessLists,
    memory: MemoryInfo | None,
    utilization: float | None,
    processes: Mapping[int, ProcessInfo],
    helper_programs: ProgramList,
) -> ClassifiedProcesses:
    """Sorts a GPU's processes. One that is missing from `processes` is never taken for a helper."""
    compute = {each.pid: each for each in lists.compute or ()}
    listed = {each.pid: each for each in lists.graphics or ()} | compute  # a process may be in both lists
    visible = [processes[pid] for pid in listed if pid in processes]
    leased = {
        each.pid
        for each in visible
        if any(relative.lease_tag for relative in self_and_ancestors(each, processes))
    }
    mps_servers = {each.pid for each in visible if each.program in _MPS_SERVER}

    candidates = {each.pid for each in visible if each.program in helper_programs} - leased
    if lists.mps_clients is None:  # then the server is the only sign of its clients
        candidates -= mps_servers
    if candidates - mps_servers:  # a desktop, on which every program with a window holds a little memory
        windows = {each.pid for each in visible} - compute.keys() - leased
        candidates |= {pid for pid in windows if (listed[pid].memory_bytes or 0) <= MAX_WINDOW_BYTES}
    if candidates == listed.keys() and (utilization or 0) > MAX_HELPER_UTILIZATION:
        candidates = set()  # nothing else is there to cause the load
    helpers = _within_memory_share((listed[pid] for pid in candidates), memory)

    jobs = [each for pid, each in listed.items() if (pid in compute or pid in leased) and each not in helpers]
    return ClassifiedProcesses(
        jobs=None if lists.compute is None and not jobs else jobs,
        helpers=helpers,
        has_mps_server=bool(mps_servers or lists.mps_clients),
        all_counted=None not in lists and len(jobs) + len(helpers) == len(listed),
    )


def _within_memory_share(candidates: Iterable[GpuProcess], memory: MemoryInfo | None) -> list[GpuProcess]:
    """Leaves out the largest processes until the rest hold no more than helpers may."""
    helpers = sorted(candidates, key=lambda each: (each.memory_bytes or 0, each.pid))
    while memory and sum(each.memory_bytes or 0 for each in helpers) > MAX_HELPER_SHARE * memory.total:
        helpers.pop()
    return helpers
