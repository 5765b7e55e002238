"""Holds the whole cluster at one moment, from which every view of the status page is drawn."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import inf

from promalloc.cluster.memo import lazy, memoized
from promalloc.cluster.usage.waste import Waste, WasteKind
from promalloc.model.lease import Lease
from promalloc.model.request import Request
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.availability import Available, available, shown_gpu_states
from promalloc.scheduler.queue.pending import FRONT
from promalloc.scheduler.queue.what_if import held_rows
from promalloc.service.state import State
from promalloc.service.views.status import cluster_totals
from promalloc.service.views.trouble import Trouble

_MAX_COUNTS_KEPT = 256
# Recently ended leases by id, each with the time at which the page first found that it had ended.
LatelyEnded = Mapping[str, tuple[Lease, float]]


class Overview:
    """Holds a snapshot of the cluster for the status page, which all open pages share.

    The costly parts are computed when they are first needed.
    """

    def __init__(
        self,
        state: State,
        admission: Admission,
        trouble: Sequence[Trouble],
        waste: Sequence[Waste],
        lately_ended: LatelyEnded,
    ) -> None:
        self.cluster, self.now, self.holders = admission.cluster, admission.now, admission.holders
        self.trouble, self.waste, self.lately_ended = trouble, waste, lately_ended
        self.node_states = self.cluster.states(self.now)
        self.gpu_states = shown_gpu_states(admission, self.node_states)
        self.totals = cluster_totals(state, self.now, self.node_states, self.gpu_states)
        self.running = [each for each in state.allocations.leases.values() if each.live]
        self._admission = admission

    @lazy
    def waiting(self) -> list[Lease]:
        """Returns the waiting leases in the order of the queue."""
        return [lease for _, lease in self._admission.queue.after(self.cluster.table, FRONT)]

    @lazy
    def simulated_nodes(self) -> int:
        return sum(config.labels.get("simulated") == "true" for config in self.cluster.table.configs)

    @lazy
    def unused_gpus(self) -> dict[str, WasteKind]:
        """Returns the idle and the parked GPUs, by UUID."""
        unused = (each for each in self.waste if each.kind in (WasteKind.IDLE, WasteKind.PARKED))
        return {uuid: each.kind for each in unused for uuid in each.uuids}

    @lazy
    def problems_by_lease(self) -> dict[str, list[str]]:
        """Returns the kinds of trouble and of waste that each lease has."""
        kinds: dict[str, list[str]] = defaultdict(list)
        for found in (self.trouble, self.waste):
            for each in found:
                if each.lease and each.kind not in kinds[each.lease.id]:
                    kinds[each.lease.id].append(each.kind)
        return dict(kinds)

    @lazy
    def trouble_by_node(self) -> dict[str | None, list[Trouble]]:
        found = defaultdict(list)
        for each in self.trouble:
            found[each.node].append(each)
        return dict(found)

    @memoized(_MAX_COUNTS_KEPT)
    def available(self, terms: Request) -> dict[str, Available]:
        """Returns what a request with this user, team and time limit could have of each model."""
        return {model: available(self._admission, terms, model) for model in self.models}

    @lazy
    def models(self) -> list[str]:
        """Returns the models that can be granted: those with the most memory first, and MIG slices last."""
        table = self.cluster.table
        found = {
            model: table.gpus[gpus.argmax()]
            for model, gpus in table.gpus_by_model().items()
            if not table.is_split[gpus].all()
        }
        return sorted(found, key=lambda model: (bool(found[model].parent), -(found[model].memory or 0)))

    @lazy
    def taken_from(self) -> dict[int, float]:
        """Returns, by row, from when a node has a lease, a hold, a reservation, a drain or maintenance."""
        cluster, table, timeline = self.cluster, self.cluster.table, self.cluster.timeline
        leased = (
            row for row, node in enumerate(cluster.nodes) if any(each.lease.live for each in node.allocations)
        )
        held = (row for each in self.holders if each.hold for row in held_rows(table, each.hold))
        starts = {row: at for row, at in enumerate(timeline.maintenance_at.tolist()) if at < inf}
        starts |= {
            row: min(booked[0].start, starts.get(row, inf))
            for row, booked in timeline.reservations.items()
            if booked
        }
        return starts | dict.fromkeys((*leased, *held, *cluster.drains), self.now)
