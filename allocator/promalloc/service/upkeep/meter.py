"""Adds up GPU time in totals that outlast the leases. Each second is counted once, by one allocator."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from msgspec.structs import astuple

from promalloc.cluster.usage.fleet_time import add_ungranted_time, read_fleet
from promalloc.cluster.usage.gpu_time import (
    GpuTime,
    UsageTotals,
    UtilizationReadings,
    read_utilization,
    sum_gpu_time,
)
from promalloc.model.clock_steps import CLOCK_SKEW, ClockStep
from promalloc.model.lease import Lease
from promalloc.model.periods import DAY, Period
from promalloc.model.request import Request
from promalloc.model.units import MILLI
from promalloc.scheduler.quota.costs import QuotaOwner, owners_of
from promalloc.scheduler.quota.usage import Spending
from promalloc.service.ledger import Ledger
from promalloc.service.state import State
from promalloc.service.writer import Write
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


class Meter:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def count(self) -> None:
        """Adds the GPU time since the last count to the totals, unless another allocator does so first."""
        if self._ledger.clock_in_doubt or self._ledger.clock_has_jumped:
            return
        # This is read in a write, so that nothing with an earlier date can still be uncommitted.
        start, now, state = self._ledger.write(
            lambda write: (
                usage.counted_until(write.transaction.connection),
                self._ledger.clock(),
                write.state,
            )
        )
        # An allocator whose clock is behind dates a grant or an end earlier, so the latest seconds wait.
        end = now - CLOCK_SKEW
        if end <= start:
            return
        days: dict[float, UsageTotals] = defaultdict(dict, {end: {}})
        for key, time in self._totals(state, now, start, end).items():
            days[min(end, (key.day + 1) * DAY)][key] = time
        for until in sorted(days):  # a day at a time, so that a long history holds up no request
            if not self._ledger.write(partial(_add, start, until, usage.as_rows(days[until]))):
                return
            start = until

    def report(self, wanted: UsageFilter, by_day: bool) -> tuple[UsageTotals, float]:
        """Returns the stored totals plus the GPU time since the last count, and the time that they reach."""
        ledger = self._ledger
        start, (totals,) = ledger.read(partial(self._stored, [wanted], by_day))
        state, now = ledger.latest_state(), ledger.clock()
        for key, time in ledger.read(partial(self._totals, state, now, start, now)).items():
            if wanted.accepts(key):
                totals.setdefault(key, GpuTime()).add(time)
        return totals, now

    def spending(self) -> Spending:
        """Returns the GPU time that each team and user has been granted in each of the present periods."""
        ledger, now = self._ledger, self._ledger.clock()
        wanted = [UsageFilter(int(per.start(now) // DAY), int(now // DAY)) for per in Period]
        start, stored = ledger.read(partial(self._stored, wanted, False))
        recent = ledger.read(partial(self._granted, ledger.state, start, now, UtilizationReadings(0, {})))
        amounts: dict[tuple[QuotaOwner, Period], dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for per, days, totals in zip(Period, wanted, stored, strict=True):
            for key, time in chain(totals.items(), recent.items()):
                for owner in owners_of(Request(user=key.user, team=key.team)) if time.granted else ():
                    amounts[owner, per][key.gpu_model] += MILLI * time.granted * days.accepts(key)
        return Spending(now, dict(amounts))

    def _stored(self, filters: Sequence[UsageFilter], by_day: bool) -> tuple[float, list[UsageTotals]]:
        """Returns the totals for each filter, all as of one count, and the time that this count reached."""
        with self._ledger.store.reading() as connection:
            while True:
                start = usage.counted_until(connection)
                found = [usage.stored_totals(connection, each, by_day) for each in filters]
                if usage.counted_until(connection) == start:
                    break
        # Time that was taken back after the clock was set leaves empty rows.
        return start, [
            {key: time for key, time in each.items() if max(astuple(time)) > _ROUNDING} for each in found
        ]

    def _totals(self, state: State, now: float, start: float, end: float) -> UsageTotals:
        live = (lease for lease in state.allocations.leases.values() if lease.live)
        readings = read_utilization(live, state.cluster, now, now - READING_SPAN)
        totals = self._granted(state, start, end, readings)
        if start:  # before a database's first count, nothing is known of the fleet
            add_ungranted_time(totals, read_fleet(state.cluster, now), start, end, readings.since)
        return totals

    def _granted(self, state: State, start: float, end: float, readings: UtilizationReadings) -> UsageTotals:
        live = {lease.id: lease for lease in state.allocations.leases.values() if lease.live}
        with self._ledger.store.reading() as connection:
            ended = (lease for lease in usage.ended_after(connection, start) if lease.id not in live)
            return sum_gpu_time(chain(live.values(), ended), start, end, readings)


def _add(start: float, end: float, rows: list[tuple[object, ...]], write: Write) -> bool:
    return usage.add_window(write.transaction.connection, start, end, rows)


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
        for key, time in totals.items():
            changes[key].granted += sign * time.granted
    rows = usage.as_rows({each: time for each, time in changes.items() if abs(time.granted) > _ROUNDING})
    usage.add_window(transaction.connection, counted_until, step.after, rows)
