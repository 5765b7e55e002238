"""Chooses among a node's free GPUs by their NVLink and NUMA topology."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations
from math import comb
from typing import NamedTuple

_MAX_SETS_TRIED = 300


class GpuTopology(NamedTuple):
    position: int  # its index on the node
    numa: int | None
    links: tuple[int, ...]
    score: float


@lru_cache(maxsize=4096)
def best_gpus(free: tuple[GpuTopology, ...], count: int) -> tuple[int, ...]:
    """Returns the positions in `free` of the best `count` GPUs.

    It prefers GPUs that are linked and in one NUMA domain, and then the set that breaks up the fewest other
    such sets.
    """
    everything = range(len(free))
    peers = [{other for other in everything if free[other].position in gpu.links} for gpu in free]

    def penalty(chosen: Sequence[int]) -> tuple[float, ...]:
        inside = sum(len(peers[each].intersection(chosen)) for each in chosen)
        domains = {free[each].numa for each in chosen}
        return (
            -inside,
            len(domains),
            -round(sum(free[each].score for each in chosen), 9),
            sum(len(peers[each]) for each in chosen) - inside,  # links cut to the GPUs that stay free
            sum(gpu.numa in domains for gpu in free),  # the fullest domain that is large enough
        )

    def grown_from(seed: int) -> tuple[int, ...]:
        chosen = [seed]
        while len(chosen) < count:
            near = {free[each].numa for each in chosen}
            chosen.append(
                min(
                    (each for each in everything if each not in chosen),
                    key=lambda each: (
                        -len(peers[each].intersection(chosen)),
                        free[each].numa not in near,
                        -free[each].score,
                    ),
                )
            )
        return tuple(sorted(chosen))

    sets: Iterable[tuple[int, ...]]
    if comb(len(free), count) <= _MAX_SETS_TRIED:
        sets = combinations(everything, count)
    elif len(free) <= 32:
        sets = map(grown_from, everything)
    else:
        sets = (tuple(range(start, start + count)) for start in range(0, len(free) - count + 1, count))
    return min(sets, key=penalty)
