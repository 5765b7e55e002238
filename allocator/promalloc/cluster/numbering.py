"""Keeps the device numbers that a lease shows in step with its GPUs' UUIDs.

The driver numbers GPUs anew when one is added, removed or lost, so the index at the grant can come to
name another lease's GPU.
"""

from msgspec.structs import replace

from promalloc.cluster.free import can_be_opened
from promalloc.cluster.state import ClusterState
from promalloc.model.lease import Lease, Member


def with_current_indices(lease: Lease, cluster: ClusterState) -> Lease:
    """Returns the lease as it is to be shown or launched now."""
    if not lease.live:
        return lease
    return replace(lease, members=tuple(_renumbered(member, cluster) for member in lease.members))


def needs_uuids(cluster: ClusterState, row: int, highest_index: int) -> bool:
    """Tells whether CUDA may number a node's GPUs up to this index differently from the exporter.

    CUDA skips a GPU that it cannot open, and gives that GPU's number to the next.
    """
    unopened = cluster.nodes[row].first_unopened_gpu
    return unopened is not None and unopened <= highest_index


def _indices(cluster: ClusterState, row: int) -> dict[str, int]:
    """Maps UUIDs to indices. A lost GPU that is still listed under an index that another took has none."""
    gpus = cluster.table.specs[row].gpus
    opened = {gpu.uuid: gpu.index for gpu in gpus if can_be_opened(cluster.reading(row, gpu.uuid))}
    taken = set(opened.values())
    return opened | {gpu.uuid: gpu.index for gpu in gpus if gpu.index not in taken}


def _renumbered(member: Member, cluster: ClusterState) -> Member:
    table = cluster.table
    if not member.gpus or not (rows := table.rows_holding(member)):
        return member
    # A renamed machine is listed under both names, and the one that is still scraped is right.
    row = max(rows, key=lambda each: (cluster.statuses[each].fresh_until, each))
    index_of = _indices(cluster, row)
    gpus = tuple(replace(grant, index=index_of.get(grant.uuid)) for grant in member.gpus)
    indices = [grant.index for grant in gpus if grant.index is not None]
    by_uuid = len(indices) < len(gpus) or needs_uuids(cluster, row, max(indices))
    return replace(member, gpus=gpus, by_uuid=by_uuid)
