"""Seats the workers of a `total`: picks the fewest nodes, then shares the total out among them."""

import numpy as np
from msgspec.structs import replace

from promalloc.cluster.node_table import Counts
from promalloc.model.units import GIB, MIB, MILLI
from promalloc.scheduler.capacity import Assignment, Capacity
from promalloc.scheduler.job import Job, Portion
from promalloc.scheduler.scoring import best_rows
from promalloc.scheduler.search.arena import Arena
from promalloc.scheduler.search.candidates import ModelCandidates
from promalloc.scheduler.search.cover import fewest_nodes

_ROUND_AMOUNTS = {"cpus": (MILLI, 1), "memory": (GIB, MIB, 1), "gpus": (1,)}


def seat_total(arena: Arena, job: Job, offer: ModelCandidates, most_workers: int) -> list[Assignment] | None:
    rows = offer.rows_with_room(arena.stock, arena.within)
    rows = best_rows(offer.wishes + offer.filling, rows, len(rows))
    have = np.column_stack([amounts(arena.stock, offer, portion)[rows] for portion in job.portions])
    need = np.array([portion.total for portion in job.portions])
    places = rows if arena.spread is None else arena.spread[rows]
    chosen = fewest_nodes(have, need, places, range(offer.part.members, most_workers + 1), arena.budget)
    if not chosen:
        return None
    given = {
        portion.resource: _shared_out(portion, most)
        for portion, most in zip(job.portions, have[chosen].T.tolist(), strict=True)
    }
    if "gpus" in given:
        given["gpus"] = [cards * MILLI for cards in given["gpus"]]
    return [
        offer.seat(arena.stock, row, replace(offer.part.request, **{name: given[name][at] for name in given}))
        for at, row in enumerate(rows[chosen].tolist())
    ]


def amounts(stock: Capacity, offer: ModelCandidates, portion: Portion) -> Counts:
    """What each node could bring."""
    if portion.resource == "gpus":
        return np.minimum(stock.table.count(stock.idle & offer.cards), portion.most)
    return np.minimum(stock.cpus if portion.resource == "cpus" else stock.memory, portion.most)


def _shared_out(portion: Portion, most: list[int]) -> list[int]:
    """As evenly as the nodes allow, and in round amounts where they do."""
    for step in _ROUND_AMOUNTS[portion.resource]:
        given, left = [0] * len(most), portion.total // step
        # The smallest first, so that what they cannot take falls to the larger.
        for done, at in enumerate(sorted(range(len(most)), key=lambda at: (most[at], -at))):
            steps = min(most[at] // step, left // (len(most) - done))
            given[at], left = steps * step, left - steps
        if sum(given) == portion.total and min(given) >= portion.least:
            break
    return given
