"""Works out what the status page shows: counts of all GPUs, and one page of the nodes that match a filter."""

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
_IDLE_CHECK_INTERVAL = 60.0
# To people, a leased GPU that does nothing is a state of its own. To placement it is only leased.
GPU_STATES = (*map(str, GpuState), "idle")
_IDLE = len(GpuState)


class PageFilter(NamedTuple):
    text: str = ""
    gpu_states: Collection[str] = ()
    node_states: Collection[str] = ()


class PageView(NamedTuple):
    """The data for one page. Each array has an entry for every node, or for every GPU, of the cluster."""

    cluster: ClusterState
    now: float
    node_states: Codes
    gpu_states: Codes  # positions in GPU_STATES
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


class _IdleCheck(NamedTuple):
    lease: Lease
    checked_at: float
    idle: bool


class SearchIndex:
    """Searches nodes and GPUs by text. It keeps the text that changes only with the node table."""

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
        """Returns the nodes that match every word, and the GPUs that do so together with their node."""
        nodes, gpus = np.ones(len(self.table), np.bool_), np.ones(len(self.table.gpus), np.bool_)
        words = set(text.casefold().split())
        node_texts, gpu_texts = self._texts(cluster, leases) if words else ([], [])
        for word in words:
            on_node = np.array([word in each for each in node_texts], np.bool_)
            on_gpu = np.array([word in each for each in gpu_texts], np.bool_)
            nodes &= on_node
            gpus &= on_gpu | on_node[self.table.row_of_slot]
        return nodes, gpus

    def _texts(self, cluster: ClusterState, leases: Mapping[str, Lease]) -> tuple[list[str], list[str]]:
        nodes, gpus = self._node_texts.copy(), self._gpu_texts.copy()
        for row, reason in cluster.drains.items():
            nodes[row] += f" {reason.casefold()}"
        for uuid, text in _gpu_notes(cluster):
            if uuid in self._slot_of:
                gpus[self._slot_of[uuid]] += f" {text.casefold()}"
        for lease in leases.values():
            if not lease.live:
                continue
            request = lease.request
            text = f" {lease.id} {request.user} {request.job or ''}".casefold()
            for member in lease.members:
                if not member.gpus and member.node in self.table.row_of:
                    nodes[self.table.row_of[member.node]] += text
            for slot in self.slots_of(lease):
                gpus[slot] += text
        return nodes, gpus


def _describe(config: NodeConfig) -> str:
    labels = (f"{key}={value}" for key, value in config.labels.items())
    return " ".join((config.spec.name, config.spec.address, *labels))


def _gpu_notes(cluster: ClusterState) -> Iterator[tuple[str, str]]:
    """Yields GPUs' UUIDs with their drain reasons, their faults, and the users of their processes."""
    yield from cluster.gpu_drains.items()
    for status in cluster.statuses:
        for uuid, reading in status.sample.gpus.items() if status.sample else ():
            if reading.uses or reading.faults:
                yield uuid, " ".join((*reading.faults, *(use.user for use in reading.uses)))


class StatusPage:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._index: SearchIndex | None = None
        self._idle_checks: dict[str, _IdleCheck] = {}

    def view(self, wanted: PageFilter, page: int) -> PageView:
        """Returns one page. Pages count from 1, and a number past the end gives the last page."""
        published, now = self._ledger.state, self._ledger.clock()
        cluster, leases = published.cluster, published.allocations.leases
        index, node_states = self._index_of(cluster.table), cluster.states(now)
        table, gpus = cluster.table, cluster.gpu_states(node_states)

        idle_for = self._idle_times(leases.values(), cluster, now)
        idle = np.zeros(len(gpus), dtype=np.bool_)
        idle[[slot for lease_id in idle_for for slot in index.slots_of(leases[lease_id])]] = True
        is_fresh = (node_states > NodeState.STALE)[table.row_of_slot]
        gpus[idle & is_fresh & (gpus == GpuState.LEASED)] = _IDLE

        node_matches, gpu_matches = index.search(wanted.text, cluster, leases)
        if wanted.gpu_states:
            codes = [code for code, state in enumerate(GPU_STATES) if state in wanted.gpu_states]
            gpu_matches &= np.isin(gpus, codes)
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
            gpus,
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
        """Returns how long each idle lease has idled. A check is slow, so its result is kept a while."""
        known, checks, times = self._idle_checks, {}, {}
        for lease in leases:
            if lease.idle_since is None or not may_be_idle(lease, cluster, now):
                continue
            check = known.get(lease.id)
            if check is None or check.lease is not lease or now - check.checked_at > _IDLE_CHECK_INTERVAL:
                check = _IdleCheck(lease, now, idle_seconds(lease, cluster, now) is not None)
            checks[lease.id] = check
            if check.idle:
                times[lease.id] = now - lease.idle_since
        self._idle_checks = checks
        return times
