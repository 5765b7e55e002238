"""Finds the nodes, GPUs and leases that the status page's filter means.

Words narrow each other, and states add to each other. A word never matches a part of a name, so `ann` does
not find `joanna`, nor `rack=r2` the rack `r20`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import translate
from itertools import chain
from typing import NamedTuple

import numpy as np

from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.memo import Memo, lazy
from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.cluster.usage.waste import WasteKind
from promalloc.model.booking import Reservation, reservations_in
from promalloc.model.lease import Lease, LeaseState, Member
from promalloc.model.node import NodeState
from promalloc.model.request import Request
from promalloc.model.selectors import Mask
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.service.views.lease_conditions import LeaseProblem
from promalloc.service.views.overview import Overview

ANY_TROUBLE, MISSING = "trouble", "missing"
_MAX_WORDS = 10
_WORD = re.compile(r'(?:"[^"]*"|\S)+')
_PIECE = re.compile(r"[^\W_]+")
_OTHER_TROUBLE = ("gpu_faulty", "gpu_missing", "gpu_hot", "no_driver", "name_conflict", "gpu_conflict")
_STATE_WORDS = frozenset(
    (
        *map(str, (*GpuState, *NodeState, *LeaseState, *LeaseProblem, *WasteKind)),
        *_OTHER_TROUBLE,
        ANY_TROUBLE,
        MISSING,
    )
)


class PageFilter(NamedTuple):
    words: Sequence[str]
    states: frozenset[str]

    @classmethod
    def parse(cls, text: str, states: Iterable[str]) -> "PageFilter":
        """Splits the text into words. A state's name in it counts as if that state's button were pressed."""
        words = {each.replace('"', "") for each in _WORD.findall(text.casefold())[:_MAX_WORDS]} - {""}
        return cls(sorted(words - _STATE_WORDS), _STATE_WORDS & words | set(filter(None, states)))


class _WordIndex:
    """Maps search words to the numbers of the items that they match, ignoring letter case.

    A word must match the whole of an item's name, but may match any word in one of its phrases.
    """

    def __init__(self) -> None:
        self._names: dict[str, list[int]] = defaultdict(list)
        self._phrases: dict[str, list[int]] = defaultdict(list)

    def add(self, number: int, names: Iterable[str | None] = (), phrases: Iterable[str | None] = ()) -> None:
        for known, texts in ((self._names, names), (self._phrases, phrases)):
            for text in filter(None, texts):
                known[text.casefold()].append(number)

    def find(self, word: str) -> list[int]:
        if "*" in word:
            matches = re.compile(translate(re.sub(r"[?[]", r"[\g<0>]", word))).match
            named = (numbers for text, numbers in self._names.items() if matches(text))
            phrased = (
                numbers
                for text, numbers in self._phrases.items()
                if any(map(matches, (text, *_PIECE.findall(text))))
            )
            return [each for numbers in chain(named, phrased) for each in numbers]
        occurs_in = re.compile(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])").search
        found = (numbers for text, numbers in self._phrases.items() if word in text and occurs_in(text))
        return [*self._names.get(word, ()), *(each for numbers in found for each in numbers)]


class _Indexes(NamedTuple):
    nodes: _WordIndex  # by row
    gpus: _WordIndex  # by slot


class _Claim(NamedTuple):
    """A lease or a reservation, with the places that it has, holds or lately had."""

    id: str
    request: Request
    members: Sequence[Member]
    has_ended: bool = False


class _Places(NamedTuple):
    nodes: Mask  # those that match as a whole
    gpus: Mask


_of_hardware = Memo[_Indexes]()


class PageSearch:
    def __init__(self, overview: Overview) -> None:
        self._overview, self._table = overview, overview.cluster.table

    def places(self, wanted: PageFilter) -> tuple[list[int], Mask]:
        """Returns the rows of the nodes to show, and marks the GPUs that match."""
        table = self._table
        nodes, gpus = (~each for each in self._nowhere())
        for found in (
            *map(self._with_word, wanted.words),
            *([self._in_states(wanted.states)] if wanted.states else ()),
        ):
            nodes &= found.nodes
            gpus &= found.gpus | found.nodes[table.row_of_slot]
        return np.flatnonzero(nodes | (table.count(gpus) > 0)).tolist(), gpus

    def leases(self, leases: Sequence[Lease], wanted: PageFilter) -> Sequence[Lease]:
        """Returns the leases that match by themselves, or by a node or a GPU that they have or hold."""
        for ids in map(self._claims_with, wanted.words):
            leases = [each for each in leases if each.id in ids]
        return (
            [each for each in leases if not wanted.states.isdisjoint(self._states_of(each))]
            if wanted.states
            else leases
        )

    def reservations(self, wanted: PageFilter) -> list[Reservation]:
        found = reservations_in(self._overview.cluster.timeline.bookings)
        for ids in map(self._claims_with, wanted.words):
            found = [each for each in found if each.id in ids]
        return found

    def _claims_with(self, word: str) -> set[str]:
        table, hardware = self._table, _hardware_indexes(self._table)
        ids = {self._claims[at].id for at in self._claim_index.find(word)}
        places = {table.specs[row].name for row in hardware.nodes.find(word)}
        places.update(table.gpus[slot].uuid for slot in hardware.gpus.find(word))
        for claim in self._claims if places else ():
            if any(
                each.node in places or any(gpu.uuid in places for gpu in each.gpus) for each in claim.members
            ):
                ids.add(claim.id)
        return ids

    def _states_of(self, lease: Lease) -> list[str]:
        problems = self._overview.problems_by_lease.get(lease.id, ())
        more = {
            ANY_TROUBLE: problems,
            MISSING: LeaseProblem.GPU_LOST in problems,
            str(GpuState.HELD): lease.hold,
        }
        return [lease.state, *problems, *(state for state, applies in more.items() if applies)]

    def _nowhere(self) -> _Places:
        return _Places(np.zeros(len(self._table), np.bool_), np.zeros(len(self._table.gpus), np.bool_))

    def _with_word(self, word: str) -> _Places:
        found = self._nowhere()
        for indexes in (_hardware_indexes(self._table), self._reading_indexes):
            found.nodes[indexes.nodes.find(word)] = found.gpus[indexes.gpus.find(word)] = True
        claims = [self._claims[at] for at in self._claim_index.find(word)]
        self._mark(found, (member for each in claims if not each.has_ended for member in each.members))
        left = self._nowhere()
        self._mark(left, (member for each in claims if each.has_ended for member in each.members))
        return _Places(
            found.nodes | left.nodes,
            found.gpus | (left.gpus & (self._overview.gpu_states != GpuState.LEASED)),
        )

    def _in_states(self, states: frozenset[str]) -> _Places:
        overview, row_of, slot_of = self._overview, self._table.row_of, self._table.slot_by_uuid()
        found = _Places(
            np.isin(overview.node_states, [each for each in NodeState if str(each) in states]),
            np.isin(overview.gpu_states, [each for each in GpuState if str(each) in states]),
        )
        for each in overview.trouble:
            if states.isdisjoint(
                (ANY_TROUBLE, each.kind, MISSING if each.kind == "gpu_missing" else each.kind)
            ):
                continue
            if each.lease:
                self._mark(
                    found, (member for member in each.lease.members if each.node in (None, member.node))
                )
            elif each.gpu in slot_of:
                found.gpus[slot_of[each.gpu]] = True
            elif each.node in row_of:
                found.nodes[row_of[each.node]] = True
        for waste in (each for each in overview.waste if not states.isdisjoint((ANY_TROUBLE, each.kind))):
            found.gpus[[slot_of[uuid] for uuid in waste.uuids if uuid in slot_of]] = True
            found.nodes[[row_of[name] for name in waste.nodes if name in row_of and not waste.uuids]] = True
        self._mark(
            found, (member for each in overview.running if each.state in states for member in each.members)
        )
        return found

    def _mark(self, places: _Places, members: Iterable[Member]) -> None:
        """Marks each member's GPUs, or its node if that lists none of them."""
        row_of, slot_of, slots = self._table.row_of, self._table.slot_by_uuid(), []
        for member in members:
            slots += (own := [slot_of[gpu.uuid] for gpu in member.gpus if gpu.uuid in slot_of])
            if not own and member.node in row_of:
                places.nodes[row_of[member.node]] = True
        places.gpus[slots] = True

    @lazy
    def _claims(self) -> list[_Claim]:
        overview = self._overview
        reservations = reservations_in(overview.cluster.timeline.bookings)
        return [
            *(_Claim(each.id, each.request, each.members) for each in overview.running),
            *(
                _Claim(each.id, each.request, each.hold.members if each.hold else ())
                for each in overview.waiting
            ),
            *(_Claim(each.id, each.request, each.members) for each in reservations),
            *(
                _Claim(each.id, each.request, each.members, has_ended=True)
                for each, _ in overview.lately_ended.values()
            ),
        ]

    @lazy
    def _claim_index(self) -> _WordIndex:
        index = _WordIndex()
        for at, (name, request, members, has_ended) in enumerate(self._claims):
            checkpoint()
            index.add(at, (name, request.job and f"job={request.job}"), (request.job,))
            if not has_ended:
                people = (
                    request.user,
                    f"user={request.user}",
                    request.team,
                    request.team and f"team={request.team}",
                )
                models = (
                    {gpu.model for member in members for gpu in member.gpus} if members else request.gpu_model
                )
                index.add(at, (*people, "preemptible" if request.preemptible else None), models or ())
        return index

    @lazy
    def _reading_indexes(self) -> _Indexes:
        return _index_readings(self._overview.cluster)


