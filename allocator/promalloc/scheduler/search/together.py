"""Seats workers that may share nodes. With unlike groups that is bin packing, so it backtracks."""

from collections.abc import Iterator, Sequence

import numpy as np

from promalloc.model.units import MILLI
from promalloc.scheduler.capacity import Assignment
from promalloc.scheduler.scoring import best_rows
from promalloc.scheduler.search.arena import Arena
from promalloc.scheduler.search.candidates import ModelCandidates, gpu_kind, hardest_first

_DEAD_END = 100


def seat_together(arena: Arena, offers: Sequence[ModelCandidates]) -> list[Assignment] | None:
    packing = _Packing(arena, hardest_first(offers))
    return packing.solve() if packing.has_enough_in_all() else None


class _Packing:
    def __init__(self, arena: Arena, offers: list[ModelCandidates]) -> None:
        self._offers = offers
        self._budget = arena.budget
        self._room = np.array([offer.room(arena.stock) * arena.within for offer in offers])
        self._stock = arena.stock.less(())
        self._unseated = np.array([offer.part.members for offer in offers])
        self._seated_on = np.zeros(len(arena.within), dtype=np.int64)
        self._seats: list[Assignment] = []

    def has_enough_in_all(self) -> bool:
        stock, nodes = self._stock, self._room.sum(axis=0) > 0
        cards = np.logical_or.reduce([offer.cards for offer in self._offers]) & nodes[stock.table.row_of_slot]
        shares = np.where(stock.idle, MILLI, stock.share)
        gpus_needed = sum(offer.part.request.gpu_count * offer.part.members for offer in self._offers)
        return gpus_needed <= int(cards.sum()) and all(
            sum((getattr(offer.part.request, name) or 0) * offer.part.members for offer in self._offers)
            <= sum(have.tolist())
            for name, have in (
                ("cpus", stock.cpus[nodes]),
                ("memory", stock.memory[nodes]),
                ("gpus", shares[cards]),
            )
        )

    def solve(self) -> list[Assignment] | None:
        """With a stack of its own, since a job may have more workers than Python has frames."""
        groups = np.repeat(np.arange(len(self._offers)), self._unseated).tolist()
        stack = [self._seatings(groups[0])]
        while stack:
            if not next(stack[-1], False):
                stack.pop()
            elif len(stack) == len(groups):
                return self._seats
            else:
                stack.append(self._seatings(groups[len(stack)]))
        return None

    def _seatings(self, group: int) -> Iterator[bool]:
        """Seats one worker in each way that could matter, and undoes each before the next."""
        room, offer = self._room[group], self._offers[group]
        closed: dict[int, int] = {}
        failed: set[tuple[object, ...]] = set()
        while (self._room.sum(axis=1) >= self._unseated).all():
            row = self._next_row(group)
            if not failed or self._node_kind(row) not in failed:
                for seat in offer.seats(self._stock, row, self._offers[group:], self._budget):
                    yield from self._while_seated(group, seat)
                failed.add(self._node_kind(row))
            # A group's workers are alike, so if this one cannot go there, no later one can.
            closed[row], room[row] = room[row], 0
            self._budget.spend(_DEAD_END + self._room.size // 100)
        room[list(closed)] = list(closed.values())

    def _while_seated(self, group: int, seat: Assignment) -> Iterator[bool]:
        row = seat.row
        state, room = self._stock.state_of(row), self._room[:, row].copy()
        self._stock.take(seat)
        self._stock.close(seat.slots)  # NCCL refuses two ranks on one GPU
        for later, offer in enumerate(self._offers[group:], start=group):
            if room[later]:
                self._room[later, row] = min(room[later], self._stock.room(offer.part, offer.cards, row)[0])
        self._seats.append(seat)
        self._unseated[group] -= 1
        self._seated_on[row] += 1
        yield True
        self._seated_on[row] -= 1
        self._unseated[group] += 1
        self._seats.pop()
        self._room[:, row] = room
        self._stock.restore(row, state)
        self._budget.spend(_DEAD_END)

    def _next_row(self, group: int) -> int:
        """Fills a node before it opens another, and opens the one that can take the most."""
        room, offer = self._room[group], self._offers[group]
        if self._seats and self._seats[-1].part is offer.part:
            row = self._seats[-1].row
            if room[row] and offer.has_undisturbed_gpu(self._stock, row):
                return row
        takes = np.minimum(self._room, self._unseated[:, None])
        keys = [*offer.last_resorts(self._stock), *offer.preferences, self._seated_on == 0]
        keys += [-takes[group], -takes.sum(axis=0), *offer.filling]
        return int(best_rows(keys, np.flatnonzero(room), 1)[0])

    def _node_kind(self, row: int) -> tuple[object, ...]:
        stock, slots = self._stock, self._stock.table.slots(row)
        cards = sorted(gpu_kind(stock, slot, self._offers) for slot in range(slots.start, slots.stop))
        return stock.cpus[row], stock.memory[row], stock.ports[row], *self._room[:, row], *cards
