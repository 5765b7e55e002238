"""Turns assignments into the members of a lease."""

from collections.abc import Sequence, Set
from itertools import islice

from msgspec.structs import replace

from promalloc.cluster.attribution import is_holder
from promalloc.cluster.gpu_states import FreeGpu
from promalloc.cluster.numbering import needs_uuids
from promalloc.cluster.state import ClusterState
from promalloc.model.lease import GpuGrant, Member
from promalloc.model.snapshot import GpuSample
from promalloc.scheduler.capacity import Assignment, granted_amounts
from promalloc_exporter.names import JOB_PORTS


def members_for(cluster: ClusterState, assignments: Sequence[Assignment]) -> tuple[Member, ...]:
    """Returns a member for each assignment, with its id, GPU grants and ports."""
    members: list[Member] = []
    taken: dict[int, set[int]] = {}
    for position, (group, request, row, slots) in enumerate(assignments):
        spec, node, first = cluster.table.specs[row], cluster.nodes[row], cluster.table.slots(row).start
        rank = None if group.is_head else position - assignments[0].group.is_head
        ports: tuple[int, ...] = ()
        if count := max(request.ports, position == 0 or rank == 0):
            ports = free_ports(taken.setdefault(row, set(node.ports_taken)), count)
            taken[row].update(ports)
        grants = []
        for slot in slots:
            gpu, free_gpu = spec.gpus[slot - first], node.gpus[slot - first]
            share, vram = granted_amounts(request, gpu)
            grant = GpuGrant(
                gpu.uuid, gpu.index, gpu.model, share, vram, gpu.parent, free_gpu.memory.surely_foreign
            )
            if free_gpu.in_foreign_use:
                processes, memory = _unleased_use(request.user, cluster.reading(row, gpu.uuid), free_gpu)
                grant = replace(
                    grant, beside_foreign_use=True, earlier_processes=processes, earlier_memory=memory
                )
            grants.append(grant)
        members.append(
            Member(
                id="head" if rank is None else f"worker-{rank}",
                role="head" if rank is None else "worker",
                rank=rank,
                node=spec.name,
                address=spec.address,
                cpus=request.cpus or 0,
                memory=request.memory or 0,
                gpus=tuple(grants),
                ports=ports,
                foreign_cpus_at_grant=node.cpu_account.surely_foreign,
                foreign_memory_at_grant=node.memory_account.surely_foreign,
                group=group.name,
                booted_at=sample.booted_at if (sample := cluster.statuses[row].sample) else None,
                by_uuid=bool(slots) and needs_uuids(cluster, row, spec.gpus[max(slots) - first].index),
            )
        )
    return tuple(members)


def _unleased_use(user: str, reading: GpuSample, free_gpu: FreeGpu) -> tuple[int, int]:
    """Returns how many untagged processes of no lease the user has on the GPU, and their memory."""
    for allocation in free_gpu.allocations:
        if is_holder(allocation.lease, user):  # whatever came after that grant is credited to it
            return allocation.grant.earlier_processes, allocation.grant.earlier_memory
    own = [use for use in reading.uses if not use.lease and use.user.casefold() == user.casefold()]
    return sum(use.processes for use in own), sum(use.memory or 0 for use in own)


def with_meeting_ports(cluster: ClusterState, members: tuple[Member, ...]) -> tuple[Member, ...]:
    """Gives the leader and the first worker a rendezvous port, after another member was released."""
    meeting = 2 if members[0].rank is None else 1
    return (*(_with_a_port(cluster, each) for each in members[:meeting]), *members[meeting:])


def _with_a_port(cluster: ClusterState, member: Member) -> Member:
    if member.ports:
        return member
    taken = {port for row in cluster.table.rows_holding(member) for port in cluster.nodes[row].ports_taken}
    return replace(member, ports=free_ports(taken, 1))


def free_ports(taken: Set[int], count: int) -> tuple[int, ...]:
    """Returns the lowest run of consecutive free ports or, if there is no such run, the lowest free ports."""
    start = JOB_PORTS.start
    for port in (*sorted(taken), JOB_PORTS.stop):
        if port - start >= count:
            return tuple(range(start, start + count))
        start = port + 1
    return tuple(islice((port for port in JOB_PORTS if port not in taken), count))
