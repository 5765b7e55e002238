"""Finds GPU time that is being lost, and whose doing that is."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from math import inf
from typing import NamedTuple

import numpy as np

from promalloc.cluster.attribution import gpu_uses, may_be_holder
from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.state import ClusterState
from promalloc.cluster.usage.fleet_time import foreign_users
from promalloc.cluster.usage.measured import idle_seconds
from promalloc.cluster.usage.misuse import Intrusion, intrusions, overuse
from promalloc.cluster.usage.running import fresh_sample
from promalloc.cluster.usage.streaks import Streaks
from promalloc.model.lease import GpuGrant, Lease, gpu_share_of, nodes_of
from promalloc.model.node import NodeState
from promalloc.model.snapshot import NodeSample
from promalloc.model.units import MILLI, counted, format_duration

_RESOURCE_WORDS = {"gpus": "GPUs", "cpus": "cores", "memory": "RAM", "vram": "GPU memory"}


class WasteKind(StrEnum):
    PARKED = "parked"  # memory is held, with no load
    IDLE = "idle"  # leased, with no process
    OVERUSE = "overuse"
    INTRUDER = "intruder"
    OVERTIME = "overtime"


class Waste(NamedTuple):
    """One case of waste. `lease` is the lease that it is about, which for an intruder is the one harmed."""

    kind: WasteKind
    user: str  # who causes it; empty if that is not known
    lease: Lease | None
    nodes: tuple[str, ...]
    gpus: float
    since: float
    gpu_seconds: float
    detail: str
    uuids: tuple[str, ...]

    @property
    def team(self) -> str | None:
        return self.lease.request.team if self.lease and self.kind is not WasteKind.INTRUDER else None


class _QuietGpu(NamedTuple):
    node: str
    uuid: str
    share: float
    since: float


class WasteFinder:
    """Finds wasted GPUs, and remembers between calls for how long each has been wasted."""

    def __init__(self) -> None:
        self._streaks = Streaks()

    def look(self, leases: Iterable[Lease], cluster: ClusterState, now: float) -> list[Waste]:
        """Returns the GPUs that these leases and unleased processes waste now, most GPU time first."""
        found = [each for lease in leases for each in self._of_lease(lease, cluster, now)]
        found += self._of_intruders(intrusions(cluster, now), now)
        found += self._parked_by_hand(cluster, now)
        self._streaks.end_look()
        return sorted(found, key=lambda each: -each.gpu_seconds)

    def _of_lease(self, lease: Lease, cluster: ClusterState, now: float) -> Iterator[Waste]:
        gpus = gpu_share_of(lease.members) / MILLI
        quiet = self._quiet_gpus(lease, cluster, now)
        if now > (due := lease.time_limit_at + (lease.request.grace or 0)) + cluster.handover:
            detail = f"it has outlasted its max_runtime of {format_duration(lease.request.max_runtime or 0)}"
            yield _whole_lease(WasteKind.OVERTIME, lease, gpus, due, now, detail)
        elif idle_for := idle_seconds(lease, cluster, now):
            yield _whole_lease(WasteKind.IDLE, lease, gpus, now - idle_for, now, "nothing of it is running")
        else:
            for kind, some in quiet.items():
                yield _of_gpus(kind, lease.request.user, lease, some, now)
        for resource, ratio in overuse(lease, cluster, now).items():
            words, since = _RESOURCE_WORDS[resource], self._streaks.continued((lease.id, resource), now)
            detail = (
                f"it uses {ratio:.3g} times the {words} granted"
                if ratio < inf
                else "it uses GPUs, and has none"
            )
            extra = (gpus * (ratio - 1) if ratio < inf else 1) if resource in ("gpus", "vram") else 0
            yield _whole_lease(WasteKind.OVERUSE, lease, extra, since, now, detail)

    def _quiet_gpus(
        self, lease: Lease, cluster: ClusterState, now: float
    ) -> dict[WasteKind, list[_QuietGpu]]:
        """Returns the lease's GPUs that have been parked or empty for longer than a job takes to start."""
        policy, quiet = cluster.table.policy, defaultdict(list)
        for member in lease.members:
            found = fresh_sample(member, cluster, now) if member.gpus else None
            for grant in member.gpus:
                if found is None:
                    self._streaks.keep((lease.id, grant.uuid))
                    continue
                row, sample = found
                load = cluster.reading(row, grant.uuid).utilization
                if load is not None and load < policy.waste.below and sample.taken_at > lease.granted_at:
                    since = self._streaks.continued((lease.id, grant.uuid), sample.taken_at)
                    if sample.taken_at - since >= policy.telemetry.warm_up:
                        kind = WasteKind.PARKED if _holds_memory(lease, grant, sample) else WasteKind.IDLE
                        quiet[kind].append(_QuietGpu(member.node, grant.uuid, grant.share / MILLI, since))
        return quiet

    def _of_intruders(self, found: Sequence[Intrusion], now: float) -> Iterator[Waste]:
        by_pair: dict[tuple[str, str], dict[str, Intrusion]] = defaultdict(dict)
        for each in found:
            by_pair[each.holder.id, each.use.user][each.gpu.uuid] = each
        for (name, user), by_gpu in by_pair.items():
            holder = next(iter(by_gpu.values())).holder
            shares = {gpu.uuid: gpu.share / MILLI for member in holder.members for gpu in member.gpus}
            gpus = [
                _QuietGpu(
                    each.node, uuid, shares.get(uuid, 0), self._streaks.continued((name, uuid, user), now)
                )
                for uuid, each in by_gpu.items()
            ]
            detail = f"they run processes on {counted(len(gpus), 'GPU')} leased to {holder.request.user}"
            yield _of_gpus(WasteKind.INTRUDER, user, holder, gpus, now)._replace(detail=detail)

    def _parked_by_hand(self, cluster: ClusterState, now: float) -> Iterator[Waste]:
        table, states, by_user = cluster.table, cluster.states(now), defaultdict(list)
        is_unleased = np.isin(cluster.gpu_state, (GpuState.FOREIGN, GpuState.SETTLING, GpuState.DRAINED))
        for slot in np.flatnonzero(is_unleased & cluster.in_foreign_use).tolist():
            row, uuid = table.row_of_slot.item(slot), table.gpus[slot].uuid
            sample, load = cluster.statuses[row].sample, cluster.reading(row, uuid).utilization
            if sample is None or states[row] <= NodeState.STALE:
                self._streaks.keep(uuid)
            elif load is not None and load < table.policy.waste.below:
                since, node = self._streaks.continued(uuid, sample.taken_at), table.specs[row].name
                if sample.taken_at - since >= table.policy.telemetry.warm_up:
                    for user in (users := foreign_users(cluster, slot) or [""]):
                        by_user[user, node].append(_QuietGpu(node, uuid, 1 / len(users), since))
        for (user, _), gpus in by_user.items():
            yield _of_gpus(WasteKind.PARKED, user, None, gpus, now)


