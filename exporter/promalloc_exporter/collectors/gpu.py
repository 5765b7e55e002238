"""GPUs and their MIG slices."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from promalloc_exporter import names
from promalloc_exporter.background import Worker, result_by
from promalloc_exporter.gpu.driver import Driver
from promalloc_exporter.gpu.health import Health
from promalloc_exporter.gpu.helpers import Occupants, find_occupants
from promalloc_exporter.gpu.model import Card, GpuUse, Memory, Poll, Slice
from promalloc_exporter.gpu.pci import PciGpus
from promalloc_exporter.gpu.state_file import Record, inherit_state
from promalloc_exporter.host.processes import ProcessTable
from promalloc_exporter.host.programs import ProgramList
from promalloc_exporter.scraper import Readings, Scrape
from promalloc_exporter.withdrawal import Withdrawal

log = logging.getLogger(__name__)

_GPU_MEMORY = (names.GPU_MEMORY_TOTAL, names.GPU_MEMORY_USED, names.GPU_MEMORY_FREE)
_SLICE_MEMORY = (names.MIG_MEMORY_TOTAL, names.MIG_MEMORY_USED, names.MIG_MEMORY_FREE)


class GpuCollector:
    name = "gpu"

    def __init__(
        self, driver: Driver, health: Health, withdrawal: Withdrawal, helper_programs: ProgramList
    ) -> None:
        self._driver = driver
        self._health = health
        self._withdrawal = withdrawal
        self._released = False
        self._has_polled = False
        self._may_have_jobs = True
        self._helper_programs = helper_programs
        self._table = ProcessTable()
        self._table_reader = Worker("gpu-programs")
        self._pci_gpus = PciGpus()
        self._logged_vendors: set[str] = set()

    def has_news(self) -> bool:
        """Returns whether something has happened that should not wait for the next scrape."""
        return self._should_release() != self._released or any(
            map(self._health.is_fault, self._driver.waiting_xids())
        )

    def collect(self, scrape: Scrape, readings: Readings) -> None:
        poll = self._poll(scrape.driver_deadline)
        cards = {slot.position: slot.card for slot in poll.slots if slot.card}
        occupants = self._occupants(cards.values(), scrape.programs_deadline)
        scrape.gpu_use.set_result(_gpu_use(poll, occupants))
        if not poll.released:
            self._may_have_jobs = any(each.jobs for each in occupants.values())
        if poll.slots and not self._has_polled:
            self._has_polled = True
            inherit_state(
                self._withdrawal.directory, {slot.identity.uuid for slot in poll.slots if slot.identity}
            )
        records = self._health.update(poll)

        readings.problems += poll.problems
        if poll.no_driver and records:
            readings.problems.append(
                "the NVIDIA driver is missing or not loaded; if the GPUs were removed, run --clear-fault all"
            )
        self._add_unreadable(readings, poll)
        if poll.versions and poll.slots:
            readings.add(names.GPU_DRIVER_INFO, 1, **poll.versions._asdict())
        for uuid, record in records.items():
            readings.add(names.GPU_INFO, 1, uuid=uuid, index=str(record.index), model=record.model)
            if record.faults or self._health.vouches_for(uuid):
                readings.add(names.GPU_HEALTHY, not record.faults, uuid=uuid)
            for fault in record.faults:
                readings.add(names.GPU_FAULT, 1, uuid=uuid, reason=fault)
            _add_slice_infos(readings, uuid, record)
        for index, card in cards.items():
            _add_gpu(readings, card, occupants)
            # The allocator takes memory that no process holds for free, so no process may be missing.
            if card.coherent_memory and occupants[card.uuid].all_counted and self._table.has_host_pids():
                readings.add(names.GPU_COHERENT_MEMORY, 1, uuid=card.uuid)
            peers = [str(i) for i, other in cards.items() if i != index and card.links.reach(other.links)]
            if peers:
                readings.add(names.GPU_NVLINK_INFO, 1, uuid=card.uuid, peers=",".join(peers))

    def _should_release(self) -> bool:
        try:
            return self._withdrawal.reason() is not None
        except OSError:  # the node collector reports it
            return False

    def _poll(self, deadline: float) -> Poll:
        """Reads the GPUs. While the machine is withdrawn, NVML is open only briefly, and only for jobs."""
        was_released, self._released = self._released, self._should_release()
        if not self._released:
            poll = self._driver.poll(deadline)
        elif self._may_have_jobs or not was_released:
            poll = self._driver.poll(deadline)
            closing = self._driver.release(deadline)
            poll.xids += closing.xids
            poll.problems += closing.problems
        else:
            poll = self._driver.release(deadline)
        if self._driver.is_open:
            self._withdrawal.gpus_open.set()
        else:
            self._withdrawal.gpus_open.clear()
        return poll

    def _add_unreadable(self, readings: Readings, poll: Poll) -> None:
        # A driver that fails is reported as such, and may well have GPUs.
        for vendor, count in self._pci_gpus.unreadable(
            nvml_lists_gpus=bool(poll.slots or poll.problems or poll.released)
        ).items():
            readings.add(names.UNREADABLE_GPUS, count, vendor=vendor)
            if vendor not in self._logged_vendors:
                self._logged_vendors.add(vendor)
                cause = (
                    "NVIDIA's driver or its library libnvidia-ml.so.1 is missing, or does not support them"
                    if vendor == "NVIDIA"
                    else "the exporter reads only NVIDIA's GPUs"
                )
                log.warning(
                    "this machine has %d %s GPU(s) that cannot be read or leased: %s", count, vendor, cause
                )

    def _occupants(self, cards: Iterable[Card], deadline: float) -> dict[str, Occupants]:
        """Returns what is on each GPU and each MIG slice, by UUID."""
        devices: list[tuple[Card | Slice, float | None]] = []
        for card in cards:
            devices += [(card, card.utilization), *((part, None) for part in card.slices or ())]
        lists = [
            each for device, _ in devices for each in (device.processes.compute, device.processes.graphics)
        ]
        pids = [process.pid for each in lists for process in each or ()]
        try:
            # Reading a command line blocks while its process is stuck in the kernel.
            processes = result_by(
                self._table_reader.start(partial(self._table.with_ancestors, pids)), deadline
            )
        except (OSError, RuntimeError):
            processes = {}
        return {
            device.uuid: find_occupants(
                device.processes, device.memory, load, processes, self._helper_programs
            )
            for device, load in devices
        }


def _gpu_use(poll: Poll, occupants: Mapping[str, Occupants]) -> GpuUse:
    # A GPU in MIG mode may also list the processes of its slices, which must count once.
    split = {slot.card.uuid for slot in poll.slots if slot.card and slot.card.slices is not None}
    return GpuUse(
        jobs=[job for uuid, each in occupants.items() if uuid not in split for job in each.jobs or ()],
        helper_pids={helper.pid for each in occupants.values() for helper in each.helpers},
        gpus={slot.position: slot.identity for slot in poll.slots if slot.card and slot.identity},
    )


def _add_gpu(readings: Readings, card: Card, occupants: Mapping[str, Occupants]) -> None:
    uuid = card.uuid
    jobs, helpers, has_mps_server, _ = occupants[uuid]
    _add_memory(readings, _GPU_MEMORY, card.memory, uuid)
    for name, value in (
        (names.GPU_UNIFIED_MEMORY, card.unified_memory or None),
        (names.GPU_UTILIZATION, card.utilization),
        (names.GPU_COMPUTE_PROCESSES, None if jobs is None else len(jobs)),
        (names.GPU_HELPER_MEMORY, sum(helper.memory_bytes or 0 for helper in helpers) or None),
        (names.GPU_COMPUTE_MODE, card.compute_mode or None),
        (names.GPU_MPS_ENABLED, has_mps_server or None),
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
        _add_slice(readings, part, occupants[part.uuid])


def _add_slice_infos(readings: Readings, parent: str, record: Record) -> None:
    for uuid, part in record.slices.items():
        readings.add(
            names.MIG_INFO,
            1,
            uuid=uuid,
            parent=parent,
            gpu_instance="" if part.gpu_instance is None else str(part.gpu_instance),
            profile=part.profile,
            model=f"{record.model} MIG {part.profile}",
        )


def _add_slice(readings: Readings, part: Slice, occupants: Occupants) -> None:
    _add_memory(readings, _SLICE_MEMORY, part.memory, part.uuid)
    if occupants.jobs is not None:
        readings.add(names.MIG_COMPUTE_PROCESSES, len(occupants.jobs), uuid=part.uuid)


def _add_memory(readings: Readings, metrics: Sequence[str], memory: Memory | None, uuid: str) -> None:
    if memory:
        for name, size in zip(metrics, memory, strict=True):
            readings.add(name, size, uuid=uuid)
