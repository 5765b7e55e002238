"""Caches the status page's data, so that fifty open pages cost little more than one."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from promalloc.cluster.usage.gpu_time import UsageTotals
from promalloc.model.event import Event
from promalloc.model.periods import DAY
from promalloc.service.event_log import EventLog
from promalloc.service.ledger import Ledger
from promalloc.service.state import State
from promalloc.service.upkeep.meter import Meter
from promalloc.service.upkeep.waste_watch import WasteWatch
from promalloc.service.views.overview import LatelyEnded, Overview
from promalloc.service.views.page_search import PageSearch
from promalloc.service.views.trouble import Trouble
from promalloc.store.usage import UsageFilter

ALWAYS_FRESH_UP_TO = 2000  # GPUs and leases
_MAX_AGE, _MAX_USAGE_AGE = 5.0, 60.0  # seconds, in a larger cluster
_ENDED_FOUND_FOR = 600.0
_MAX_ENDED_KEPT = 5000
_MAX_EVENTS = 8


class SharedView(NamedTuple):
    overview: Overview
    search: PageSearch
    events: Sequence[Event]  # the newest first


class StatusPage:
    def __init__(
        self,
        ledger: Ledger,
        trouble: Callable[[], list[Trouble]],
        waste: WasteWatch,
        events: EventLog,
        meter: Meter,
    ) -> None:
        self._ledger, self._trouble, self._waste = ledger, trouble, waste
        self._events, self._meter = events, meter
        self._shared: SharedView | None = None
        self._making = threading.Lock()
        self._usage: dict[int, tuple[UsageTotals, float]] = {}  # by the number of days

    def view(self) -> SharedView:
        """Returns the present view. In a large cluster it may be a few seconds old."""
        shared = self._shared
        if shared and self._is_recent(shared.overview.now, _MAX_AGE):
            return shared
        # While one caller makes a new view of a large cluster, the others take the last one.
        if not self._making.acquire(
            blocking=not (shared and self._is_recent(shared.overview.now, 2 * _MAX_AGE))
        ):
            assert shared
            return shared
        try:
            if self._shared is None or not self._is_recent(self._shared.overview.now, _MAX_AGE):
                self._shared = self._new_view()
            return self._shared
        finally:
            self._making.release()

    def usage(self, days: int) -> tuple[UsageTotals, float]:
        """Returns the GPU time of the last few days in UTC, and the time that it reaches."""
        if (known := self._usage.get(days)) is None or not self._is_recent(known[1], _MAX_USAGE_AGE):
            today = int(self._ledger.clock() // DAY)
            known = self._usage[days] = self._meter.report(UsageFilter(today - days + 1, today), by_day=False)
        return known

    def _is_recent(self, made_at: float, max_age: float) -> bool:
        state = self._ledger.state
        size = len(state.cluster.table.gpus) + len(state.allocations.leases) + len(state.queue)
        return size > ALWAYS_FRESH_UP_TO and 0 <= self._ledger.clock() - made_at < max_age

    def _new_view(self) -> SharedView:
        state = self._ledger.state
        admission = self._ledger.admission(state)
        ended = self._lately_ended(state, admission.now)
        overview = Overview(state, admission, self._trouble(), self._waste.current(), ended)
        return SharedView(overview, PageSearch(overview), self._events.newest(_MAX_EVENTS))

    def _lately_ended(self, state: State, now: float) -> LatelyEnded:
        """Returns the leases that ended a short while ago, so that an open page's filter still finds them."""
        ended = {each.id: (each, now) for each in state.allocations.leases.values() if not each.live}
        if self._shared and (last := self._shared.overview).now > now - _ENDED_FOUND_FOR:
            ended |= {each.id: (each, now) for each in last.running if state.lease(each.id) is None}
            earlier = {
                name: each for name, each in last.lately_ended.items() if each[1] > now - _ENDED_FOUND_FOR
            }
            ended = earlier | ended
        return dict(list(ended.items())[-_MAX_ENDED_KEPT:])
