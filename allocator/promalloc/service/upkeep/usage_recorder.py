"""Keeps each lease's peak memory and mean GPU load, so that they can be shown after it has ended."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.cluster.usage.measured import usage
from promalloc.cluster.usage.running import fresh_sample
from promalloc.cluster.usage.summary import is_worth_storing, merged, with_reading
from promalloc.model.batches import batches
from promalloc.model.lease import Lease, UsageSummary
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.service.ledger import Ledger
from promalloc.service.state import State
from promalloc.service.writer import Write

_LEASES_PER_WRITE = 50
_PAUSE_PER_WORK = 20


class _Recorded(NamedTuple):
    summary: UsageSummary
    sampled_at: float


class UsageRecorder:
    """Adds up the readings in memory. They are stored when a lease ends, and now and then before that."""

    def __init__(self, ledger: Ledger) -> None:
        self.pause = 0.0  # extra seconds to wait before the next `record`
        self._ledger = ledger
        self._recorded: dict[str, _Recorded] = {}
        self._telemetry_seen = -1

    def with_summary(self, lease: Lease) -> Lease:
        """Returns the lease with the readings that have not been stored yet."""
        if (recorded := self._recorded.get(lease.id)) is None:
            return lease
        return replace(lease, usage_summary=merged(lease.usage_summary, recorded.summary))

    def record(self) -> None:
        """Takes in each lease's newest reading, and stores the summaries that are due."""
        ledger, state = self._ledger, self._ledger.state
        if state.telemetry_version == self._telemetry_seen:
            return
        self._telemetry_seen, started = state.telemetry_version, time.thread_time()
        live = {lease.id: lease for lease in state.allocations.leases.values() if lease.live}
        risen = [lease.id for lease in live.values() if self._add_reading(state, lease)]
        self.pause = (time.thread_time() - started) * _PAUSE_PER_WORK
        if ledger.store_problem:
            return
        ended = self._recorded.keys() - live.keys()
        for some in batches([*ended, *risen], _LEASES_PER_WRITE):
            ledger.write(partial(self._store, some))
        for lease_id in ended:
            del self._recorded[lease_id]

    def _add_reading(self, state: State, lease: Lease) -> bool:
        """Adds the lease's reading if its leader has a new sample. Returns whether to store the summary."""
        checkpoint()
        now, before = self._ledger.clock(), self._recorded.get(lease.id)
        found = fresh_sample(lease.members[0], state.cluster, now)
        if not found or (before and before.sampled_at == found[1].taken_at):
            return False
        summary = with_reading(self.with_summary(lease).usage_summary, usage(lease, state.cluster, now))
        self._recorded[lease.id] = _Recorded(summary, found[1].taken_at)
        return is_worth_storing(summary, lease.usage_summary)

    def _store(self, lease_ids: Sequence[str], write: Write) -> None:
        leases = (write.state.lease(each) or write.transaction.lease(each) for each in lease_ids)
        write.change(*[new for old in leases if old and (new := self.with_summary(old)) != old])
