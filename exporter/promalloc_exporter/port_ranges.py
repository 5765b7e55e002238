"""Formats a set of ports as one short label value, such as "29500-29503,29600"."""

from bisect import bisect_right
from collections.abc import Set
from itertools import pairwise

MAX_LABEL = 1000


def port_ranges(ports: Set[int]) -> str:
    """Returns the ports as ranges, in at most MAX_LABEL characters.

    If they do not fit, the closest ranges are merged. A free port may then look busy, but never the reverse.
    """
    if not ports:
        return ""
    ordered = sorted(ports)
    gaps = [(below, above) for below, above in pairwise(ordered) if above - below > 1]
    gaps.sort(key=lambda gap: gap[0] - gap[1])  # widest first

    def label(kept: int) -> str:
        edges = [ordered[0], *(port for gap in sorted(gaps[:kept]) for port in gap), ordered[-1]]
        ranges = zip(edges[::2], edges[1::2], strict=True)
        return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)

    # Keeping one more gap never shortens the label, so bisection finds the most gaps that fit.
    fitting = bisect_right(range(len(gaps) + 1), MAX_LABEL, key=lambda kept: len(label(kept)))
    return label(fitting - 1)
