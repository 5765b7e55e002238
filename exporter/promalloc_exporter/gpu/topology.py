"""Where a GPU sits: its NUMA node and its NVLinks."""

from typing import Any

from promalloc_exporter.gpu.calls import optional
from promalloc_exporter.gpu.model import Links

_MASK_WORDS = 4
_AFFINITY_SCOPE_NODE = 0
_MAX_LINKS = 36
_REMOTE_IS_A_SWITCH = 2


def read_numa_node(handle: Any) -> int | None:
    words = optional("nvmlDeviceGetMemoryAffinity", handle, _MASK_WORDS, _AFFINITY_SCOPE_NODE)
    mask = sum(word << 64 * position for position, word in enumerate(words or ()))
    return (mask & -mask).bit_length() - 1 if mask else None


def is_numa_node(handle: Any) -> bool:
    """Returns whether Linux manages the GPU's memory as a NUMA node, as on GH200 and GB200."""
    node = optional("nvmlDeviceGetNumaNodeId", handle)
    return node is not None and node >= 0


def read_links(handle: Any) -> Links:
    remote_bus_ids = set()
    for link in range(_MAX_LINKS):
        if not optional("nvmlDeviceGetNvLinkState", handle, link):
            continue
        kind = optional("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link)
        if kind == _REMOTE_IS_A_SWITCH:
            return Links(None, frozenset(), switched=True)
        if remote := optional("nvmlDeviceGetNvLinkRemotePciInfo", handle, link):
            remote_bus_ids.add(remote.busId)
    own = optional("nvmlDeviceGetPciInfo", handle) if remote_bus_ids else None
    return Links(own and own.busId, frozenset(remote_bus_ids), switched=False)
