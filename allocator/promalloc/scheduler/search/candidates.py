"""Where the members of one part could go."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from promalloc.cluster.node_table import Counts, Positions
from promalloc.cluster.state import Fleet
from promalloc.model.request import Request
from promalloc.model.selectors import Mask, Numbers
from promalloc.scheduler.capacity import Seat, Stock
from promalloc.scheduler.filters import Sifted, Step, passing, steps_for
from promalloc.scheduler.job import Job, Part
from promalloc.scheduler.scoring import Keys, Ranking
from promalloc.scheduler.search.budget import Budget
from promalloc.scheduler.search.topology import Card, best_cards


class Ground(NamedTuple):
    """What a search goes by: what is free now or, with `ever`, all that is installed."""

    fleet: Fleet
    now: float
    ever: bool = False
    any_will_do: bool = False  # it is only asked whether there is a placement

    def stock(self, job: Job) -> Stock:
        catalog = self.fleet.catalog
        stock = Stock.installed_in(catalog) if self.ever else Stock.free_in(self.fleet, job.request)
        if job.workers[0].terms.spares_memory:
            return stock._replace(memory=(stock.memory - catalog.memory_for_gpus).clip(min=0))
        return stock

    def steps(self, part: Part) -> list[Step]:
        return [
            step for step in steps_for(self.fleet, part, self.now) if not (self.ever and step.waiting_helps)
        ]


class Prospects:
    """The nodes and cards that pass one part's sieve."""

    def __init__(self, ground: Ground, stock: Stock, job: Job, part: Part) -> None:
        self.part, self.stock, self.job = part, stock, job
        nodes, cards = self.sifted = passing(ground.fleet, part, ground.now, ground.ever)
        if job.request.uneven and job.request.total and job.request.total.gpus and not part.is_head:
            cards = cards & stock.catalog.is_card  # a worker could not use two slices
        self.nodes, self.cards = nodes, cards
        # Where the search can backtrack, its order decides how far the budget goes.
        plain = not (job.head or job.portions or job.request.colocate or job.workers[1:])
        self.ranking = Ranking(ground.fleet, part.terms, Sifted(nodes, cards), ground.any_will_do and plain)

    def any_model(self, distances: Numbers | None = None) -> "Offer":
        return Offer(self, None, self.cards, distances)

    def by_model(self, distances: Numbers | None = None) -> list["Offer"]:
        """One offer for each model, unless models cannot or may be mixed."""
        part, models = self.part, self.stock.catalog.cards_by_model
        several = part.request.cards * part.members > 1 or (part.request.cards and self.job.portions)
        if not several or self.job.request.mix_models or len(models) < 2:
            return [self.any_model(distances)]
        of_model = ((model, self.cards & cards) for model, cards in models.items())
        return [Offer(self, model, cards, distances) for model, cards in of_model if cards.any()]


