"""Estimates the value of a node's free resources to the requests that are expected."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promalloc.cluster.node_table import NodeTable, Positions
from promalloc.model.selectors import Numbers

Floats = NDArray[np.float32]

_UNFORESEEN = 0.5  # the value of a GPU to requests unlike any that were seen


class Shapes(NamedTuple):
    """The common shapes of worker. Each field has the dimensions (shapes, 1, 1)."""

    whole_gpus: Floats  # 0 for a share
    gpus_per_cpu: Floats  # how much GPU it uses for each unit of CPU, and of RAM
    gpus_per_byte: Floats
    min_supported: Floats  # a node whose cores and RAM support less GPU than this is of no use to it

    def usable(self, left: Floats) -> Floats:
        """Returns how much GPU each shape could use on each node, as far as the free cores and RAM allow.

        `left` has four tables of what the nodes have free: the value of their GPUs, whole GPUs, cores and
        RAM.
        """
        gpu_value, whole_gpus, cpus, memory = left
        supported = np.minimum(self.gpus_per_cpu * cpus, self.gpus_per_byte * memory)
        fits = (supported >= self.min_supported) & (whole_gpus >= self.whole_gpus)
        usable: Floats = np.minimum(supported, gpu_value, out=supported) * fits
        return usable


class PackingModel(NamedTuple):
    """The fitted model. It is immutable, and valid only for the node table that it was fitted on."""

    table: NodeTable
    share_values: Numbers  # by a GPU's free share
    shapes: Shapes
    weights: Floats  # by shape and node class: 0 where the shape may not go
    consolidation: Floats  # by node class: the value of having free GPUs on one node
    node_classes: Positions  # by row; nodes that suit the same shapes are of one class
    number: int  # unique, so that memoized costs of other models are not used

    def value(self, rows: Positions, left: Floats) -> Numbers:
        """Returns the value of what nodes have free, in GPUs. `left` has a column for each of `rows`."""
        node_classes, gpu_value, whole_gpus = self.node_classes[rows], left[0], left[1]
        to_shapes = np.add.reduce(
            self.shapes.usable(left) * self.weights[:, None, node_classes], dtype=np.float64
        )
        value: Numbers = to_shapes + (
            _UNFORESEEN * gpu_value + self.consolidation[node_classes] * whole_gpus * whole_gpus
        )
        return value
