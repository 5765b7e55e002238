"""GPUs and their MIG slices."""

from collections.abc import Sequence

from promalloc_exporter import names
from promalloc_exporter.gpu.driver import Driver
from promalloc_exporter.gpu.health import Health
from promalloc_exporter.gpu.model import Card, Memory, Slice
from promalloc_exporter.readings import Readings
from promalloc_exporter.scraper import Scrape

_CARD_MEMORY = (names.GPU_MEMORY_TOTAL, names.GPU_MEMORY_USED, names.GPU_MEMORY_FREE)
_SLICE_MEMORY = (names.MIG_MEMORY_TOTAL, names.MIG_MEMORY_USED, names.MIG_MEMORY_FREE)


class GpuCollector:
    name = "gpu"

    def __init__(self, driver: Driver, health: Health) -> None:
        self._driver = driver
        self._health = health

    def collect(self, scrape: Scrape, readings: Readings) -> None:
        poll = self._driver.poll(scrape.driver_deadline)
        cards = {slot.position: slot.card for slot in poll.slots if slot.card}
        scrape.gpu_processes.set_result([process for card in cards.values() for process in card.users()])
        records = self._health.update(poll)

        readings.problems += poll.problems
        if poll.no_driver and records:
            readings.problems.append(
                "the NVIDIA driver is missing or not loaded; if the cards were removed, run --clear-fault all"
            )
        if poll.versions and poll.slots:
            readings.add(names.GPU_DRIVER_INFO, 1, **poll.versions._asdict())
        for uuid, record in records.items():
            readings.add(names.GPU_INFO, 1, uuid=uuid, index=str(record.index), model=record.model)
            if record.faults or self._health.vouches_for(uuid):
                readings.add(names.GPU_HEALTHY, not record.faults, uuid=uuid)
            for fault in record.faults:
                readings.add(names.GPU_FAULT, 1, uuid=uuid, reason=fault)
        for index, card in cards.items():
            _add_card(readings, card)
            peers = [str(i) for i, other in cards.items() if i != index and card.links.reach(other.links)]
            if peers:
                readings.add(names.GPU_NVLINK_INFO, 1, uuid=card.uuid, peers=",".join(peers))


def _add_card(readings: Readings, card: Card) -> None:
    uuid = card.uuid
    _add_memory(readings, _CARD_MEMORY, card.memory, uuid)
    for name, value in (
        (names.GPU_UNIFIED_MEMORY, card.unified_memory or None),
        (names.GPU_UTILIZATION, card.utilization),
        (names.GPU_COMPUTE_PROCESSES, None if card.processes is None else len(card.processes)),
        (names.GPU_TEMPERATURE, card.celsius),
        (names.GPU_POWER, card.watts),
        (names.GPU_POWER_LIMIT, card.limit_watts),
        (names.GPU_COMPUTE_CAPABILITY, card.compute_capability),
        (names.GPU_NUMA_NODE, card.numa_node),
        (names.GPU_MIG_ENABLED, None if card.slices is None else 1),
        (names.GPU_XIDS_WATCHED, card.xids_watched),
    ):
        readings.add(name, value, uuid=uuid)
    for clock, hertz in card.clock_hertz.items():
        readings.add(names.GPU_CLOCK, hertz, uuid=uuid, clock=clock)
    for reason, active in card.throttled.items():
        readings.add(names.GPU_THROTTLED, active, uuid=uuid, reason=reason)
    for part in card.slices or ():
        _add_slice(readings, part, parent=uuid)


def _add_slice(readings: Readings, part: Slice, parent: str) -> None:
    readings.add(names.MIG_INFO, 1, uuid=part.uuid, parent=parent, profile=part.profile, model=part.model)
    _add_memory(readings, _SLICE_MEMORY, part.memory, part.uuid)
    if part.processes is not None:
        readings.add(names.MIG_COMPUTE_PROCESSES, len(part.processes), uuid=part.uuid)


def _add_memory(readings: Readings, metrics: Sequence[str], memory: Memory | None, uuid: str) -> None:
    if memory:
        for name, size in zip(metrics, memory, strict=True):
            readings.add(name, size, uuid=uuid)
