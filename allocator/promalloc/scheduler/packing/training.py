"""Fits the packing model to the latest requests."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from itertools import count
from math import ceil, log2
from typing import NamedTuple

import numpy as np

from promalloc.cluster.node_table import Counts, NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.model.request import Request
from promalloc.model.resources import Resources
from promalloc.model.selectors import Mask, Numbers
from promalloc.model.units import MILLI
from promalloc.scheduler.filters import constraints_of, suitable
from promalloc.scheduler.job import WorkerGroup, jobs_for
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.packing.model import PackingModel, Shapes
from promalloc.scheduler.packing.share_prices import GRAIN, share_values

HISTORY_LENGTH = 4096
_MIN_REQUESTS = 8  # before the first fit
_REFIT_EVERY = 256  # requests
_TOO_EARLY = 128  # until this many requests, it is assumed that leases end
_MAX_WORKERS_COUNTED = 64  # so that one huge request does not outweigh all others
_MAX_SHAPES_WEIGHED = 192
_MAX_SHAPES_KEPT = 48
_SPARE_GPUS = 8  # added to every supply, so that the value of the last few GPUs stays finite
_MAX_SCARCITY = 1e4  # so that a loss fits 32 bits
_SEVERAL_GPUS = 0.3  # the weight of multi-GPU shapes if no lease ends, since nodes fill up anyway
_MIN_SUPPORTED = 0.5  # of a shape's mean cores and RAM: smaller workers of about that shape still fit
_CONSOLIDATION, _MAX_CONSOLIDATION = 5.0, 0.06
_BASE_CONSOLIDATION = 0.03  # the first request for several GPUs comes too late to clear a node for it
_KEPT_WHOLE = 0.16  # in GPUs: a share may hold its GPU long after the others on it have left
_ROWS_AT_ONCE = 512
_NOTHING = 1e-6  # cores or bytes, for a request that names none
_numbers = count(1)


class _Observation(NamedTuple):
    """One group of identical workers from a past request."""

    workers: int
    resources: Resources  # of one worker, with `vram` turned into a share
    shape: int  # equal for groups with the same constraints and about the same size
    example: WorkerGroup  # a group with those constraints


class Demand:
    """The history of requests. One thread may call `note` while another calls `refit`."""

    def __init__(self, earlier: Iterable[Request] = ()) -> None:
        self._unread = deque(earlier, maxlen=HISTORY_LENGTH)
        self._noted = len(self._unread)
        self._observations: deque[_Observation] = deque(maxlen=HISTORY_LENGTH)
        self._fitted_at = self._priced_at = 0
        self._share_values = share_values({})

    def note(self, request: Request) -> None:
        """Adds a request to the history."""
        self._unread.append(request)
        self._noted += 1

    def is_due(self) -> bool:
        """Tells whether enough requests have come since the last fit to make another worthwhile."""
        return self._noted - self._fitted_at >= min(max(_MIN_REQUESTS, self._fitted_at // 2), _REFIT_EVERY)

    def refit(self, cluster: ClusterState, now: float) -> PackingModel | None:
        """Returns a new model, or None if no GPU has been asked for. `cluster` must not change meanwhile."""
        self._fitted_at = noted = self._noted
        self._observations.extend(
            _observe(cluster.table, [self._unread.popleft() for _ in range(len(self._unread))])
        )
        if not self._observations or not cluster.table.gpus:
            return None
        # The prices are the slow part, and do not depend on what is free.
        if noted - self._priced_at >= min(self._priced_at // 2, HISTORY_LENGTH // 2):
            shares = Counter[int]()
            for observation in self._observations:
                if observation.resources.gpus < MILLI:
                    shares[observation.resources.gpus] += observation.workers
            self._share_values, self._priced_at = share_values(shares), noted
        # As many GPUs are freed as taken when `freeing` is 0.5.
        turnover = min(1, 2.5 * cluster.freeing + max(0, 1 - noted / _TOO_EARLY))
        return _fit(cluster, now, list(self._observations), self._share_values, turnover)


def _observe(table: NodeTable, requests: list[Request]) -> Iterator[_Observation]:
    """Yields the groups that ask for GPUs, with `vram` as a share of the median GPU.

    A `total` is left out, since it takes whatever shape is free.
    """
    sizes = table.usable[table.is_gpu & (table.usable > 0)]
    median = float(np.median(sizes)) if len(sizes) else np.inf
    examples: dict[Hashable, WorkerGroup] = {}
    for request in requests:
        jobs = [] if request.total else jobs_for(table.policy, request, len(table))
        for group in () if isinstance(jobs, Refusal) or not jobs else jobs[0].groups:
            each, workers = group.request, min(group.members, _MAX_WORKERS_COUNTED)
            if gpus := each.gpus or min(MILLI, ceil((each.vram or 0) * MILLI / median)):
                cpus, memory, constraints = each.cpus or 0, each.memory or 0, constraints_of(group)
                size = gpus if gpus >= MILLI else _log_bucket(gpus), _log_bucket(cpus), _log_bucket(memory)
                example = examples.setdefault(constraints, group)
                yield _Observation(workers, Resources(gpus, cpus, memory), hash((constraints, size)), example)


def _log_bucket(amount: int) -> int:
    """Buckets an amount on a log scale, with two buckets per doubling."""
    return round(2 * log2(amount + 1))


def _fit(
    cluster: ClusterState,
    now: float,
    observations: list[_Observation],
    share_values: Numbers,
    turnover: float,
) -> PackingModel:
    """Weighs each shape by its demand over its supply, so that scarce GPUs are worth more.

    `turnover` goes from 0, where no lease ever ends, to 1. With high turnover, gaps and cores come back by
    themselves, and jobs are refused for lack of something rare: a whole GPU, a whole node or a scarce model.
    So those count for more.
    """
    share_values = np.append(
        share_values[:MILLI], share_values[MILLI] + round(turnover * _KEPT_WHOLE * GRAIN) / GRAIN
    )
    examples, demand, (gpus, cpus, memory) = _commonest_shapes(observations)
    whole_gpus = np.floor(gpus)
    several = whole_gpus > 1
    fields = (
        whole_gpus,
        gpus / np.maximum(cpus, _NOTHING),
        gpus / np.maximum(memory, _NOTHING),
        gpus * np.where(several, 1 - _NOTHING, _MIN_SUPPORTED),
    )
    shapes = Shapes(*(field[:, None, None].astype(np.float32) for field in fields))
    may_go = np.array(list(map(partial(_nodes_for, cluster, {}), examples, gpus, cpus, memory)))

    supply = _supply(cluster, now, shapes, may_go, share_values) + _SPARE_GPUS
    demand = demand * may_go.any(axis=1)
    demand /= demand.sum() or 1
    weights = demand * np.minimum((supply.max() / supply) ** (1 + turnover), _MAX_SCARCITY)
    weights[several] *= _SEVERAL_GPUS + turnover * (1 - _SEVERAL_GPUS)
    kept = np.argsort(-weights, kind="stable")[:_MAX_SHAPES_KEPT]
    signatures = 2 ** np.arange(len(kept)) @ may_go[kept]
    _, firsts, node_classes = np.unique(signatures, return_index=True, return_inverse=True)
    by_class = may_go[kept][:, firsts]
    wanted_together = (several * demand / gpus)[kept] @ by_class
    consolidation = turnover * (
        _BASE_CONSOLIDATION + np.minimum(_CONSOLIDATION * wanted_together, _MAX_CONSOLIDATION)
    )
    return PackingModel(
        cluster.table,
        share_values,
        Shapes(*(field[kept] for field in shapes)),
        (weights[kept, None] * by_class).astype(np.float32),
        consolidation.astype(np.float32),
        node_classes,
        number=next(_numbers),
    )


def _commonest_shapes(observations: list[_Observation]) -> tuple[list[WorkerGroup], Numbers, list[Numbers]]:
    """Returns, by shape, an example, the total GPU asked for, and the mean GPUs, cores and RAM."""
    workers, resources, hashes, examples = zip(*observations, strict=True)
    amounts = ([getattr(each, name) for each in resources] for name in ("gpus", "cpus", "memory"))
    _, firsts, shape_of = np.unique(hashes, return_index=True, return_inverse=True)
    counts = np.array(workers, dtype=np.float64)
    gpus, cpus, memory = (
        np.bincount(shape_of, counts * np.array(each, dtype=np.float64)) for each in amounts
    )
    kept = np.lexsort((firsts, -gpus))[:_MAX_SHAPES_WEIGHED]
    means = [each[kept] / np.bincount(shape_of, counts)[kept] for each in (gpus / MILLI, cpus, memory)]
    return [examples[at] for at in firsts[kept].tolist()], gpus[kept].astype(np.float64), means


def _nodes_for(
    cluster: ClusterState,
    seen: dict[Hashable, Counts],
    example: WorkerGroup,
    gpus: float,
    cpus: float,
    memory: float,
) -> Mask:
    """Marks the nodes on which such a worker could ever go."""
    table, constraints = cluster.table, constraints_of(example)
    if constraints not in seen:
        nodes, suitable_gpus = suitable(cluster, example)
        seen[constraints] = table.count(suitable_gpus) * nodes
    return (seen[constraints] >= ceil(gpus)) & (table.cpus >= int(cpus)) & (table.memory >= int(memory))


def _supply(
    cluster: ClusterState, now: float, shapes: Shapes, may_go: Mask, share_values: Numbers
) -> Numbers:
    """Returns how much of the GPU that is free now each shape could use."""
    gpus = cluster.table.per_node(np.add, share_values[np.where(cluster.is_free, MILLI, cluster.share)])
    left = np.array([gpus, cluster.free_gpus, cluster.cpus, cluster.memory], dtype=np.float32)
    rows, supply = np.flatnonzero(cluster.ready(now) & (gpus > 0)), np.zeros(len(may_go))
    for some in np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1):
        supply += (shapes.usable(left[:, None, some])[:, 0] * may_go[:, some]).sum(axis=1)
    return supply
