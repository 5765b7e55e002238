"""Counts GPU time into totals that outlast the leases: each second once, whichever allocator does it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from promalloc.cluster.state import ClusterState
from promalloc.cluster.usage.gpu_time import (
    DAY,
    GpuTime,
    UsageTotals,
    UtilizationReadings,
    read_utilization,
    sum_gpu_time,
)
from promalloc.model.clock_steps import CLOCK_SKEW, ClockStep
from promalloc.model.lease import Lease
from promalloc.service.ledger import Ledger
from promalloc.store import usage
from promalloc.store.transaction import Transaction
from promalloc.store.usage import UsageFilter

METER_INTERVAL = 60.0
READING_SPAN = 2 * METER_INTERVAL  # a reading says nothing of the time before this, such as an outage
_ROUNDING = 1e-6  # GPU-seconds


class Redated(NamedTuple):
    """A lease before and after the clock was set."""

    old: Lease
    new: Lease


class _Moment(NamedTuple):
    now: float
    leases: list[Lease]
    cluster: ClusterState


class Meter:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def count(self) -> None:
        """The sums are made with no lock, and stored only if nobody else has counted meanwhile."""
        if self._ledger.clock_in_doubt or self._ledger.clock_has_jumped:
            return
        with self._ledger.write() as transaction:  # so that nothing dated earlier is still uncommitted
            start, moment = usage.counted_until(transaction.connection), self._moment()
        # An allocator whose clock is behind dates a grant or an end earlier, so the latest seconds wait.
        end = moment.now - CLOCK_SKEW
        if end <= start:
            return
        days: dict[float, UsageTotals] = defaultdict(dict, {end: {}})
        for account, time in self._quota_usage(moment, start, end).items():
            days[min(end, (account.day + 1) * DAY)][account] = time
        for until in sorted(days):  # a day at a time, so that a long history holds up no request
            rows = usage.as_rows(days[until])
            with self._ledger.write() as transaction:
                if not usage.add_window(transaction.connection, start, until, rows):
                    return
            start = until

    def report(self, wanted: UsageFilter, by_day: bool) -> tuple[UsageTotals, float]:
        """The stored totals and the time since, and the moment that they reach to. Nothing is written."""
        start, totals = self._stored(wanted, by_day)
        self._ledger.catch_up()
        moment = self._moment()
        for account, time in self._quota_usage(moment, start, moment.now).items():
            if wanted.accepts(account):
                totals.setdefault(account, GpuTime()).add(time)
        return totals, moment.now

    def _stored(self, wanted: UsageFilter, by_day: bool) -> tuple[float, UsageTotals]:
        with self._ledger.store.reading() as connection:
            while True:
                start = usage.counted_until(connection)
                totals = usage.stored_totals(connection, wanted, by_day)
                if usage.counted_until(connection) == start:
                    break
        # Time that was taken back after the clock was set leaves empty rows.
        return start, {
            each: time for each, time in totals.items() if max(time.granted, time.measured) > _ROUNDING
        }

    def _moment(self) -> _Moment:
        ledger = self._ledger
        with ledger.lock:
            return _Moment(ledger.clock(), list(ledger.allocations.leases.values()), ledger.cluster)

    def _quota_usage(self, moment: _Moment, start: float, end: float) -> UsageTotals:
        live = {lease.id: lease for lease in moment.leases if lease.live}
        readings = read_utilization(live.values(), moment.cluster, moment.now, moment.now - READING_SPAN)
        with self._ledger.store.reading() as connection:
            ended = (lease for lease in usage.ended_after(connection, start) if lease.id not in live)
            return sum_gpu_time(chain(live.values(), ended), start, end, readings)


def count_across_step(transaction: Transaction, leases: Sequence[Redated], step: ClockStep) -> None:
    """Brings the count to the clock's new time, so that no lease gains or loses time by the step.

    A lease whose grant was redated has run until `step.before` by its old times. Any other has run until
    `step.after` by its new ones, so what was counted beyond that is taken back.
    """
    counted_until, unmeasured = usage.counted_until(transaction.connection), UtilizationReadings(0, {})
    redated = (old for old, new in leases if new.granted_at != old.granted_at)
    others = (new for old, new in leases if new.granted_at == old.granted_at)
    changes: UsageTotals = defaultdict(GpuTime)
    for sign, totals in (
        (1, sum_gpu_time(redated, 0, step.before, unmeasured)),
        (1, sum_gpu_time(others, 0, step.after, unmeasured)),
        (-1, sum_gpu_time((old for old, _ in leases), 0, counted_until, unmeasured)),
    ):
        for account, time in totals.items():
            changes[account].granted += sign * time.granted
    rows = usage.as_rows({each: time for each, time in changes.items() if abs(time.granted) > _ROUNDING})
    usage.add_window(transaction.connection, counted_until, step.after, rows)
