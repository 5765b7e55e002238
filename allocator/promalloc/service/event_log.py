"""Reads the events, and stores those that the allocator only observes.

A change that the allocator makes is recorded in its own transaction. What it observes, such as a node that
goes down, every allocator on the database sees. So such an event is stored only if it is news to the log.
"""

import threading
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from promalloc.model.event import Event, EventKind
from promalloc.service.ledger import BRIEF_WAIT, Ledger
from promalloc.service.writer import Write
from promalloc.store import events as stored
from promalloc.store.errors import StoreError
from promalloc.store.events import EventFilter

MAX_UNSTORED = 100_000  # while the database is away
_EVENTS_PER_WRITE = 100


class EventLog:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._unstored: deque[Event] = deque()
        self._storing = threading.Lock()
        self._newest: list[Event] = []

    def observe(self, event: Event) -> None:
        """Notes an observed event, which the next `store` writes. Any thread may call this."""
        if len(self._unstored) < MAX_UNSTORED:
            self._unstored.append(event)

    def store(self) -> None:
        """Writes the observed events. If the database fails, they wait for the next call."""
        with self._storing:
            while self._unstored and not self._ledger.store_problem:
                some = [self._unstored[at] for at in range(min(len(self._unstored), _EVENTS_PER_WRITE))]
                self._ledger.write(partial(_record_news, some))
                for _ in some:
                    self._unstored.popleft()

    def page(self, wanted: EventFilter, briefly: bool = False) -> tuple[list[Event], bool]:
        """Returns one page of events, oldest first, and whether more match. `briefly` gives up soon."""
        query = partial(self._ledger.store.read, partial(stored.page, wanted=wanted))
        return self._ledger.read(query, BRIEF_WAIT) if briefly else self._ledger.read(query)

    def latest(self, kinds: Collection[EventKind]) -> list[Event]:
        """Returns the last event of each of these kinds about each subject."""
        return self._ledger.read(partial(self._ledger.store.read, partial(stored.latest, kinds=kinds)))

    def newest(self, limit: int) -> list[Event]:
        """Returns the newest events first. If the database does not answer at once, the last list stands."""
        with suppress(StoreError):
            self._newest = self.page(EventFilter(limit=limit, newest=True), briefly=True)[0][::-1]
        return self._newest


def _record_news(events: Sequence[Event], write: Write) -> None:
    kinds, subjects = {each.kind for each in events}, {each.subject for each in events}
    known = {
        (each.kind, each.subject): each
        for each in stored.latest(write.transaction.connection, kinds, subjects)
    }
    for event in events:
        last = known.get((event.kind, event.subject))
        if last is None or _outcome(last) != _outcome(event):
            known[event.kind, event.subject] = event
            write.record(replace(event, before=last.after) if last else event)


def _outcome(event: Event) -> str | None:
    return event.reason if event.kind is EventKind.REBOOT else event.after  # a reboot's reason has its time
