"""The CPU time that each owner spent between two scans of the process table."""

from collections import defaultdict
from collections.abc import Mapping

from promalloc_exporter.host.owners import Owner, lineage
from promalloc_exporter.host.processes import Process


def cpu_spent(
    before: Mapping[int, Process],
    before_uptime: float,
    now: Mapping[int, Process],
    owners: Mapping[int, Owner],
) -> dict[Owner, float]:
    survivors = {pid for pid, old in before.items() if pid in now and now[pid].started == old.started}
    counted = _counted_for_the_dead(before, survivors)
    spent: dict[Owner, float] = defaultdict(float)
    for pid, process in now.items():
        own, reaped = process.cpu_seconds, process.reaped_cpu_seconds
        if pid in survivors:
            own -= before[pid].cpu_seconds
            reaped -= before[pid].reaped_cpu_seconds + counted[pid]
        elif process.started < before_uptime - 1:
            continue  # an earlier scan missed it, so its time may be of any age
        # Reaped time covers children too short-lived for any scan. It is left out for untagged
        # processes, as init reaps orphans whose time was counted elsewhere.
        spent[owners[pid]] += max(0.0, own) + (max(0.0, reaped) if owners[pid].lease else 0.0)
    return spent


def _counted_for_the_dead(before: Mapping[int, Process], survivors: set[int]) -> dict[int, float]:
    """By surviving ancestor: time that earlier scans saw, and that reappears as its reaped time."""
    counted: dict[int, float] = defaultdict(float)
    for pid in before.keys() - survivors:
        dead = before[pid]
        heir = next((relative for relative in lineage(dead, before) if relative.pid in survivors), None)
        if heir:
            counted[heir.pid] += dead.cpu_seconds + dead.reaped_cpu_seconds
    return counted
