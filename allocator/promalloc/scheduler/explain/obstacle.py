"""Finds the constraint that keeps a job from being placed, and describes it with numbers."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from promalloc.cluster.node_table import Counts, NodeTable
from promalloc.model.resources import describe_amount
from promalloc.model.units import counted, quoted
from promalloc.scheduler.job import Portion, ResolvedJob, WorkerGroup
from promalloc.scheduler.search.budget import Budget
from promalloc.scheduler.search.candidates import Candidates, ModelCandidates, SchedulingContext
from promalloc.scheduler.search.options import domains_of
from promalloc.scheduler.search.search import search
from promalloc.scheduler.search.totals import amounts


class Obstacle(NamedTuple):
    group: WorkerGroup  # the one to explain node by node
    reason: str | None  # None if the group has too few nodes, whatever the job's shape
    detail: str


def obstacle(context: SchedulingContext, jobs: list[ResolvedJob]) -> Obstacle:
    """Returns the simplest constraint that is enough by itself to stop the job."""
    job = with_smallest_workers(jobs[-1]) if jobs[-1].portions else jobs[0]
    capacity = context.capacity(job)
    candidates = [Candidates(context, capacity, job, group) for group in job.groups]
    for each in candidates:
        if (
            found := _too_little(each, context)
            if job.portions and not each.group.is_head
            else _too_few(each, context)
        ):
            return found
    group, limits = job.workers[0], _limits(job)
    if job.head and search(context, [_headless(each) for each in jobs], Budget()):
        nodes = counted(int(candidates[-1].nodes.sum()), "node")
        return Obstacle(job.head, "head", f"{nodes} could take the head, but not beside the workers{limits}")
    if job.portions and job.portions[0].resource == "gpus" and not job.request.uneven:
        mixed = candidates[0].any_model()
        free = np.sort(amounts(capacity, mixed, job.portions[0]) * mixed.initial_room)[::-1]
        listed = ", ".join(map(str, free[free > 0][:8].tolist())) + (", ..." if free[8:].any() else "")
        detail = f"no even split of {job.portions[0].total} GPUs meets the total{limits}; nodes have {listed}"
        return Obstacle(group, "even_split", detail)
    if job.portions:
        return Obstacle(
            group, "total", f"there is enough in all, but on no set of nodes that is allowed{limits}"
        )
    return Obstacle(group, "groups", f"each group fits alone, but not all of them together{limits}")


def most_members(candidates: Candidates) -> int:
    """Returns how many of a group's members fit in one model and one domain, ignoring the other groups."""
    job, table = candidates.job, candidates.capacity.table
    return max(
        (_in_best_domain(table, job, each, each.initial_room)[0] for each in candidates.by_model()),
        default=0,
    )


def with_smallest_workers(job: ResolvedJob) -> ResolvedJob:
    """Returns a total's job with minimal workers, so that every node with anything free counts."""
    (group,) = job.workers
    least = {each.resource: each.unit for each in job.portions}
    return job._replace(
        workers=(
            group._replace(
                resolved=replace(group.resolved, request=replace(group.request, **least)), members=1
            ),
        ),
        portions=tuple(each._replace(most=each.total) for each in job.portions),
    )


def _headless(job: ResolvedJob) -> ResolvedJob:
    return job._replace(head=None, request=replace(job.request, head=None))


def _limits(job: ResolvedJob) -> str:
    limits = [f"in one {key}" for key in job.same]
    limits += [f"each worker in another {job.request.spread}"] if job.request.spread else []
    return f" ({', '.join(limits)})" if limits else ""


