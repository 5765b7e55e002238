"""Turns the cards that a user took by hand into a lease."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from promalloc.cluster.gpu_states import CardState
from promalloc.cluster.state import Fleet
from promalloc.model.node import NodeState
from promalloc.model.request import Request
from promalloc.model.units import WHOLE, quoted
from promalloc.scheduler.capacity import Seat
from promalloc.scheduler.filters import steps_for
from promalloc.scheduler.job import Part, with_caps
from promalloc.scheduler.members import members_for
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.place import STALE
from promalloc.scheduler.resolve import terms_for


class Adoption(Struct, frozen=True):
    request: Request  # who, and for how long
    nodes: tuple[str, ...] = ()  # all, if none is named
    cards: tuple[int, ...] = ()  # indices; with none named, all that are the user's alone


def adopt(fleet: Fleet, asked: Adoption, now: float) -> Placement | Refusal:
    """Whole cards only: on a shared one, untagged use cannot be credited to a lease."""
    if now > fleet.informed_until:
        return STALE
    catalog, user, states = fleet.catalog, asked.request.user, fleet.states(now)
    in_use = np.isin(fleet.card_state, (CardState.FOREIGN, CardState.SETTLING))
    rows = (
        sorted({catalog.row_of[name] for name in asked.nodes})
        or np.flatnonzero(catalog.count(in_use)).tolist()
    )
    places, hindrances = [], []
    for row in rows:
        verdicts = dict(_verdicts(fleet, row, NodeState(states[row]), asked))
        own = [slot for slot, hindrance in verdicts.items() if hindrance is None]
        name, gpus = catalog.specs[row].name, catalog.gpus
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
    return _placed(fleet, asked.request, places, now) if places else _nothing(user, hindrances)


def _verdicts(fleet: Fleet, row: int, state: NodeState, asked: Adoption) -> Iterator[tuple[int, str | None]]:
    """For each card in question, why it cannot be adopted."""
    first, user = fleet.catalog.slots(row).start, asked.request.user
    for at, (gpu, card) in enumerate(zip(fleet.catalog.specs[row].gpus, fleet.nodes[row].cards, strict=True)):
        reading = fleet.reading(row, gpu.uuid)
        own = sum(use.processes for use in reading.uses if use.user == user)
        if gpu.split or not (gpu.index in asked.cards if asked.cards else own):
            continue
        if state is not NodeState.READY:
            yield first + at, f"is on a node that is {state}"
        elif card.holds or card.state not in (CardState.FOREIGN, CardState.SETTLING):
            yield first + at, f"is {card.state}"
        elif own < max(reading.processes or 0, sum(use.processes for use in reading.uses), 1):
            yield first + at, "has use that is not known to be theirs"
        else:
            yield first + at, None


def _nothing(user: str, hindrances: list[str]) -> Refusal:
    why = "; ".join(hindrances[:8]) or "the last scrapes show no process of that user on an unleased GPU"
    return Refusal("nothing_to_adopt", f"Nothing was adopted for {quoted(user)}: {why}.")


def _placed(
    fleet: Fleet, asked: Request, places: list[tuple[int, tuple[int, ...]]], now: float
) -> Placement | Refusal:
    """Starting by hand is no way round a rule. Only tests of readings are waived: the job sets those."""
    seats, total_gpus = [], sum(len(slots) for _, slots in places)
    for row, slots in places:
        request = replace(asked, gpus=len(slots) * WHOLE, workers=len(places), adopted=True)
        terms = terms_for(fleet.catalog.policy, request, total_gpus)
        if isinstance(terms, Refusal):
            return terms
        part = Part(terms, 1)
        for step in steps_for(fleet, part, now):
            if (
                step.rule
                and not step.waiting_helps
                and not step.keeps[list(slots) if step.on_cards else row].all()
            ):
                why = step.why(row, np.isin(np.arange(len(fleet.catalog.gpus)), slots))
                return Refusal("denied", f"On {fleet.catalog.specs[row].name}, {why}.", rule=step.rule)
        seats.append(Seat(part, request, row, slots))
    largest = max(seats, key=lambda seat: len(seat.slots)).request
    rules = dict.fromkeys(rule.name for seat in seats for rule in seat.part.terms.rules)
    stored = with_caps(largest, [seat.part.request for seat in seats])
    return Placement(stored, members_for(fleet, seats), tuple(rules), len(places))
