"""Adds up the GPU time that leases were granted in a window, and how much of it they were seen to use."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from math import inf
from typing import NamedTuple

from msgspec import Struct

from promalloc.cluster.attribution import belongs_to_another, gpu_uses
from promalloc.cluster.state import ClusterState
from promalloc.cluster.usage.running import fresh_sample
from promalloc.model.lease import GpuGrant, Lease, Member
from promalloc.model.periods import DAY
from promalloc.model.snapshot import NodeSample
from promalloc.model.units import MILLI


class UsageKey(NamedTuple):
    day: int  # UTC days from 1970
    user: str  # for time that was not granted, the login that took it, or empty
    team: str  # empty for none
    gpu_model: str = ""


class GpuTime(Struct, gc=False):
    """GPU-seconds. Each second of each GPU is either granted, hand-started, idle or unavailable."""

    granted: float = 0
    measured: float = 0  # the part of `granted` that had a reading
    used: float = 0
    hand_started: float = 0
    idle: float = 0
    unavailable: float = 0

    def add(self, other: "GpuTime") -> None:
        self.granted += other.granted
        self.measured += other.measured
        self.used += other.used
        self.hand_started += other.hand_started
        self.idle += other.idle
        self.unavailable += other.unavailable


UsageTotals = dict[UsageKey, GpuTime]


class UtilizationReadings(NamedTuple):
    """The utilization that GPUs show now, which is assumed to have held from `since` on."""

    since: float
    busy: Mapping[tuple[str, str], float]  # by lease and GPU: work done, over the share that is held


class _GpuHolder(NamedTuple):
    lease: Lease
    grant: GpuGrant
    sample: NodeSample


def sum_gpu_time(
    leases: Iterable[Lease], start: float, end: float, readings: UtilizationReadings
) -> UsageTotals:
    """Returns the leases' GPU time between `start` and `end`, by day, user, team and model."""
    totals: UsageTotals = defaultdict(GpuTime)
    for lease in leases:
        for member, held_until in _gpu_members(lease):
            for day, first, last in days(max(start, lease.granted_at), min(end, held_until)):
                seen = max(0, last - max(first, readings.since))
                for grant in member.gpus:
                    time = totals[UsageKey(day, lease.request.user, lease.request.team or "", grant.model)]
                    gpus = grant.share / MILLI
                    time.granted += gpus * (last - first)
                    if (busy := readings.busy.get((lease.id, grant.uuid))) is not None:
                        time.measured += gpus * seen
                        time.used += gpus * seen * busy
    return totals


def read_utilization(
    live: Iterable[Lease], cluster: ClusterState, now: float, since: float
) -> UtilizationReadings:
    """Splits each GPU's utilization, by share, among the leases that may have caused it."""
    busy: dict[tuple[str, str], float] = {}
    loads: dict[str, float] = {}
    holders: dict[str, list[_GpuHolder]] = defaultdict(list)
    for lease in live:
        for member in lease.members:
            found = fresh_sample(member, cluster, now) if member.gpus else None
            if not found or (found[1].taken_at <= lease.granted_at and not lease.request.adopted):
                continue
            for grant in member.gpus:
                reading = cluster.reading(found[0], grant.uuid)
                if reading.utilization is None:
                    continue
                if grant.share == MILLI and all(use.lease == lease.id for use in reading.uses):
                    busy[lease.id, grant.uuid] = reading.utilization
                else:
                    loads[grant.uuid] = reading.utilization
                    holders[grant.uuid].append(_GpuHolder(lease, grant, found[1]))
    for uuid, load in loads.items():
        if (working := _working(holders[uuid])) is None:
            continue
        shares = sum(each.grant.share for each in holders[uuid] if each.lease.id in working) / MILLI
        for lease_id in {each.lease.id for each in holders[uuid]}:
            busy[lease_id, uuid] = load / shares if lease_id in working else 0
    return UtilizationReadings(since, busy)


def _working(holders: list[_GpuHolder]) -> set[str] | None:
    """Returns the leases that may have caused a GPU's load, or None if an intruder shares it with them.

    The driver gives one utilization for the whole GPU, so an intruder's part cannot be taken out of it.
    """
    on_gpu = set(holders[0].sample.gpus[holders[0].grant.uuid].uses)
    uses = {each.lease.id: gpu_uses(*each) for each in holders}
    credited = {use for found in uses.values() for use in found}
    intruders = {
        use for use in on_gpu - credited if all(belongs_to_another(each.lease, use) for each in holders)
    }
    if intruders:
        return set() if intruders == on_gpu else None
    if credited and credited == on_gpu:
        return {lease_id for lease_id, found in uses.items() if found}
    return set(uses)  # a process that is credited to no lease may be any holder's


def _gpu_members(lease: Lease) -> Iterator[tuple[Member, float]]:
    """Yields each member that had GPUs, with the time until which it had them."""
    ended_at = inf if lease.ended_at is None else lease.ended_at
    yield from ((member, ended_at) for member in lease.members if member.gpus)
    yield from ((each.member, each.ended_at) for each in lease.returned if each.member.gpus)


def days(start: float, end: float) -> Iterator[tuple[int, float, float]]:
    """Splits a span of time at midnights UTC, and yields each day with its part of the span."""
    while start < end:
        day = int(start // DAY)
        yield day, start, min(end, (day + 1) * DAY)
        start = (day + 1) * DAY
