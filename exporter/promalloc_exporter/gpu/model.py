"""Defines the values that a poll of the driver returns. None stands for a reading that could not be taken."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import NamedTuple

UNKNOWN_MODEL = "unknown"


class GpuIdentity(NamedTuple):
    uuid: str
    model: str


class MemoryInfo(NamedTuple):
    """The memory of a GPU or MIG slice, in bytes."""

    total: int
    used: int
    free: int


class GpuProcess(NamedTuple):
    """A process on the GPU or MIG slice with this UUID."""

    uuid: str
    pid: int
    memory_bytes: int | None


class ProcessLists(NamedTuple):
    """The processes that the driver lists on a GPU or a MIG slice."""

    compute: list[GpuProcess] | None
    """The compute processes, including the clients of an MPS server."""
    graphics: list[GpuProcess] | None
    mps_clients: int | None


class NvLinks(NamedTuple):
    """A GPU's active NVLinks."""

    bus_id: str | None
    remote_bus_ids: frozenset[str]
    switched: bool
    """Whether a link leads to an NVSwitch, which connects all the GPUs that are attached to it."""

    def is_connected_to(self, other: "NvLinks") -> bool:
        direct = other.bus_id in self.remote_bus_ids and self.bus_id in other.remote_bus_ids
        return direct or (self.switched and other.switched)


class MigSlice(NamedTuple):
    """One partition of a GPU in MIG mode."""

    uuid: str
    gpu_instance: int | None
    """Slices of one GPU instance share its memory."""
    profile: str
    memory: MemoryInfo | None
    processes: ProcessLists


class DriverFault(StrEnum):
    """A fault that the driver reports for as long as it lasts, so that no operator has to clear it."""

    NEEDS_RESET = auto()
    NEEDS_REBOOT = auto()
    NEEDS_RECOVERY = auto()
    INSUFFICIENT_POWER = auto()
    IRQ_ISSUE = auto()


@dataclass(frozen=True)
class GpuReading:
    """Everything that one poll read from one GPU."""

    uuid: str
    memory: MemoryInfo | None
    unified_memory: bool
    """Whether the GPU has no memory of its own, and uses the host's RAM."""
    coherent_memory: bool
    """Whether Linux manages the GPU's memory as a NUMA node."""
    compute_mode: int | None
    utilization: float | None
    processes: ProcessLists
    celsius: float | None
    watts: float | None
    limit_watts: float | None
    clock_hertz: dict[str, float | None]
    throttled: dict[str, bool]
    compute_capability: float | None
    numa_node: int | None
    links: NvLinks
    slices: list[MigSlice] | None
    """None unless the GPU is in MIG mode."""
    uncorrected_ecc_errors: int | None
    remap_failed: bool
    recovery_action: DriverFault | None
    xids_watched: bool
    failed: frozenset[str]
    """The required readings that failed in this poll. If there are any, the GPU's health is unknown."""


class PollStatus(Enum):
    """Whether a GPU could be read, and if not, why."""

    OK = auto()
    LOST = auto()
    """The GPU has fallen off the bus."""
    UNUSABLE = auto()
    """The driver will not open the GPU, and says why."""
    FAILED = auto()
    """The read hung, or gave an error that may be the driver's, so nothing is known about the GPU."""
    FORBIDDEN = auto()
    """This user or container may not use the GPU."""


@dataclass(frozen=True)
class PolledGpu:
    """The result of polling one of the driver's GPU indices. `reading` is set only if the status is OK."""

    index: int
    status: PollStatus
    identity: GpuIdentity | None
    reading: GpuReading | None = None
    fault: DriverFault | None = None
    """Why the GPU is unusable."""
    error: str = ""
    """Why the reading failed."""


class GpuActivity(NamedTuple):
    """The processes on the GPUs, which the gpu collector passes to the usage collector."""

    jobs: list[GpuProcess]
    helper_pids: set[int]
    gpus: dict[int, GpuIdentity]
    """The GPUs that answered, by index."""


class DriverVersions(NamedTuple):
    driver_version: str
    cuda_version: str


@dataclass
class DriverPoll:
    """The result of polling the driver and all of its GPUs once."""

    gpus: list[PolledGpu] = field(default_factory=list)
    xids: list[tuple[str, int]] = field(default_factory=list)
    """The Xid errors since the last poll, each as a GPU's UUID and a code."""
    versions: DriverVersions | None = None
    problems: list[str] = field(default_factory=list)
    """Why the driver as a whole failed. The failure of a single GPU is in its entry in `gpus`."""
    released: bool = False
    """NVML is shut down on purpose, so nothing was read."""
    no_driver: bool = False
    """The library or the kernel module is missing, as on a machine without GPUs."""
