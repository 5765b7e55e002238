"""Measures what a lease uses, and how long it has been idle."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.cluster.attribution import gpu_uses, host_uses, is_holder, total
from promalloc.cluster.free import can_be_opened
from promalloc.cluster.state import ClusterState
from promalloc.cluster.usage.misuse import Intrusion, gpu_memory_of, intrusions_on_node, is_caused_by, overuse
from promalloc.cluster.usage.running import (
    IDLE_CPUS,
    QUIET_NODE_CPUS,
    any_of,
    fresh_sample,
    has_untagged_work,
    uses_its_gpus,
)
from promalloc.model.lease import GpuGrant, Lease, Member
from promalloc.model.snapshot import NodeSample, Use
from promalloc.model.units import MILLI

MAX_GAP = 900.0  # the job may have worked during a longer gap in the readings
_NOTE_EVERY = MAX_GAP / 3  # how often it is stored that a lease is still idle


class Usage(NamedTuple):
    """A lease's use, summed over the members with a fresh sample. None means that it cannot be measured."""

    cpus: int | None
    memory: int | None
    vram: int | None
    utilization: float | None  # the mean of its whole GPUs: a shared GPU's is not one lease's
    intruders: Sequence[Intrusion] = ()  # on its GPUs
    trespasses: Sequence[Intrusion] = ()  # on other leases' GPUs, by it or its user
    overuse: Mapping[str, float] = {}


class Activity(NamedTuple):
    """Whether a lease was busy at the time of its oldest sample. None means unknown."""

    busy: bool | None
    as_of: float


def usage(lease: Lease, cluster: ClusterState, now: float) -> Usage:
    """Measures what the lease's own processes use, and leaves out those of intruders."""
    # Members can share nodes and GPUs, so these are keyed to count each only once.
    samples: dict[int, NodeSample] = {}
    grants: dict[str, tuple[int, GpuGrant]] = {}
    for member in lease.members:
        found = fresh_sample(member, cluster, now)
        if found and (found[1].taken_at > lease.granted_at or lease.request.adopted):
            samples[found[0]] = found[1]
            grants |= {grant.uuid: (found[0], grant) for grant in member.gpus}
    on_hosts = [use for sample in samples.values() for use in host_uses(lease, sample)]
    intrusions = [
        each for row, sample in samples.items() for each in intrusions_on_node(cluster, row, sample)
    ]
    intruders = [each for each in intrusions if each.holder.id == lease.id]
    trespasses = [each for each in intrusions if each.holder.id != lease.id and is_caused_by(each, lease)]
    vram, loads = [], []
    on_gpu: dict[str, list[Use]] = defaultdict(list)
    for each in intruders:
        on_gpu[each.gpu.uuid].append(each.use)
    for row, grant in grants.values():
        memory, load = _use_of_gpu(lease, grant, on_gpu[grant.uuid], cluster, row, samples[row])
        vram.append(memory)
        loads += [] if load is None else [load]
    return Usage(
        total([use.cpus for use in on_hosts]),
        total([use.memory for use in on_hosts]),
        total(vram + _gpu_memory_elsewhere(lease, grants, samples, trespasses, cluster)),
        fmean(loads) if loads else None,
        intruders,
        trespasses,
        overuse(lease, cluster, now) if samples else {},
    )


def _use_of_gpu(
    lease: Lease,
    grant: GpuGrant,
    intruders: Sequence[Use],
    cluster: ClusterState,
    row: int,
    sample: NodeSample,
) -> tuple[int | None, float | None]:
    """Returns the lease's memory and load on one of its GPUs."""
    reading = cluster.reading(row, grant.uuid)
    own, memory = gpu_uses(lease, grant, sample), gpu_memory_of(lease, grant.uuid, cluster, row, sample)
    only_intruders = bool(intruders) and len(intruders) == len(reading.uses)
    if grant.share < MILLI:
        is_absent = only_intruders or host_uses(lease, sample) or reading.processes == 0
        return 0 if is_absent and not own else memory, None
    if only_intruders:
        return 0, 0
    if intruders:
        return memory, None  # the driver gives one load for all processes
    if memory or reading.used is None:
        return memory, reading.utilization
    return max(0, reading.used - reading.helper_memory), reading.utilization


