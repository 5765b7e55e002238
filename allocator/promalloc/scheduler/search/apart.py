"""Seats each worker on a node, or a `spread` value, of its own. That is a matching, so it is exact."""

from collections.abc import Sequence

import numpy as np

from promalloc.scheduler.capacity import Assignment
from promalloc.scheduler.scoring import best_rows
from promalloc.scheduler.search.arena import Arena
from promalloc.scheduler.search.candidates import ModelCandidates, hardest_first


def seat_apart(arena: Arena, offers: Sequence[ModelCandidates]) -> list[Assignment] | None:
    if len(offers) == 1:
        (only,) = offers
        rows = _row_by_place(arena, only, only.part.members).values()
        return [only.seat(arena.stock, row) for row in rows] if len(rows) == only.part.members else None
    offers, workers = hardest_first(offers), sum(offer.part.members for offer in offers)
    choices = [_row_by_place(arena, offer, workers) for offer in offers]
    unseen = [iter(places) for places in choices]
    held: list[set[int]] = [set() for _ in offers]
    taken: set[int] = set()

    def claim(group: int, asked: set[int]) -> bool:
        """Takes the best free place, or one from a group that can find itself another."""
        for place in unseen[group]:
            if place not in taken:
                taken.add(place)
                held[group].add(place)
                return True
        asked.add(group)
        for other, places in enumerate(held):
            shared = set() if other in asked else places & choices[group].keys()
            arena.budget.spend(len(places) // 50)
            if shared and claim(other, asked):
                places.remove(min(shared))
                held[group].add(min(shared))
                return True
        return False

    if not all(claim(group, set()) for group, offer in enumerate(offers) for _ in range(offer.part.members)):
        return None
    return [
        offer.seat(arena.stock, row)
        for offer, places, mine in zip(offers, choices, held, strict=True)
        for place, row in places.items()
        if place in mine
    ]


def _row_by_place(arena: Arena, offer: ModelCandidates, workers: int) -> dict[int, int]:
    """Best first. No group needs more choices than the job has workers."""
    rows = offer.rows_with_room(arena.stock, arena.within)
    if not len(rows):
        return {}
    keys = offer.wishes + offer.filling
    if arena.spread is None:
        return {row: row for row in best_rows(keys, rows, workers).tolist()}
    rows = best_rows(keys, rows, len(rows))
    rows = rows[np.sort(np.unique(arena.spread[rows], return_index=True)[1])[:workers]]
    return dict(zip(arena.spread[rows].tolist(), rows.tolist(), strict=True))
