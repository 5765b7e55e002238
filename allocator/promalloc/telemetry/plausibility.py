"""What a GPU's readings mean and when they contradict each other, whichever exporter they come from."""

import re
from functools import lru_cache

from promalloc.model.hardware import largest_reserve
from promalloc.model.snapshot import ComputeMode
from promalloc.model.units import MIB, format_size

# The driver is asked for each figure separately, and some exporters round them.
SLACK = 128 * MIB
NVML_COMPUTE_MODES: dict[float | None, ComputeMode] = {
    0: ComputeMode.SHARED,
    1: ComputeMode.EXCLUSIVE,  # to one thread, on old drivers
    2: ComputeMode.PROHIBITED,
    3: ComputeMode.EXCLUSIVE,
}
MISNUMBERED = "its index or UUID is also reported for another GPU"


def usable_memory(total: int | None, used: float, free: float) -> int | None:
    """Return the size less the driver's reserve, or None if the three figures do not add up."""
    if not total or not -SLACK <= total - used - free <= largest_reserve(total) or not used + free:
        return None
    return min(total, int(used) + int(free))


def wrong_sum(total: float, used: float, free: float) -> str:
    return f"it reports {format_size(used)} used and {format_size(free)} free, of {format_size(total)}"


def wrong_process_memory(held: float, used: float) -> str:
    return f"its processes hold {format_size(held)}, but it reports only {format_size(used)} used"


def behind_mps(mode: ComputeMode, has_mps: bool) -> ComputeMode:
    """Return the mode as jobs meet it. The MPS server is the one process, and any number can use it."""
    return ComputeMode.SHARED if has_mps and mode is ComputeMode.EXCLUSIVE else mode


@lru_cache(maxsize=256)
def is_coherent(model: str) -> bool:
    """Return whether this is a GH200, GB200 or the like, where Linux keeps its file cache in GPU memory."""
    return re.search(r"\b(GH|GB|VR)[0-9]{3}\b", model) is not None
