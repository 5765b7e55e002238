"""Describes what a job asks for."""

from typing import Literal

from msgspec import Struct

from promalloc.model.resources import RESOURCE_NAMES, Resources
from promalloc.model.units import MILLI

DEFAULT_TTL = 3600.0
ANONYMOUS = "anonymous"
MAX_GPUS = 1024
MAX_CPUS = 100_000
MAX_WORKERS = 10_000
MAX_PRIORITY = 1_000_000
DEFAULT_GRACE = 30.0  # for a preemptible job
MAX_GRACE = 600.0

LabelSelection = tuple[tuple[str, tuple[str, ...]], ...]
Coordinates = tuple[float, float]  # latitude and longitude


# What one worker can ask for. Request and Group both have these fields, since both are stored formats.
WORKER_FIELDS = (*RESOURCE_NAMES, "disk", "gpu_model", "min_gpu_memory")


class Group(Struct, frozen=True, omit_defaults=True):
    """A group of identical workers, or the head. The fields mean the same as in a Request."""

    name: str | None = None
    workers: int = 1
    gpus: int | None = None
    vram: int | None = None
    cpus: int | None = None
    memory: int | None = None
    disk: int | None = None
    gpu_model: tuple[str, ...] | None = None
    min_gpu_memory: int | None = None
    select: LabelSelection = ()
    own_node: bool = False


class Request(Struct, frozen=True, omit_defaults=True):
    """What a job asks for. Amounts are per worker, and None means that a field was left out.

    It is stored under these names, and hashed for idempotency in this order, so add fields only at the end.
    """

    gpus: int | None = None  # thousandths
    vram: int | None = None
    cpus: int | None = None  # thousandths
    memory: int | None = None
    disk: int | None = None
    gpu_model: tuple[str, ...] | None = None
    min_gpu_memory: int | None = None
    workers: int = 1
    select: LabelSelection = ()
    job: str | None = None
    user: str = ANONYMOUS
    team: str | None = None
    priority: int | None = None
    ttl: float | None = None
    max_runtime: float | None = None
    total: Resources | None = None
    uneven: bool = False
    groups: tuple[Group, ...] = ()
    head: Group | None = None
    colocate: bool = False
    mix_models: bool = False
    same: tuple[str, ...] = ()
    spread: str | None = None
    near: Literal["head"] | Coordinates | None = None
    resident: str | None = None
    ports: int = 0
    adopted: bool = False
    preemptible: bool = False
    grace: float | None = None  # seconds that the job needs to stop, after a notice or its max_runtime
    reservation: str | None = None
    max_priority: int | None = None  # against other users; any more orders only this user's own jobs

    @property
    def shared_priority(self) -> int:
        """Returns the priority that counts against other users."""
        priority = self.priority or 0
        return priority if self.max_priority is None else min(priority, self.max_priority)

    @property
    def resources(self) -> Resources:
        """Returns what one worker asks for, with 0 for whatever is left out."""
        return Resources(*(getattr(self, name) or 0 for name in RESOURCE_NAMES))

    @property
    def job_gpus(self) -> int:
        """Returns the thousandths of GPUs that all workers ask for together."""
        if self.total:
            return self.total.gpus
        return sum(gpus_per_worker(each) * each.workers for each in self.groups or [self])

    @property
    def whole_gpus(self) -> int:
        return (self.gpus or 0) // MILLI

    @property
    def gpu_count(self) -> int:
        """Returns how many GPUs one worker uses, counting a share as one."""
        return (self.gpus or 0) // MILLI or (1 if self.gpus or self.vram else 0)


def gpus_per_worker(asked: Request | Group) -> int:
    """Returns the thousandths of GPUs that one worker asks for. `vram` counts as a whole GPU."""
    return MILLI if asked.vram else asked.gpus or 0
