"""Finds where the members of one group could go, and picks their GPUs on a node."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from promalloc.cluster.memo import lazy
from promalloc.cluster.node_table import Counts, Positions
from promalloc.cluster.state import ClusterState
from promalloc.model.request import Request
from promalloc.model.selectors import Mask, Numbers
from promalloc.scheduler.capacity import Assignment, Capacity
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.scheduler.closures import unreserved_amounts
from promalloc.scheduler.filters import Feasible, Filter, feasible_for, filters_for
from promalloc.scheduler.job import ResolvedJob, WorkerGroup
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.scoring import Keys, Scorer
from promalloc.scheduler.search.budget import Budget
from promalloc.scheduler.search.topology import GpuTopology, best_gpus


class SchedulingContext(NamedTuple):
    """The inputs of a search. With `ignore_usage`, everything that is installed counts as free."""

    cluster: ClusterState
    now: float
    ignore_usage: bool = False
    feasibility_only: bool = False  # the caller asks only whether a placement exists
    packing: PackingModel | None = None

    def capacity(self, job: ResolvedJob) -> Capacity:
        table = self.cluster.table
        capacity = (
            Capacity.installed_in(table) if self.ignore_usage else Capacity.free_in(self.cluster, job.request)
        )
        if self.cluster.timeline.reservations and not self.ignore_usage:
            cpus, memory = unreserved_amounts(self.cluster, job.request, self.now)
            capacity = capacity._replace(cpus=cpus, memory=memory)
        if job.workers[0].resolved.spares_memory:
            return capacity._replace(memory=(capacity.memory - table.memory_for_gpus).clip(min=0))
        return capacity

    def filters(self, group: WorkerGroup) -> list[Filter]:
        return [
            filter_
            for filter_ in filters_for(self.cluster, group, self.now, self.ignore_usage)
            if not (self.ignore_usage and filter_.waiting_helps)
        ]


class Candidates:
    """The nodes and GPUs that pass one group's filters."""

    def __init__(
        self, context: SchedulingContext, capacity: Capacity, job: ResolvedJob, group: WorkerGroup
    ) -> None:
        self.group, self.capacity, self.job = group, capacity, job
        nodes, gpus = self.feasible = feasible_for(context.cluster, group, context.now, context.ignore_usage)
        if job.request.uneven and job.request.total and job.request.total.gpus and not group.is_head:
            gpus = gpus & capacity.table.is_gpu  # a worker could not use two slices
        self.nodes, self.gpus = nodes, gpus
        # A search that can backtrack needs its scores even then, since a good order saves its budget.
        plain = not (job.head or job.portions or job.request.colocate or job.workers[1:])
        self.scorer = Scorer(
            context.cluster,
            group.resolved,
            Feasible(nodes, gpus),
            context.feasibility_only and plain,
            context.packing,
        )

    def any_model(self, distances: Numbers | None = None) -> "ModelCandidates":
        """Returns the candidates with GPUs of all models mixed."""
        return ModelCandidates(self, None, self.gpus, distances)

    def by_model(self, distances: Numbers | None = None) -> list["ModelCandidates"]:
        """Returns the candidates for each GPU model, or just one set if the model does not matter."""
        group, models = self.group, self.capacity.table.gpus_by_model()
        several = group.request.gpu_count * group.members > 1 or (
            group.request.gpu_count and self.job.portions
        )
        if not several or self.job.request.mix_models or len(models) < 2:
            return [self.any_model(distances)]
        of_model = ((model, self.gpus & mask) for model, mask in models.items())
        return [ModelCandidates(self, model, mask, distances) for model, mask in of_model if mask.any()]