def _hardware_indexes(table: NodeTable) -> _Indexes:
    known = _of_hardware.results_of(table, 1)
    if (indexes := known.get(None)) is None:
        indexes = _Indexes(_WordIndex(), _WordIndex())
        for row, config in enumerate(table.configs):
            checkpoint()
            spec, pairs = config.spec, (f"{key}={value}" for key, value in config.labels.items())
            indexes.nodes.add(
                row, (spec.address, f"node={spec.name}", *pairs, *config.labels.values()), (spec.name,)
            )
            for slot, gpu in enumerate(spec.gpus, table.slots(row).start):
                indexes.gpus.add(slot, (gpu.uuid,), (gpu.model,))
        known[None] = indexes
    return indexes


def _index_readings(cluster: ClusterState) -> _Indexes:
    """Indexes the reasons for drains, the GPUs' faults, and the users of their processes."""
    indexes, slot_of = _Indexes(_WordIndex(), _WordIndex()), cluster.table.slot_by_uuid()
    for row, reason in cluster.drains.items():
        indexes.nodes.add(row, phrases=(reason,))
    for uuid in cluster.gpu_drains.keys() & slot_of.keys():
        indexes.gpus.add(slot_of[uuid], phrases=(cluster.gpu_drains[uuid],))
    for sample in (status.sample for status in cluster.statuses if status.sample):
        checkpoint()
        for uuid, reading in sample.gpus.items():
            if (reading.uses or reading.faults) and uuid in slot_of:
                users = (text for use in reading.uses for text in (use.user, f"user={use.user}"))
                indexes.gpus.add(slot_of[uuid], users, reading.faults)
    return indexes
