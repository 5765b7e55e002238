"""Holds what telemetry knows at one moment. None means unknown, and times are on the allocator's clock."""

from collections.abc import Mapping
from enum import Enum, auto
from math import inf

from msgspec import Struct

from promalloc.model.hardware import NodeSpec


class Use(Struct, frozen=True, gc=False):
    """The processes of one user and lease, on a host or on a GPU. `lease` is empty if untagged."""

    user: str
    lease: str
    processes: int
    memory: int | None = None
    cpus: int | None = None
    oldest_age: float | None = None


class UntaggedUse(Struct, frozen=True, gc=False):
    """The processes of one user on a host that name no lease, as far as the exporter can see."""

    memory: int | None = None
    cpus: int | None = None  # thousandths
    gpu_job_cpus: int = 0  # the part of `cpus` used by processes that hold a GPU, and by their descendants
    newest_work_age: float | None = None  # None if all are such processes, or belong to an idle login


class ComputeMode(Enum):
    """How many processes the driver lets run on a GPU at once."""

    SHARED = auto()  # any number: the default mode, or the exclusive mode behind MPS
    EXCLUSIVE = auto()
    PROHIBITED = auto()


class GpuSample(Struct, frozen=True, gc=False):
    """One GPU's readings in one scrape."""

    healthy: bool | None = None
    used: int | None = None
    processes: int | None = None
    utilization: float | None = None
    temperature: float | None = None
    faults: tuple[str, ...] = ()
    uses: tuple[Use, ...] = ()
    compute_mode: ComputeMode = ComputeMode.SHARED
    helper_memory: int = 0  # the part of `used` that helper programs hold; `processes` leaves them out


class NodeSample(Struct, frozen=True, gc=False):
    """One complete scrape of a node. `taken_at` is when the scrape began, so no reading in it is older."""

    taken_at: float
    cpus_used: int
    memory_used: int
    gpus: Mapping[str, GpuSample] = {}
    all_gpus_listed: bool = True
    load: float | None = None
    disk_free: int | None = None
    uses: tuple[Use, ...] = ()
    resident: frozenset[str] = frozenset()  # loaded models, in lower case
    listening: frozenset[int] = frozenset()  # ports
    booted_at: float | None = None  # on the node's own clock
    withdrawn: str | None = None  # by the machine's owner: the reason, which may be empty
    untagged: Mapping[str, UntaggedUse] = {}  # by user; `uses` has only the tagged processes
    unreadable_gpus: Mapping[str, int] = {}  # how many GPUs the exporter cannot read, by vendor
    misnumbered_gpus: frozenset[str] = frozenset()  # UUIDs that share an index, or that have several
    notes: tuple[str, ...] = ()  # for people: why some GPUs get no work
    all_uses_listed: bool = True  # false while the exporter fails to read the processes
    # This is on the node's own clock. It is set only for other exporters, which forget faults.
    gpus_read_at: float | None = None


def unknown_gpu(index: int, why: str) -> str:
    """Returns the line for `NodeSample.notes` that says why a GPU is unknown."""
    return f"GPU {index} is unknown, because {why}"


class Report(Struct, frozen=True, gc=False):
    """The state of one scrape target. Until its first complete scrape, it has no sample and no hardware."""

    spec: NodeSpec
    sample: NodeSample | None
    up: bool
    scraped_at: float
    interval: float | None = None
    last_down_at: float = -inf
    problem: str | None = None  # why the newest scrape cannot be used


class Signal(Struct, frozen=True):
    """The values of an operator's query, by GPU UUID or by node name."""

    values: Mapping[str, float]
    per_gpu: bool = False
    default: float | None = None


class Snapshot(Struct, frozen=True):
    """The reports of all scrape targets, and the values of the operators' signals.

    Having no reports means that nothing is known yet, unless `has_no_targets` is set.
    """

    reports: tuple[Report, ...] = ()
    signals: Mapping[str, Signal] = {}  # a query that failed is left out
    has_no_targets: bool = False
    is_part: bool = False  # the first read is still under way, so some nodes are missing

    @property
    def is_whole(self) -> bool:
        """Tells whether every scrape target is accounted for."""
        return not self.is_part and (bool(self.reports) or self.has_no_targets)
