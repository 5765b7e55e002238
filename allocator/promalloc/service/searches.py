"""Shares the processor among the searches that are too slow for the writer.

Each user searches for one request at a time, and pauses after a slow search. So however many costly
requests one user sends, they take a bounded part of the processor, and delay only that user's searches.
"""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from promalloc.model.request import Request
from promalloc.model.units import MILLI, quoted
from promalloc.scheduler.checkpoint import on_checkpoint
from promalloc.scheduler.place import is_quick
from promalloc.service.errors import ApiError
from promalloc.service.writer import Writer
from promalloc.telemetry.limited_http import in_background

T = TypeVar("T")
log = logging.getLogger(__name__)

SLOW_SEARCH = 0.05  # seconds of processor time
FAST_SEARCH = 0.003
PAUSE_PER_WORK = 4
_PAUSE_FORGIVEN = 0.2  # so that a short burst of searches is not slowed
_MAX_PAUSE, TURN_TIMEOUT = 5.0, 8.0  # so that a user who sends one request at a time is never turned away
_MAX_WRITE_WAIT = 1.0
SMALL_JOB = 64  # members; only the search for such a job is ever repeated in the writer
_SLOW_USER_MEMORY = 600.0
_RUN_SECONDS, _MAX_GIVE_WAY_SECONDS = 0.003, 0.03
_MAX_WAITING_PER_USER = 256  # each ties up one of the HTTP server's threads
_MAX_IN_BACKGROUND, _MAX_IN_BACKGROUND_PER_USER = 32, 4
_MAX_UNCLAIMED_RESULTS = 128


class Lane(Enum):
    """The kinds of searches that wait only for their own kind, since a large one can take seconds."""

    QUICK = auto()
    SMALL = auto()
    LARGE = auto()
    LARGE_OF_SLOW_USER = auto()


_MAX_AT_ONCE = {Lane.SMALL: 2, Lane.LARGE: 2, Lane.LARGE_OF_SLOW_USER: 1}


def lane_for(request: Request) -> Lane:
    if is_quick(request):
        return Lane.QUICK
    if request.total:
        return Lane.SMALL if 0 < request.total.gpus <= SMALL_JOB * MILLI else Lane.LARGE
    workers = sum(group.workers for group in request.groups) or request.workers
    return Lane.SMALL if workers <= SMALL_JOB else Lane.LARGE


class Timed(NamedTuple, Generic[T]):
    result: T
    seconds: float  # of processor time


def timed(work: Callable[[], T]) -> Timed[T]:
    started = time.thread_time()
    return Timed(work(), time.thread_time() - started)


@dataclass
class _UserTurns:
    lock: threading.Lock = field(default_factory=threading.Lock)
    waiting: int = 0
    paused_until: float = 0
    # Results that are being stored, each with the time after which nobody waits for it.
    writes: list[tuple[threading.Event, float]] = field(default_factory=list)

    def wait_for_writes(self) -> None:
        """Waits until the earlier results are stored. If one is overdue, it waits for none of the later."""
        for stored, due_at in self.writes:
            if not stored.wait(due_at - time.monotonic()):
                break
        self.writes = [(stored, due_at) for stored, due_at in self.writes if not stored.is_set()]


