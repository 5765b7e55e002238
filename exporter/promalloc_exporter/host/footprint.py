"""A lower bound on the RAM that a group of processes holds.

The allocator subtracts it from the node's use to find foreign use, so it must never be too high.
Summed RSS is: forks share pages, and mapped files count as available memory.
"""

from collections.abc import Callable, Sequence

from promalloc_exporter.host.processes import Process

# PSS is exact, but the kernel walks every resident page to find it.
WALK_LIMIT_BYTES = 32 << 30
WORTH_A_WALK = 1.05


def unshared_bytes(processes: Sequence[Process]) -> int:
    """Needs no rights and no walk: two processes that have each called exec share no anonymous page."""
    separate = sum(process.anonymous_bytes for process in processes if not process.forked)
    return max(separate, *(process.anonymous_bytes for process in processes))


class Footprints:
    """Measures the leases of one scrape, which share one allowance of page walking."""

    def __init__(self, proportional_bytes: Callable[[int], int]) -> None:
        self._proportional_bytes = proportional_bytes
        self._allowance = WALK_LIMIT_BYTES

    def of(self, processes: Sequence[Process]) -> int:
        at_least = unshared_bytes(processes)
        at_most = sum(process.anonymous_bytes + process.shared_bytes for process in processes)
        if at_most <= at_least * WORTH_A_WALK:
            return at_least
        proportional = 0
        for process in sorted(processes, key=lambda process: -process.resident_bytes):
            if process.resident_bytes <= self._allowance and (part := self._proportional_bytes(process.pid)):
                self._allowance -= process.resident_bytes
                proportional += part
        return max(at_least, proportional)
