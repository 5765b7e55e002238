"""Learns from past leases how long jobs run and who has used much, and estimates when jobs will start."""

import threading
import time
from collections import defaultdict, deque
from math import inf
from typing import NamedTuple

from promalloc.model.lease import Lease
from promalloc.model.periods import DAY
from promalloc.model.request import Request
from promalloc.model.units import MILLI
from promalloc.scheduler.queue.forecast import Forecast, PastRun, RunTimes
from promalloc.scheduler.quota.costs import QuotaOwner, owners_of
from promalloc.service.ledger import Ledger
from promalloc.service.state import State
from promalloc.service.upkeep.meter import METER_INTERVAL, Meter
from promalloc.service.writer import Write
from promalloc.store import usage
from promalloc.store.usage import UsageFilter

RUNS_KEPT, _RUNS_PER_READ = 5000, 500
_HALF_LIVES_READ = 8
_FORGET_INTERVAL = 3600.0
_SMALL = 2000  # GPUs, and waiting jobs times `_GPUS_PER_JOB`: up to this, a forecast is made for the caller
_GPUS_PER_JOB = 50
_PAUSE_PER_WORK = 20


class _Made(NamedTuple):
    forecast: Forecast | None = None
    as_of: object = None
    good_until: float = -inf  # a time of `time.monotonic`


class Estimates:
    """Estimates start times. A large cluster's forecast is made in the background, and may be a bit old."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._runs: deque[PastRun] = deque(maxlen=RUNS_KEPT)
        self._run_times, self._read_until = RunTimes(), -inf
        self._made, self._making = _Made(), threading.Lock()
        self._is_wanted = False

    def start_of(self, lease: Lease) -> float | None:
        forecast = self._forecast()
        return self._not_past(forecast.start_of(lease) if forecast else None)

    def start_for(self, request: Request) -> float | None:
        """Returns when a request that was just refused would start, if it joined the queue."""
        forecast = self._forecast()
        return self._not_past(forecast.start_for(request) if forecast else None)

    def refresh(self) -> None:
        """Reads the leases that have ended lately, and makes a new forecast if someone has asked for one."""
        if not self._ledger.store_problem:
            after, limit = (
                min(self._read_until, self._ledger.clock()),
                _RUNS_PER_READ if self._runs else RUNS_KEPT,
            )
            ended = self._ledger.store.read(lambda connection: usage.finished_runs(connection, after, limit))
            self._runs.extend(PastRun(request, end - start) for request, start, end in ended)
            if ended:
                self._run_times, self._read_until = RunTimes(self._runs), ended[-1][2]
        if (self._is_wanted or self._made.forecast is None) and time.monotonic() >= self._made.good_until:
            self._is_wanted = False
            self._make(self._ledger.state)

    def _forecast(self) -> Forecast | None:
        state, made = self._ledger.state, self._made
        if made.as_of != self._version(state):
            is_small = len(state.cluster.table.gpus) + _GPUS_PER_JOB * len(state.queue) <= _SMALL
            # A busy queue changes with each call, and must not cost a forecast each time.
            if is_small and (time.monotonic() >= made.good_until or len(state.queue) <= 4):
                self._make(state)
            else:
                self._is_wanted = True
        return self._made.forecast

    def _make(self, state: State) -> None:
        if not self._making.acquire(blocking=False):
            return
        try:
            started, version = time.thread_time(), self._version(state)
            forecast = Forecast(self._ledger.admission(state), state.allocations, self._run_times)
            self._made = _Made(
                forecast, version, time.monotonic() + (time.thread_time() - started) * _PAUSE_PER_WORK
            )
        finally:
            self._making.release()

    def _version(self, state: State) -> object:
        return state.queue_version, state.capacity_version, self._run_times

    def _not_past(self, moment: float | None) -> float | None:
        return moment and max(moment, self._ledger.clock())


class PastUse:
    """Loads past GPU use from the stored totals into the state, which then updates it as leases change."""

    def __init__(self, ledger: Ledger, meter: Meter) -> None:
        self._ledger, self._meter = ledger, meter
        self._half_life: float | None = None  # for which the totals were read
        self._forgot_at = self._spending_read_at = -inf

    def read_spending(self) -> None:
        """Reads what has been spent of the quotas of GPU-hours, which corrects any drift from the totals."""
        spending = self._meter.spending()

        def command(write: Write) -> None:
            write.state = write.state.with_spending(spending)
            if write.state.policy.limits_gpu_hours:
                write.state = write.state.with_queue_due()

        self._ledger.write(command)
        self._spending_read_at = spending.as_of

    def refresh(self) -> None:
        ledger, half_life = self._ledger, self._ledger.state.policy.queue.half_life
        if ledger.store_problem:
            return
        interval = METER_INTERVAL if ledger.state.policy.limits_gpu_hours else _FORGET_INTERVAL
        if not 0 <= ledger.clock() - self._spending_read_at < interval:
            self.read_spending()
        if half_life != self._half_life:
            past = self._stored(half_life)
            ledger.write(lambda write: self._replace(write, past))
            self._half_life = half_life
        elif ledger.clock() > self._forgot_at + _FORGET_INTERVAL:
            ledger.write(
                lambda write: self._replace(write, write.state.quota_usage.past_gpus(ledger.clock()))
            )

    def _replace(self, write: Write, past: dict[QuotaOwner, float]) -> None:
        self._forgot_at = self._ledger.clock()
        write.state = write.state.with_past_use(past, self._forgot_at)

    def _stored(self, half_life: float) -> dict[QuotaOwner, float]:
        """Returns each owner's mean GPUs, with each day's total spread evenly over that day."""
        past: dict[QuotaOwner, float] = defaultdict(float)
        first_day = int(max(0, self._ledger.clock() - _HALF_LIVES_READ * half_life) // DAY)
        totals, now = self._meter.report(
            UsageFilter(first_day, int(self._ledger.clock() // DAY)), by_day=True
        )
        for key, gpu_time in (each for each in totals.items() if half_life and each[1].granted):
            start, end = key.day * DAY, min(now, (key.day + 1) * DAY)
            weight = 0.5 ** ((now - end) / half_life) - 0.5 ** (max(0, now - start) / half_life)
            for owner in owners_of(Request(user=key.user, team=key.team)):
                past[owner] += max(0, MILLI * gpu_time.granted * weight / max(1, end - start))
        return past
