"""A lower bound on the RAM that a group of processes holds.

The allocator subtracts it from the node's use to find foreign use, so it must never be too high.
Summed RSS is: forks share pages, and mapped files count as available memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from promalloc_exporter.host.processes import Process

# PSS is exact, but the kernel walks every resident page to find it.
WALK_LIMIT_BYTES = 32 << 30
WORTH_A_WALK = 0.05
WALK_LASTS_SECONDS = 55.0

_Key = tuple[int, float, bool]


class _Walk(NamedTuple):
    taken: float
    proportional: int
    sizes: dict[_Key, int]

    def carried_to(self, sizes: dict[_Key, int]) -> int | None:
        """Less what the processes have given back since. None if they have changed too much."""
        changes = [size - self.sizes[key] for key, size in sizes.items()]
        if sum(map(abs, changes)) > self.proportional * WORTH_A_WALK:
            return None
        return self.proportional + sum(change for change in changes if change < 0)


def unshared_bytes(processes: Sequence[Process]) -> int:
    """Needs no rights and no walk: two processes that have each called exec share no anonymous page."""
    separate = sum(process.anonymous_bytes for process in processes if not process.forked)
    return max(separate, *(process.anonymous_bytes for process in processes))


class Footprints:
    """Measures leases. Those of one scrape share an allowance of page walking."""

    def __init__(self, proportional_bytes: Callable[[int], int]) -> None:
        self._proportional_bytes = proportional_bytes
        self._allowance = WALK_LIMIT_BYTES
        self._now = 0.0
        self._walks: dict[frozenset[_Key], _Walk] = {}

    def begin_scrape(self, now: float) -> None:
        self._allowance, self._now = WALK_LIMIT_BYTES, now
        self._walks = {key: old for key, old in self._walks.items() if now - old.taken < WALK_LASTS_SECONDS}

    def of(self, processes: Sequence[Process]) -> int:
        at_least = unshared_bytes(processes)
        sizes = {(p.pid, p.started, p.forked): p.anonymous_bytes + p.shared_bytes for p in processes}
        if sum(sizes.values()) <= at_least * (1 + WORTH_A_WALK):
            return at_least
        members = frozenset(sizes)
        proportional = self._walks[members].carried_to(sizes) if members in self._walks else None
        if proportional is None:
            proportional = self._walk(processes)
            self._walks[members] = _Walk(self._now, proportional, sizes)
        return max(at_least, proportional)

    def _walk(self, processes: Sequence[Process]) -> int:
        proportional = 0
        for process in sorted(processes, key=lambda process: -process.resident_bytes):
            if process.resident_bytes <= self._allowance and (part := self._proportional_bytes(process.pid)):
                self._allowance -= process.resident_bytes
                proportional += part
        return proportional
