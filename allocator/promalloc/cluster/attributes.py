"""What `require` and `prefer` can read."""

from promalloc.model.node import LABEL_PREFIX
from promalloc.model.selectors import Kind

SIGNAL_PREFIX = "signal."

# Known from the inventory, so a node that fails on one of these never fits. Labels are of this sort too.
FIXED_FIELDS = {
    "name": Kind.TEXT,
    "arch": Kind.TEXT,
    "cpu.cores": Kind.NUMBER,
    "cpu.model": Kind.MODEL,
    "memory.total": Kind.SIZE,
    "gpu.model": Kind.MODEL,
    "gpu.index": Kind.NUMBER,
    "gpu.memory": Kind.SIZE,
    "gpu.compute_capability": Kind.NUMBER,
}
# Measured, so waiting may help. Signals are of this sort too.
LIVE_FIELDS = {
    "cpu.free": Kind.NUMBER,
    "cpu.load": Kind.NUMBER,
    "memory.free": Kind.SIZE,
    "disk.free": Kind.SIZE,
    "gpu.free_memory": Kind.SIZE,
    "gpu.utilization": Kind.NUMBER,
    "gpu.temperature": Kind.NUMBER,
}


def is_fixed(field: str) -> bool:
    return field in FIXED_FIELDS or field.startswith(LABEL_PREFIX)
