"""Works out what a node would have free once some leases have ended, or beside a hold.

The first is used only for planning, and the second only ever takes away. So neither can cause a grant that
the real state would not allow.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.cluster.accounting import ended_since
from promalloc.cluster.allocations import Allocation
from promalloc.cluster.free import MIN_FREE_MEMORY, FreeNode, free
from promalloc.cluster.gpu_states import FreeGpu, GpuState, job_memory
from promalloc.cluster.kept_gpus import kept_positions
from promalloc.cluster.memo import Memo
from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.cluster.timeline import members_by_row
from promalloc.model.hardware import GpuSpec
from promalloc.model.lease import Hold, Lease, Member
from promalloc.model.snapshot import GpuSample, NodeSample
from promalloc.model.units import MILLI
from promalloc.scheduler.checkpoint import checkpoint

_MAX_HOLDS_KEPT, _MIN_RESULTS_KEPT = 64, 64


class _Beside(NamedTuple):
    """What some holds leave of one node. The first two are kept alive, so that their ids stay theirs."""

    node: FreeNode
    other_holds: "Sequence[_HeldRows]"
    left: FreeNode


class _HeldRows(NamedTuple):
    hold: Hold  # kept alive, so that the id of its members stays theirs
    members: Mapping[int, list[Member]]
    blockers: Container[str]
    results: dict[tuple[int, ...], _Beside]  # by the ids of the node and of all holds on it


_held_rows = Memo[_HeldRows]()


def free_after(cluster: ClusterState, row: int, leaving: Container[str]) -> FreeNode:
    """Returns what a node would have free if the leases with these ids had ended and their jobs had gone."""

    def stays(lease: Lease) -> bool:
        # What a later sample still shows of an ended lease is not going to leave by itself.
        return lease.id not in leaving if lease.live else not ended_since(lease, status.sample)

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
    return replace(later, gpus=gpus, kept_gpus=kept_positions(config.kept_gpus, gpus))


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


def held_rows(table: NodeTable, hold: Hold) -> Mapping[int, list[Member]]:
    """Returns a hold's members by row."""
    return _known(table, hold).members


def beside_holds(cluster: ClusterState, holds: Sequence[Hold], rows: Container[int]) -> ClusterState:
    """Returns the cluster less what the holds keep on these rows.

    A hold can cover every node and lasts for many requests, so a node is worked out again only if it changed.
    """
    on_row: dict[int, list[_HeldRows]] = defaultdict(list)
    for known in (_known(cluster.table, hold) for hold in holds):
        for row in filter(rows.__contains__, known.members):
            on_row[row].append(known)
    nodes = {}
    for row, there in on_row.items():
        node, results = cluster.nodes[row], there[0].results
        if (result := results.get(key := (id(node), *map(id, there)))) is None:
            if len(results) > _MIN_RESULTS_KEPT + 2 * len(there[0].members):
                results.clear()
            beside = _free_beside(cluster, row, there)
            result = results[key] = _Beside(node, there[1:], node if beside == node else beside)
        if result.left is not node:
            nodes[row] = result.left
    return cluster.with_free(nodes) if nodes else cluster


def _known(table: NodeTable, hold: Hold) -> _HeldRows:
    by_hold = _held_rows.results_of(table, 2 * _MAX_HOLDS_KEPT)
    # A hold that keeps its members loses only blockers that have ended, which changes no result.
    if (known := by_hold.get(key := (id(hold.members), hold.starts_by))) is None:
        for oldest in list(by_hold)[:-_MAX_HOLDS_KEPT]:  # not all, which would drop the holds in force
            by_hold.pop(oldest, None)
        known = by_hold[key] = _HeldRows(hold, members_by_row(table, hold.members), set(hold.blockers), {})
    return known


def _leaves_for(known: _HeldRows, lease: Lease) -> bool:
    return lease.id in known.blockers or lease.gone_by <= (known.hold.starts_by or 0)


def _free_beside(cluster: ClusterState, row: int, holds: Sequence[_HeldRows]) -> FreeNode:
    """Returns what is free on a node now and will still be spare when the held members start."""
    node, specs = cluster.nodes[row], cluster.table.specs[row].gpus
    members = [member for known in holds for member in known.members[row]]
    leaving = {
        held.lease.id for held in node.allocations if all(_leaves_for(each, held.lease) for each in holds)
    }
    later, free_gpus = free_after(cluster, row, leaving), list(node.gpus)
    pool_of = {gpu.uuid: gpu.memory_pool or gpu.uuid for gpu in specs}
    held = set()
    for at, gpu in enumerate(specs):
        pool = pool_of[gpu.uuid]
        if grants := [each for member in members for each in member.gpus if pool_of.get(each.uuid) == pool]:
            free_gpu, then = free_gpus[at], later.gpus[at]
            held.add(at)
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
        # The held job will need others than its own GPUs to be the kept ones.
        kept_gpus={*node.kept_gpus, *kept_positions(cluster.table.configs[row].kept_gpus, later.gpus, held)}
        or (),
    )


def _spare(now: int, later: int, needed: int) -> int:
    return max(0, min(now, later - needed))
