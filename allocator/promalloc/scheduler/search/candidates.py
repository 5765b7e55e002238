"""Where the members of one part could go."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from promalloc.cluster.node_table import Counts, Positions
from promalloc.cluster.state import ClusterState
from promalloc.model.request import Request
from promalloc.model.selectors import Mask, Numbers
from promalloc.scheduler.capacity import Assignment, Capacity
from promalloc.scheduler.filters import Feasible, Filter, feasible_for, filters_for
from promalloc.scheduler.job import Job, WorkerGroup
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.scoring import Keys, Ranking
from promalloc.scheduler.search.budget import Budget
from promalloc.scheduler.search.topology import Card, best_gpus


class SchedulingContext(NamedTuple):
    """What a search goes by: what is free now or, with `ignore_usage`, all that is installed."""

    cluster: ClusterState
    now: float
    ignore_usage: bool = False
    any_will_do: bool = False  # it is only asked whether there is a placement
    packing: PackingModel | None = None

    def stock(self, job: Job) -> Capacity:
        table = self.cluster.table
        stock = (
            Capacity.installed_in(table) if self.ignore_usage else Capacity.free_in(self.cluster, job.request)
        )
        if job.workers[0].terms.spares_memory:
            return stock._replace(memory=(stock.memory - table.memory_for_gpus).clip(min=0))
        return stock

    def steps(self, part: WorkerGroup) -> list[Filter]:
        return [
            step
            for step in filters_for(self.cluster, part, self.now)
            if not (self.ignore_usage and step.waiting_helps)
        ]


class Candidates:
    """The nodes and GPUs that pass one part's sieve."""

    def __init__(self, ground: SchedulingContext, stock: Capacity, job: Job, part: WorkerGroup) -> None:
        self.part, self.stock, self.job = part, stock, job
        nodes, cards = self.sifted = feasible_for(ground.cluster, part, ground.now, ground.ignore_usage)
        if job.request.uneven and job.request.total and job.request.total.gpus and not part.is_head:
            cards = cards & stock.table.is_gpu  # a worker could not use two slices
        self.nodes, self.cards = nodes, cards
        # Where the search can backtrack, its order decides how far the budget goes.
        plain = not (job.head or job.portions or job.request.colocate or job.workers[1:])
        self.ranking = Ranking(
            ground.cluster, part.terms, Feasible(nodes, cards), ground.any_will_do and plain, ground.packing
        )

    def any_model(self, distances: Numbers | None = None) -> "ModelCandidates":
        return ModelCandidates(self, None, self.cards, distances)

    def by_model(self, distances: Numbers | None = None) -> list["ModelCandidates"]:
        """One offer for each model, unless models cannot or may be mixed."""
        part, models = self.part, self.stock.table.gpus_by_model
        several = part.request.gpu_count * part.members > 1 or (part.request.gpu_count and self.job.portions)
        if not several or self.job.request.mix_models or len(models) < 2:
            return [self.any_model(distances)]
        of_model = ((model, self.cards & cards) for model, cards in models.items())
        return [ModelCandidates(self, model, cards, distances) for model, cards in of_model if cards.any()]


