"""Sums up a request without a search, so that most jobs in a long queue can be skipped cheaply."""

from collections.abc import Hashable, Sequence
from itertools import islice
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.model.request import Request
from promalloc.model.resources import NO_RESOURCES, Resources
from promalloc.scheduler.capacity import Capacity
from promalloc.scheduler.closures import closure_key
from promalloc.scheduler.filters import constraints_of, open_in_time
from promalloc.scheduler.job import ResolvedJob, WorkerGroup, jobs_for
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.quota.costs import MIN_COUNTED_SHARE

_PERSONAL = dict.fromkeys(("job", "team", "priority", "ttl", "max_runtime", "grace", "max_priority")) | {
    "user": ""
}


class GroupNeed(NamedTuple):
    """What one group of a job's members needs at the least."""

    group: WorkerGroup
    kind: int  # equal for groups that differ only in cores, RAM and number
    nodes: int


class RequestSummary(NamedTuple):
    request: Request  # to store in the queue: as asked, with the rules' ttl and terms in the queue
    shape: int  # requests with equal shapes either all fit or all do not
    least: Resources  # the least that the whole job counts for against a quota
    ways: tuple[tuple[GroupNeed, ...], ...]  # it fits only if every group of one of these has room
    resolved: Request  # with all of the rules applied; for a total, in the way that could run longest


def summarize(table: NodeTable, asked: Request) -> RequestSummary | Refusal:
    """Returns a request's summary, or the refusal if the rules deny it."""
    jobs = jobs_for(table.policy, asked, len(table))
    return jobs if isinstance(jobs, Refusal) else summary_of(asked, jobs)


def summary_of(asked: Request, jobs: Sequence[ResolvedJob]) -> RequestSummary:
    job, total = jobs[0], asked.total
    groups = [group for group in job.groups if group.is_head or not total]
    least = total or NO_RESOURCES
    for group in groups:
        one = group.request.resources
        counted_gpus = max(one.gpus, MIN_COUNTED_SHARE) if one.gpus or one.vram else 0
        least += replace(one, gpus=counted_gpus, vram=0) * group.members
    fitting = [tuple(rule.name for rule in group.resolved.rules) for way in jobs for group in way.groups]
    resolved = [replace(group.request, **_PERSONAL) for group in job.groups]
    longest = max((way.request for way in jobs), key=lambda each: each.max_runtime or inf)
    if longest.preemptible and not all(way.request.preemptible for way in jobs):
        longest = replace(longest, preemptible=False)
    terms = {name: getattr(longest, name) for name in ("priority", "max_priority", "preemptible", "grace")}
    return RequestSummary(
        replace(asked, ttl=job.request.ttl, **terms),
        hash((replace(asked, **_PERSONAL), *resolved, *fitting, job.workers[0].resolved.spares_memory)),
        least,
        tuple(tuple(_need(group) for group in way.groups) for way in jobs),
        longest,
    )


def _need(group: WorkerGroup) -> GroupNeed:
    request = group.request
    kind = hash((constraints_of(group), group.least_gpus, request.gpus))
    return GroupNeed(group, kind, 1 if request.colocate else group.members)


class Room:
    """Tells in microseconds that a job does not fit one state of the cluster, where that is plain."""

    def __init__(self, cluster: ClusterState, now: float) -> None:
        self._cluster, self._now, self._ready = cluster, now, cluster.ready(now)
        self._capacity = Capacity.free_in(cluster, Request())
        self._free: dict[Hashable, list[tuple[int, int]]] = {}  # cores and RAM on the nodes that suit a kind

    def may_fit(self, summary: RequestSummary) -> bool:
        return any(all(map(self._has_nodes_for, needs)) for needs in summary.ways)

    def _has_nodes_for(self, need: GroupNeed) -> bool:
        cluster, request = self._cluster, need.group.request
        if (kind := (need.kind, closure_key(cluster, request))) not in self._free:
            nodes, gpus = open_in_time(cluster, need.group, self._now)
            nodes = nodes & self._ready
            if least_gpus := need.group.least_gpus:
                nodes &= cluster.table.count(gpus & self._capacity.can_serve(request)) >= least_gpus
            amounts = cluster.cpus[nodes].tolist(), cluster.memory[nodes].tolist()
            self._free[kind] = list(zip(*amounts, strict=True))
        if len(free := self._free[kind]) < need.nodes:
            return False
        cpus, memory = request.cpus or 0, request.memory or 0
        fitting = (True for free_cpus, free_memory in free if free_cpus >= cpus and free_memory >= memory)
        return any(islice(fitting, need.nodes - 1, None))
