"""A lower bound on the RAM that a group of processes holds.

The allocator subtracts it from the node's use to find foreign use, so it must never be too high.
Summed RSS is: forks share pages, and mapped files count as available memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from promalloc_exporter.host.processes import ProcessInfo

# PSS is exact, but the kernel walks every resident page to find it.
MAX_PSS_BYTES_PER_SCRAPE = 32 << 30
TOLERANCE = 0.05
PSS_CACHE_SECONDS = 55.0

_ProcessKey = tuple[int, float, bool]


class _PssSample(NamedTuple):
    taken_at: float
    pss: int
    sizes: dict[_ProcessKey, int]

    def adjusted_to(self, sizes: dict[_ProcessKey, int]) -> int | None:
        """Less what the processes have given back since. None if they have changed too much."""
        changes = [size - self.sizes[key] for key, size in sizes.items()]
        if sum(map(abs, changes)) > self.pss * TOLERANCE:
            return None
        return self.pss + sum(change for change in changes if change < 0)


def unshared_memory_bytes(processes: Sequence[ProcessInfo]) -> int:
    """Needs no rights and no walk: two processes that have each called exec share no anonymous page."""
    separate = sum(process.anonymous_bytes for process in processes if not process.forked)
    return max(separate, *(process.anonymous_bytes for process in processes))


class LeaseMemoryEstimator:
    """Measures leases. Those of one scrape share an allowance of page walking."""

    def __init__(self, pss_bytes: Callable[[int], int]) -> None:
        self._pss_bytes = pss_bytes
        self._remaining_bytes = MAX_PSS_BYTES_PER_SCRAPE
        self._now = 0.0
        self._samples: dict[frozenset[_ProcessKey], _PssSample] = {}

    def begin_scrape(self, now: float) -> None:
        self._remaining_bytes, self._now = MAX_PSS_BYTES_PER_SCRAPE, now
        self._samples = {
            key: old for key, old in self._samples.items() if now - old.taken_at < PSS_CACHE_SECONDS
        }

    def estimate(self, processes: Sequence[ProcessInfo]) -> int:
        lower_bound = unshared_memory_bytes(processes)
        sizes = {(p.pid, p.started, p.forked): p.anonymous_bytes + p.shared_bytes for p in processes}
        if sum(sizes.values()) <= lower_bound * (1 + TOLERANCE):
            return lower_bound
        members = frozenset(sizes)
        pss = self._samples[members].adjusted_to(sizes) if members in self._samples else None
        if pss is None:
            pss = self._read_pss(processes)
            self._samples[members] = _PssSample(self._now, pss, sizes)
        return max(lower_bound, pss)

    def _read_pss(self, processes: Sequence[ProcessInfo]) -> int:
        pss = 0
        for process in sorted(processes, key=lambda process: -process.resident_bytes):
            if process.resident_bytes <= self._remaining_bytes and (part := self._pss_bytes(process.pid)):
                self._remaining_bytes -= process.resident_bytes
                pss += part
        return pss
