"""PromQL that names the exporter's readings, which carry only `instance` and `uuid`."""

from promalloc_exporter import names

# Grafana's `regex` format escapes a name for a pattern, but not for a quoted string. In backticks nothing
# needs escaping, and a name that holds a backtick is not offered.
CHOSEN = "node=~`${node:regex}`"
CHOOSABLE_NODES = f'{names.NODE_INFO}{{node!~"(?s).*`.*"}}'

# After Prometheus restarts, a changed info series shows twice for five minutes, which would fail a join.
_CHOSEN_NODES = f"topk by (instance) (1, {names.NODE_INFO}{{{CHOSEN}}})"
_GPUS = f"topk by (instance, uuid) (1, {names.GPU_INFO})"


def per_node(reading: str) -> str:
    """The reading on the nodes chosen in the dashboard, with a `node` label."""
    return f"({reading}) * on (instance) group_left (node) {_CHOSEN_NODES}"


def per_gpu(reading: str) -> str:
    """The reading on the chosen nodes' GPUs, with `node`, `index` and `model` labels."""
    return per_node(f"({reading}) * on (instance, uuid) group_left (index, model) {_GPUS}")


def per_user(metric: str) -> str:
    total = f"sum by (user) ({per_node(metric)})"
    return f'label_replace({total}, "user", "unknown", "user", "")'


def per_lease(metric: str) -> str:
    total = f"sum by (lease) ({per_node(metric)})"
    return f'label_replace({total}, "lease", "no lease", "lease", "")'


def by_state(counted: str) -> str:
    """`max`, because every allocator of a cluster reports the same totals."""
    return f"max by (state) (promalloc_allocator_{counted})"
