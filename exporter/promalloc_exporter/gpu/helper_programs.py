"""Tells the jobs on a GPU from its helpers.

A helper is a program, such as a desktop compositor, that keeps a GPU open but does not make it busy.
"""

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
    """The processes on one GPU or MIG slice, divided into jobs and helpers."""

    jobs: list[GpuProcess] | None
    """Compute processes other than helpers, and graphics processes of a lease. None if unknown."""
    helpers: list[GpuProcess]
    has_mps_server: bool
    all_counted: bool
    """Whether every process list was read, and each process in them is in `jobs` or `helpers`."""


def classify_processes(
    lists: ProcessLists,
    memory: MemoryInfo | None,
    utilization: float | None,
    processes: Mapping[int, ProcessInfo],
    helper_programs: ProgramList,
) -> ClassifiedProcesses:
    """Divides a GPU's processes into jobs and helpers. One missing from `processes` is never a helper."""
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
    """Returns the candidates, dropping the largest until the rest fit within MAX_HELPER_SHARE."""
    helpers = sorted(candidates, key=lambda each: (each.memory_bytes or 0, each.pid))
    while memory and sum(each.memory_bytes or 0 for each in helpers) > MAX_HELPER_SHARE * memory.total:
        helpers.pop()
    return helpers
