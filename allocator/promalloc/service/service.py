"""Wires the parts together. Nothing runs until `running`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from promalloc.rules.file import RulesFile
from promalloc.service.allocator import Allocator
from promalloc.service.dispatcher import Dispatcher
from promalloc.service.events import Chronicler, Events
from promalloc.service.learner import Learner
from promalloc.service.ledger import Ledger
from promalloc.service.meter import METER_INTERVAL, Meter
from promalloc.service.newcomers import Newcomers
from promalloc.service.periodic import repeat
from promalloc.service.prober import Prober
from promalloc.service.pruner import PRUNE_INTERVAL, Pruner
from promalloc.service.queue_status import QueueStatus
from promalloc.service.refresher import Refresher
from promalloc.service.status import Status
from promalloc.service.waiters import Waiters
from promalloc.service.watcher import Watcher
from promalloc.store.store import Store
from promalloc.telemetry.source import Clock, Source

POLL_INTERVAL = 0.5  # for the rules file and for deadlines


class Service:
    def __init__(self, store: Store, rules: RulesFile, source: Source, clock: Clock) -> None:
        self.ledger = ledger = Ledger(store, clock)
        self.store = store
        self.dispatcher = Dispatcher(ledger)
        self.queue = QueueStatus(ledger)
        self.waiters = Waiters(ledger)
        self.learner = Learner(ledger)
        self.allocator = Allocator(ledger, self.dispatcher, self.learner)
        self.watcher = Watcher(ledger)
        self.refresher = Refresher(ledger, rules, source)
        self.prober = Prober(ledger, self.refresher)
        self.events = Events(clock)
        self.chronicler = Chronicler(ledger, self.refresher, self.events)
        self.newcomers = Newcomers(ledger, self.events)
        self.meter = Meter(ledger)
        self.pruner = Pruner(ledger)
        self.status = Status(ledger, self.refresher)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Threads of their own, so that a Prometheus that hangs holds up neither rules nor deadlines."""
        stop = threading.Event()
        threads = [
            repeat(self.refresher.refresh, lambda: self.refresher.source.pause, stop),
            repeat(self.refresher.follow_rules, lambda: POLL_INTERVAL, stop),
            repeat(self.watcher.keep_deadlines, lambda: POLL_INTERVAL, stop),
            repeat(self.dispatcher.await_and_dispatch, lambda: 0, stop),
            repeat(self.watcher.follow_readings, lambda: POLL_INTERVAL + self.watcher.rest, stop),
            repeat(self.prober.probe, lambda: POLL_INTERVAL, stop),
            repeat(self.chronicler.note_changes, lambda: POLL_INTERVAL, stop),
            repeat(self.learner.learn, lambda: POLL_INTERVAL, stop),
            repeat(self.meter.count, lambda: METER_INTERVAL, stop),
            repeat(self.pruner.prune, lambda: PRUNE_INTERVAL, stop),
        ]
        try:
            yield
        finally:
            stop.set()
            self.waiters.wake_all()
            for thread in threads:
                thread.join(1)