class Offer:
    def __init__(
        self, prospects: Prospects, model: str | None, cards: Mask, distances: Numbers | None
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
            return self._with_cards.astype(np.int64)
        return self._room_on(self._first_stock)

    @cached_property
    def wishes(self) -> Keys:
        return self.last_resorts(self._first_stock) + self.preferences

    @cached_property
    def preferences(self) -> Keys:
        return self.ranking.wishes(self.cards, self._distances)

    def last_resorts(self, stock: Stock) -> Keys:
        """Marks the nodes that come after all others, whatever the rules prefer."""
        return self.ranking.last_resorts(stock, self.cards)

    @cached_property
    def filling(self) -> Keys:
        return self.ranking.filling(self._with_cards, self.cards)

    def rows_with_room(self, stock: Stock, within: Mask) -> Positions:
        has_room = self._with_cards if self._sieve_decides(stock) else self.room(stock) > 0
        return (has_room & within).nonzero()[0]

    def room(self, stock: Stock) -> Counts:
        """How many members each node can take. Callers must not change it."""
        return self.first_room if stock is self._first_stock else self._room_on(stock)

    def seat(self, stock: Stock, row: int, request: Request | None = None) -> Seat:
        """A member on the best cards of the node."""
        request = request or self.part.request
        if not request.cards:
            return Seat(self.part, request, row, ())
        on_node = stock.catalog.slots(row)
        if request.whole_cards == on_node.stop - on_node.start:  # it fits, so it has them all
            return Seat(self.part, request, row, tuple(range(on_node.start, on_node.stop)))
        slots, liking = self._fitting_slots(stock, row, request), self.ranking.card_liking
        if self.ranking.indifferent:
            slots = slots[: request.cards]
        elif not request.whole_cards:
            ranks = self.ranking.card_ranks(stock, slots)
            order = [
                (self.ranking.in_foreign_use[slot], 0 if liking is None else -liking[slot], rank)
                for slot, rank in zip(slots, ranks, strict=True)
            ]
            best = min(order)
            slots = [slot for slot, key in zip(slots, order, strict=True) if key == best]
        if len(slots) > request.cards:
            gpus = stock.catalog.gpus
            free = tuple(
                Card(
                    gpus[slot].index, gpus[slot].numa, gpus[slot].links, 0 if liking is None else liking[slot]
                )
                for slot in slots
            )
            slots = [slots[position] for position in best_cards(free, request.cards)]
        return Seat(self.part, request, row, tuple(slots))

    def seats(self, stock: Stock, row: int, rivals: Sequence["Offer"], budget: Budget) -> Iterator[Seat]:
        """The best seat on the node, and then each other that would leave `rivals` something different."""
        best = self.seat(stock, row)
        yield best
        if not best.slots or not any(rival.part.request.cards for rival in rivals):
            return
        slots = self._fitting_slots(stock, row, best.request)
        kinds = {slot: card_kind(stock, slot, rivals) for slot in slots}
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

    def has_undisturbed_gpu(self, stock: Stock, row: int) -> bool:
        """Tells whether a member could go on this node without joining a job that has no lease."""
        request = self.part.request
        if not request.cards or request.whole_cards:
            return True
        return not self.ranking.in_foreign_use[self._fitting_slots(stock, row, request)].all()

    def _sieve_decides(self, stock: Stock) -> bool:
        """It has seen to room for one member, but for the share of a used card that `vram` comes to."""
        if stock is not self._first_stock or self._most_on_a_node > 1:
            return False
        request = self.part.request
        return not request.vram or bool(
            stock.can_serve(request, (self.cards & ~stock.idle).nonzero()[0]).all()
        )

    @cached_property
    def _with_cards(self) -> Mask:
        """The nodes that passed the sieve, and still do with only this offer's cards."""
        (nodes, cards), catalog, least = self._sifted, self._first_stock.catalog, self.part.least_cards
        if self.cards is cards or not least:
            return nodes
        if self.model in catalog.rows_by_model and self._all_of_its_model:
            return nodes & catalog.rows_by_model[self.model]
        return nodes & (catalog.count(self.cards) >= least)

    def _room_on(self, stock: Stock) -> Counts:
        return np.minimum(stock.room(self.part, self.cards), self._most_on_a_node) * self._sifted.nodes

    def _fitting_slots(self, stock: Stock, row: int, request: Request) -> list[int]:
        slots = stock.catalog.slots(row)
        fits = (stock.can_serve(request, slots) & self.cards[slots]).tolist()
        return [slot for slot, fit in enumerate(fits, slots.start) if fit]


def card_kind(stock: Stock, slot: int, offers: Sequence[Offer]) -> tuple[int, ...]:
    """Cards of one kind can stand in for each other."""
    pool = stock.catalog.pools.get(slot, (-1,))[0]
    left = (
        stock.idle[slot],
        stock.share[slot],
        stock.vram[slot],
        stock.unleased[slot],
        stock.exclusive[slot],
        pool,
    )
    return tuple(
        map(int, (*left, stock.catalog.gpus[slot].usable or 0, *(offer.cards[slot] for offer in offers)))
    )


def hardest_first(offers: Sequence[Offer]) -> list[Offer]:
    def size(offer: Offer) -> tuple[int, ...]:
        request = offer.part.request
        return request.gpus or 0, request.vram or 0, request.cpus or 0, request.memory or 0

    return sorted(offers, key=size, reverse=True)
