"""Works out what a node would have free once some leases have ended, or beside a hold.

The first is used only for planning, and the second only ever takes away. So neither can cause a grant that
the real state would not allow.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.cluster.allocations import Allocation
from promalloc.cluster.free import MIN_FREE_MEMORY, FreeNode, free
from promalloc.cluster.gpu_states import FreeGpu, GpuState, job_memory
from promalloc.cluster.memo import Memo
from promalloc.cluster.state import ClusterState
from promalloc.model.hardware import GpuSpec
from promalloc.model.lease import Hold, Lease, Member
from promalloc.model.snapshot import GpuSample, NodeSample
from promalloc.model.units import MILLI
from promalloc.scheduler.checkpoint import checkpoint

_MAX_HOLDS_KEPT = 8


class _HeldRows(NamedTuple):
    hold: Hold  # kept alive, so that the id of its members stays theirs
    members: Mapping[int, list[Member]]
    results: dict[int, tuple[FreeNode, FreeNode]]  # by row: what was free, and what that left beside the hold


_held_rows = Memo[_HeldRows]()


def free_after(cluster: ClusterState, row: int, leaving: Container[str]) -> FreeNode:
    """Returns what a node would have free if the leases with these ids had ended and their jobs had gone."""

    def stays(lease: Lease) -> bool:
        return lease.live and lease.id not in leaving

    checkpoint()
    config, status, node = cluster.table.configs[row], cluster.statuses[row], cluster.nodes[row]
    staying = [held for held in node.allocations if stays(held.lease)]
    if status.sample is None or len(staying) == len(node.allocations):
        return node
    sample = _expected_sample(config.spec.gpus, status.sample, node, staying)
    later = free(config, replace(status, sample=sample), staying, cluster.gpu_drains)
    # The real sample tells more about a GPU that no lease leaves.
    gpus = [
        now if all(stays(held.lease) for held in now.allocations) else then
        for now, then in zip(node.gpus, later.gpus, strict=True)
    ]
    return replace(later, gpus=gpus)


def _expected_sample(
    gpus: Sequence[GpuSpec], sample: NodeSample, node: FreeNode, staying: Sequence[Allocation]
) -> NodeSample:
    """Returns the sample with only the use that is surely no lease's, or is tagged as a staying lease's."""
    ids = {held.lease.id for held in staying}
    uses = tuple(use for use in sample.uses if use.lease in ids)
    return replace(
        sample,
        taken_at=-inf,  # before every grant, so that none of the untagged use is put down to a lease
        cpus_used=node.cpu_account.surely_foreign + sum(use.cpus or 0 for use in uses),
        memory_used=node.memory_account.surely_foreign + sum(use.memory or 0 for use in uses),
        gpus={
            gpu.uuid: _foreign_reading(gpu, sample.gpus[gpu.uuid], free_gpu)
            for gpu, free_gpu in zip(gpus, node.gpus, strict=True)
            if gpu.uuid in sample.gpus
        },
        uses=uses,
        listening=sample.listening.difference(*(held.member.ports for held in node.allocations)),
    )


def _foreign_reading(gpu: GpuSpec, reading: GpuSample, free_gpu: FreeGpu) -> GpuSample:
    """Returns a GPU's reading without the use that may be a lease's. What is unknown stays unknown."""
    by_leases = job_memory(gpu, reading) - free_gpu.memory.surely_foreign
    return replace(
        reading,
        used=None if reading.used is None else reading.used - by_leases,
        processes=None if reading.processes is None else int(free_gpu.in_foreign_use),
        uses=(),
    )


def beside_hold(cluster: ClusterState, hold: Hold, rows: Container[int]) -> ClusterState:
    """Returns the cluster less what the hold keeps on these rows.

    A hold can cover every node and lasts for many requests, so a node is worked out again only if it changed.
    """
    table, nodes = cluster.table, {}
    by_hold, key = _held_rows.results_of(table, 2 * _MAX_HOLDS_KEPT), (id(hold.members), hold.starts_by)
    if (known := by_hold.get(key)) is None:
        for oldest in list(by_hold)[:-_MAX_HOLDS_KEPT]:  # not all, which would drop the hold in force
            by_hold.pop(oldest, None)
        members: dict[int, list[Member]] = defaultdict(list)
        for member in hold.members:
            for row in table.rows_holding(member):
                members[row].append(member)
        known = by_hold[key] = _HeldRows(hold, members, {})
    for row in filter(rows.__contains__, known.members):
        node, result = cluster.nodes[row], known.results.get(row)
        if result is None or result[0] is not node:
            beside = _free_beside(cluster, row, known.members[row], hold.starts_by)
            result = known.results[row] = node, node if beside == node else beside
        if result[1] is not node:
            nodes[row] = result[1]
    return cluster.with_free(nodes) if nodes else cluster


def _free_beside(
    cluster: ClusterState, row: int, members: Sequence[Member], starts_by: float | None
) -> FreeNode:
    """Returns what is free on a node now and will still be spare when the held members start."""
    node, specs = cluster.nodes[row], cluster.table.specs[row].gpus
    whole = {gpu.uuid for member in members for gpu in member.gpus if gpu.share == MILLI}
    leaving = {
        held.lease.id
        for held in node.allocations
        if held.lease.runs_until <= (starts_by or 0) or any(gpu.uuid in whole for gpu in held.member.gpus)
    }
    later, free_gpus = free_after(cluster, row, leaving), list(node.gpus)
    pool_of = {gpu.uuid: gpu.memory_pool or gpu.uuid for gpu in specs}
    for at, gpu in enumerate(specs):
        pool = pool_of[gpu.uuid]
        if grants := [each for member in members for each in member.gpus if pool_of.get(each.uuid) == pool]:
            free_gpu, then = free_gpus[at], later.gpus[at]
            share = MILLI if free_gpu.exclusive else sum(each.share for each in grants)
            free_gpus[at] = replace(
                free_gpu,
                state=GpuState.HELD if free_gpu.state is GpuState.FREE else free_gpu.state,
                share=_spare(free_gpu.share, then.share, share),
                vram=_spare(free_gpu.vram, then.vram, sum(each.vram for each in grants)),
                unleased=_spare(free_gpu.unleased, then.unleased, share),
            )
    return replace(
        node,
        cpus=_spare(node.cpus, later.cpus, sum(member.cpus for member in members)),
        memory=_spare(
            node.memory, later.memory, max(MIN_FREE_MEMORY, sum(member.memory for member in members))
        ),
        gpus=free_gpus,
        ports_taken=node.ports_taken.union(*(member.ports for member in members)),
    )


def _spare(now: int, later: int, needed: int) -> int:
    return max(0, min(now, later - needed))
