"""Describes one node as placement sees it: its hardware, the operators' settings and its status."""

from collections.abc import Mapping
from enum import IntEnum
from math import inf
from typing import Literal, NamedTuple

from msgspec import Struct

from promalloc.model.hardware import NodeSpec
from promalloc.model.hours import Hours
from promalloc.model.policy import KeptGpus, Owner
from promalloc.model.snapshot import NodeSample

LABEL_PREFIX = "label."


class NodeState(IntEnum):
    """A node's state. Where several apply, the one with the lowest number is shown."""

    PROVISIONING = 0
    LOST = 1
    DOWN = 2
    STALE = 3
    UNREACHABLE = 4
    FLAPPING = 5
    DRAINING = 6
    MAINTENANCE = 7
    READY = 8

    def __str__(self) -> str:
        return self.name.lower()


class DrainTarget(NamedTuple):
    """Names what is drained: a node by its name, or a GPU by its UUID."""

    kind: Literal["node", "gpu"]
    name: str


Drains = Mapping[DrainTarget, str]  # the reason may be empty


class NodeConfig(Struct, frozen=True):
    """A node's hardware and settings, which change only with the inventory or the rules."""

    spec: NodeSpec
    labels: Mapping[str, str]
    idle_below: int
    warm_up: float
    head_eligible: bool = True
    reserve_cpus: int = 0
    reserve_memory: int = 0
    owner: Owner | None = None
    hours: Hours | None = None  # None if it is always available
    kept_gpus: KeptGpus | None = None

    @property
    def cpus(self) -> int:
        return max(0, self.spec.cpus - self.reserve_cpus)

    @property
    def memory(self) -> int:
        return max(0, self.spec.memory - self.reserve_memory)

    def label(self, key: str) -> str | None:
        """Returns a label's value. The label `node` defaults to the node's name."""
        return self.labels.get(key, self.spec.name if key == "node" else None)


class NodeStatus(Struct, frozen=True):
    """What telemetry says of a node. A READY node counts as STALE once `fresh_until` has passed."""

    state: NodeState
    reason: str | None = None
    sample: NodeSample | None = None
    fresh_until: float = -inf
    steady_at: float = -inf  # a node that was down is FLAPPING until this time
    interval: float | None = None  # between its scrapes
    disputed_name: bool = False  # also reported by another machine
    disputed_gpus: frozenset[str] = frozenset()  # also reported by another node
    unreachable: str | None = None  # why the allocator's probe fails
    unread: bool = False  # the first read of telemetry has not reached it yet


def label_key(text: str) -> str:
    """Parses a label's name for `same` or `spread`. Both `rack` and `label.rack` give `rack`."""
    key = text.casefold().removeprefix(LABEL_PREFIX)
    if not key or "=" in key or "," in key:
        raise ValueError("must be the name of one label, such as rack")
    return key
