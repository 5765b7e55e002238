"""Words each thing that needs attention, with its remedy, for GET /trouble and the status page."""

import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from promalloc.cluster.state import ClusterState
from promalloc.model import remedies
from promalloc.model.booking import reservations_in
from promalloc.model.lease import Lease
from promalloc.model.node import NodeState
from promalloc.service.nodes.newcomers import Newcomer
from promalloc.service.views.conditions import Findings, GpuCondition, GpuProblem, HotGpu
from promalloc.service.views.lease_conditions import LeaseCondition, LeaseProblem

_OVERHEATING_ABOVE = 85  # Celsius, as in the alert
_START_AGAIN = "Its user should release the lease, and start the job again."
_LEASE_WORDS = {
    LeaseProblem.NODE_REBOOTED: ("has lost its processes on {node}, which rebooted", _START_AGAIN),
    LeaseProblem.NODE_SILENT: (
        "is on {node}, which does not answer",
        "Mend the node. The lease goes on, and its job may still be running.",
    ),
    LeaseProblem.GPU_LOST: ("has a GPU on {node} that is faulty or missing", _START_AGAIN),
    LeaseProblem.ORPHANED: (
        "was not renewed, and its job may still be running",
        "Its user should renew the lease, or end the job.",
    ),
    LeaseProblem.OVERSTAY: (
        "was told to leave, and has not",
        "Its user should stop the job, and release the lease.",
    ),
}
_HOW_MISSING = {"unlisted": "its node no longer lists it", "blank": "it gives no readings"}


class Trouble(NamedTuple):
    kind: str
    detail: str
    remedy: str
    node: str | None = None
    gpu: str | None = None  # a UUID
    lease: Lease | None = None
    reservation: str | None = None
    newcomer: str | None = None  # an address


def all_trouble(found: Findings, newcomers: Iterable[Newcomer]) -> list[Trouble]:
    """Returns the trouble of nodes, GPUs, leases and reservations, and then the newcomers that wait."""
    return [
        *_of_nodes(found),
        *(_of_gpu(each, found.cluster) for each in found.gpus),
        *(_of_hot_gpu(each) for each in found.slow.hot_gpus if each.celsius > _OVERHEATING_ABOVE),
        *map(_of_lease, found.leases),
        *_of_reservations(found.cluster),
        *(_of_newcomer(each) for each in newcomers if each.state == "pending"),
    ]


def _of_nodes(found: Findings) -> Iterator[Trouble]:
    cluster, states = found.cluster, found.cluster.states(found.now)
    for name, problem in found.nodes:
        state = NodeState(states[row := cluster.table.row_of[name]])
        reason = cluster.reason(row, state, found.now) or ""
        if problem == "no_driver":
            yield Trouble(problem, f"The GPU driver of {name} does not answer.", remedies.CHECK_DRIVER, name)
        else:
            remedy = remedies.for_conflict(reason) or remedies.for_node(str(state), name)
            yield Trouble(problem, f"{name} is {state}: {reason}.", remedy or "", name)


def _of_gpu(gpu: GpuCondition, cluster: ClusterState) -> Trouble:
    name = f"GPU {gpu.number} of {gpu.node}"
    if gpu.problem is GpuProblem.MISSING and gpu.reason in _HOW_MISSING:
        detail = f"{name} is missing: {_HOW_MISSING[gpu.reason]}."
        return Trouble("gpu_missing", detail, remedies.for_missing_gpu(gpu.node), gpu.node, gpu.uuid)
    row = cluster.table.row_of.get(gpu.node)
    faults = () if row is None else cluster.reading(row, gpu.uuid).faults
    detail = f"{name} is faulty: {', '.join(faults) or 'no cause is given'}."
    return Trouble("gpu_faulty", detail, remedies.for_faults(gpu.uuid, faults), gpu.node, gpu.uuid)


def _of_hot_gpu(gpu: HotGpu) -> Trouble:
    detail = f"GPU {gpu.number} of {gpu.node} is at {gpu.celsius:.0f} °C."
    return Trouble("gpu_hot", detail, "Check its fans and airflow.", gpu.node, gpu.uuid)


def _of_lease(condition: LeaseCondition) -> Trouble:
    (lease, problem, node), (words, remedy) = condition, _LEASE_WORDS[condition.problem]
    detail = f"Lease {lease.id} of {lease.request.user} {words.format(node=node)}."
    return Trouble(problem.value, detail, remedy, node, lease=lease)


def _of_reservations(cluster: ClusterState) -> Iterator[Trouble]:
    for each in reservations_in(cluster.timeline.bookings):
        if each.problem:
            detail = f"Reservation {each.id} of {each.request.user} is at risk: {each.problem.rstrip('.')}."
            remedy = "Mend the node, or tell the reservation's user."
            yield Trouble("reservation_at_risk", detail, remedy, reservation=each.id)


def _of_newcomer(newcomer: Newcomer) -> Trouble:
    detail = f"{newcomer.node} at {newcomer.address} is waiting to be accepted."
    remedy = f"If it is yours: promalloc accept {shlex.quote(newcomer.address)}"
    return Trouble("newcomer", detail, remedy, newcomer=newcomer.address)