class ModelCandidates:
    def __init__(
        self, prospects: Candidates, model: str | None, cards: Mask, distances: Numbers | None
    ) -> None:
        self.part, self.model, self.cards = prospects.part, model, cards
        self.ranking = prospects.ranking
        self._sifted, self._first_stock = prospects.sifted, prospects.stock
        self._all_of_its_model = prospects.cards is prospects.sifted.cards
        self._distances = distances
        request = prospects.job.request
        self._most_on_a_node = self.part.members if request.colocate and not request.spread else 1

    @cached_property
    def first_room(self) -> Counts:
        if self._sieve_decides(self._first_stock):
            return self._with_gpus.astype(np.int64)
        return self._room_on(self._first_stock)

    @cached_property
    def wishes(self) -> Keys:
        return self.last_resorts(self._first_stock) + self.preferences

    @cached_property
    def preferences(self) -> Keys:
        return self.ranking.wishes(self.cards, self._distances)

    def last_resorts(self, stock: Capacity) -> Keys:
        """Marks the nodes that come after all others, whatever the rules prefer."""
        return self.ranking.last_resorts(stock, self.cards)

    @cached_property
    def filling(self) -> Keys:
        return self.ranking.filling(self._with_gpus, self.cards)

    def rows_with_room(self, stock: Capacity, within: Mask) -> Positions:
        has_room = self._with_gpus if self._sieve_decides(stock) else self.room(stock) > 0
        return (has_room & within).nonzero()[0]

    def room(self, stock: Capacity) -> Counts:
        """How many members each node can take. Callers must not change it."""
        return self.first_room if stock is self._first_stock else self._room_on(stock)

    def seat(self, stock: Capacity, row: int, request: Request | None = None) -> Assignment:
        """A member on the best GPUs of the node."""
        request = request or self.part.request
        if not request.gpu_count:
            return Assignment(self.part, request, row, ())
        on_node = stock.table.slots(row)
        if request.whole_gpus == on_node.stop - on_node.start:  # it fits, so it has them all
            return Assignment(self.part, request, row, tuple(range(on_node.start, on_node.stop)))
        slots, liking = self._fitting_slots(stock, row, request), self.ranking.gpu_liking
        if self.ranking.indifferent:
            slots = slots[: request.gpu_count]
        elif not request.whole_gpus:
            ranks = self.ranking.gpu_ranks(stock, slots)
            order = [
                (self.ranking.in_foreign_use[slot], 0 if liking is None else -liking[slot], rank)
                for slot, rank in zip(slots, ranks, strict=True)
            ]
            best = min(order)
            slots = [slot for slot, key in zip(slots, order, strict=True) if key == best]
        if len(slots) > request.gpu_count:
            gpus = stock.table.gpus
            free = tuple(
                Card(
                    gpus[slot].index, gpus[slot].numa, gpus[slot].links, 0 if liking is None else liking[slot]
                )
                for slot in slots
            )
            slots = [slots[position] for position in best_gpus(free, request.gpu_count)]
        return Assignment(self.part, request, row, tuple(slots))

    def seats(
        self, stock: Capacity, row: int, rivals: Sequence["ModelCandidates"], budget: Budget
    ) -> Iterator[Assignment]:
        """The best seat on the node, and then each other that would leave `rivals` something different."""
        best = self.seat(stock, row)
        yield best
        if not best.slots or not any(rival.part.request.gpu_count for rival in rivals):
            return
        slots = self._fitting_slots(stock, row, best.request)
        kinds = {slot: gpu_kind(stock, slot, rivals) for slot in slots}
        tried = {tuple(sorted(kinds[slot] for slot in best.slots))}
        for chosen in combinations(slots, len(best.slots)) if len(set(kinds.values())) > 1 else ():
            budget.spend(3)
            if (kind := tuple(sorted(kinds[slot] for slot in chosen))) not in tried:
                tried.add(kind)
                yield best._replace(slots=chosen)

    def undisturbed_room(self) -> Counts:
        """Returns how many members each node can take without putting one beside a job that has no lease."""
        gpus = self.ranking.undisturbed_gpus(self._first_stock, self.cards)
        return self.first_room if gpus is None else np.minimum(self.first_room, gpus)

    def has_undisturbed_gpu(self, stock: Capacity, row: int) -> bool:
        """Tells whether a member could go on this node without joining a job that has no lease."""
        request = self.part.request
        if not request.gpu_count or request.whole_gpus:
            return True
        return not self.ranking.in_foreign_use[self._fitting_slots(stock, row, request)].all()

    def _sieve_decides(self, stock: Capacity) -> bool:
        """It has seen to room for one member, but for the share of a used GPU that `vram` comes to."""
        if stock is not self._first_stock or self._most_on_a_node > 1:
            return False
        request = self.part.request
        return not request.vram or bool(
            stock.can_serve(request, (self.cards & ~stock.idle).nonzero()[0]).all()
        )

    @cached_property
    def _with_gpus(self) -> Mask:
        """The nodes that passed the sieve, and still do with only this offer's GPUs."""
        (nodes, cards), table, least = self._sifted, self._first_stock.table, self.part.least_gpus
        if self.cards is cards or not least:
            return nodes
        if self.model in table.rows_by_model and self._all_of_its_model:
            return nodes & table.rows_by_model[self.model]
        return nodes & (table.count(self.cards) >= least)

    def _room_on(self, stock: Capacity) -> Counts:
        return np.minimum(stock.room(self.part, self.cards), self._most_on_a_node) * self._sifted.nodes

    def _fitting_slots(self, stock: Capacity, row: int, request: Request) -> list[int]:
        slots = stock.table.slots(row)
        fits = (stock.can_serve(request, slots) & self.cards[slots]).tolist()
        return [slot for slot, fit in enumerate(fits, slots.start) if fit]


def gpu_kind(stock: Capacity, slot: int, offers: Sequence[ModelCandidates]) -> tuple[int, ...]:
    """GPUs of one kind can stand in for each other."""
    pool = stock.table.pools.get(slot, (-1,))[0]
    left = (
        stock.idle[slot],
        stock.share[slot],
        stock.vram[slot],
        stock.unleased[slot],
        stock.exclusive[slot],
        pool,
    )
    return tuple(
        map(int, (*left, stock.table.gpus[slot].usable or 0, *(offer.cards[slot] for offer in offers)))
    )


def hardest_first(offers: Sequence[ModelCandidates]) -> list[ModelCandidates]:
    def size(offer: ModelCandidates) -> tuple[int, ...]:
        request = offer.part.request
        return request.gpus or 0, request.vram or 0, request.cpus or 0, request.memory or 0

    return sorted(offers, key=size, reverse=True)
