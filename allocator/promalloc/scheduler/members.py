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
from promalloc.scheduler.checkpoint import checkpoint
from promalloc_exporter.names import JOB_PORTS


def members_for(
    cluster: ClusterState, assignments: Sequence[Assignment], earlier: Sequence[Member | None] = ()
) -> tuple[Member, ...]:
    """Returns a member for each assignment, with its id, GPU grants and ports.

    `earlier` only saves work. It has the members that were built before, where their nodes have not changed.
    """
    members: list[Member] = []
    port_maps: dict[int, bytearray] = {}
    for position, (group, request, row, slots) in enumerate(assignments):
        if earlier and (member := earlier[position]):
            members.append(member)
            continue
        checkpoint()
        spec, node, first = cluster.table.specs[row], cluster.nodes[row], cluster.table.slots(row).start
        rank = None if group.is_head else position - assignments[0].group.is_head
        ports: tuple[int, ...] = ()
        if count := max(request.ports, position == 0 or rank == 0):
            if row not in port_maps:
                port_maps[row] = _port_map(node.ports_taken)
            ports = _take_ports(port_maps[row], count)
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
    return replace(member, ports=_take_ports(_port_map(taken), 1))


def _port_map(taken: Set[int]) -> bytearray:
    """Returns a byte for each job port, which is 0 if the port is free."""
    port_map = bytearray(len(JOB_PORTS))
    for port in filter(JOB_PORTS.__contains__, taken):
        port_map[port - JOB_PORTS.start] = 1
    return port_map


def _take_ports(port_map: bytearray, count: int) -> tuple[int, ...]:
    """Takes the lowest run of consecutive free ports or, if there is no such run, the lowest free ports."""
    start = max(0, port_map.find(bytes(count)))
    offsets = list(islice((at for at in range(start, len(port_map)) if not port_map[at]), count))
    for at in offsets:
        port_map[at] = 1
    return tuple(JOB_PORTS[at] for at in offsets)
