"""Remembers cards that left their node's list. The inventory forgets them, as after a reboot."""

from promalloc.core.fleet import Fleet
from promalloc.core.hardware import NodeSpec
from promalloc.service.node_trouble import LOST_FAULT, FleetView, GpuProblem, GpuTrouble

REMEMBERED_FOR = 86_400.0


class VanishedGpus:
    def __init__(self) -> None:
        self._before: Fleet | None = None
        self._gone: dict[str, tuple[GpuTrouble, float]] = {}  # by UUID, with the time it went

    def follow(self, view: FleetView) -> list[GpuTrouble]:
        """A card is forgotten when it is back anywhere, or its node is drained or forgotten."""
        before, catalog = self._before, view.fleet.catalog
        self._before = view.fleet
        if before and before.catalog is not catalog:
            for row, old in enumerate(before.catalog.specs):
                if (now_at := catalog.row_of.get(old.name)) is not None:
                    gone = _gone_from(before, row, catalog.specs[now_at])
                    self._gone.update((gpu.uuid, (gpu, view.now)) for gpu in gone)
            for back in catalog.gpus if self._gone else ():
                self._gone.pop(back.uuid, None)
        missing = []
        for gpu, since in list(self._gone.values()):
            at = catalog.row_of.get(gpu.node)
            if at is None or not view.in_service[at] or view.now > since + REMEMBERED_FOR:
                del self._gone[gpu.uuid]
            elif view.heard[at]:
                missing.append(gpu)
        return missing


def _gone_from(before: Fleet, row: int, new: NodeSpec) -> list[GpuTrouble]:
    old = before.catalog.specs[row]
    if old.gpus == new.gpus:
        return []
    cards, kept = (
        [gpu for gpu in old.gpus if not gpu.parent],
        {gpu.uuid for gpu in new.gpus if not gpu.parent},
    )
    if len(kept) >= len(cards):
        return []  # swapped, not lost
    return [
        GpuTrouble(old.name, gpu.uuid, gpu.index, GpuProblem.MISSING, "unlisted")
        for gpu in cards
        if gpu.uuid not in kept
        and gpu.uuid not in before.card_drains
        # Our exporter lists a lost card until an operator clears it.
        and LOST_FAULT not in before.reading(row, gpu.uuid).faults
    ]
