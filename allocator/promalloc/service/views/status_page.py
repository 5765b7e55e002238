"""What the status page shows: every card counted, and one page of the nodes that match a filter."""

from collections.abc import Collection, Iterator, Mapping
from math import ceil
from typing import NamedTuple

import numpy as np

from promalloc.cluster.gpu_states import COUNTED_STATES, CardState
from promalloc.cluster.node_table import Catalog
from promalloc.cluster.state import Codes, Fleet
from promalloc.cluster.usage.measured import activity
from promalloc.model.lease import Lease
from promalloc.model.node import Machine, NodeState
from promalloc.model.selectors import Mask
from promalloc.service.ledger import Ledger

NODES_PER_PAGE = 120
IDLE_AFTER = 300.0
_TRUST_VERDICT_FOR = 60.0
# To people, a leased card that does nothing is a state of its own. To placement it is only leased.
CARD_STATES = (*map(str, CardState), "idle")
_IDLE = len(CardState)


class Filter(NamedTuple):
    text: str = ""
    card_states: Collection[str] = ()
    node_states: Collection[str] = ()


class View(NamedTuple):
    """The arrays have an entry for each of the fleet's rows or slots."""

    fleet: Fleet  # a copy, which nothing changes
    now: float
    node_states: Codes
    card_states: Codes  # positions in CARD_STATES
    card_matches: Mask
    idle_for: Mapping[str, float]  # by lease
    simulated: int
    matching: int
    page: int
    pages: int
    rows: list[int]

    def card_counts(self) -> dict[str, int]:
        counts = np.bincount(self.card_states, minlength=len(CARD_STATES)).tolist()
        uncounted = set(CardState) - set(COUNTED_STATES)
        return {state: counts[code] for code, state in enumerate(CARD_STATES) if code not in uncounted}


class _Verdict(NamedTuple):
    lease: Lease
    judged_at: float
    idle: bool


class Index:
    """Holds the text that changes only with the catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.simulated = sum(machine.labels.get("simulated") == "true" for machine in catalog.machines)
        self._slot_of = {gpu.uuid: slot for slot, gpu in enumerate(catalog.gpus)}
        self._node_texts = [_describe(machine).casefold() for machine in catalog.machines]
        self._card_texts = [f" {gpu.model} {gpu.uuid}".casefold() for gpu in catalog.gpus]

    def slots_of(self, lease: Lease) -> list[int]:
        slot_of = self._slot_of
        return [slot_of[gpu.uuid] for member in lease.members for gpu in member.gpus if gpu.uuid in slot_of]

    def search(self, text: str, fleet: Fleet, leases: Mapping[str, Lease]) -> tuple[Mask, Mask]:
        """The nodes that have every word, and the cards that have each one themselves or on their node."""
        nodes, cards = np.ones(len(self.catalog), np.bool_), np.ones(len(self.catalog.gpus), np.bool_)
        words = set(text.casefold().split())
        node_texts, card_texts = self._texts(fleet, leases) if words else ([], [])
        for word in words:
            on_node = np.array([word in each for each in node_texts], np.bool_)
            on_card = np.array([word in each for each in card_texts], np.bool_)
            nodes &= on_node
            cards &= on_card | on_node[self.catalog.row_of_slot]
        return nodes, cards

    def _texts(self, fleet: Fleet, leases: Mapping[str, Lease]) -> tuple[list[str], list[str]]:
        nodes, cards = self._node_texts.copy(), self._card_texts.copy()
        for row, reason in fleet.drains.items():
            nodes[row] += f" {reason.casefold()}"
        for uuid, text in _card_notes(fleet):
            if uuid in self._slot_of:
                cards[self._slot_of[uuid]] += f" {text.casefold()}"
        for lease in leases.values():
            if not lease.live:
                continue
            request = lease.request
            text = f" {lease.id} {request.user} {request.job or ''}".casefold()
            for member in lease.members:
                if not member.gpus and member.node in self.catalog.row_of:
                    nodes[self.catalog.row_of[member.node]] += text
            for slot in self.slots_of(lease):
                cards[slot] += text
        return nodes, cards


def _describe(machine: Machine) -> str:
    labels = (f"{key}={value}" for key, value in machine.labels.items())
    return " ".join((machine.spec.name, machine.spec.address, *labels))


def _card_notes(fleet: Fleet) -> Iterator[tuple[str, str]]:
    """By UUID: the reasons of drains, faults, and the users who have processes there."""
    yield from fleet.card_drains.items()
    for standing in fleet.standings:
        for uuid, reading in standing.sample.gpus.items() if standing.sample else ():
            if reading.uses or reading.faults:
                yield uuid, " ".join((*reading.faults, *(use.user for use in reading.uses)))


class Board:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._index: Index | None = None
        self._verdicts: dict[str, _Verdict] = {}

    def view(self, wanted: Filter, page: int) -> View:
        """Pages count from 1, and one past the end gives the last."""
        with self._ledger.lock:  # grants wait on it, so it is held only to copy
            fleet, now = self._ledger.fleet.copy(), self._ledger.clock()
            leases = self._ledger.holdings.leases.copy()
        index, node_states = self._index_of(fleet.catalog), fleet.states(now)
        catalog, cards = fleet.catalog, fleet.card_states(node_states)

        idle_for = self._idle_times(leases.values(), fleet, now)
        idle = np.zeros(len(cards), dtype=np.bool_)
        idle[[slot for lease_id in idle_for for slot in index.slots_of(leases[lease_id])]] = True
        is_fresh = (node_states > NodeState.STALE)[catalog.row_of_slot]
        cards[idle & is_fresh & (cards == CardState.LEASED)] = _IDLE

        node_matches, card_matches = index.search(wanted.text, fleet, leases)
        if wanted.card_states:
            codes = [code for code, state in enumerate(CARD_STATES) if state in wanted.card_states]
            card_matches &= np.isin(cards, codes)
            node_matches[:] = False
        node_matches |= catalog.count(card_matches) > 0
        if wanted.node_states:
            node_matches &= np.isin(
                node_states, [each for each in NodeState if str(each) in wanted.node_states]
            )

        rows = np.flatnonzero(node_matches)
        pages = max(1, ceil(len(rows) / NODES_PER_PAGE))
        page = min(page, pages)
        shown = rows[(page - 1) * NODES_PER_PAGE : page * NODES_PER_PAGE].tolist()
        return View(
            fleet,
            now,
            node_states,
            cards,
            card_matches,
            idle_for,
            index.simulated,
            len(rows),
            page,
            pages,
            shown,
        )

    def _index_of(self, catalog: Catalog) -> Index:
        index = self._index
        if index is None or index.catalog is not catalog:
            index = self._index = Index(catalog)
        return index

    def _idle_times(self, leases: Collection[Lease], fleet: Fleet, now: float) -> dict[str, float]:
        """Judging is slow, so a verdict is kept a while. A lease that gets busy is replaced at once."""
        known, verdicts, times = self._verdicts, {}, {}
        for lease in leases:
            if lease.idle_since is None or now - lease.idle_since < IDLE_AFTER or not lease.live:
                continue
            verdict = known.get(lease.id)
            if verdict is None or verdict.lease is not lease or now - verdict.judged_at > _TRUST_VERDICT_FOR:
                verdict = _Verdict(lease, now, activity(lease, fleet, now).busy is False)
            verdicts[lease.id] = verdict
            if verdict.idle:
                times[lease.id] = now - lease.idle_since
        self._verdicts = verdicts
        return times
