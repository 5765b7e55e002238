"""The two policies that are compared."""

from math import inf
from typing import Protocol

import numpy as np

from benchmarks.packing.books import Books, Grant, gpus_of
from benchmarks.packing.traces import Job, Node
from promalloc.cluster.allocations import AllocationIndex
from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.model.hardware import GpuSpec, NodeSpec
from promalloc.model.lease import granted
from promalloc.model.node import NodeState, NodeStatus
from promalloc.model.policy import Policy
from promalloc.model.request import Request
from promalloc.model.snapshot import GpuSample, NodeSample
from promalloc.model.units import GIB, MILLI
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.packing.training import Demand
from promalloc.scheduler.place import place

_GPU_MEMORY = 16 * GIB  # the traces ask only for shares, so any size will do
_NOW = 1.0


class Placer(Protocol):
    def __init__(self, books: Books) -> None: ...

    def offer(self, number: int, job: Job) -> Grant | None: ...

    def end(self, number: int) -> None: ...


class BestFit:
    """Picks the node with the least left, weighing cores and GPUs equally, and then its fullest GPU."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._most_cpus, self._most_gpus = books.cpus.max(), len(books.shares) * MILLI

    def offer(self, number: int, job: Job) -> Grant | None:
        books, (count, share) = self._books, gpus_of(job)
        rows = np.flatnonzero(books.fitting(job))
        if not len(rows):
            return None
        left = books.cpus / self._most_cpus + books.shares.sum(axis=0) / self._most_gpus
        node = int(rows[left[rows].argmin()])
        gpus = sorted((free, at) for at, free in enumerate(books.shares[:, node].tolist()) if free >= share)
        return Grant(node, tuple(at for _, at in gpus[:count]))

    def end(self, number: int) -> None:
        """Does nothing, since this placer keeps no state beside the benchmark's accounting."""


class Pack:
    """Calls the scheduler as the service does. It takes only the list of nodes from the benchmark."""

    def __init__(self, books: Books) -> None:
        specs = [_spec(f"node-{row:06}", node) for row, node in enumerate(books.nodes)]
        self._allocations, self._demand = AllocationIndex(), Demand()
        self._packing: PackingModel | None = None
        self._cluster = ClusterState(
            NodeTable(specs, Policy()), list(map(_idle, specs)), {}, self._allocations, {}
        )

    def offer(self, number: int, job: Job) -> Grant | None:
        cluster, request = (
            self._cluster,
            Request(job.gpus, None, job.cpus, job.memory, None, job.models or None),
        )
        outcome = place(cluster, request, _NOW, explained=False, packing=self._packing)
        grant = None
        if not isinstance(outcome, Refusal):
            (member,) = outcome.members
            lease = granted(str(number), outcome.request, outcome.members, _NOW)
            self._allocations.put(lease)
            cluster.update(cluster.rows_of(lease), self._allocations, {})
            grant = Grant(cluster.table.row_of[member.node], tuple(gpu.index or 0 for gpu in member.gpus))
        self._demand.note(request)
        if self._demand.is_due():
            self._packing = self._demand.refit(cluster, _NOW)
        return grant

    def end(self, number: int) -> None:
        rows = self._cluster.rows_of(self._allocations.leases[str(number)])
        self._allocations.remove({str(number)})
        self._cluster.update(rows, self._allocations, {})


PLACERS: dict[str, type[Placer]] = {"best fit": BestFit, "pack": Pack}


def _spec(name: str, node: Node) -> NodeSpec:
    gpus = (GpuSpec(f"{name}-{at}", at, node.model, _GPU_MEMORY, _GPU_MEMORY) for at in range(node.gpus))
    return NodeSpec(name, cpus=node.cpus, memory=node.memory, gpus=tuple(gpus))


def _idle(spec: NodeSpec) -> NodeStatus:
    readings = {gpu.uuid: GpuSample(healthy=True, used=0, processes=0) for gpu in spec.gpus}
    return NodeStatus(NodeState.READY, sample=NodeSample(0, 0, 0, readings), fresh_until=inf)
