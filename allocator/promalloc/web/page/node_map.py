"""Renders the map: one page of nodes, each with its GPUs and those who have them."""

from collections import Counter
from collections.abc import Iterable

from promalloc.cluster.gpu_states import FreeGpu, GpuState
from promalloc.cluster.usage.fleet_time import foreign_users
from promalloc.model.lease import Lease
from promalloc.model.node import NodeState
from promalloc.model.snapshot import GpuSample, NodeSample
from promalloc.model.units import MILLI
from promalloc.scheduler.queue.what_if import held_rows
from promalloc.service.views.page_search import PageFilter
from promalloc.service.views.status_page import SharedView
from promalloc.web.page.lease_lists import lease_row
from promalloc.web.page.paging import Json, one_page, without_empty
from promalloc.web.schemas.events import event_view

NODES_PER_PAGE = 120
MAX_NAMED = 4  # leases or users listed for one GPU, or for one node's CPUs; the rest are only counted


def render(view: SharedView, wanted: PageFilter, page: int) -> Json:
    overview, tiles = view.overview, _Tiles(view, wanted)
    rows, place = one_page(tiles.rows, page, NODES_PER_PAGE)
    return place | {
        "nodes": list(map(tiles.node, rows)),
        "leases": {name: lease_row(lease, overview) for name, lease in tiles.leases.items()},
        "flags": Counter(map(str, overview.unused_gpus.values()))
        | Counter(missing=sum(each.kind == "gpu_missing" for each in overview.trouble)),
        "events": list(map(event_view, view.events)),
    }


class _Tiles:
    """Renders nodes, and collects the leases that they name."""

    def __init__(self, view: SharedView, wanted: PageFilter) -> None:
        self.rows, self._gpu_matches = view.search.places(wanted)
        self.leases: dict[str, Lease] = {}
        self._overview, self._cluster = view.overview, view.overview.cluster

    def node(self, row: int) -> Json:
        overview, cluster, state = self._overview, self._cluster, NodeState(self._overview.node_states[row])
        config, free, name = cluster.table.configs[row], cluster.nodes[row], cluster.table.specs[row].name
        sample = cluster.statuses[row].sample if state > NodeState.STALE else None
        gpus, trouble = (
            enumerate(free.gpus, cluster.table.slots(row).start),
            overview.trouble_by_node.get(name, ()),
        )
        listed, maintenance = (
            {gpu.uuid for gpu in config.spec.gpus},
            cluster.timeline.maintenance.get(name, ()),
        )
        without_gpus = (
            held.lease
            for held in free.allocations
            if held.lease.live and not any(gpu.uuid in listed for gpu in held.member.gpus)
        )
        return without_empty(
            name=name,
            state=str(state),
            reason=cluster.reason(row, state, overview.now),
            # If the node is worse than draining, `reason` explains that instead of the drain.
            drain=cluster.drains.get(row) if state < NodeState.DRAINING else None,
            is_drained=row in cluster.drains,
            planned_maintenance=[each.start for each in maintenance if not each.has_begun],
            trouble=[
                each.detail for each in trouble if each.lease or each.kind in ("gpu_missing", "gpu_hot")
            ][: 2 * MAX_NAMED],
            missing_gpus=[
                each.detail for each in trouble if each.kind == "gpu_missing" and each.gpu not in listed
            ],
            address=config.spec.address,
            cpus=config.cpus / MILLI,
            free_cpus=free.cpus / MILLI if state is NodeState.READY else 0,
            memory=config.memory,
            free_memory=free.memory if state is NodeState.READY else 0,
            gpus=[self._gpu(row, slot, free_gpu, sample) for slot, free_gpu in gpus],
            **self._named(without_gpus),
        )

    def _gpu(self, row: int, slot: int, free_gpu: FreeGpu, sample: NodeSample | None) -> Json:
        cluster, state = self._cluster, GpuState(self._overview.gpu_states.item(slot))
        gpu, drains = cluster.table.gpus[slot], cluster.gpu_drains
        reading = (sample and sample.gpus.get(gpu.uuid)) or GpuSample()
        users = foreign_users(cluster, slot) if reading.uses and not gpu.split else []
        holders = (
            self._waiting_for(row, slot)
            if state is GpuState.HELD
            else (each.lease for each in free_gpu.allocations)
        )
        return without_empty(
            uuid=gpu.uuid,
            index=gpu.index,
            model=gpu.model,
            state=str(state),
            unused=self._overview.unused_gpus.get(gpu.uuid),
            slice=gpu.parent is not None,
            filtered_out=not self._gpu_matches[slot],
            memory=gpu.memory,
            used=reading.used,
            utilization=reading.utilization,
            temperature=reading.temperature,
            faults=", ".join(reading.faults) or None,
            drain=drains.get(gpu.uuid, drains.get(gpu.parent or "")),
            foreign_users=", ".join(
                users[:MAX_NAMED] + [f"{len(users) - MAX_NAMED} more"] * (len(users) > MAX_NAMED)
            )
            or None,
            reservation=self._next_reservation(row, slot),
            **self._named(holders),
        )

    def _waiting_for(self, row: int, slot: int) -> Iterable[Lease]:
        table = self._cluster.table
        for lease in self._overview.holders:
            members = held_rows(table, lease.hold).get(row, ()) if lease.hold else ()
            if any(slot in table.slots_of(each) for each in members):
                yield lease

    def _next_reservation(self, row: int, slot: int) -> Json | None:
        timeline = self._cluster.timeline
        own = (each for each in timeline.reservations.get(row, ()) if slot in timeline.slots_of[each.id])
        return next(({"user": each.request.user, "start": each.start, "end": each.end} for each in own), None)

    def _named(self, leases: Iterable[Lease]) -> Json:
        """Lists the first few leases by id, and adds them to `leases`."""
        distinct = list({lease.id: lease for lease in leases}.values())
        for lease in distinct[:MAX_NAMED]:
            # A released member looks like an ended lease, so prefer a live copy of the same lease.
            if lease.live or lease.id not in self.leases:
                self.leases[lease.id] = lease
        return {
            "leases": [lease.id for lease in distinct[:MAX_NAMED]] or None,
            "more_leases": len(distinct[MAX_NAMED:]) or None,
        }
