from msgspec import Struct

from promalloc.core.units import WHOLE

DEFAULT_TTL = 3600.0
ANONYMOUS = "anonymous"
MAX_GPUS = 1024
MAX_CPUS = 100_000
MAX_WORKERS = 10_000
MAX_PRIORITY = 1_000_000


class Request(Struct, frozen=True, omit_defaults=True):
    """What was asked for, per worker. None means left out. Stored with its lease under these names."""

    gpus: int | None = None  # thousandths
    vram: int | None = None
    cpus: int | None = None  # thousandths
    memory: int | None = None
    disk: int | None = None
    gpu_model: tuple[str, ...] | None = None
    min_gpu_memory: int | None = None
    workers: int = 1
    select: tuple[tuple[str, tuple[str, ...]], ...] = ()
    job: str | None = None
    user: str = ANONYMOUS
    team: str | None = None
    priority: int | None = None
    ttl: float | None = None
    max_runtime: float | None = None

    @property
    def whole_cards(self) -> int:
        return (self.gpus or 0) // WHOLE

    @property
    def cards(self) -> int:
        """How many cards one worker touches."""
        return self.whole_cards or int(bool(self.gpus or self.vram))
