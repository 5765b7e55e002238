"""What a poll of the driver finds. None stands for a reading that could not be taken."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import NamedTuple

UNKNOWN_MODEL = "unknown"


class GpuIdentity(NamedTuple):
    uuid: str
    model: str


class MemoryInfo(NamedTuple):
    total: int
    used: int
    free: int


class GpuProcess(NamedTuple):
    uuid: str
    pid: int
    memory_bytes: int | None


class ProcessLists(NamedTuple):
    """The processes that the driver lists on a GPU or a MIG slice."""

    compute: list[GpuProcess] | None
    """With the clients of an MPS server."""
    graphics: list[GpuProcess] | None
    mps_clients: int | None


class NvLinks(NamedTuple):
    """A GPU's active NVLinks."""

    bus_id: str | None
    remote_bus_ids: frozenset[str]
    switched: bool

    def is_connected_to(self, other: "NvLinks") -> bool:
        direct = other.bus_id in self.remote_bus_ids and self.bus_id in other.remote_bus_ids
        return direct or (self.switched and other.switched)


class MigSlice(NamedTuple):
    uuid: str
    gpu_instance: int | None
    """Slices of one GPU instance share its memory."""
    profile: str
    memory: MemoryInfo | None
    processes: ProcessLists


class Condition(StrEnum):
    """A fault that the driver reports for as long as it lasts, so that no operator has to clear it."""

    NEEDS_RESET = auto()
    NEEDS_REBOOT = auto()
    NEEDS_RECOVERY = auto()
    INSUFFICIENT_POWER = auto()
    IRQ_ISSUE = auto()


@dataclass(frozen=True)
class GpuReading:
    uuid: str
    memory: MemoryInfo | None
    unified_memory: bool
    coherent_memory: bool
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
    recovery_action: Condition | None
    xids_watched: bool
    failed: frozenset[str]
    """Vital readings that failed this time, so that the GPU's health is unknown."""


class PollStatus(Enum):
    OK = auto()
    LOST = auto()
    UNUSABLE = auto()
    """The driver will not open the GPU, and says why."""
    FAILED = auto()
    """It hung or gave an error that may be the driver's, so nothing is known of the GPU."""
    FORBIDDEN = auto()
    """This user or container may not use the GPU."""


@dataclass(frozen=True)
class PolledGpu:
    """One of the driver's indices."""

    index: int
    status: PollStatus
    identity: GpuIdentity | None
    reading: GpuReading | None = None
    fault: Condition | None = None
    """Why the GPU is unusable."""
    error: str = ""
    """Why the reading failed."""


class GpuActivity(NamedTuple):
    """What the gpu collector hands over to the usage collector."""

    jobs: list[GpuProcess]
    helper_pids: set[int]
    gpus: dict[int, GpuIdentity]
    """The GPUs that answered, by index."""


class DriverVersions(NamedTuple):
    driver_version: str
    cuda_version: str


@dataclass
class DriverPoll:
    gpus: list[PolledGpu] = field(default_factory=list)
    xids: list[tuple[str, int]] = field(default_factory=list)
    """UUIDs and codes, since the last poll."""
    versions: DriverVersions | None = None
    problems: list[str] = field(default_factory=list)
    """Why the driver as a whole failed. What went wrong with one GPU is in its slot."""
    released: bool = False
    """NVML is shut down on purpose, so nothing was read."""
    no_driver: bool = False
    """The library or the kernel module is missing, as on a machine without GPUs."""