class ModelCandidates:
    """One group's candidates, limited to one GPU model unless `model` is None."""

    def __init__(
        self, candidates: Candidates, model: str | None, gpus: Mask, distances: Numbers | None
    ) -> None:
        self.group, self.model, self.gpus = candidates.group, model, gpus
        self.scorer = candidates.scorer
        self._feasible, self._initial_capacity = candidates.feasible, candidates.capacity
        self._all_of_its_model = candidates.gpus is candidates.feasible.gpus
        self._distances = distances
        request = candidates.job.request
        self._most_on_a_node = self.group.members if request.colocate and not request.spread else 1

    @lazy
    def initial_room(self) -> Counts:
        """Returns how many members each node can take before any member of the job is placed."""
        if self._filters_decide(self._initial_capacity):
            return self._with_gpus.astype(np.int64)
        return self._room_on(self._initial_capacity)

    @lazy
    def leading_keys(self) -> Keys:
        return self.last_resort_keys(self._initial_capacity) + self.preferences

    @lazy
    def preferences(self) -> Keys:
        return self.scorer.leading_keys(self.gpus, self._distances)

    def last_resort_keys(self, capacity: Capacity) -> Keys:
        """Marks the nodes that come after all others, whatever the rules prefer."""
        return self.scorer.last_resort_keys(capacity, self.gpus)

    @lazy
    def packing_keys(self) -> Keys:
        return self.scorer.packing_keys(self._with_gpus, self.gpus)

    def rows_with_room(self, capacity: Capacity, within: Mask) -> Positions:
        has_room = self._with_gpus if self._filters_decide(capacity) else self.room(capacity) > 0
        return (has_room & within).nonzero()[0]

    def room(self, capacity: Capacity) -> Counts:
        """Returns how many members each node can take. Callers must not change the result."""
        return self.initial_room if capacity is self._initial_capacity else self._room_on(capacity)

    def assign(self, capacity: Capacity, row: int, request: Request | None = None) -> Assignment:
        """Returns an assignment of one member to the best GPUs of a node."""
        checkpoint()
        request = request or self.group.request
        if not request.gpu_count:
            return Assignment(self.group, request, row, ())
        on_node = capacity.table.slots(row)
        if request.whole_gpus == on_node.stop - on_node.start:  # it takes every GPU of the node
            return Assignment(self.group, request, row, tuple(range(on_node.start, on_node.stop)))
        slots, scores = self._fitting_slots(capacity, row, request), self.scorer.gpu_scores
        if self.scorer.feasibility_only:
            slots = slots[: request.gpu_count]
        elif not request.whole_gpus:
            ranks = self.scorer.gpu_ranks(capacity, slots)
            order = [
                (self.scorer.in_foreign_use[slot], 0 if scores is None else -scores[slot], rank)
                for slot, rank in zip(slots, ranks, strict=True)
            ]
            best = min(order)
            slots = [slot for slot, key in zip(slots, order, strict=True) if key == best]
        if len(slots) > request.gpu_count:
            gpus = capacity.table.gpus
            free = tuple(
                GpuTopology(
                    gpus[slot].index, gpus[slot].numa, gpus[slot].links, 0 if scores is None else scores[slot]
                )
                for slot in slots
            )
            slots = [slots[position] for position in best_gpus(free, request.gpu_count)]
        return Assignment(self.group, request, row, tuple(slots))

    def alternatives(
        self, capacity: Capacity, row: int, rivals: Sequence["ModelCandidates"], budget: Budget
    ) -> Iterator[Assignment]:
        """Yields the best assignment on a node, then each that would leave `rivals` different GPUs."""
        best = self.assign(capacity, row)
        yield best
        if not best.slots or not any(rival.group.request.gpu_count for rival in rivals):
            return
        slots = self._fitting_slots(capacity, row, best.request)
        kinds = {slot: gpu_kind(capacity, slot, rivals) for slot in slots}
        tried = {tuple(sorted(kinds[slot] for slot in best.slots))}
        for chosen in combinations(slots, len(best.slots)) if len(set(kinds.values())) > 1 else ():
            budget.spend(3)
            if (kind := tuple(sorted(kinds[slot] for slot in chosen))) not in tried:
                tried.add(kind)
                yield best._replace(slots=chosen)

    def undisturbed_room(self) -> Counts:
        """Returns how many members each node can take without putting one beside a job that has no lease."""
        gpus = self.scorer.undisturbed_gpus(self._initial_capacity, self.gpus)
        return self.initial_room if gpus is None else np.minimum(self.initial_room, gpus)

    def has_undisturbed_gpu(self, capacity: Capacity, row: int) -> bool:
        """Tells whether a member could go on this node without joining a job that has no lease."""
        request = self.group.request
        if not request.gpu_count or request.whole_gpus:
            return True
        return not self.scorer.in_foreign_use[self._fitting_slots(capacity, row, request)].all()

    def _filters_decide(self, capacity: Capacity) -> bool:
        """Tells whether passing the filters already proves that a node has room for its one member.

        The filters do not check the share that `vram` comes to on a GPU that is partly leased.
        """
        if capacity is not self._initial_capacity or self._most_on_a_node > 1:
            return False
        request = self.group.request
        return not request.vram or bool(
            capacity.can_serve(request, (self.gpus & ~capacity.is_free).nonzero()[0]).all()
        )

    @lazy
    def _with_gpus(self) -> Mask:
        """Marks the feasible nodes that have enough GPUs of this model."""
        (nodes, gpus), table, least = self._feasible, self._initial_capacity.table, self.group.least_gpus
        if self.gpus is gpus or not least:
            return nodes
        if self.model in table.rows_by_model() and self._all_of_its_model:
            return nodes & table.rows_by_model()[self.model]
        return nodes & (table.count(self.gpus) >= least)

    def _room_on(self, capacity: Capacity) -> Counts:
        return np.minimum(capacity.room(self.group, self.gpus), self._most_on_a_node) * self._feasible.nodes

    def _fitting_slots(self, capacity: Capacity, row: int, request: Request) -> list[int]:
        slots = capacity.table.slots(row)
        fits = (capacity.can_serve(request, slots) & self.gpus[slots]).tolist()
        return [slot for slot, fit in enumerate(fits, slots.start) if fit]


def gpu_kind(capacity: Capacity, slot: int, per_group: Sequence[ModelCandidates]) -> tuple[int, ...]:
    """Returns a key that is equal for GPUs that are interchangeable to these groups."""
    pool = capacity.table.pools.get(slot, (-1,))[0]
    columns = capacity.is_free, capacity.share, capacity.vram, capacity.unleased, capacity.exclusive
    suits = (candidates.gpus for candidates in per_group)
    return pool, capacity.table.gpus[slot].usable or 0, *(int(each[slot]) for each in (*columns, *suits))


def hardest_first(per_group: Sequence[ModelCandidates]) -> list[ModelCandidates]:
    """Sorts groups by the size of their workers, largest first."""

    def size(candidates: ModelCandidates) -> tuple[int, ...]:
        request = candidates.group.request
        return request.gpus or 0, request.vram or 0, request.cpus or 0, request.memory or 0

    return sorted(per_group, key=size, reverse=True)
