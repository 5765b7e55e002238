"""What the status page shows: every GPU counted, and one page of the nodes that match a filter."""

from collections.abc import Collection, Iterator, Mapping
from math import ceil
from typing import NamedTuple

import numpy as np

from promalloc.cluster.gpu_states import COUNTED_STATES, GpuState
from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState, Codes
from promalloc.cluster.usage.measured import idle_seconds, may_be_idle
from promalloc.model.lease import Lease
from promalloc.model.node import NodeConfig, NodeState
from promalloc.model.selectors import Mask
from promalloc.service.ledger import Ledger

NODES_PER_PAGE = 120
_TRUST_VERDICT_FOR = 60.0
# To people, a leased GPU that does nothing is a state of its own. To placement it is only leased.
GPU_STATES = (*map(str, GpuState), "idle")
_IDLE = len(GpuState)


class PageFilter(NamedTuple):
    text: str = ""
    gpu_states: Collection[str] = ()
    node_states: Collection[str] = ()


class PageView(NamedTuple):
    """The arrays have an entry for each of the fleet's rows or slots."""

    cluster: ClusterState
    now: float
    node_states: Codes
    gpu_states: Codes  # positions in CARD_STATES
    gpu_matches: Mask
    idle_for: Mapping[str, float]  # by lease
    simulated: int
    matching: int
    page: int
    pages: int
    rows: list[int]

    def gpu_counts(self) -> dict[str, int]:
        counts = np.bincount(self.gpu_states, minlength=len(GPU_STATES)).tolist()
        uncounted = set(GpuState) - set(COUNTED_STATES)
        return {state: counts[code] for code, state in enumerate(GPU_STATES) if code not in uncounted}


class _Verdict(NamedTuple):
    lease: Lease
    judged_at: float
    idle: bool


class SearchIndex:
    """Holds the text that changes only with the catalog."""

    def __init__(self, table: NodeTable) -> None:
        self.table = table
        self.simulated = sum(config.labels.get("simulated") == "true" for config in table.configs)
        self._slot_of = {gpu.uuid: slot for slot, gpu in enumerate(table.gpus)}
        self._node_texts = [_describe(config).casefold() for config in table.configs]
        self._gpu_texts = [f" {gpu.model} {gpu.uuid}".casefold() for gpu in table.gpus]

    def slots_of(self, lease: Lease) -> list[int]:
        slot_of = self._slot_of
        return [slot_of[gpu.uuid] for member in lease.members for gpu in member.gpus if gpu.uuid in slot_of]

    def search(self, text: str, cluster: ClusterState, leases: Mapping[str, Lease]) -> tuple[Mask, Mask]:
        """The nodes that have every word, and the GPUs that have each one themselves or on their node."""
        nodes, cards = np.ones(len(self.table), np.bool_), np.ones(len(self.table.gpus), np.bool_)
        words = set(text.casefold().split())
        node_texts, gpu_texts = self._texts(cluster, leases) if words else ([], [])
        for word in words:
            on_node = np.array([word in each for each in node_texts], np.bool_)
            on_gpu = np.array([word in each for each in gpu_texts], np.bool_)
            nodes &= on_node
            cards &= on_gpu | on_node[self.table.row_of_slot]
        return nodes, cards

    def _texts(self, cluster: ClusterState, leases: Mapping[str, Lease]) -> tuple[list[str], list[str]]:
        nodes, cards = self._node_texts.copy(), self._gpu_texts.copy()
        for row, reason in cluster.drains.items():
            nodes[row] += f" {reason.casefold()}"
        for uuid, text in _gpu_notes(cluster):
            if uuid in self._slot_of:
                cards[self._slot_of[uuid]] += f" {text.casefold()}"
        for lease in leases.values():
            if not lease.live:
                continue
            request = lease.request
            text = f" {lease.id} {request.user} {request.job or ''}".casefold()
            for member in lease.members:
                if not member.gpus and member.node in self.table.row_of:
                    nodes[self.table.row_of[member.node]] += text
            for slot in self.slots_of(lease):
                cards[slot] += text
        return nodes, cards


def _describe(config: NodeConfig) -> str:
    labels = (f"{key}={value}" for key, value in config.labels.items())
    return " ".join((config.spec.name, config.spec.address, *labels))


def _gpu_notes(cluster: ClusterState) -> Iterator[tuple[str, str]]:
    """By UUID: the reasons of drains, faults, and the users who have processes there."""
    yield from cluster.gpu_drains.items()
    for status in cluster.statuses:
        for uuid, reading in status.sample.gpus.items() if status.sample else ():
            if reading.uses or reading.faults:
                yield uuid, " ".join((*reading.faults, *(use.user for use in reading.uses)))


class StatusPage:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._index: SearchIndex | None = None
        self._verdicts: dict[str, _Verdict] = {}

    def view(self, wanted: PageFilter, page: int) -> PageView:
        """Pages count from 1, and one past the end gives the last."""
        published, now = self._ledger.state, self._ledger.clock()
        cluster, leases = published.cluster, published.allocations.leases
        index, node_states = self._index_of(cluster.table), cluster.states(now)
        table, cards = cluster.table, cluster.gpu_states(node_states)

        idle_for = self._idle_times(leases.values(), cluster, now)
        idle = np.zeros(len(cards), dtype=np.bool_)
        idle[[slot for lease_id in idle_for for slot in index.slots_of(leases[lease_id])]] = True
        is_fresh = (node_states > NodeState.STALE)[table.row_of_slot]
        cards[idle & is_fresh & (cards == GpuState.LEASED)] = _IDLE

        node_matches, gpu_matches = index.search(wanted.text, cluster, leases)
        if wanted.gpu_states:
            codes = [code for code, state in enumerate(GPU_STATES) if state in wanted.gpu_states]
            gpu_matches &= np.isin(cards, codes)
            node_matches[:] = False
        node_matches |= table.count(gpu_matches) > 0
        if wanted.node_states:
            node_matches &= np.isin(
                node_states, [each for each in NodeState if str(each) in wanted.node_states]
            )

        rows = np.flatnonzero(node_matches)
        pages = max(1, ceil(len(rows) / NODES_PER_PAGE))
        page = min(page, pages)
        shown = rows[(page - 1) * NODES_PER_PAGE : page * NODES_PER_PAGE].tolist()
        return PageView(
            cluster,
            now,
            node_states,
            cards,
            gpu_matches,
            idle_for,
            index.simulated,
            len(rows),
            page,
            pages,
            shown,
        )

    def _index_of(self, table: NodeTable) -> SearchIndex:
        index = self._index
        if index is None or index.table is not table:
            index = self._index = SearchIndex(table)
        return index

    def _idle_times(self, leases: Collection[Lease], cluster: ClusterState, now: float) -> dict[str, float]:
        """Judging is slow, so a verdict is kept a while. A lease that gets busy is replaced at once."""
        known, verdicts, times = self._verdicts, {}, {}
        for lease in leases:
            if lease.idle_since is None or not may_be_idle(lease, cluster, now):
                continue
            verdict = known.get(lease.id)
            if verdict is None or verdict.lease is not lease or now - verdict.judged_at > _TRUST_VERDICT_FOR:
                verdict = _Verdict(lease, now, idle_seconds(lease, cluster, now) is not None)
            verdicts[lease.id] = verdict
            if verdict.idle:
                times[lease.id] = now - lease.idle_since
        self._verdicts = verdicts
        return times
