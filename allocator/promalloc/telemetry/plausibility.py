"""Interprets readings and finds contradictions in them, in the same way for every exporter."""

import re
from functools import lru_cache

from promalloc.model.hardware import largest_reserve
from promalloc.model.snapshot import ComputeMode
from promalloc.model.units import MIB, format_size
from promalloc.telemetry.scrape import IncompleteScrape

# The driver is asked for each figure separately, and some exporters round them.
MEMORY_TOLERANCE = 128 * MIB
NVML_COMPUTE_MODES: dict[float | None, ComputeMode] = {
    0: ComputeMode.SHARED,
    1: ComputeMode.EXCLUSIVE,  # to one thread, on old drivers
    2: ComputeMode.PROHIBITED,
    3: ComputeMode.EXCLUSIVE,
}
MISNUMBERED = "its index or UUID is also reported for another GPU"


def usable_memory(total: int | None, used: float, free: float) -> int | None:
    """Returns the size less the driver's reserve, or None if the three figures do not add up."""
    if not total or not -MEMORY_TOLERANCE <= total - used - free <= largest_reserve(total) or not used + free:
        return None
    return min(total, int(used) + int(free))


def describe_wrong_sum(total: float, used: float, free: float) -> str:
    return f"it reports {format_size(used)} used and {format_size(free)} free, of {format_size(total)}"


def describe_excess_process_memory(held: float, used: float) -> str:
    return f"its processes hold {format_size(held)}, but it reports only {format_size(used)} used"


def effective_mode(mode: ComputeMode, has_mps: bool) -> ComputeMode:
    """Returns the compute mode as jobs see it. Under MPS, any number of them can share an exclusive GPU."""
    return ComputeMode.SHARED if has_mps and mode is ComputeMode.EXCLUSIVE else mode


@lru_cache(maxsize=256)
def is_coherent(model: str) -> bool:
    """Returns whether this is a GH200, GB200 or the like, where Linux keeps its file cache in GPU memory."""
    return re.search(r"\b(GH|GB|VR)[0-9]{3}\b", model) is not None


def check_host_memory(total: float, available: float) -> None:
    """Raises IncompleteScrape if the host has no RAM, or more available than installed."""
    if not total or available > total:
        raise IncompleteScrape(
            f"its readings contradict each other: {format_size(available)} of RAM is available, "
            f"and {format_size(total)} is installed"
        )


def free_disk(size: int | None, free: int | None) -> int | None:
    """Returns the free space, or None if it is more than the disk's size."""
    return None if size is not None and free is not None and free > size else free
