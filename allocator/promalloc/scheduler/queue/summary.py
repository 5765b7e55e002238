"""Sums up a request without a search, so that most jobs in a long queue can be skipped cheaply."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.model.request import Request
from promalloc.model.resources import NO_RESOURCES, Resources
from promalloc.model.units import MILLI
from promalloc.scheduler.job import jobs_for
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.quota import MIN_COUNTED_SHARE

_PERSONAL = dict.fromkeys(("job", "team", "priority", "ttl", "max_runtime")) | {"user": ""}


class RequestSummary(NamedTuple):
    request: Request  # to store in the queue: as asked, with the rules' ttl and priority
    shape: int  # requests with equal shapes either all fit or all do not
    least: Resources  # the least that the whole job counts for against a quota
    need: Resources  # the most that one member needs of each resource
    max_runtime: float | None


def summarize(table: NodeTable, asked: Request) -> RequestSummary | Refusal:
    """Returns a request's summary, or the refusal if the rules deny it."""
    jobs = jobs_for(table.policy, asked, len(table))
    if isinstance(jobs, Refusal):
        return jobs
    job, total = jobs[0], asked.total
    groups = [group for group in job.groups if group.is_head or not total]
    least, need = total or NO_RESOURCES, Resources(gpus=MILLI if total and total.gpus else 0)
    for group in groups:
        one = group.request.resources
        counted_gpus = max(one.gpus, MIN_COUNTED_SHARE) if one.gpus or one.vram else 0
        least += replace(one, gpus=counted_gpus, vram=0) * group.members
        need = need.at_least(one)
    fitting = [tuple(rule.name for rule in group.resolved.rules) for way in jobs for group in way.groups]
    resolved = [replace(group.request, **_PERSONAL) for group in job.groups]
    runtimes = [way.request.max_runtime for way in jobs]
    return RequestSummary(
        replace(asked, ttl=job.request.ttl, priority=job.request.priority),
        hash((replace(asked, **_PERSONAL), *resolved, *fitting, job.workers[0].resolved.spares_memory)),
        least,
        need,
        max(filter(None, runtimes)) if all(runtimes) else None,
    )


def room_in(cluster: ClusterState, now: float) -> Resources:
    """Returns the most of each resource that any one ready node has free. Each may be on another node."""
    ready = cluster.ready(now)
    on_ready = ready[cluster.table.row_of_slot]
    columns = ((cluster.free_gpus, ready), (cluster.share, on_ready), (cluster.vram, on_ready))
    gpus, share, vram, cpus, memory = (
        int(np.max(column * among, initial=0))
        for column, among in (*columns, (cluster.cpus, ready), (cluster.memory, ready))
    )
    return Resources(max(gpus * MILLI, share), cpus, memory, vram)
