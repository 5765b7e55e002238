"""Finds use that breaks a grant: processes on another's GPU, and leases that use more than they asked for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from promalloc.cluster.attribution import (
    began_after_grant,
    belongs_to_another,
    gpu_memory_by_lease,
    gpu_uses,
    host_uses,
    is_holder,
)
from promalloc.cluster.gpu_states import FreeGpu, GpuAllocation, pairs
from promalloc.cluster.state import ClusterState
from promalloc.cluster.usage.running import fresh_sample
from promalloc.model.hardware import GpuSpec
from promalloc.model.lease import Lease, Member
from promalloc.model.snapshot import NodeSample, Use
from promalloc.model.units import MILLI


class Intrusion(NamedTuple):
    """Processes on a leased GPU that belong to another user or lease than its holder."""

    node: str
    gpu: GpuSpec
    holder: Lease
    use: Use


def intrusions_on_gpu(node: str, gpu: GpuSpec, free_gpu: FreeGpu, sample: NodeSample) -> list[Intrusion]:
    """Returns an entry for each holder of the GPU and each owner of processes that no holder accounts for."""
    reading = sample.gpus.get(gpu.uuid)
    if reading is None or not reading.uses:
        return []
    allocations = [allocation for allocation in free_gpu.allocations if allocation.grant.uuid == gpu.uuid]
    return [
        Intrusion(node, gpu, allocation.lease, use)
        for use in reading.uses
        if not any(_may_own(allocation, use, sample) for allocation in allocations)
        for allocation in allocations
        if allocation.lease.live and allocation.lease.granted_at < sample.taken_at
        # A share may be granted beside a job that was there first, and that job is no intruder.
        if allocation.grant.share == MILLI
        or not allocation.grant.beside_foreign_use
        or began_after_grant(allocation.lease, use.oldest_age, sample)
    ]


def _may_own(allocation: GpuAllocation, use: Use, sample: NodeSample) -> bool:
    """Tells whether the processes may be those of the lease that has this allocation."""
    own = gpu_uses(allocation.lease, allocation.grant, sample)
    if use in own or belongs_to_another(allocation.lease, use):
        return use in own
    # Root's process may be the holder's container, unless the holder's job is already known.
    return not own or not use.user or is_holder(allocation.lease, use.user)


def intrusions_on_node(cluster: ClusterState, row: int, sample: NodeSample) -> Iterator[Intrusion]:
    """Yields the intrusions on each of a node's leased GPUs."""
    spec = cluster.table.specs[row]
    for gpu, free_gpu in zip(spec.gpus, cluster.nodes[row].gpus, strict=True):
        if free_gpu.allocations:
            yield from intrusions_on_gpu(spec.name, gpu, free_gpu, sample)


def intrusions(cluster: ClusterState, now: float) -> list[Intrusion]:
    """Returns the intrusions on all nodes that have a fresh sample."""
    return [
        each
        for row, status in enumerate(cluster.statuses)
        if status.sample and now <= status.fresh_until
        for each in intrusions_on_node(cluster, row, status.sample)
    ]


def is_caused_by(intrusion: Intrusion, lease: Lease) -> bool:
    """Tells whether the processes carry this lease's id, or are untagged ones of its user."""
    use = intrusion.use
    return use.lease == lease.id if use.lease else is_holder(lease, use.user)


def overuse(lease: Lease, cluster: ClusterState, now: float) -> dict[str, float]:
    """Returns each resource of which the lease uses more than it was granted, with the ratio of the two.

    A ratio of 1.5 means half as much again. Where several nodes are over, the highest ratio counts.
    """
    by_node: dict[str, list[Member]] = defaultdict(list)
    for member in lease.members:
        by_node[member.node].append(member)
    worst: dict[str, float] = {}
    for members in by_node.values():
        if seen := fresh_sample(members[0], cluster, now):
            for resource, used, granted in _uses_on_node(lease, members, cluster, *seen):
                if used > granted:
                    worst[resource] = max(worst.get(resource, 0), used / granted if granted else inf)
    return worst


def _uses_on_node(
    lease: Lease, members: Sequence[Member], cluster: ClusterState, row: int, sample: NodeSample
) -> Iterator[tuple[str, int, int]]:
    """Yields each resource with its use and its grant. CPU and RAM that were not asked for have no limit."""
    on_host = host_uses(lease, sample)
    if memory := sum(member.memory for member in members):
        yield "memory", sum(use.memory or 0 for use in on_host), memory
    cpus, cpus_used = sum(member.cpus for member in members), sum(use.cpus or 0 for use in on_host)
    if cpus and cpus_used >= cpus + MILLI:  # less than a core is noise
        yield "cpus", cpus_used, cpus
    grants = [grant for member in members for grant in member.gpus]
    for grant in grants:
        if grant.share < MILLI:
            used = gpu_memory_of(lease, grant.uuid, cluster, row, sample) or 0
            yield "vram", used, sum(each.vram for each in grants if each.uuid == grant.uuid)
    own = {grant.uuid for grant in grants}
    in_use = {uuid for uuid, reading in sample.gpus.items() for use in reading.uses if use.lease == lease.id}
    yield "gpus", len(own) + len(in_use - own - {grant.parent for grant in grants}), len(own)


def gpu_memory_of(lease: Lease, uuid: str, cluster: ClusterState, row: int, sample: NodeSample) -> int | None:
    """Returns the memory that the lease's processes hold on one of its GPUs, or None if none is seen."""
    allocations = [pair for pair in pairs(cluster.free_gpu(row, uuid).allocations) if pair[1].uuid == uuid]
    return gpu_memory_by_lease(allocations, sample).get(lease.id)
