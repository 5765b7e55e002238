"""The registry of attributes that rules can test. A value that the allocator reads needs only an entry here.

The loader takes the names and kinds from these tables, and the scheduler takes the values.
"""

from collections.abc import Callable, Mapping
from math import inf
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from promalloc.model.hardware import GpuSpec
from promalloc.model.node import LABEL_PREFIX, NodeConfig
from promalloc.model.policy import Condition
from promalloc.model.request import DEFAULT_TTL, Request
from promalloc.model.selectors import Value, ValueKind
from promalloc.model.snapshot import GpuSample, NodeSample
from promalloc.model.units import MILLI

SIGNAL_PREFIX = "signal."
SELECT_PREFIX = "select."


class FromNodeConfig(NamedTuple):
    """A fixed fact about a node. A request that no node passes is refused as one that never fits."""

    kind: ValueKind
    read: Callable[[NodeConfig], Value]


class FromGpuSpec(NamedTuple):
    """A fixed fact about a GPU. A request that no GPU passes is refused as one that never fits."""

    kind: ValueKind
    read: Callable[[GpuSpec], Value]


class FromNodeSample(NamedTuple):
    """A reading of a node. It can change, so a request that no node passes may wait."""

    kind: ValueKind
    read: Callable[[NodeSample], Value]


class FromGpuSample(NamedTuple):
    """A reading of a GPU. It can change, so a request that no GPU passes may wait."""

    kind: ValueKind
    read: Callable[[GpuSample], Value]


class FreeColumns(Protocol):
    """The columns of ClusterState that hold what is free."""

    cpus: NDArray[Any]
    memory: NDArray[Any]
    vram: NDArray[Any]


class FromAccounting(NamedTuple):
    """An amount that is free. It changes with every grant, so it is read for all nodes or GPUs at once."""

    kind: ValueKind
    read: Callable[[FreeColumns], NDArray[Any]]
    per_gpu: bool = False


class FromRequest(NamedTuple):
    """A field of a request. `read` is also given the number of GPUs in the whole job.

    It returns None if the request leaves the field out. The request is then tested as if it had asked for
    `if_missing`, so that leaving a field out escapes no rule. A test passes a tuple if it passes any item.
    """

    kind: ValueKind
    read: Callable[[Request, int], Value | tuple[str, ...]]
    if_missing: Value = None


NodeAttribute = FromNodeConfig | FromGpuSpec | FromNodeSample | FromGpuSample | FromAccounting

# For `require` and `prefer`, beside `label.KEY` and `signal.NAME`. None means that the value is unknown.
NODE_ATTRIBUTES: Mapping[str, NodeAttribute] = {
    "name": FromNodeConfig(ValueKind.TEXT, lambda node: node.spec.name or None),
    "arch": FromNodeConfig(ValueKind.TEXT, lambda node: node.spec.arch or None),
    "cpu.cores": FromNodeConfig(ValueKind.NUMBER, lambda node: node.spec.cpus / MILLI),
    "cpu.model": FromNodeConfig(ValueKind.MODEL, lambda node: node.spec.cpu_model or None),
    "memory.total": FromNodeConfig(ValueKind.SIZE, lambda node: node.spec.memory),
    "gpu.model": FromGpuSpec(ValueKind.MODEL, lambda gpu: gpu.model),
    "gpu.index": FromGpuSpec(ValueKind.NUMBER, lambda gpu: gpu.index),
    "gpu.memory": FromGpuSpec(ValueKind.SIZE, lambda gpu: gpu.memory),
    "gpu.compute_capability": FromGpuSpec(ValueKind.NUMBER, lambda gpu: gpu.compute_capability),
    "cpu.free": FromAccounting(ValueKind.NUMBER, lambda free: free.cpus / MILLI),
    "cpu.load": FromNodeSample(ValueKind.NUMBER, lambda sample: sample.load),
    "memory.free": FromAccounting(ValueKind.SIZE, lambda free: free.memory),
    "disk.free": FromNodeSample(ValueKind.SIZE, lambda sample: sample.disk_free),
    "gpu.free_memory": FromAccounting(ValueKind.SIZE, lambda free: free.vram, per_gpu=True),
    "gpu.utilization": FromGpuSample(ValueKind.RATIO, lambda reading: reading.utilization),
    "gpu.temperature": FromGpuSample(ValueKind.NUMBER, lambda reading: reading.temperature),
}

