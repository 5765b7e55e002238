"""Accounts for the GPU time that no lease was granted: as hand-started, unavailable or idle."""

from collections import defaultdict
from math import inf
from typing import NamedTuple

import numpy as np

from promalloc.cluster.attribution import gpu_uses
from promalloc.cluster.gpu_states import GpuState, pairs
from promalloc.cluster.state import ClusterState
from promalloc.cluster.usage.gpu_time import GpuTime, UsageKey, UsageTotals, days
from promalloc.model.node import NodeState
from promalloc.model.selectors import Numbers
from promalloc.model.units import MILLI

_OUT_OF_USE = [
    each.value for each in (GpuState.FAULTY, GpuState.UNKNOWN, GpuState.UNAVAILABLE, GpuState.DRAINED)
]


class ModelUse(NamedTuple):
    """How many GPUs of one model there are, and what those that no lease holds are doing now."""

    installed: int
    unavailable: float
    hand_started: dict[str, float]  # by login, which is empty if it is not known


def read_fleet(cluster: ClusterState, now: float) -> dict[str, ModelUse]:
    """Returns the use of each model. A GPU in MIG mode counts as its slices, as it does in a grant."""
    table, states, unleased = cluster.table, cluster.states(now), _unleased_shares(cluster)
    by_hand = cluster.in_foreign_use & (states > NodeState.STALE)[table.row_of_slot] & (unleased > 0)
    is_closed = (states != NodeState.READY) | (cluster.timeline.hours_end_at(now) == -inf)
    is_out = (is_closed[table.row_of_slot] | np.isin(cluster.gpu_state, _OUT_OF_USE)) & ~by_hand
    fleet = {
        model: ModelUse(int(np.count_nonzero(gpus)), float(unleased[gpus & is_out].sum()), defaultdict(float))
        for model, of_model in table.gpus_by_model().items()
        if (gpus := of_model & ~table.is_split).any()
    }
    for slot in np.flatnonzero(by_hand).tolist():
        for user in (users := foreign_users(cluster, slot) or [""]):
            fleet[table.gpus[slot].model].hand_started[user] += unleased.item(slot) / len(users)
    return fleet


def foreign_users(cluster: ClusterState, slot: int) -> list[str]:
    """Returns the logins whose processes on a GPU belong to none of its leases."""
    row, uuid = cluster.table.row_of_slot.item(slot), cluster.table.gpus[slot].uuid
    if (sample := cluster.statuses[row].sample) is None:
        return []
    holders = pairs(cluster.free_gpu(row, uuid).allocations)
    credited = {use for lease, grant in holders for use in gpu_uses(lease, grant, sample)}
    return sorted({use.user for use in cluster.reading(row, uuid).uses if use not in credited} - {""})


def add_ungranted_time(
    totals: UsageTotals, fleet: dict[str, ModelUse], start: float, end: float, seen_since: float
) -> None:
    """Adds the rest of the fleet's time to `totals`, which has what was granted from `start` to `end`.

    The present use is assumed to have held from `seen_since` on. Before that no allocator was running, so
    whatever was not granted was unavailable.
    """
    granted: dict[tuple[int, str], float] = defaultdict(float)
    for key, time in totals.items():
        granted[key.day, key.gpu_model] += time.granted
    for day, first, last in days(start, end):
        seen = max(0, last - max(first, seen_since))
        for model, use in fleet.items():
            left = max(0, use.installed * (last - first) - granted[day, model])
            unseen = left * (1 - seen / (last - first))
            left -= unseen
            for user, gpus in use.hand_started.items():
                if seconds := min(left, gpus * seen):
                    totals.setdefault(UsageKey(day, user, "", model), GpuTime()).hand_started += seconds
                    left -= seconds
            unavailable = min(left, use.unavailable * seen)
            rest = totals.setdefault(UsageKey(day, "", "", model), GpuTime())
            rest.add(GpuTime(idle=left - unavailable, unavailable=unavailable + unseen))


def _unleased_shares(cluster: ClusterState) -> Numbers:
    """Returns the fraction of each GPU that no live lease holds."""
    table, shares = cluster.table, np.where(cluster.gpu_state == GpuState.LEASED.value, 0.0, 1.0)
    for slot in np.flatnonzero(np.isin(cluster.gpu_state, (GpuState.SHARED, GpuState.FAULTY))).tolist():
        holders = pairs(cluster.free_gpu(table.row_of_slot.item(slot), table.gpus[slot].uuid).allocations)
        shares[slot] = max(0, 1 - sum(grant.share for lease, grant in holders if lease.live) / MILLI)
    return shares