def _too_few(candidates: Candidates, context: SchedulingContext) -> Obstacle | None:
    """Returns the obstacle if a group, taken alone, has too few places."""
    group, job, table = candidates.group, candidates.job, context.cluster.table
    who = "the head: " if group.is_head else f"group {group.name}: " if group.name else ""
    mixed, wanted = candidates.any_model(), counted(group.members, "worker")
    room = int(mixed.initial_room.sum())
    if room < group.members:
        if job.request.colocate and not job.request.spread and not group.is_head:
            apart = (
                ", each on a GPU of its own"
                if group.request.gpu_count and not group.request.whole_gpus
                else ""
            )
            return Obstacle(group, None, f"{who}{wanted} needed{apart}, and there is room for {room}")
        can = (
            "could ever fit"
            if context.ignore_usage
            else "can take it"
            if group.is_head
            else "can take a worker"
        )
        return Obstacle(
            group, None, f"{who}{counted(group.members, 'node')} needed, and {room} of {len(table)} {can}"
        )
    if (
        values := _in_best_domain(table, job._replace(same=()), mixed, mixed.initial_room)[0]
    ) < group.members:
        found = f"the nodes that fit have {counted(values, 'value')}"
        detail = f"{who}{wanted} must differ in {job.request.spread}, and {found}"
        return Obstacle(group, "spread", detail)
    most, domain = _in_best_domain(table, job, mixed, mixed.initial_room)
    if most < group.members:
        return Obstacle(
            group, "same", f"{who}{wanted} must be together, and the best, {domain}, has room for {most}"
        )
    if (most := most_members(candidates)) < group.members:
        detail = (
            f"{who}{wanted} needed on one GPU model{_limits(job)}, and no model has room for more than {most}"
        )
        return Obstacle(group, "one_model", detail)
    return None


def _too_little(candidates: Candidates, context: SchedulingContext) -> Obstacle | None:
    """Returns the obstacle if the nodes have too little of some resource of a total."""
    job, table, mixed = candidates.job, context.cluster.table, candidates.any_model()
    anywhere = job._replace(same=(), request=replace(job.request, spread=None))
    for reason, limited, per_model, where in (
        ("total", anywhere, [mixed], "the nodes that suit have"),
        ("spread", job._replace(same=()), [mixed], f"one node of each {job.request.spread} gives at most"),
        ("same", job, [mixed], "the best, {}, has"),
        ("one_model", job, candidates.by_model(), "the best single GPU model's nodes have"),
    ):
        for portion in job.portions:
            most, domain = most_of(portion, candidates, limited, per_model)
            if most < portion.total:
                there = where.replace("{}", domain) if reason == "same" else where
                had = describe_amount(portion.resource, most * portion.unit, exact=False)
                had += "" if context.ignore_usage else " free"
                needed = describe_amount(portion.resource, portion.total * portion.unit)
                detail = f"{needed} needed in total, and {there} {had}"
                return Obstacle(
                    candidates.group, reason, detail + ("" if len(table) else "; there are no nodes")
                )
    return None


def most_of(
    portion: Portion, candidates: Candidates, job: ResolvedJob, per_model: list[ModelCandidates]
) -> tuple[int, str]:
    """Returns the most of one resource that any model and domain has, and that domain's description."""
    capacity = candidates.capacity
    brought = (
        (of_model, amounts(capacity, of_model, portion) * of_model.initial_room) for of_model in per_model
    )
    return max((_in_best_domain(capacity.table, job, *each) for each in brought), default=(0, ""))


def _in_best_domain(
    table: NodeTable, job: ResolvedJob, candidates: ModelCandidates, per_node: Counts
) -> tuple[int, str]:
    """Returns the largest sum of `per_node` within one `same` domain, and that domain's description.

    With `spread`, only the best node of each value counts.
    """
    rows, domains = np.flatnonzero(per_node), domains_of(table, job.same)
    if not len(rows):
        return 0, ""
    if job.request.spread and not candidates.group.is_head:
        rows = rows[np.argsort(-per_node[rows], kind="stable")]
        places = domains[rows] * (len(table) + 1) + table.label(job.request.spread).classes()[rows]
        rows = rows[np.unique(places, return_index=True)[1]]
    sums = np.bincount(domains[rows], per_node[rows])
    row = int(rows[domains[rows] == sums.argmax()][0])
    return int(sums.max()), ", ".join(f"{key} {quoted(str(table.label(key).value(row)))}" for key in job.same)
