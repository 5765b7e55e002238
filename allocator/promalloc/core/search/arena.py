from typing import NamedTuple

from promalloc.core.catalog import Positions
from promalloc.core.search.budget import Budget
from promalloc.core.search.stock import Stock
from promalloc.core.selectors import Mask


class Arena(NamedTuple):
    """Where one attempt to seat the workers takes place."""

    stock: Stock
    within: Mask  # the nodes that it may use
    spread: Positions | None  # per node: workers must differ in this
    budget: Budget