# For `when`, beside `select.KEY`.
REQUEST_ATTRIBUTES: Mapping[str, FromRequest] = {
    # The share that `vram` comes to depends on the GPU, so it counts as the smallest share.
    "gpus": FromRequest(ValueKind.NUMBER, lambda request, _: (request.gpus or bool(request.vram)) / MILLI),
    "vram": FromRequest(ValueKind.SIZE, lambda request, _: request.vram or 0),
    "cpus": FromRequest(ValueKind.NUMBER, lambda request, _: (request.cpus or 0) / MILLI),
    "memory": FromRequest(ValueKind.SIZE, lambda request, _: request.memory or 0),
    "disk": FromRequest(ValueKind.SIZE, lambda request, _: request.disk or 0),
    "gpu_model": FromRequest(ValueKind.MODEL, lambda request, _: request.gpu_model or None),
    "min_gpu_memory": FromRequest(ValueKind.SIZE, lambda request, _: request.min_gpu_memory or 0),
    "workers": FromRequest(ValueKind.NUMBER, lambda request, _: request.workers),
    "total_gpus": FromRequest(ValueKind.NUMBER, lambda _, total_gpus: total_gpus),
    "job": FromRequest(ValueKind.TEXT, lambda request, _: request.job, if_missing=""),
    "user": FromRequest(ValueKind.TEXT, lambda request, _: request.user),
    "team": FromRequest(ValueKind.TEXT, lambda request, _: request.team, if_missing=""),
    "priority": FromRequest(ValueKind.NUMBER, lambda request, _: request.priority or 0),
    "ttl": FromRequest(ValueKind.DURATION, lambda request, _: request.ttl, if_missing=DEFAULT_TTL),
    "max_runtime": FromRequest(ValueKind.DURATION, lambda request, _: request.max_runtime, if_missing=inf),
}


def node_attribute(name: str) -> NodeAttribute:
    """Returns the attribute that a condition or a preference names, which must not be a signal."""
    if name in NODE_ATTRIBUTES:
        return NODE_ATTRIBUTES[name]
    key = name.removeprefix(LABEL_PREFIX)
    return FromNodeConfig(ValueKind.TEXT, lambda node: node.label(key))


def is_fixed(name: str) -> bool:
    """Tells whether only the inventory and the rules decide an attribute's value."""
    return isinstance(NODE_ATTRIBUTES.get(name), (FromNodeConfig, FromGpuSpec)) or name.startswith(
        LABEL_PREFIX
    )


def request_attribute(name: str) -> FromRequest:
    """Returns the attribute that a `when` condition tests."""
    if name in REQUEST_ATTRIBUTES:
        return REQUEST_ATTRIBUTES[name]
    key = name.removeprefix(SELECT_PREFIX)
    return FromRequest(ValueKind.TEXT, lambda request, _: dict(request.select).get(key) or None)


def request_passes(condition: Condition, request: Request, total_gpus: int) -> bool:
    """Applies one test of a `when` to a request whose whole job has `total_gpus`."""
    attribute, selector = request_attribute(condition.field), condition.selector
    value = attribute.read(request, total_gpus)
    if value is not None:
        return any(map(selector.accepts, value)) if isinstance(value, tuple) else selector.accepts(value)
    if selector.allow_missing is not None:
        return selector.allow_missing
    if attribute.if_missing is not None:
        return selector.accepts(attribute.if_missing)
    # A request that names no model or label may be given any, so it passes every `not` test.
    return bool(selector.none_of) and (condition.field != "gpu_model" or request.gpu_count > 0)
