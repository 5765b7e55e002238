"""Wires the parts of the allocator together, and lists its background loops."""

from collections.abc import Iterator
from contextlib import contextmanager

from promalloc.rules.file import RulesFile
from promalloc.service.allocator import Allocator
from promalloc.service.bookings import BookingKeeper
from promalloc.service.clock import SteadyClock
from promalloc.service.event_log import EventLog
from promalloc.service.ledger import CATCH_UP_INTERVAL, Ledger
from promalloc.service.loops import Loop, LoopThreads
from promalloc.service.nodes.events import EventRecorder
from promalloc.service.nodes.newcomers import Newcomers
from promalloc.service.nodes.prober import Prober
from promalloc.service.nodes.refresher import Refresher
from promalloc.service.queue.estimates import Estimates, PastUse
from promalloc.service.queue.scheduler import POLL_INTERVAL, QueueScheduler
from promalloc.service.queue.status import QueueStatus
from promalloc.service.rules_review import RulesReview
from promalloc.service.searches import SearchLimiter, SearchSlots
from promalloc.service.state import State
from promalloc.service.tokens import TokenKeeper
from promalloc.service.upkeep.meter import METER_INTERVAL, Meter
from promalloc.service.upkeep.packing_trainer import PackingTrainer
from promalloc.service.upkeep.pruner import PRUNE_INTERVAL, Pruner
from promalloc.service.upkeep.reaper import LeaseReaper
from promalloc.service.upkeep.timekeeper import Timekeeper
from promalloc.service.upkeep.unknown_leases import CHECK_INTERVAL, UnknownLeases
from promalloc.service.upkeep.usage_recorder import UsageRecorder
from promalloc.service.upkeep.waste_watch import WasteWatch
from promalloc.service.views.conditions import Conditions
from promalloc.service.views.leases import LeaseReader
from promalloc.service.views.status import Status
from promalloc.service.views.status_page import StatusPage
from promalloc.service.views.trouble import Trouble, all_trouble
from promalloc.store.store import Store
from promalloc.telemetry.source import Clock, Source

_OFTEN, _NOW_AND_THEN = 0.5, 2.0  # seconds


