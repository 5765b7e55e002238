"""Turns the GPUs that a user took by hand into a lease."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.state import ClusterState
from promalloc.model.node import NodeState
from promalloc.model.request import Request
from promalloc.model.units import MILLI, quoted
from promalloc.scheduler.capacity import Assignment
from promalloc.scheduler.filters import filters_for
from promalloc.scheduler.job import WorkerGroup, with_caps
from promalloc.scheduler.members import members_for
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.place import STALE
from promalloc.scheduler.resolve import resolve_request


class Adoption(Struct, frozen=True):
    request: Request  # who, and for how long
    nodes: tuple[str, ...] = ()  # all, if none is named
    cards: tuple[int, ...] = ()  # indices; with none named, all that are the user's alone


def adopt(cluster: ClusterState, asked: Adoption, now: float) -> Placement | Refusal:
    """Whole GPUs only: on a shared one, untagged use cannot be credited to a lease."""
    if now > cluster.informed_until:
        return STALE
    table, user, states = cluster.table, asked.request.user, cluster.states(now)
    in_use = np.isin(cluster.gpu_state, (GpuState.FOREIGN, GpuState.SETTLING))
    rows = (
        sorted({table.row_of[name] for name in asked.nodes}) or np.flatnonzero(table.count(in_use)).tolist()
    )
    places, hindrances = [], []
    for row in rows:
        verdicts = dict(_verdicts(cluster, row, NodeState(states[row]), asked))
        own = [slot for slot, hindrance in verdicts.items() if hindrance is None]
        name, gpus = table.specs[row].name, table.gpus
        found = [f"GPU {gpus[slot].index} of {name} {why}" for slot, why in verdicts.items() if why]
        adopted = {gpus[slot].index for slot in own}
        if asked.cards and (lacking := [index for index in asked.cards if index not in adopted]):
            return _nothing(user, found or [f"{name} has no GPU {lacking[0]}"])
        hindrances += found
        # A worker can use only one slice.
        sets = [
            tuple(slot for slot in own if not gpus[slot].parent),
            *((slot,) for slot in own if gpus[slot].parent),
        ]
        places += [(row, slots) for slots in sets if slots]
    return _placed(cluster, asked.request, places, now) if places else _nothing(user, hindrances)


def _verdicts(
    cluster: ClusterState, row: int, state: NodeState, asked: Adoption
) -> Iterator[tuple[int, str | None]]:
    """For each GPU in question, why it cannot be adopted."""
    first, user = cluster.table.slots(row).start, asked.request.user
    for at, (gpu, card) in enumerate(
        zip(cluster.table.specs[row].gpus, cluster.nodes[row].gpus, strict=True)
    ):
        reading = cluster.reading(row, gpu.uuid)
        own = sum(use.processes for use in reading.uses if use.user == user)
        if gpu.split or not (gpu.index in asked.cards if asked.cards else own):
            continue
        if state is not NodeState.READY:
            yield first + at, f"is on a node that is {state}"
        elif card.holds or card.state not in (GpuState.FOREIGN, GpuState.SETTLING):
            yield first + at, f"is {card.state}"
        elif own < max(reading.processes or 0, sum(use.processes for use in reading.uses), 1):
            yield first + at, "has use that is not known to be theirs"
        else:
            yield first + at, None


def _nothing(user: str, hindrances: list[str]) -> Refusal:
    why = "; ".join(hindrances[:8]) or "the last scrapes show no process of that user on an unleased GPU"
    return Refusal("nothing_to_adopt", f"Nothing was adopted for {quoted(user)}: {why}.")


def _placed(
    cluster: ClusterState, asked: Request, places: list[tuple[int, tuple[int, ...]]], now: float
) -> Placement | Refusal:
    """Starting by hand is no way round a rule. Only tests of readings are waived: the job sets those."""
    seats, total_gpus = [], sum(len(slots) for _, slots in places)
    for row, slots in places:
        request = replace(asked, gpus=len(slots) * MILLI, workers=len(places), adopted=True)
        terms = resolve_request(cluster.table.policy, request, total_gpus)
        if isinstance(terms, Refusal):
            return terms
        part = WorkerGroup(terms, 1)
        for step in filters_for(cluster, part, now):
            if (
                step.rule
                and not step.waiting_helps
                and not step.keeps[list(slots) if step.on_gpus else row].all()
            ):
                why = step.why(row, np.isin(np.arange(len(cluster.table.gpus)), slots))
                return Refusal("denied", f"On {cluster.table.specs[row].name}, {why}.", rule=step.rule)
        seats.append(Assignment(part, request, row, slots))
    largest = max(seats, key=lambda seat: len(seat.slots)).request
    rules = dict.fromkeys(rule.name for seat in seats for rule in seat.part.terms.rules)
    stored = with_caps(largest, [seat.part.request for seat in seats])
    return Placement(stored, members_for(cluster, seats), tuple(rules), len(places))
