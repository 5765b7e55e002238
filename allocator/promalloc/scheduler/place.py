"""Decides where a request goes. Grants, dry runs and refusals all come from `place`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from promalloc.cluster.free import FreeNode
from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.model.request import Request
from promalloc.scheduler.capacity import by_group
from promalloc.scheduler.explain.explanation import explain
from promalloc.scheduler.filters import feasible_for
from promalloc.scheduler.job import ResolvedJob, jobs_for
from promalloc.scheduler.members import members_for
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.search.budget import Budget
from promalloc.scheduler.search.candidates import SchedulingContext
from promalloc.scheduler.search.search import SearchResult, search

STALE = Refusal("telemetry_stale", "No node has a fresh reading, so nothing is known to be free.")
STILL_READING = Refusal(
    "telemetry_stale", "The allocator has just started, and must read more of the nodes to decide this."
)
_UNEXPLAINED = Refusal("busy", "It does not fit now.")
_QUICK_SIZE = 64  # workers, GPUs or ports in the whole job
_QUICK_NAMES, _QUICK_CHARACTERS = 8, 256  # of labels and GPU models


@dataclass(frozen=True)
class Proposal(Placement):
    """A placement with all that `recheck` needs to test it against a later state."""

    asked: Request = field(kw_only=True, compare=False, repr=False)
    table: NodeTable = field(kw_only=True, compare=False, repr=False)
    nodes: list[FreeNode] = field(kw_only=True, compare=False, repr=False)  # each member's, as it was
    result: SearchResult = field(kw_only=True, compare=False, repr=False)


def is_quick(request: Request) -> bool:
    """Tells whether `place` surely needs only milliseconds for the request, if it need not explain."""
    if request.groups or request.total or request.head or request.colocate or request.spread:
        return False  # the search may backtrack
    names = (
        *request.same,
        *(request.gpu_model or ()),
        *(each for _, some in request.select for each in some),
    )
    return (
        request.near != "head"
        and request.workers * max(1, request.gpu_count, request.ports) <= _QUICK_SIZE
        and len(request.same) <= 2
        and len(names) <= _QUICK_NAMES
        and sum(map(len, names)) <= _QUICK_CHARACTERS
    )


def place(
    cluster: ClusterState,
    asked: Request,
    now: float,
    explained: bool = True,
    packing: PackingModel | None = None,
) -> Placement | Refusal:
    """Returns a placement for every member of the request, or a refusal.

    It uses the rules that the cluster's node table was built with. It changes none of its arguments, so many
    threads may call it on one state. With `explained` off, a refusal for lack of room gives no reasons, which
    is much cheaper.
    """
    jobs = jobs_for(cluster.table.policy, asked, len(cluster.table))
    if isinstance(jobs, Refusal):
        return jobs
    if now > cluster.informed_until and not cluster.read_in_part:
        return STALE
    usable_model = packing if packing and packing.table is cluster.table else None
    context, budget = SchedulingContext(cluster, now, packing=usable_model), Budget()
    result = search(context, jobs, budget)
    if result is None and cluster.read_in_part:
        return STILL_READING
    if result is None:
        return explain(context, asked, jobs, budget.exhausted) if explained else _UNEXPLAINED
    job, assignments, candidates = result
    members = members_for(cluster, assignments)
    return Proposal(
        job.request,
        members,
        job.rules,
        candidates,
        budget.exhausted,
        asked=asked,
        table=cluster.table,
        nodes=[cluster.nodes[each.row] for each in assignments],
        result=result,
    )


def place_on_empty(
    cluster: ClusterState, asked: Request, jobs: Sequence[ResolvedJob], now: float
) -> list[str] | Refusal:
    """Returns the nodes that a request would get if everything that is installed were free."""
    context, budget = SchedulingContext(cluster, now, ignore_usage=True), Budget()
    if result := search(context, jobs, budget):
        return [cluster.table.specs[each.row].name for each in result.assignments]
    return [] if budget.exhausted else explain(context._replace(ignore_usage=False), asked, list(jobs), False)


def recheck(cluster: ClusterState, proposal: Proposal, now: float) -> Proposal | None:
    """Returns the proposal with its members updated from `cluster`, or None if any no longer fits.

    `cluster` must have the proposal's node table. This does no search.
    """
    job, assignments, _ = proposal.result
    for group, rows, slots in by_group(assignments):
        nodes, gpus = feasible_for(cluster, group, now, ignore_usage=False)
        if not (nodes[rows].all() and gpus[slots].all()):
            return None
    if not SchedulingContext(cluster, now).capacity(job).has_room_for(assignments):
        return None
    current = [cluster.nodes[each.row] for each in assignments]
    earlier = [
        member if node is before else None
        for member, node, before in zip(proposal.members, current, proposal.nodes, strict=True)
    ]
    return replace(proposal, members=members_for(cluster, assignments, earlier), nodes=current)