def _holds_memory(lease: Lease, grant: GpuGrant, sample: NodeSample) -> bool:
    """Tells whether the lease has a process on the GPU. One that nobody is known to own counts as its own."""
    reading = sample.gpus[grant.uuid]
    if gpu_uses(lease, grant, sample):
        return True
    has_use = bool(
        reading.processes or (reading.processes is None and (reading.used or 0) > reading.helper_memory)
    )
    return grant.share == MILLI and has_use and all(may_be_holder(lease, use.user) for use in reading.uses)


def _whole_lease(kind: WasteKind, lease: Lease, gpus: float, since: float, now: float, detail: str) -> Waste:
    nodes = nodes_of(lease.members)
    uuids = tuple(gpu.uuid for member in lease.members for gpu in member.gpus)
    return Waste(kind, lease.request.user, lease, nodes, gpus, since, gpus * (now - since), detail, uuids)


def _of_gpus(kind: WasteKind, user: str, lease: Lease | None, gpus: Sequence[_QuietGpu], now: float) -> Waste:
    count, holder = counted(len(gpus), "GPU"), "it" if lease else "a job with no lease"
    detail = (
        f"{holder} holds memory on {count} with no load"
        if kind is WasteKind.PARKED
        else f"it leaves {count} empty"
    )
    nodes, lost = (
        tuple(dict.fromkeys(each.node for each in gpus)),
        sum(each.share * (now - each.since) for each in gpus),
    )
    return Waste(
        kind,
        user,
        lease,
        nodes,
        sum(each.share for each in gpus),
        min(each.since for each in gpus),
        lost,
        detail,
        tuple(each.uuid for each in gpus),
    )
