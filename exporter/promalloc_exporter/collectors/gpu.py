"""Collects the metrics of GPUs and their MIG slices."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from promalloc_exporter import names
from promalloc_exporter.background import TaskRunner, wait_for_result
from promalloc_exporter.gpu.driver import NvmlDriver
from promalloc_exporter.gpu.health import FaultTracker
from promalloc_exporter.gpu.helper_programs import ClassifiedProcesses, classify_processes
from promalloc_exporter.gpu.model import DriverPoll, GpuActivity, GpuReading, MemoryInfo, MigSlice
from promalloc_exporter.gpu.pci import PciGpus
from promalloc_exporter.gpu.state_file import GpuRecord, inherit_state
from promalloc_exporter.host.processes import ProcessTable
from promalloc_exporter.host.programs import ProgramList
from promalloc_exporter.scraper import MetricSet, ScrapeContext
from promalloc_exporter.withdrawal import Withdrawal

log = logging.getLogger(__name__)

_GPU_MEMORY = (names.GPU_MEMORY_TOTAL, names.GPU_MEMORY_USED, names.GPU_MEMORY_FREE)
_SLICE_MEMORY = (names.MIG_MEMORY_TOTAL, names.MIG_MEMORY_USED, names.MIG_MEMORY_FREE)


class GpuCollector:
    """Polls the driver, updates the recorded faults, and reports every known GPU."""

    name = "gpu"

    def __init__(
        self,
        driver: NvmlDriver,
        fault_tracker: FaultTracker,
        withdrawal: Withdrawal,
        helper_programs: ProgramList,
    ) -> None:
        self._driver = driver
        self._fault_tracker = fault_tracker
        self._withdrawal = withdrawal
        self._released = False
        self._has_polled = False
        self._may_have_jobs = True
        self._helper_programs = helper_programs
        self._process_table = ProcessTable()
        self._process_reader = TaskRunner("gpu-programs")
        self._pci_gpus = PciGpus()
        self._logged_vendors: set[str] = set()

    def needs_scrape(self) -> bool:
        """Tells whether to collect now, without waiting for a scrape: after a withdrawal, rejoin or fault."""
        return self._should_release() != self._released or any(
            map(self._fault_tracker.is_fault, self._driver.pending_xids())
        )

    def collect(self, context: ScrapeContext, metrics: MetricSet) -> None:
        poll = self._poll(context.driver_deadline)
        readings = {polled.index: polled.reading for polled in poll.gpus if polled.reading}
        classified = self._classify_processes(readings.values(), context.programs_deadline)
        context.gpu_activity.set_result(_gpu_activity(poll, classified))
        if not poll.released:
            self._may_have_jobs = any(each.jobs for each in classified.values())
        if poll.gpus and not self._has_polled:
            self._has_polled = True
            inherit_state(
                self._withdrawal.directory, {polled.identity.uuid for polled in poll.gpus if polled.identity}
            )
        records = self._fault_tracker.update(poll)

        metrics.problems += poll.problems
        if poll.no_driver and records:
            metrics.problems.append(
                "the NVIDIA driver is missing or not loaded; if the GPUs were removed, run --clear-fault all"
            )
        self._add_unreadable(metrics, poll)
        if poll.versions and poll.gpus:
            metrics.add(names.GPU_DRIVER_INFO, 1, **poll.versions._asdict())
        for uuid, record in records.items():
            metrics.add(names.GPU_INFO, 1, uuid=uuid, index=str(record.index), model=record.model)
            if record.faults or self._fault_tracker.is_fully_checked(uuid):
                metrics.add(names.GPU_HEALTHY, not record.faults, uuid=uuid)
            for fault in record.faults:
                metrics.add(names.GPU_FAULT, 1, uuid=uuid, reason=fault)
            _add_slice_infos(metrics, uuid, record)
        for index, reading in readings.items():
            _add_gpu(metrics, reading, classified)
            # With this series, the allocator treats memory that no process holds as free. That is safe
            # only if every process was counted.
            if (
                reading.coherent_memory
                and classified[reading.uuid].all_counted
                and self._process_table.has_host_pids()
            ):
                metrics.add(names.GPU_COHERENT_MEMORY, 1, uuid=reading.uuid)
            peers = [
                str(i)
                for i, other in readings.items()
                if i != index and reading.links.is_connected_to(other.links)
            ]
            if peers:
                metrics.add(names.GPU_NVLINK_INFO, 1, uuid=reading.uuid, peers=",".join(peers))

    def _should_release(self) -> bool:
        try:
            return self._withdrawal.reason() is not None
        except OSError:  # the node collector reports it
            return False

    def _poll(self, deadline: float) -> DriverPoll:
        """Reads the GPUs through NVML.

        While the machine is withdrawn, NVML stays closed so that the GPUs can be reset. As long as jobs
        remain on them, it is still opened briefly at each scrape to measure those jobs.
        """
        was_released, self._released = self._released, self._should_release()
        if not self._released:
            poll = self._driver.poll(deadline)
        elif self._may_have_jobs or not was_released:
            poll = self._driver.poll(deadline)
            final_poll = self._driver.release(deadline)
            poll.xids += final_poll.xids
            poll.problems += final_poll.problems
        else:
            poll = self._driver.release(deadline)
        if self._driver.is_open:
            self._withdrawal.gpus_open.set()
        else:
            self._withdrawal.gpus_open.clear()
        return poll

    def _add_unreadable(self, metrics: MetricSet, poll: DriverPoll) -> None:
        """Reports the GPUs that are on the PCI bus but that NVML does not list, and logs each vendor once."""
        # A driver that is failing or closed lists nothing, but that does not make its GPUs unsupported.
        has_nvidia_driver = bool(poll.gpus or poll.problems or poll.released)
        for vendor, count in self._pci_gpus.unreadable(has_nvidia_driver=has_nvidia_driver).items():
            metrics.add(names.UNREADABLE_GPUS, count, vendor=vendor)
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

    def _classify_processes(
        self, readings: Iterable[GpuReading], deadline: float
    ) -> dict[str, ClassifiedProcesses]:
        """Returns the jobs and helpers on each GPU and each MIG slice, by UUID."""
        devices: list[tuple[GpuReading | MigSlice, float | None]] = []
        for reading in readings:
            devices.append((reading, reading.utilization))
            devices += [(mig_slice, None) for mig_slice in reading.slices or ()]
        lists = [
            each for device, _ in devices for each in (device.processes.compute, device.processes.graphics)
        ]
        pids = [process.pid for each in lists for process in each or ()]
        try:
            # Reading a command line blocks while its process is stuck in the kernel.
            processes = wait_for_result(
                self._process_reader.start(partial(self._process_table.with_ancestors, pids)), deadline
            )
        except (OSError, RuntimeError):
            processes = {}
        return {
            device.uuid: classify_processes(
                device.processes, device.memory, utilization, processes, self._helper_programs
            )
            for device, utilization in devices
        }


def _gpu_activity(poll: DriverPoll, classified: Mapping[str, ClassifiedProcesses]) -> GpuActivity:
    # A GPU in MIG mode may also list the processes of its slices, which must count once.
    mig_parents = {
        polled.reading.uuid for polled in poll.gpus if polled.reading and polled.reading.slices is not None
    }
    return GpuActivity(
        jobs=[job for uuid, each in classified.items() if uuid not in mig_parents for job in each.jobs or ()],
        helper_pids={helper.pid for each in classified.values() for helper in each.helpers},
        gpus={polled.index: polled.identity for polled in poll.gpus if polled.reading and polled.identity},
    )


def _add_gpu(metrics: MetricSet, reading: GpuReading, classified: Mapping[str, ClassifiedProcesses]) -> None:
    uuid = reading.uuid
    jobs, helpers, has_mps_server, _ = classified[uuid]
    _add_memory(metrics, _GPU_MEMORY, reading.memory, uuid)
    for name, value in (
        (names.GPU_UNIFIED_MEMORY, reading.unified_memory or None),
        (names.GPU_UTILIZATION, reading.utilization),
        (names.GPU_COMPUTE_PROCESSES, None if jobs is None else len(jobs)),
        (names.GPU_HELPER_MEMORY, sum(helper.memory_bytes or 0 for helper in helpers) or None),
        (names.GPU_COMPUTE_MODE, reading.compute_mode or None),
        (names.GPU_MPS_ENABLED, has_mps_server or None),
        (names.GPU_TEMPERATURE, reading.celsius),
        (names.GPU_POWER, reading.watts),
        (names.GPU_POWER_LIMIT, reading.limit_watts),
        (names.GPU_COMPUTE_CAPABILITY, reading.compute_capability),
        (names.GPU_NUMA_NODE, reading.numa_node),
        (names.GPU_MIG_ENABLED, None if reading.slices is None else 1),
        (names.GPU_XIDS_WATCHED, reading.xids_watched),
    ):
        metrics.add(name, value, uuid=uuid)
    for clock, hertz in reading.clock_hertz.items():
        metrics.add(names.GPU_CLOCK, hertz, uuid=uuid, clock=clock)
    for reason, active in reading.throttled.items():
        metrics.add(names.GPU_THROTTLED, active, uuid=uuid, reason=reason)
    for mig_slice in reading.slices or ():
        _add_slice(metrics, mig_slice, classified[mig_slice.uuid])


def _add_slice_infos(metrics: MetricSet, parent: str, record: GpuRecord) -> None:
    for uuid, mig_slice in record.slices.items():
        metrics.add(
            names.MIG_INFO,
            1,
            uuid=uuid,
            parent=parent,
            gpu_instance="" if mig_slice.gpu_instance is None else str(mig_slice.gpu_instance),
            profile=mig_slice.profile,
            model=f"{record.model} MIG {mig_slice.profile}",
        )


def _add_slice(metrics: MetricSet, mig_slice: MigSlice, classified: ClassifiedProcesses) -> None:
    _add_memory(metrics, _SLICE_MEMORY, mig_slice.memory, mig_slice.uuid)
    if classified.jobs is not None:
        metrics.add(names.MIG_COMPUTE_PROCESSES, len(classified.jobs), uuid=mig_slice.uuid)


def _add_memory(
    metrics: MetricSet, metric_names: Sequence[str], memory: MemoryInfo | None, uuid: str
) -> None:
    if memory:
        for name, size in zip(metric_names, memory, strict=True):
            metrics.add(name, size, uuid=uuid)
