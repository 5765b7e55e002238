"""Checks every decision with the benchmark's own accounting, which shares no code with the allocator's."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.packing.traces import Job, Node
from promalloc.model.units import GIB, MILLI


class Grant(NamedTuple):
    node: int
    gpus: tuple[int, ...]


class WrongDecision(Exception):
    pass


class Books:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.cpus = np.array([node.cpus for node in nodes])
        self.memory = np.array([node.memory for node in nodes])
        positions = np.arange(max(node.gpus for node in nodes))[:, None]
        self.shares = (positions < [node.gpus for node in nodes]) * MILLI  # by GPU, then node
        self._models = np.array([node.model for node in nodes])
        self._allowed: dict[tuple[str, ...], NDArray[np.bool_]] = {(): np.ones(len(nodes), dtype=np.bool_)}

    def fitting(self, job: Job) -> NDArray[np.bool_]:
        if job.models not in self._allowed:
            self._allowed[job.models] = np.isin(self._models, job.models)
        count, share = gpus_of(job)
        has_gpus = (self.shares >= share).sum(axis=0) >= count
        has_memory = self.memory >= max(job.memory, GIB)  # no job starts on a node with less
        fits: NDArray[np.bool_] = has_gpus & (self.cpus >= job.cpus) & has_memory
        return fits & self._allowed[job.models]

    def enter(self, job: Job, grant: Grant | None) -> None:
        """Checks a decision: a grant must be whole and free, and a refusal must have had no choice."""
        if grant is None:
            if self.fitting(job).any():
                raise WrongDecision(f"{job} was refused, though it fits")
            return
        self._add(job, grant, -1)
        node = grant.node
        if (
            not len(grant.gpus) == len(set(grant.gpus)) == gpus_of(job)[0]
            or (job.models and self.nodes[node].model not in job.models)
            or min(self.cpus[node], self.memory[node], *self.shares[:, node].tolist()) < 0
        ):
            raise WrongDecision(f"{job} does not fit {grant}")

    def give_back(self, job: Job, grant: Grant) -> None:
        self._add(job, grant, 1)

    def _add(self, job: Job, grant: Grant, sign: int) -> None:
        self.cpus[grant.node] += sign * job.cpus
        self.memory[grant.node] += sign * job.memory
        for index in grant.gpus:
            self.shares[index, grant.node] += sign * gpus_of(job)[1]


def gpus_of(job: Job) -> tuple[int, int]:
    """Returns how many GPUs a job uses, and its share of each."""
    return -(-job.gpus // MILLI), min(job.gpus, MILLI)
