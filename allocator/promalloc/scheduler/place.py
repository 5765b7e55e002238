"""The decision. A grant, a dry run and a refusal all come from `place`."""

from promalloc.cluster.state import ClusterState
from promalloc.model.request import Request
from promalloc.scheduler.explain.explanation import explain
from promalloc.scheduler.job import jobs_for
from promalloc.scheduler.members import members_for
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.search.budget import Budget
from promalloc.scheduler.search.candidates import SchedulingContext
from promalloc.scheduler.search.search import search

STALE = Refusal("telemetry_stale", "No node has a fresh reading, so nothing is known to be free.")
STILL_READING = Refusal(
    "telemetry_stale", "The allocator has just started, and must read more of the nodes to decide this."
)
_UNEXPLAINED = Refusal("busy", "It does not fit now.")


def place(
    cluster: ClusterState,
    asked: Request,
    now: float,
    explained: bool = True,
    packing: PackingModel | None = None,
) -> Placement | Refusal:
    """Places every member or none, under the rules that the fleet was built with."""
    jobs = jobs_for(cluster.table.policy, asked, len(cluster.table))
    if isinstance(jobs, Refusal):
        return jobs
    if now > cluster.informed_until and not cluster.read_in_part:
        return STALE
    ground, budget = (
        SchedulingContext(
            cluster, now, packing=packing if packing and packing.table is cluster.table else None
        ),
        Budget(),
    )
    found = search(ground, jobs, budget)
    if found is None and cluster.read_in_part:
        return STILL_READING
    if found is None:
        return explain(ground, asked, jobs, budget.exhausted) if explained else _UNEXPLAINED
    job, seats, candidates = found
    return Placement(job.request, members_for(cluster, seats), job.rules, candidates, budget.exhausted)
