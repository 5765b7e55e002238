"""What `require` and `prefer` can read."""

from promalloc.model.node import LABEL_PREFIX
from promalloc.model.selectors import ValueKind

SIGNAL_PREFIX = "signal."

# Known from the inventory, so a node that fails on one of these never fits. Labels are of this sort too.
FIXED_FIELDS = {
    "name": ValueKind.TEXT,
    "arch": ValueKind.TEXT,
    "cpu.cores": ValueKind.NUMBER,
    "cpu.model": ValueKind.MODEL,
    "memory.total": ValueKind.SIZE,
    "gpu.model": ValueKind.MODEL,
    "gpu.index": ValueKind.NUMBER,
    "gpu.memory": ValueKind.SIZE,
    "gpu.compute_capability": ValueKind.NUMBER,
}
# Measured, so waiting may help. Signals are of this sort too.
LIVE_FIELDS = {
    "cpu.free": ValueKind.NUMBER,
    "cpu.load": ValueKind.NUMBER,
    "memory.free": ValueKind.SIZE,
    "disk.free": ValueKind.SIZE,
    "gpu.free_memory": ValueKind.SIZE,
    "gpu.utilization": ValueKind.NUMBER,
    "gpu.temperature": ValueKind.NUMBER,
}


def is_fixed(field: str) -> bool:
    return field in FIXED_FIELDS or field.startswith(LABEL_PREFIX)
