"""What stands in a job's way, with numbers."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from promalloc.cluster.node_table import Counts, NodeTable
from promalloc.model.units import MILLI, counted, exact_size, format_size, quoted
from promalloc.scheduler.job import Job, Portion, WorkerGroup
from promalloc.scheduler.search.budget import Budget
from promalloc.scheduler.search.candidates import Candidates, ModelCandidates, SchedulingContext
from promalloc.scheduler.search.options import domains_of
from promalloc.scheduler.search.search import search
from promalloc.scheduler.search.totals import amounts


class Obstacle(NamedTuple):
    part: WorkerGroup  # the one to explain node by node
    reason: str | None  # None where the part has too few nodes, whatever the job's shape
    detail: str


def obstacle(ground: SchedulingContext, jobs: list[Job]) -> Obstacle:
    """Of the constraints that are enough to stop the job, the simplest."""
    job = lenient(jobs[-1]) if jobs[-1].portions else jobs[0]
    stock = ground.stock(job)
    prospects = [Candidates(ground, stock, job, part) for part in job.parts]
    for each in prospects:
        if (
            found := _too_little(each, ground)
            if job.portions and not each.part.is_head
            else _too_few(each, ground)
        ):
            return found
    part, limits = job.workers[0], _limits(job)
    if job.head and search(ground, [_headless(each) for each in jobs], Budget()):
        nodes = counted(int(prospects[-1].nodes.sum()), "node")
        return Obstacle(job.head, "head", f"{nodes} could take the head, but not beside the workers{limits}")
    if job.portions and job.portions[0].resource == "gpus" and not job.request.uneven:
        offer = prospects[0].any_model()
        free = np.sort(amounts(stock, offer, job.portions[0]) * offer.first_room)[::-1]
        listed = ", ".join(map(str, free[free > 0][:8].tolist())) + (", ..." if free[8:].any() else "")
        detail = f"no even split of {job.portions[0].total} GPUs meets the total{limits}; nodes have {listed}"
        return Obstacle(part, "even_split", detail)
    if job.portions:
        return Obstacle(
            part, "total", f"there is enough in all, but on no set of nodes that is allowed{limits}"
        )
    return Obstacle(part, "groups", f"each group fits alone, but not all of them together{limits}")


def most_members(prospects: Candidates) -> int:
    """How many of the part's members fit in one model and one domain, as if there were no other part."""
    job, table = prospects.job, prospects.stock.table
    return max(
        (_in_best_domain(table, job, offer, offer.first_room)[0] for offer in prospects.by_model()),
        default=0,
    )


def lenient(job: Job) -> Job:
    """A total with the smallest workers, so that every node that could bring something is counted."""
    (part,) = job.workers
    least = {each.resource: MILLI if each.resource == "gpus" else 1 for each in job.portions}
    return job._replace(
        workers=(
            part._replace(terms=replace(part.terms, request=replace(part.request, **least)), members=1),
        ),
        portions=tuple(each._replace(most=each.total) for each in job.portions),
    )


def _headless(job: Job) -> Job:
    return job._replace(head=None, request=replace(job.request, head=None))


def _limits(job: Job) -> str:
    limits = [f"in one {key}" for key in job.same]
    limits += [f"each worker in another {job.request.spread}"] if job.request.spread else []
    return f" ({', '.join(limits)})" if limits else ""


def _too_few(prospects: Candidates, ground: SchedulingContext) -> Obstacle | None:
    part, job, table = prospects.part, prospects.job, ground.cluster.table
    who = "the head: " if part.is_head else f"group {part.group}: " if part.group else ""
    mixed, wanted = prospects.any_model(), counted(part.members, "worker")
    room = int(mixed.first_room.sum())
    if room < part.members:
        if job.request.colocate and not job.request.spread and not part.is_head:
            apart = (
                ", each on a GPU of its own" if part.request.gpu_count and not part.request.whole_gpus else ""
            )
            return Obstacle(part, None, f"{who}{wanted} needed{apart}, and there is room for {room}")
        can = (
            "could ever fit"
            if ground.ignore_usage
            else "can take it"
            if part.is_head
            else "can take a worker"
        )
        return Obstacle(
            part, None, f"{who}{counted(part.members, 'node')} needed, and {room} of {len(table)} {can}"
        )
    if (values := _in_best_domain(table, job._replace(same=()), mixed, mixed.first_room)[0]) < part.members:
        found = f"the nodes that fit have {counted(values, 'value')}"
        detail = f"{who}{wanted} must differ in {job.request.spread}, and {found}"
        return Obstacle(part, "spread", detail)
    most, domain = _in_best_domain(table, job, mixed, mixed.first_room)
    if most < part.members:
        return Obstacle(
            part, "same", f"{who}{wanted} must be together, and the best, {domain}, has room for {most}"
        )
    if (most := most_members(prospects)) < part.members:
        detail = (
            f"{who}{wanted} needed on one GPU model{_limits(job)}, and no model has room for more than {most}"
        )
        return Obstacle(part, "one_model", detail)
    return None


def _too_little(prospects: Candidates, ground: SchedulingContext) -> Obstacle | None:
    job, table, mixed = prospects.job, ground.cluster.table, prospects.any_model()
    anywhere = job._replace(same=(), request=replace(job.request, spread=None))
    for reason, limited, offers, where in (
        ("total", anywhere, [mixed], "the nodes that suit have"),
        ("spread", job._replace(same=()), [mixed], f"one node of each {job.request.spread} gives at most"),
        ("same", job, [mixed], "the best, {}, has"),
        ("one_model", job, prospects.by_model(), "the best single GPU model's nodes have"),
    ):
        for portion in job.portions:
            most, domain = most_of(portion, prospects, limited, offers)
            if most < portion.total:
                there = where.replace("{}", domain) if reason == "same" else where
                had = _worded(portion.resource, most, exact=False) + ("" if ground.ignore_usage else " free")
                needed = _worded(portion.resource, portion.total, exact=True)
                detail = f"{needed} needed in total, and {there} {had}"
                return Obstacle(
                    prospects.part, reason, detail + ("" if len(table) else "; there are no nodes")
                )
    return None


def most_of(
    portion: Portion, prospects: Candidates, job: Job, offers: list[ModelCandidates]
) -> tuple[int, str]:
    stock = prospects.stock
    brought = ((offer, amounts(stock, offer, portion) * offer.first_room) for offer in offers)
    return max((_in_best_domain(stock.table, job, *each) for each in brought), default=(0, ""))


def _in_best_domain(table: NodeTable, job: Job, offer: ModelCandidates, per_node: Counts) -> tuple[int, str]:
    """The largest sum within one value of `same`, from one node per value of `spread`; and where it is."""
    rows, domains = np.flatnonzero(per_node), domains_of(table, job.same)
    if not len(rows):
        return 0, ""
    if job.request.spread and not offer.part.is_head:
        rows = rows[np.argsort(-per_node[rows], kind="stable")]
        places = domains[rows] * (len(table) + 1) + table.label(job.request.spread).classes[rows]
        rows = rows[np.unique(places, return_index=True)[1]]
    sums = np.bincount(domains[rows], per_node[rows])
    row = int(rows[domains[rows] == sums.argmax()][0])
    return int(sums.max()), ", ".join(f"{key} {quoted(str(table.label(key).value(row)))}" for key in job.same)


def _worded(resource: str, amount: int, exact: bool) -> str:
    if resource == "memory":
        return f"{exact_size(amount) if exact else format_size(amount)} of RAM"
    return counted(amount, "GPU") if resource == "gpus" else counted(amount / MILLI, "core")
