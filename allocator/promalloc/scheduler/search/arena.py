from typing import NamedTuple

from promalloc.cluster.node_table import Positions
from promalloc.model.selectors import Mask
from promalloc.scheduler.capacity import Capacity
from promalloc.scheduler.search.budget import Budget


class Arena(NamedTuple):
    """Where one attempt to seat the workers takes place."""

    stock: Capacity
    within: Mask  # the nodes that it may use
    spread: Positions | None  # per node: workers must differ in this
    budget: Budget
