"""Wires the parts together. Nothing runs until `running`."""

from collections.abc import Iterator
from contextlib import contextmanager

from promalloc.rules.file import RulesFile
from promalloc.service.allocator import Allocator
from promalloc.service.clock import SteadyClock
from promalloc.service.ledger import Ledger
from promalloc.service.loops import PeriodicTasks
from promalloc.service.nodes.events import EventRecorder, Events
from promalloc.service.nodes.newcomers import Newcomers
from promalloc.service.nodes.prober import Prober
from promalloc.service.nodes.refresher import Refresher
from promalloc.service.queue.scheduler import Dispatcher
from promalloc.service.queue.status import QueueStatus
from promalloc.service.upkeep.meter import METER_INTERVAL, Meter
from promalloc.service.upkeep.packing_trainer import PackingTrainer
from promalloc.service.upkeep.pruner import PRUNE_INTERVAL, Pruner
from promalloc.service.upkeep.reaper import LeaseReaper
from promalloc.service.upkeep.timekeeper import Timekeeper
from promalloc.service.upkeep.unknown_leases import CHECK_INTERVAL, UnknownLeases
from promalloc.service.views.leases import LeaseReader
from promalloc.service.views.status import Status
from promalloc.store.store import Store
from promalloc.telemetry.source import Clock, Source

POLL_INTERVAL = 0.5  # for the rules file and for deadlines


class Service:
    def __init__(self, store: Store, rules: RulesFile, source: Source, clock: Clock) -> None:
        self.ledger = ledger = Ledger(store, clock)
        self.store = store
        self.timekeeper = Timekeeper(ledger, clock) if isinstance(clock, SteadyClock) else None
        self.dispatcher = Dispatcher(ledger)
        self.queue = QueueStatus(ledger)
        self.leases = LeaseReader(ledger)
        self.trainer = PackingTrainer(ledger)
        self.allocator = Allocator(ledger, self.dispatcher, self.trainer)
        self.reaper = LeaseReaper(ledger)
        self.events = Events(clock)
        self.newcomers = Newcomers(ledger, self.events)
        self.meter = Meter(ledger)
        self.pruner = Pruner(ledger)
        self.unknown_leases = UnknownLeases(ledger)
        self._readers: PeriodicTasks | None = None
        self._must_start_over = False
        self._connect(rules, source)

    @property
    def state(self) -> Ledger:
        """The last published state."""
        return self.ledger

    def close(self) -> None:
        self.store.close()

    @property
    def clock_warning(self) -> str | None:
        return self.timekeeper.warning if self.timekeeper else None

    def keep_time(self) -> None:
        """Checks the system clock. Once a change has lasted, follows it and reads all telemetry anew."""
        if self.timekeeper is None:
            return
        self.timekeeper.check()
        if self.ledger.store_problem or not (self.timekeeper.step_is_due or self._must_start_over):
            return
        if self._readers:
            self._readers.stop()
        try:
            with self.ledger.lock:
                self._must_start_over = True  # it stays so if the database fails half way
                self.timekeeper.follow()
                self.refresher.source.start_over()
                self._connect(self.refresher.rules, self.refresher.source)
                self._must_start_over = False
        finally:
            self._readers = self._readers and self._start_readers()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Threads of their own, so that a Prometheus that hangs holds up neither rules nor deadlines."""
        self._readers = self._start_readers()
        others = PeriodicTasks(
            [
                (self.keep_time, lambda: POLL_INTERVAL),
                (self.reaper.keep_deadlines, lambda: POLL_INTERVAL),
                (self.dispatcher.await_and_dispatch, lambda: 0),
                (self.reaper.follow_readings, lambda: POLL_INTERVAL + self.reaper.rest),
                (self.trainer.learn, lambda: POLL_INTERVAL),
                (self.unknown_leases.check, lambda: CHECK_INTERVAL),
                (self.meter.count, lambda: METER_INTERVAL),
                (self.pruner.prune, lambda: PRUNE_INTERVAL),
            ]
        )
        try:
            yield
        finally:
            readers, self._readers = self._readers, None
            self.leases.wake_all()
            for tasks in (others, readers):
                tasks.stop(timeout=1)

    def _connect(self, rules: RulesFile, source: Source) -> None:
        """Makes the parts that remember the times of samples. They are made anew when the clock is set."""
        self.refresher = Refresher(self.ledger, rules, source)
        self.prober = Prober(self.ledger, self.refresher)
        self.event_recorder = EventRecorder(self.ledger, self.refresher, self.events)
        self.status = Status(
            self.ledger, self.refresher, lambda: (self.clock_warning, self.unknown_leases.warning)
        )

    def _start_readers(self) -> PeriodicTasks:
        return PeriodicTasks(
            [
                (self.refresher.refresh, lambda: self.refresher.source.pause),
                (self.refresher.follow_rules, lambda: POLL_INTERVAL),
                (self.prober.probe, lambda: POLL_INTERVAL),
                (self.event_recorder.note_changes, lambda: POLL_INTERVAL),
            ]
        )