def _gpu_memory_elsewhere(
    lease: Lease,
    own_gpus: Container[str],
    samples: Mapping[int, NodeSample],
    trespasses: Sequence[Intrusion],
    cluster: ClusterState,
) -> list[int | None]:
    """Returns the memory of the lease's processes on GPUs that it was not granted."""
    found = {
        (uuid, use)
        for sample in samples.values()
        for uuid, reading in sample.gpus.items()
        for use in reading.uses
        if use.lease == lease.id and uuid not in own_gpus
    }
    for each in trespasses:
        # An untagged process is this lease's only if its user has no other lease on that node.
        allocations = cluster.nodes[cluster.table.row_of[each.node]].allocations
        theirs = {
            held.lease.id for held in allocations if held.lease.live and is_holder(held.lease, each.use.user)
        }
        if theirs == {lease.id}:
            found.add((each.gpu.uuid, each.use))
    return [use.memory for _, use in found]


def activity(lease: Lease, cluster: ClusterState, now: float) -> Activity:
    """Tells whether a lease is busy. It is idle only if its GPUs are empty and it uses almost no CPU."""
    answers, as_of, has_gpus = [], now, any(member.gpus for member in lease.members)
    for member in lease.members:
        found = fresh_sample(member, cluster, now)
        answers.append(_is_busy(lease, member, cluster, *found, has_gpus) if found else None)
        as_of = min(as_of, found[1].taken_at) if found else as_of
    return Activity(any_of(answers), as_of)


def with_activity(lease: Lease, seen: Activity) -> Lease:
    """Records in the lease when it became idle. Returns the same object if there is nothing new to store."""
    if seen.busy is None:
        return lease
    if seen.busy:
        return lease if lease.idle_since is None else replace(lease, idle_since=None, idle_seen_at=None)
    if lease.idle_seen_at is None or seen.as_of > lease.idle_seen_at + MAX_GAP:
        return replace(lease, idle_since=seen.as_of, idle_seen_at=seen.as_of)
    return replace(lease, idle_seen_at=seen.as_of) if seen.as_of > lease.idle_seen_at + _NOTE_EVERY else lease


def idle_time(lease: Lease, seen: Activity) -> float | None:
    """Returns the seconds since the lease was last busy, however few, or None if that is unknown."""
    if seen.busy is None:
        return None
    since = with_activity(lease, seen).idle_since
    return 0 if since is None else max(0, seen.as_of - since)


def idle_seconds(lease: Lease, cluster: ClusterState, now: float) -> float | None:
    """Returns how long a lease has been idle, or None if it does not count as idle.

    This is the one definition of an idle lease for the status page, metrics and alerts. Every job is idle
    while it starts, so a lease counts only once it has been idle for the rules' `warm_up`.
    """
    if not may_be_idle(lease, cluster, now):
        return None
    return idle_time(lease, activity(lease, cluster, now)) or None


def may_be_idle(lease: Lease, cluster: ClusterState, now: float) -> bool:
    """Makes the cheap half of the test in `idle_seconds`, which reads no telemetry."""
    warm_up = cluster.table.policy.telemetry.warm_up
    return lease.live and lease.idle_since is not None and now - lease.idle_since >= warm_up


def _is_busy(
    lease: Lease, member: Member, cluster: ClusterState, row: int, sample: NodeSample, lease_has_gpus: bool
) -> bool | None:
    """Tells whether one member is busy, or returns None if that is unknown."""
    cpus = total([use.cpus for use in host_uses(lease, sample)])
    on_gpus = uses_its_gpus(lease, member, cluster, row, sample, if_other_login=None)
    if (cpus or 0) >= IDLE_CPUS:
        return True
    if sample.withdrawn is not None and not all(
        can_be_opened(sample.gpus.get(gpu.uuid)) for gpu in member.gpus
    ):
        return None  # a job may have begun on a GPU that is no longer read
    busy = any_of([on_gpus, has_untagged_work(lease, sample)])
    if busy is not False or cpus is not None or lease_has_gpus:
        return busy
    # With no GPU and no tagged process, any untagged work on the node may be this lease's.
    untagged = sample.cpus_used - sum(use.cpus or 0 for use in sample.uses)
    return False if untagged < QUIET_NODE_CPUS else None
