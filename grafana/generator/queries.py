"""Builds PromQL that adds node and GPU names to series that have only `instance` and `uuid`."""

from promalloc_exporter import names

# Grafana's `regex` format escapes a name for a pattern, but not for a quoted string. In backticks nothing
# needs escaping, and a name that holds a backtick is not offered.
NODE_FILTER = "node=~`${node:regex}`"
SELECTABLE_NODES = f'{names.NODE_INFO}{{node!~"(?s).*`.*"}}'

# After Prometheus restarts, a changed info series shows twice for five minutes, which would fail a join.
_SELECTED_NODES = f"topk by (instance) (1, {names.NODE_INFO}{{{NODE_FILTER}}})"
_GPUS = f"topk by (instance, uuid) (1, {names.GPU_INFO})"


def per_node(reading: str) -> str:
    """Returns a query for the reading on the selected nodes, with a `node` label."""
    return f"({reading}) * on (instance) group_left (node) {_SELECTED_NODES}"


def per_gpu(reading: str) -> str:
    """Returns a query for the reading on those nodes' GPUs, with `node`, `index` and `model` labels."""
    return per_node(f"({reading}) * on (instance, uuid) group_left (index, model) {_GPUS}")


def per_user(metric: str) -> str:
    total = f"sum by (user) ({per_node(metric)})"
    return f'label_replace({total}, "user", "unknown", "user", "")'


def per_lease(metric: str) -> str:
    total = f"sum by (lease) ({per_node(metric)})"
    return f'label_replace({total}, "lease", "no lease", "lease", "")'


def by_state(counted: str) -> str:
    """Returns a query for one of the allocator's counts, by state.

    It takes the maximum and not the sum, because every allocator of a cluster reports the same totals.
    """
    return f"max by (state) (promalloc_allocator_{counted})"
