"""Finds the running leases that something has gone wrong with."""

from collections.abc import Container, Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from promalloc.cluster.state import ClusterState
from promalloc.model.lease import Lease, LeaseState
from promalloc.model.node import NodeState
from promalloc.scheduler.checkpoint import checkpoint


class LeaseProblem(StrEnum):
    NODE_REBOOTED = "node_rebooted"
    NODE_SILENT = "node_silent"
    GPU_LOST = "gpu_lost"
    ORPHANED = "orphaned"
    OVERSTAY = "overstay"


class LeaseCondition(NamedTuple):
    lease: Lease
    problem: LeaseProblem
    node: str | None = None  # None if it is about the whole lease


def lease_conditions(
    leases: Iterable[Lease], cluster: ClusterState, now: float, broken_gpus: Container[str]
) -> Iterator[LeaseCondition]:
    """Yields each lease's problems, with at most one for each of its nodes. `broken_gpus` has UUIDs."""
    table, is_heard = cluster.table, (cluster.states(now) > NodeState.STALE).tolist()
    slot_of = table.slot_by_uuid()
    for lease in (each for each in leases if each.live):
        checkpoint()
        by_node = {}
        for member in lease.members:
            row = table.row_of.get(member.node)
            if member.lost:
                by_node[member.node] = LeaseProblem.NODE_REBOOTED
            # A renamed machine answers under its new name.
            elif (row is None or not is_heard[row]) and not any(
                is_heard[at] for at in table.rows_holding(member)
            ):
                by_node[member.node] = LeaseProblem.NODE_SILENT
            elif any(
                gpu.uuid not in slot_of or (gpu.parent or gpu.uuid) in broken_gpus for gpu in member.gpus
            ):
                by_node[member.node] = LeaseProblem.GPU_LOST
        yield from (LeaseCondition(lease, problem, node) for node, problem in by_node.items())
        if lease.notice and now > lease.gone_by:
            yield LeaseCondition(lease, LeaseProblem.OVERSTAY)
        elif lease.state is LeaseState.ORPHANED and now < lease.runs_until:  # later it is waste, as overtime
            yield LeaseCondition(lease, LeaseProblem.ORPHANED)
