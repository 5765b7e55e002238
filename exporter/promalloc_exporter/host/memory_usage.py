"""Estimates the RAM that a group of processes holds, as a lower bound.

The allocator subtracts the estimate from the node's total to find the use outside leases, so it must never be
too high. A sum of RSS would be too high, because forks share pages and mapped files count as available
memory. PSS (proportional set size) counts each page once, but is costly to read.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from promalloc_exporter.host.processes import ProcessInfo

# The kernel walks every resident page to compute PSS, so each scrape reads it for only this much memory.
MAX_PSS_BYTES_PER_SCRAPE = 32 << 30
TOLERANCE = 0.05  # an estimate that is off by at most this fraction is not worth a new PSS read
PSS_CACHE_SECONDS = 55.0

_ProcessKey = tuple[int, float, bool]  # the pid, the start time and `forked`


class _PssSample(NamedTuple):
    """A group's total PSS, and the size of each of its processes at that time."""

    taken_at: float
    pss: int
    sizes: dict[_ProcessKey, int]

    def adjusted_to(self, sizes: dict[_ProcessKey, int]) -> int | None:
        """Returns the PSS minus what the processes have freed since, or None if they changed too much."""
        changes = [size - self.sizes[key] for key, size in sizes.items()]
        if sum(map(abs, changes)) > self.pss * TOLERANCE:
            return None
        return self.pss + sum(change for change in changes if change < 0)


def unshared_memory_bytes(processes: Sequence[ProcessInfo]) -> int:
    """Returns a cheap lower bound that needs no privileges.

    Processes that have each called exec share no anonymous pages, so their anonymous memory can be summed.
    """
    separate = sum(process.anonymous_bytes for process in processes if not process.forked)
    return max(separate, *(process.anonymous_bytes for process in processes))


class LeaseMemoryEstimator:
    """Estimates the RAM of leases, reading PSS only where the cheap lower bound may be far off."""

    def __init__(self, pss_bytes: Callable[[int], int]) -> None:
        self._pss_bytes = pss_bytes
        self._remaining_bytes = MAX_PSS_BYTES_PER_SCRAPE
        self._now = 0.0
        self._samples: dict[frozenset[_ProcessKey], _PssSample] = {}

    def begin_scrape(self, now: float) -> None:
        """Resets the limit on PSS reads, and drops the samples that are too old."""
        self._remaining_bytes, self._now = MAX_PSS_BYTES_PER_SCRAPE, now
        self._samples = {
            key: old for key, old in self._samples.items() if now - old.taken_at < PSS_CACHE_SECONDS
        }

    def estimate(self, processes: Sequence[ProcessInfo]) -> int:
        """Returns a lower bound on the bytes that the processes of one lease hold."""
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