class Service:
    """The allocator without its HTTP API. The writer starts at once, and the loops only in `running`."""

    def __init__(self, store: Store, rules: RulesFile, source: Source, clock: Clock) -> None:
        self.store = store
        self.ledger = ledger = Ledger(store, clock)
        slots = SearchSlots(ledger.writer)
        self.giving_way = slots.giving_way
        self.timekeeper = Timekeeper(ledger, clock) if isinstance(clock, SteadyClock) else None
        self.scheduler = QueueScheduler(ledger, slots)
        self.estimates = Estimates(ledger)
        self.queue = QueueStatus(ledger, slots, self.estimates)
        self.leases = LeaseReader(ledger)
        self.trainer = PackingTrainer(ledger)
        self.usage_recorder = UsageRecorder(ledger)
        searches = SearchLimiter(slots)
        self.allocator = Allocator(ledger, self.scheduler, searches, self.trainer, self.usage_recorder)
        self.bookings = BookingKeeper(ledger, searches)
        self.reaper = LeaseReaper(ledger)
        self.events = EventLog(ledger)
        self.tokens = TokenKeeper(ledger, self.events)
        self.newcomers = Newcomers(ledger)
        self.meter = Meter(ledger)
        self.past_use = PastUse(ledger, self.meter)
        self.pruner = Pruner(ledger)
        self.unknown_leases = UnknownLeases(ledger)
        self._telemetry_threads: LoopThreads | None = None
        self._must_start_over = False
        self._make_telemetry_parts(rules, source)
        self.review = RulesReview(ledger, lambda: self.refresher, self.events)
        if rules.policy.limits_gpu_hours:
            self.past_use.read_spending()  # or a restart would let a job past a spent quota

    def loops(self) -> list[Loop]:
        """Returns the table of all background work. The loops may run in any order, and at the same time."""
        refresher, reaper, waste, giving_way = self.refresher, self.reaper, self.waste, self.giving_way
        return [
            Loop("telemetry", refresher.refresh, lambda: refresher.source.pause, reads_telemetry=True),
            Loop("rules", refresher.follow_rules, _OFTEN, reads_telemetry=True),
            Loop("probes", self.prober.probe, _OFTEN, reads_telemetry=True),
            Loop("events", self.event_recorder.note_changes, _OFTEN, reads_telemetry=True),
            Loop("vanished GPUs", self.conditions.vanished_gpus, _OFTEN, reads_telemetry=True),
            Loop("rule events", giving_way(self.review.note_edit), _OFTEN),
            Loop("waste", giving_way(waste.look), lambda: _OFTEN + waste.pause, reads_telemetry=True),
            Loop("database", self.ledger.catch_up, CATCH_UP_INTERVAL),
            Loop("deadlines", reaper.end_overdue, _OFTEN),
            Loop("activity", giving_way(reaper.follow_telemetry), lambda: _OFTEN + reaper.pause),
            Loop("peaks", giving_way(self.usage_recorder.record), lambda: _OFTEN + self.usage_recorder.pause),
            Loop("queue", self.scheduler.schedule_queue, POLL_INTERVAL, self.scheduler.wake),
            Loop("bookings", giving_way(self.bookings.keep_time), _OFTEN),
            Loop("reservations", giving_way(self.bookings.check_reservations), _NOW_AND_THEN),
            Loop("estimates", giving_way(self.estimates.refresh), _NOW_AND_THEN),
            Loop("past use", self.past_use.refresh, _NOW_AND_THEN),
            Loop("packing", giving_way(self.trainer.train), _OFTEN),
            Loop("unknown leases", self.unknown_leases.check, CHECK_INTERVAL),
            Loop("usage", self.meter.count, METER_INTERVAL),
            Loop("pruning", self.pruner.prune, PRUNE_INTERVAL),
            Loop("clock", self.keep_time, _OFTEN),
        ]

    @property
    def state(self) -> State:
        """The last published state."""
        return self.ledger.state

    @property
    def clock_warning(self) -> str | None:
        return self.timekeeper.warning if self.timekeeper else None

    def trouble(self) -> list[Trouble]:
        return all_trouble(self.conditions.find(), self.newcomers.all())

    @contextmanager
    def running(self) -> Iterator[None]:
        """Runs the background loops until the block ends."""
        self.reaper.expect_steady_calls()
        self._telemetry_threads = self._start_loops(reads_telemetry=True)
        others = self._start_loops(reads_telemetry=False)
        try:
            yield
        finally:
            telemetry_threads, self._telemetry_threads = self._telemetry_threads, None
            self.leases.wake_all()
            for threads in (others, telemetry_threads):
                threads.stop(timeout=1)

    def close(self) -> None:
        """Stops the writer, and closes the database."""
        self.ledger.close()

    def keep_time(self) -> None:
        """Checks the system clock. Once a change has lasted, follows it and reads all telemetry anew."""
        if self.timekeeper is None:
            return
        self.timekeeper.check()
        if self.ledger.store_problem or not (self.timekeeper.step_is_due or self._must_start_over):
            return
        if self._telemetry_threads:
            self._telemetry_threads.stop()
        self._must_start_over = True  # if the database fails halfway, the next call does the rest
        self.timekeeper.follow()
        self.refresher.source.start_over()
        self._make_telemetry_parts(self.refresher.rules, self.refresher.source)
        self._must_start_over = False
        self._telemetry_threads = self._telemetry_threads and self._start_loops(reads_telemetry=True)

    def _make_telemetry_parts(self, rules: RulesFile, source: Source) -> None:
        """Makes the parts that remember the times of samples. They are made anew when the clock is set."""
        self.refresher = Refresher(self.ledger, rules, source)
        self.prober = Prober(self.ledger, self.refresher)
        self.event_recorder = EventRecorder(self.ledger, self.events)
        self.conditions = Conditions(self.ledger)
        self.waste = WasteWatch(self.ledger)
        self.status_page = StatusPage(self.ledger, self.trouble, self.waste, self.events, self.meter)
        self.status = Status(
            self.ledger,
            self.refresher,
            self.conditions,
            lambda: (self.clock_warning, self.unknown_leases.warning),
        )

    def _start_loops(self, reads_telemetry: bool) -> LoopThreads:
        return LoopThreads(loop for loop in self.loops() if loop.reads_telemetry == reads_telemetry)