class SearchSlots:
    """Limits how many searches run at once, and pauses every search while the writer is busy."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._slots = {lane: threading.Semaphore(count) for lane, count in _MAX_AT_ONCE.items()}

    def run(self, search: Callable[[], T], lane: Lane, timeout: float) -> Timed[T] | None:
        """Runs a search, which gives way to the writer. Returns None if it gets no slot in time."""
        if (slots := self._slots.get(lane)) is None:
            return timed(self.giving_way(search))
        if not slots.acquire(timeout=max(0, timeout)):
            return None
        try:
            return timed(self.giving_way(search))
        finally:
            slots.release()

    def giving_way(self, work: Callable[[], T]) -> Callable[[], T]:
        """Returns `work` made to pause every few milliseconds while the writer is busy."""
        resumed_at = time.monotonic()

        def give_way() -> None:
            nonlocal resumed_at
            if time.monotonic() > resumed_at + _RUN_SECONDS:
                self._writer.idle.wait(_MAX_GIVE_WAY_SECONDS)
                resumed_at = time.monotonic()

        context = copy_context()
        context.run(on_checkpoint.set, give_way)
        return partial(context.run, work)


class SearchLimiter:
    """Makes each user's searches take turns, with a pause after any that took `free_below` or more."""

    def __init__(self, slots: SearchSlots, free_below: float = SLOW_SEARCH) -> None:
        self._slots, self._free_below = slots, free_below
        self._users: dict[str, _UserTurns] = {}
        self._was_slow_at: dict[str, float] = {}  # by user
        self._lock = threading.Lock()

    def is_slow(self, user: str) -> bool:
        """Tells whether the user has lately had a slow search."""
        slow_at = self._was_slow_at.get(user.casefold())
        return slow_at is not None and time.monotonic() < slow_at + _SLOW_USER_MEMORY

    def pause_left(self, user: str) -> float:
        turns = self._users.get(user.casefold())
        return max(0, turns.paused_until - _PAUSE_FORGIVEN - time.monotonic()) if turns else 0

    def note_time(self, user: str, seconds: float) -> None:
        if seconds > SLOW_SEARCH:
            with self._lock:
                recent = {who: at for who, at in self._was_slow_at.items() if self.is_slow(who)}
                self._was_slow_at = recent | {user.casefold(): time.monotonic()}

    @contextmanager
    def search(
        self, user: str, search: Callable[[], T], lane: Lane, timeout: float = TURN_TIMEOUT
    ) -> Iterator[Timed[T]]:
        """Runs a search in the user's turn, and yields its result. Raises ApiError if no turn comes in time.

        Store the result inside the block. The user's next search waits a little for that, so that it does
        not pick the same GPUs.
        """
        with self._lock:
            turns = self._users.setdefault(user.casefold(), _UserTurns())
            turns.waiting += 1
        give_up_at, stored = time.monotonic() + timeout, threading.Event()
        try:
            if turns.waiting > _MAX_WAITING_PER_USER or not turns.lock.acquire(timeout=timeout):
                raise _too_many(user)
            try:
                turns.wait_for_writes()
                found = self._run(user, turns, search, lane, give_up_at)
                turns.writes.append((stored, time.monotonic() + _MAX_WRITE_WAIT))
            finally:
                turns.lock.release()
            yield found
        finally:
            stored.set()
            with self._lock:
                turns.waiting -= 1
                if not turns.waiting and time.monotonic() >= turns.paused_until:
                    del self._users[user.casefold()]

    def _run(
        self, user: str, turns: _UserTurns, search: Callable[[], T], lane: Lane, give_up_at: float
    ) -> Timed[T]:
        if pause := self.pause_left(user):
            if time.monotonic() + pause > give_up_at:
                raise _too_many(user)
            time.sleep(pause)
        if lane is Lane.LARGE and self.is_slow(user):
            lane = Lane.LARGE_OF_SLOW_USER
        found = self._slots.run(search, lane, give_up_at - time.monotonic())
        if found is None:
            raise ApiError(
                "rate_limited", "The allocator is busy with other large requests: ask again shortly."
            )
        self.note_time(user, found.seconds)
        if found.seconds >= self._free_below:
            turns.paused_until = max(turns.paused_until, time.monotonic()) + min(
                found.seconds * PAUSE_PER_WORK, _MAX_PAUSE
            )
        return found


def _too_many(user: str) -> ApiError:
    return ApiError(
        "rate_limited", f"User {quoted(user)} has too many large requests under way: send fewer at once."
    )


class PendingSearch(NamedTuple):
    user: str
    future: Future[Timed[Any]]
    expected_by: float  # nobody should wait for it beyond this time

    def wait(self, until: float) -> bool:
        """Waits for the search to end, and tells whether it did."""
        return bool(wait([self.future], max(0, until - time.monotonic())).done)


class BackgroundSearches:
    """Runs placement searches for queued jobs in background threads, one at a time for each user."""

    def __init__(self, slots: SearchSlots, on_done: Callable[[], None] = lambda: None) -> None:
        # The turns are separate, so that a user's new requests do not hold up their waiting jobs.
        self.limiter = SearchLimiter(slots, free_below=FAST_SEARCH)
        self._on_done = on_done
        self._searches: dict[Hashable, PendingSearch] = {}
        self._lock = threading.Lock()

    def result(
        self, key: Hashable, request: Request, search: Callable[[], T], wait: float, insist: bool = False
    ) -> Timed[T | None] | PendingSearch:
        """Returns the result under `key` if it is ready, and otherwise the search, which it may just start.

        The search is expected within `wait` seconds. Unless `insist` is true, that of a user who is slow or
        pausing is not worth waiting for. If too many searches are under way, one of those is returned: ask
        again once it has ended. The result of a search that failed is None.
        """
        user = request.user
        with self._lock:
            if (pending := self._searches.get(key)) is None:
                if in_the_way := self._search_in_the_way(user.casefold()):
                    return in_the_way._replace(expected_by=0)
                is_late = self.limiter.is_slow(user) or self.limiter.pause_left(user)
                expected_by = 0 if is_late and not insist else time.monotonic() + wait
                future = in_background(lambda: self._run(request, search))
                future.add_done_callback(lambda _: self._on_done())
                pending = self._searches[key] = PendingSearch(user.casefold(), future, expected_by)
            return self._searches.pop(key).future.result() if pending.future.done() else pending

    def _run(self, request: Request, search: Callable[[], T]) -> Timed[T | None]:
        user, lane = request.user, lane_for(request)
        lane = Lane.SMALL if lane is Lane.QUICK else lane  # planning a hold is never quick
        try:
            with self.limiter.search(user, search, lane, timeout=threading.TIMEOUT_MAX / 2) as found:
                return Timed(*found)
        except Exception:
            log.exception("A search for a waiting job of %r failed", user)
            return Timed(None, SLOW_SEARCH)

    def _search_in_the_way(self, user: str) -> PendingSearch | None:
        """Returns a search that must end before the user may start another, if there is one."""
        unclaimed = [key for key, each in self._searches.items() if each.future.done()]
        for key in unclaimed[:-_MAX_UNCLAIMED_RESULTS]:
            del self._searches[key]
        running = [each for each in self._searches.values() if not each.future.done()]
        own = [each for each in running if each.user == user]
        if len(own) >= _MAX_IN_BACKGROUND_PER_USER:
            return own[0]
        return running[0] if len(running) >= _MAX_IN_BACKGROUND else None
