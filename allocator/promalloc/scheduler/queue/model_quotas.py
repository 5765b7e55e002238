"""Turns the quotas on GPU models into what a search needs, so that a job gets a model that it may have."""

from collections.abc import Sequence
from math import inf

import numpy as np

from promalloc.cluster.state import Allowance, ClusterState
from promalloc.model.lease import Lease
from promalloc.model.selectors import names_model
from promalloc.scheduler.closures import gpus_of_one_model
from promalloc.scheduler.filters import suitable
from promalloc.scheduler.queue.summary import GroupNeed, RequestSummary
from promalloc.scheduler.quota.costs import ByModel
from promalloc.scheduler.quota.limits import QuotaExcess


def allowance_of(standing: QuotaExcess, leaving: Sequence[Lease] = ()) -> Allowance:
    """Returns what is left of one quota on a model, once the `leaving` leases have ended."""
    limit = standing.limit
    assert limit.gpu_model
    if limit.per:
        return Allowance(limit.gpu_model, inf if limit.amount else 0, inf if standing.shortfall <= -1 else 0)
    return Allowance(
        limit.gpu_model, limit.amount, max(0, sum(map(standing.freed_by, leaving)) - standing.shortfall)
    )


def awaited_model(cluster: ClusterState, summary: RequestSummary, allowances: Sequence[Allowance]) -> ByModel:
    """Returns one model whose quota a job must wait for, with its GPUs, unless another model is open."""
    for need in summary.ways[0] if allowances else ():
        gpus = gpus_of_one_model(need.group)
        if not (closed := [each for each in allowances if gpus > each.left]):
            continue
        in_the_way = {
            model: [each for each in closed if names_model(each.gpu_model, model)]
            for model in _models_for(cluster, need, is_total=bool(summary.request.total))
        }
        if all(in_the_way.values()):
            later = (
                model for model, quotas in in_the_way.items() if all(gpus <= each.at_most for each in quotas)
            )
            return dict.fromkeys(sorted(later)[:1], gpus)
    return {}


def _models_for(cluster: ClusterState, need: GroupNeed, is_total: bool) -> list[str]:
    """Returns the GPU models that have enough suitable nodes for a group of workers, busy or not."""
    table, group = cluster.table, need.group
    nodes, gpus = suitable(cluster, group)
    per_node, count = (1, 1) if is_total or group.request.mix_models else (group.least_gpus, need.nodes)
    return [
        model
        for model, of_model in table.gpus_by_model().items()
        if np.count_nonzero(nodes & (table.count(gpus & of_model) >= per_node)) >= count
    ]
