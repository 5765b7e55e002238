"""Lists the choices that bind a whole job: a GPU model for each group, and a value for the `same` labels."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from promalloc.cluster.node_table import NodeTable, Positions
from promalloc.model.selectors import Mask
from promalloc.scheduler.capacity import Capacity
from promalloc.scheduler.job import ResolvedJob
from promalloc.scheduler.scoring import best_rows, in_order
from promalloc.scheduler.search.candidates import ModelCandidates, hardest_first
from promalloc.scheduler.search.totals import amounts


def domains_of(table: NodeTable, labels: Sequence[str]) -> Positions:
    """Numbers the nodes so that those with equal values of all these labels share a number, their domain."""
    domains = np.zeros(len(table), dtype=np.intp)
    for key in labels:
        combined = domains * (len(table) + 1) + table.label(key).classes() + 1
        domains = combined if len(labels) == 1 else np.unique(combined, return_inverse=True)[1]
    return domains


def options(
    capacity: Capacity, job: ResolvedJob, choices: list[list[ModelCandidates]]
) -> Iterator[tuple[tuple[ModelCandidates, ...], Mask]]:
    """Yields, best first, one model's candidates for each group, with a mask of the nodes of one domain.

    `choices` has each group's candidates by model.
    """
    if not all(choices):
        return
    if not job.same and all(len(per_model) == 1 for per_model in choices):
        yield tuple(per_model[0] for per_model in choices), capacity.table.everywhere
        return
    if not job.same and choices[0][0].scorer.feasibility_only:
        roomy = (
            candidates
            for candidates in choices[0]
            if candidates.initial_room.sum() >= candidates.group.members
        )
        yield from (((candidates,), capacity.table.everywhere) for candidates in roomy)
        return
    domains = domains_of(capacity.table, job.same)
    ranked = [_ranked(capacity, job, per_model, domains) for per_model in choices]
    by_domain: list[dict[int, list[ModelCandidates]]] = [{} for _ in choices]
    for pairs, in_domain in zip(ranked, by_domain, strict=True):
        for candidates, domain in pairs:
            in_domain.setdefault(domain, []).append(candidates)
    firsts = [per_model[0] for per_model in choices[: len(job.workers)]]
    lead = firsts.index(hardest_first(firsts)[0])
    for candidates, domain in ranked[lead]:
        possible = [[candidates] if at == lead else each.get(domain, []) for at, each in enumerate(by_domain)]
        for per_model in product(*possible):
            yield per_model, domains == domain


def _ranked(
    capacity: Capacity, job: ResolvedJob, per_model: list[ModelCandidates], domains: Positions
) -> list[tuple[ModelCandidates, int]]:
    """Returns each model and domain with room for a group, ranked by the nodes that it would get there."""
    pairs, scores = [], []
    for candidates in per_model:
        room, members = candidates.initial_room, candidates.group.members
        rows = (room > 0).nonzero()[0]
        if room.sum() < members:
            continue
        keys = [*candidates.leading_keys, -room, *candidates.packing_keys]
        if not job.same and not job.portions:
            rows = best_rows(keys, rows, members)
        else:
            rows = in_order([domains, *keys], rows)
        starts = np.flatnonzero(np.diff(domains[rows], prepend=-1))
        found, sizes = domains[rows[starts]], np.diff(starts, append=len(rows))
        before = np.cumsum(room[rows]) - room[rows]
        taken = (members - (before - np.repeat(before[starts], sizes))).clip(0, room[rows])
        sums = [np.add.reduceat(key[rows] * taken.astype(np.float64), starts).round(6) for key in keys]
        in_all = np.add.reduceat(room[rows], starts)
        # Packing takes the rack that has least to spare, so that whole racks stay free too.
        spare = (in_all if candidates.scorer.packs else -in_all) * bool(job.same)
        sums.insert(len(candidates.leading_keys) + 2, spare)
        sums.insert(0, (members - np.add.reduceat(candidates.undisturbed_room()[rows], starts)).clip(min=0))
        enough = in_all >= members
        for portion in () if candidates.group.is_head else job.portions:
            brought = amounts(capacity, candidates, portion)[rows].astype(np.float64)
            enough &= np.add.reduceat(brought, starts) >= portion.total
        pairs += [(candidates, domain) for domain in found[enough].tolist()]
        scores.append(np.array([*sums, rows[starts]])[:, enough])
    return [pairs[at] for at in np.lexsort(np.hstack(scores)[::-1]).tolist()] if pairs else []
