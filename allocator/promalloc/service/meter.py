"""Counts GPU time into totals that outlast the leases: each second once, whichever allocator does it."""

from collections import defaultdict
from itertools import chain
from typing import NamedTuple

from promalloc.core.fleet import Fleet
from promalloc.core.gpu_time import DAY, GpuTime, Totals, read_cards, tally
from promalloc.core.lease import Lease
from promalloc.service.ledger import Ledger
from promalloc.store import usage
from promalloc.store.usage import UsageFilter

METER_INTERVAL = 60.0
# An allocator whose clock is behind dates a grant or an end that much earlier, so the latest time waits.
CLOCK_SKEW = 10.0
READING_SPAN = 2 * METER_INTERVAL  # a reading says nothing of the time before this, such as an outage


class _Moment(NamedTuple):
    now: float
    leases: list[Lease]
    fleet: Fleet


class Meter:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def count(self) -> None:
        """The sums are made with no lock, and stored only if nobody else has counted meanwhile."""
        with self._ledger.write() as transaction:  # so that nothing dated earlier is still uncommitted
            start, moment = usage.counted_until(transaction.connection), self._moment()
        end = moment.now - CLOCK_SKEW
        if end <= start:
            return
        days: dict[float, Totals] = defaultdict(dict, {end: {}})
        for account, time in self._tally(moment, start, end).items():
            days[min(end, (account.day + 1) * DAY)][account] = time
        for until in sorted(days):  # a day at a time, so that a long history holds up no request
            rows = usage.as_rows(days[until])
            with self._ledger.write() as transaction:
                if not usage.add_window(transaction.connection, start, until, rows):
                    return
            start = until

    def report(self, wanted: UsageFilter, by_day: bool) -> tuple[Totals, float]:
        """The stored totals and the time since, and the moment that they reach to. Nothing is written."""
        start, totals = self._stored(wanted, by_day)
        self._ledger.catch_up()
        moment = self._moment()
        for account, time in self._tally(moment, start, moment.now).items():
            if wanted.accepts(account):
                totals.setdefault(account, GpuTime()).add(time)
        return totals, moment.now

    def _stored(self, wanted: UsageFilter, by_day: bool) -> tuple[float, Totals]:
        with self._ledger.store.reading() as connection:
            while True:
                start = usage.counted_until(connection)
                totals = usage.stored_totals(connection, wanted, by_day)
                if usage.counted_until(connection) == start:
                    return start, totals

    def _moment(self) -> _Moment:
        ledger = self._ledger
        with ledger.lock:
            return _Moment(ledger.clock(), list(ledger.holdings.leases.values()), ledger.fleet)

    def _tally(self, moment: _Moment, start: float, end: float) -> Totals:
        live = {lease.id: lease for lease in moment.leases if lease.live}
        readings = read_cards(live.values(), moment.fleet, moment.now, moment.now - READING_SPAN)
        with self._ledger.store.reading() as connection:
            ended = (lease for lease in usage.ended_after(connection, start) if lease.id not in live)
            return tally(chain(live.values(), ended), start, end, readings)
