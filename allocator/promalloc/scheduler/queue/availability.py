"""Says what can be had now, beside the waiting jobs' holds and all else that is set aside.

The API, the metrics and the status page all take their GPUs' states from here.
"""

from bisect import bisect_left
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import Codes
from promalloc.model.request import Request
from promalloc.model.selectors import Mask
from promalloc.model.units import MILLI
from promalloc.scheduler.capacity import Capacity
from promalloc.scheduler.filters import feasible_for
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.pending import NEW_REQUEST
from promalloc.scheduler.queue.summary import summarize


class Available(NamedTuple):
    """How many whole GPUs of one model a user would be granted now, if they asked for one at a time."""

    gpus: int
    most_on_one_node: int
    limited_by: str | None = None  # a rule or a quota, in words


def shown_gpu_states(admission: Admission, node_states: Codes) -> Codes:
    """Returns the state to display for each GPU.

    An unused GPU is shown as free only if it is not kept, held, reserved or outside its node's hours.
    """
    cluster, timeline, now = admission.cluster, admission.cluster.timeline, admission.now
    states = cluster.gpu_states(node_states)
    is_unused = states == GpuState.FREE
    for state, applies in (  # the last one that applies wins
        (GpuState.KEPT, cluster.is_kept),
        (GpuState.HELD, admission.cluster_beside(admission.holders).gpu_state == GpuState.HELD),
        (GpuState.RESERVED, timeline.reserved_at <= now),
        (GpuState.UNAVAILABLE, (timeline.hours_end_at(now) == -inf)[cluster.table.row_of_slot]),
    ):
        states[is_unused & applies] = state
    return states


def available(admission: Admission, terms: Request, model: str) -> Available:
    """Counts the GPUs of one model that a request could get now, given the rules, holds and quotas.

    `terms` gives the request's user, team and time limit.
    """
    table = admission.cluster.table
    summary = summarize(table, replace(terms, gpus=MILLI, gpu_model=(model,)))
    if isinstance(summary, Refusal):
        return Available(0, 0, summary.detail)
    request, group = summary.resolved, summary.ways[0][0].group
    cluster = admission.cluster_beside(admission.in_the_way(request, NEW_REQUEST))
    nodes, gpus = feasible_for(cluster, group, admission.now, ignore_usage=False)
    gpus = _one_of_each_pool(table, gpus & table.gpus_by_model()[model])
    room = Capacity.free_in(cluster, request).room(group, gpus)[nodes]

    def exceeds_a_quota(count: int) -> bool:
        return bool(admission.excesses(request, summary.least * count, {model: count * MILLI}, NEW_REQUEST))

    fitting = int(room.sum())
    allowed = bisect_left(range(1, fitting + 1), True, key=exceeds_a_quota)
    limited_by = f"Your quota allows {allowed} of {fitting}." if allowed < fitting else None
    return Available(allowed, min(allowed, int(room.max(initial=0))), limited_by)


def _one_of_each_pool(table: NodeTable, gpus: Mask) -> Mask:
    """Leaves one of the MIG slices that share their memory, since a lease of it takes them all."""
    for slot, pool in table.pools.items():
        if gpus[slot]:
            gpus[pool], gpus[slot] = False, True
    return gpus
