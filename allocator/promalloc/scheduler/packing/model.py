"""What the free part of a node is worth to the requests that are to be expected."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promalloc.cluster.node_table import NodeTable, Positions
from promalloc.model.selectors import Numbers

Floats = NDArray[np.float32]

_UNFORESEEN = 0.5  # what a GPU is worth to requests unlike any that were seen


class Shapes(NamedTuple):
    """Kinds of worker. Each field has the dimensions (shapes, 1, 1)."""

    whole_gpus: Floats  # 0 for a share
    gpus_per_cpu: Floats  # how much GPU its cores, or its RAM, keep at work
    gpus_per_byte: Floats
    min_supported: Floats  # a node whose cores and RAM feed less GPU than this is of no use to it

    def usable(self, left: Floats) -> Floats:
        """How much GPU workers of each shape could use on each node: what is free, as far as it can be fed.

        `left` has four tables of what nodes have free: their GPUs' worth, whole GPUs, cores and RAM.
        """
        gpu_value, whole_gpus, cpus, memory = left
        supported = np.minimum(self.gpus_per_cpu * cpus, self.gpus_per_byte * memory)
        fits = (supported >= self.min_supported) & (whole_gpus >= self.whole_gpus)
        usable: Floats = np.minimum(supported, gpu_value, out=supported) * fits
        return usable


class PackingModel(NamedTuple):
    """Good only for the fleets of one catalog, which may share it between threads."""

    table: NodeTable
    share_values: Numbers  # by a GPU's free share
    shapes: Shapes
    weights: Floats  # by shape and sort of node: 0 where the shape may not go
    consolidation: Floats  # by sort: what it is worth that free GPUs are on one node
    node_classes: Positions  # of each node
    number: int  # tells it from every other model

    def value(self, rows: Positions, left: Floats) -> Numbers:
        """In GPUs. The tables of `left` have a column for each of `rows`."""
        node_classes, gpu_value, whole_gpus = self.node_classes[rows], left[0], left[1]
        to_shapes = np.add.reduce(
            self.shapes.usable(left) * self.weights[:, None, node_classes], dtype=np.float64
        )
        value: Numbers = to_shapes + (
            _UNFORESEEN * gpu_value + self.consolidation[node_classes] * whole_gpus * whole_gpus
        )
        return value
