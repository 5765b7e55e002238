"""Where a card sits: its NUMA node and its NVLinks."""

from typing import Any

import pynvml

from promalloc_exporter.gpu.calls import optional
from promalloc_exporter.gpu.model import Links

_MASK_WORDS = 4


def read_numa_node(handle: Any) -> int | None:
    words = optional(pynvml.nvmlDeviceGetMemoryAffinity, handle, _MASK_WORDS, pynvml.NVML_AFFINITY_SCOPE_NODE)
    mask = sum(word << 64 * position for position, word in enumerate(words or ()))
    return (mask & -mask).bit_length() - 1 if mask else None


def read_links(handle: Any) -> Links:
    remote_bus_ids = set()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            return Links(None, frozenset(), switched=True)
        if remote := optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            remote_bus_ids.add(remote.busId)
    own = optional(pynvml.nvmlDeviceGetPciInfo, handle) if remote_bus_ids else None
    return Links(own and own.busId, frozenset(remote_bus_ids), switched=False)
