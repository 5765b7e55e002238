"""What the GPU exporters have in common: gauges by card, which may be blank, and no verdict on health."""

from collections.abc import Iterable
from typing import NamedTuple

from promalloc.core.hardware import GpuSpec
from promalloc.core.snapshot import GpuSample
from promalloc.core.units import GIB
from promalloc.telemetry.scrape import MAX_TEXT
from promalloc_exporter.names import HARDWARE_XIDS

MOST_MEMORY = 65536 * GIB  # far below DCGM's smallest blank, which is nearly 2**31 MiB
MOST_DEGREES = 200
_HARDWARE_XIDS = frozenset(map(int, HARDWARE_XIDS.split(",")))
_SURELY_COMPUTING = 0.5  # a desktop stays below this


class Card(NamedTuple):
    spec: GpuSpec
    sample: GpuSample


class Cards(NamedTuple):
    """One scrape of a GPU exporter. `whole` is false if it says that it could not ask the driver."""

    by_uuid: dict[str, Card]
    whole: bool = True


class Gauges:
    """One card's values by metric. Labels of pods or slices can make a metric appear many times."""

    def __init__(self) -> None:
        self._values: dict[str, set[float]] = {}

    def add(self, name: str, value: float) -> None:
        self._values.setdefault(name, set()).add(value)

    def every(self, name: str, most: float) -> list[float]:
        return sorted(value for value in self._values.get(name, ()) if 0 <= value <= most)

    def one(self, name: str, most: float) -> float | None:
        """None if it is missing, impossible, or there with two values."""
        possible = self.every(name, most)
        return possible[0] if possible and len(self._values[name]) == 1 else None

    def size(self, name: str, unit: int = 1) -> int | None:
        value = self.one(name, MOST_MEMORY / unit)
        return None if value is None else int(value * unit)


def xid_faults(codes: Iterable[float]) -> list[str]:
    return [f"xid_{code:.0f}" for code in codes if code in _HARDWARE_XIDS]


def index_of(texts: set[str]) -> int | None:
    text = next(iter(texts)) if len(texts) == 1 else ""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 5 else None


def with_prefix(uuid: str) -> str:
    """nvidia_gpu_exporter drops the prefix that CUDA and Docker need."""
    return uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"


def card(
    uuid: str,
    index: int,
    model: str,
    *,
    total: int | None,
    used: int | None,
    free: int | None,
    utilization: float | None,
    temperature: float | None,
    faults: list[str],
    split: bool,
    processes: int | None = None,
    compute_capability: float | None = None,
) -> Card:
    usable = None
    if total and used is not None and free is not None and not split:
        usable = min(total, used + free)
    else:
        total = used = None
    if not processes and (utilization or 0) >= _SURELY_COMPUTING:
        processes = 1
    # A card in MIG mode has no utilization, which may be the only sign of that mode.
    healthy = False if faults else True if split or (usable and utilization is not None) else None
    return Card(
        GpuSpec(uuid, index, model[:MAX_TEXT], total, usable, compute_capability, split=split),
        GpuSample(healthy, used, processes, utilization, temperature, tuple(faults)),
    )
