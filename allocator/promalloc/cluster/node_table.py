"""Holds the fixed facts about all nodes as arrays."""

from collections import defaultdict
from typing import Any, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from promalloc.cluster.attributes import FromGpuSpec, FromNodeConfig, node_attribute
from promalloc.cluster.columns import Column, GpuLayout, TextColumn, column_of
from promalloc.cluster.free import MIN_FREE_MEMORY
from promalloc.cluster.memo import memoized
from promalloc.model.hardware import NodeSpec
from promalloc.model.hours import Hours
from promalloc.model.lease import Member
from promalloc.model.node import LABEL_PREFIX, DrainTarget, NodeConfig
from promalloc.model.policy import Condition, KeptGpus, Policy
from promalloc.model.resources import Resources
from promalloc.model.selectors import Mask, Selector, ValueKind
from promalloc.model.units import MILLI

Counts = NDArray[np.int64]
Positions = NDArray[np.intp]

_MAX_COLUMNS_KEPT = 128  # a request can name any label
_SETTINGS = ("head_eligible", "idle_below", "reserve_cpus", "reserve_memory", "owner", "hours", "kept_gpus")


class NodeTable:
    """The hardware and settings of all nodes. It is immutable, and is rebuilt when they or the rules change.

    A node's position in the per-node arrays is its row. A GPU's position in the per-GPU arrays is its slot,
    and each node's slots are consecutive.
    """

    def __init__(self, specs: list[NodeSpec], policy: Policy) -> None:
        self.specs = specs
        self.policy = policy
        self.configs = [configured(spec, policy) for spec in specs]
        self.row_of = {spec.name: row for row, spec in enumerate(specs)}
        self.cpus = np.array([config.cpus for config in self.configs], dtype=np.int64)
        self.memory = np.array([config.memory for config in self.configs], dtype=np.int64)
        self.head_eligible = np.array([config.head_eligible for config in self.configs], dtype=np.bool_)
        self.everywhere = np.ones(len(specs), dtype=np.bool_)
        self.disk = np.array([spec.disk for spec in specs], dtype=np.float64)

        self.gpus = [gpu for spec in specs for gpu in spec.gpus]
        counts = np.array([len(spec.gpus) for spec in specs], dtype=np.intp)
        starts = np.concatenate(([0], np.cumsum(counts)))
        self._starts: list[int] = starts.tolist()
        self._gpu_rows = np.flatnonzero(counts)
        self._gpu_row_starts = starts[self._gpu_rows]
        self.layout = GpuLayout(starts)
        self.count = self.layout.count
        self.row_of_slot = np.repeat(np.arange(len(specs)), counts)
        self.usable = np.array([gpu.usable for gpu in self.gpus], dtype=np.float64)
        self.is_slice = np.array([gpu.parent is not None for gpu in self.gpus], dtype=np.bool_)
        self.is_split = np.array([gpu.split for gpu in self.gpus], dtype=np.bool_)
        self.is_unified = np.array([gpu.unified for gpu in self.gpus], dtype=np.bool_)
        self.is_gpu = ~self.is_slice & ~self.is_split
        self.pools = self._pools()
        self.gpu_counts = self.count(~self.is_split)
        self.installed = Resources(
            int(self.gpu_counts.sum()) * MILLI, int(self.cpus.sum()), int(self.memory.sum())
        )
        self.memory_for_gpus = (self.gpu_counts > 0) * MIN_FREE_MEMORY
        self.most_gpus = int(self.gpu_counts.max(initial=0))
        model_of = {gpu.uuid: gpu.model for gpu in self.gpus} if self.is_slice.any() else {}
        self.parent_models = TextColumn([model_of.get(gpu.parent or "") for gpu in self.gpus], per_gpu=True)

        self.rows_by_owner: dict[tuple[str, str], list[int]] = {}  # the names are in lower case
        self.rows_by_hours: dict[Hours, list[int]] = {}
        self.rows_by_kept_gpus: dict[KeptGpus, list[int]] = {}
        for row, config in enumerate(self.configs):
            if config.owner:
                self.rows_by_owner.setdefault((config.owner.kind, config.owner.name.casefold()), []).append(
                    row
                )
            if config.hours:
                self.rows_by_hours.setdefault(config.hours, []).append(row)
            if config.kept_gpus and config.kept_gpus.count:
                self.rows_by_kept_gpus.setdefault(config.kept_gpus, []).append(row)
        self.is_owned = np.array([config.owner is not None for config in self.configs], dtype=np.bool_)

        self._rows_of_gpu: dict[str, tuple[int, ...]] = {}
        for row, spec in enumerate(specs):
            alone = (row,)  # one tuple for all of a node's GPUs
            for gpu in spec.gpus:
                self._rows_of_gpu[gpu.uuid] = self._rows_of_gpu.get(gpu.uuid, ()) + alone

    def __len__(self) -> int:
        return len(self.specs)

    @memoized(_MAX_COLUMNS_KEPT)
    def column(self, name: str) -> Column:
        """Returns the values of a fixed attribute."""
        attribute = node_attribute(name)
        if isinstance(attribute, FromGpuSpec):
            return column_of(attribute.kind, map(attribute.read, self.gpus), per_gpu=True)
        assert isinstance(attribute, FromNodeConfig)
        return column_of(attribute.kind, map(attribute.read, self.configs), per_gpu=False)

    @memoized()
    def gpus_by_model(self) -> dict[str, Mask]:
        """Marks the GPUs of each model."""
        models = cast(TextColumn, self.column("gpu.model"))
        return {model: models.equal_to(model) for model in sorted({gpu.model for gpu in self.gpus})}

    @memoized()
    def slot_by_uuid(self) -> dict[str, int]:
        return {gpu.uuid: slot for slot, gpu in enumerate(self.gpus)}

    @memoized(_MAX_COLUMNS_KEPT)
    def gpus_named(self, gpu_model: str) -> Mask:
        """Marks the GPUs of the models that a quota names."""
        return self.column("gpu.model").test(Selector(ValueKind.MODEL, (gpu_model,)))

    @memoized()
    def kept_when_empty(self) -> Mask:
        """Marks the GPUs that would be kept for certain jobs if nothing were running."""
        is_kept = np.zeros(len(self.gpus), np.bool_)
        for kept, rows in self.rows_by_kept_gpus.items():
            for slots in map(self.slots, rows):
                is_kept[slots.start + np.flatnonzero(~self.is_split[slots])[-kept.count :]] = True
        return is_kept

    @memoized()
    def rows_by_model(self) -> dict[str, Mask]:
        """Marks the nodes that have each model. Models that ever share a node with another are left out."""
        slots = np.diff(self._starts)
        counts = {model: self.count(mask) for model, mask in self.gpus_by_model().items()}
        return {model: has > 0 for model, has in counts.items() if ((has == slots) | (has == 0)).all()}

    def label(self, key: str) -> TextColumn:
        return cast(TextColumn, self.column(LABEL_PREFIX + key))

    def slots(self, row: int) -> slice:
        """Returns the slots of a node's GPUs."""
        return slice(self._starts[row], self._starts[row + 1])

    @memoized(_MAX_COLUMNS_KEPT)
    def open_to(self, user: str, team: str) -> Mask:
        """Marks the nodes that have no owner, or this one. Give the names in lower case."""
        nodes = ~self.is_owned
        for owner in (("user", user), ("team", team)):
            nodes[self.rows_by_owner.get(owner, [])] = True
        return nodes

    def slots_of(self, member: Member) -> list[int]:
        """Returns the slots of a member's GPUs, and of the MIG slices that share their memory."""
        uuids = {gpu.uuid for gpu in member.gpus}
        on_rows = (range(self._starts[row], self._starts[row + 1]) for row in self.rows_holding(member))
        own = (slot for slots in on_rows for slot in slots if self.gpus[slot].uuid in uuids)
        return [each for slot in own for each in self.pools.get(slot, (slot,))]

    def rows_holding(self, member: Member) -> set[int]:
        """Returns the rows that have a member's node name or GPUs. A renamed machine has two."""
        rows = {self.row_of[member.node]} if member.node in self.row_of else set()
        for gpu in member.gpus:
            rows.update(self._rows_of_gpu.get(gpu.parent or gpu.uuid, ()))
        return rows

    def rows_drained_by(self, target: DrainTarget) -> list[int]:
        if target.kind == "gpu":
            return list(self._rows_of_gpu.get(target.name, ()))
        return [self.row_of[target.name]] if target.name in self.row_of else []

    def per_node(self, combine: np.ufunc, per_gpu: NDArray[Any]) -> NDArray[Any]:
        """Reduces each node's per-GPU values with `combine`. A node with no GPU gets 0."""
        result = np.zeros(len(self), dtype=per_gpu.dtype)
        if self.gpus:
            result[self._gpu_rows] = combine.reduceat(per_gpu, self._gpu_row_starts)
        return result

    def _pools(self) -> dict[int, list[int]]:
        """Maps the slot of each MIG slice that shares its memory to the slots of all that share it."""
        pools: dict[tuple[int, str], list[int]] = defaultdict(list)
        for slot in np.flatnonzero(self.is_slice).tolist():
            if pool := self.gpus[slot].memory_pool:
                pools[self.row_of_slot.item(slot), pool].append(slot)
        return {slot: slots for slots in pools.values() for slot in slots}


def configured(spec: NodeSpec, policy: Policy) -> NodeConfig:
    """Applies the rules' `nodes` entries to a node.

    They apply in order, so a later one wins, and can match the labels that an earlier one gave.
    """
    config = NodeConfig(spec, spec.labels, policy.telemetry.idle_below, policy.telemetry.warm_up)
    for entry in policy.nodes:
        if all(node_passes(condition, config) for condition in entry.match):
            settings = {name: value for name in _SETTINGS if (value := getattr(entry, name)) is not None}
            config = replace(config, labels={**config.labels, **entry.labels}, **settings)
    return config


def node_passes(condition: Condition, config: NodeConfig) -> bool:
    """Applies one test of a `match`."""
    attribute = node_attribute(condition.field)
    assert isinstance(attribute, FromNodeConfig)
    return condition.selector.accepts(attribute.read(config))
