"""Decides when the queue is scheduled: before each new request, and whenever a job may be able to start."""

import threading
import time
from collections.abc import Callable
from functools import lru_cache
from math import inf
from typing import NamedTuple, TypeVar

from promalloc.service.ledger import Ledger
from promalloc.service.queue.job_searches import MAX_WAIT, JobSearches
from promalloc.service.queue.scheduling_pass import SchedulingPass
from promalloc.service.searches import PendingSearch, SearchSlots
from promalloc.service.state import State
from promalloc.service.writer import WRITE_TIMEOUT, Write

T = TypeVar("T")

POLL_INTERVAL = 0.2  # for changes that time alone brings
_SLICE_SECONDS = 0.01  # of work on the queue in one command
_PAUSE_PER_WORK = 3  # so that a long queue in which nothing can start takes a quarter of the writer's time


class _Progress(NamedTuple):
    is_finished: bool
    has_started_jobs: bool = False
    seconds: float = 0
    awaited: PendingSearch | None = None


class QueueScheduler:
    """Runs passes over the queue in the writer, a short slice at a time."""

    def __init__(self, ledger: Ledger, slots: SearchSlots) -> None:
        self.wake = threading.Event()
        self._ledger = ledger
        self._searches = JobSearches(ledger, slots, on_done=self.wake.set)
        self._pass: SchedulingPass | None = None
        # Each release starts a new pass from the head. Once that is deep in the queue, an older pass that
        # got further finishes first, so that steady releases cannot keep the tail from being looked at.
        self._older_pass: SchedulingPass | None = None
        ledger.on_publish.append(self._wake_if_due)

    def schedule_queue(self) -> None:
        """Starts every waiting job that may start, and brings the holds up to date."""
        self._finish_pass()
        # Grants free nothing, but they move teams and users in the order, and so may move a hold.
        if (last := self._pass) and last.quota_version != self._ledger.state.quota_usage.version:
            last.due_at = -inf
            self._finish_pass()

    def after_queue_head(self, command: Callable[[Write], T], user: str) -> T:
        """Runs `command` in the same write that serves the jobs at the head of the queue, after them.

        If those take more than MAX_WAIT, the command goes ahead.
        """
        give_up_at, deadline = inf, time.monotonic() + WRITE_TIMEOUT

        def attempt(write: Write) -> _Progress | tuple[T]:
            progress = self._run_slice(write, head_only=True)
            return (command(write),) if progress.is_finished or time.monotonic() >= give_up_at else progress

        while isinstance(outcome := self._ledger.write(attempt, user, deadline=deadline), _Progress):
            give_up_at = min(give_up_at, time.monotonic() + MAX_WAIT)
            if outcome.awaited:
                outcome.awaited.wait(until=min(give_up_at, outcome.awaited.expected_by))
        return outcome[0]

    def _finish_pass(self) -> None:
        """Returns once a pass has reached the end of the queue with no search left open."""
        while self._ledger.state.queue and not self._ledger.store_problem:
            self.wake.clear()
            state, current = self._ledger.state, self._pass
            if current and current.is_done and not self._is_outdated(current, state):
                if not current.skipped:
                    return
                self.wake.wait(POLL_INTERVAL)
                continue
            progress = self._ledger.write(lambda write: self._run_slice(write, head_only=False))
            if progress.awaited:
                progress.awaited.wait(until=progress.awaited.expected_by)
            elif not progress.has_started_jobs:
                time.sleep(progress.seconds * _PAUSE_PER_WORK)

    def _run_slice(self, write: Write, head_only: bool) -> _Progress:
        """Takes steps until the pass or its head is finished, a search must be awaited, or time is up."""
        if not write.state.queue:
            return _Progress(is_finished=True)
        started, length = time.monotonic(), len(write.state.queue)
        admission_for = lru_cache(1)(self._ledger.admission)
        current, awaited = self._current_pass(write), None
        while not (is_finished := current.is_done or (head_only and current.is_past_head)):
            stepping = self._older_pass if self._older_pass and current.is_deep else current
            stepping.step(write, admission_for(write.state))
            current, awaited = self._current_pass(write), stepping.awaited
            if awaited or time.monotonic() > started + _SLICE_SECONDS:
                break
        return _Progress(is_finished, len(write.state.queue) < length, time.monotonic() - started, awaited)

    def _current_pass(self, write: Write) -> SchedulingPass:
        """Returns the pass that is under way, or starts a new one if anything has changed since it began."""
        current, older = self._pass, self._older_pass
        if older and (older.is_done or (current and current.is_done)):
            older = self._older_pass = None
        if current and not self._is_outdated(current, write.state):
            return current
        if current and current.is_deep and not older:
            self._older_pass = current.without_the_holds()
        if current and self._ledger.clock() >= current.due_at:
            write.state = write.state.with_queue_due()
        self._searches.due_at = inf
        self._pass = SchedulingPass(write.state, self._searches)
        return self._pass

    def _is_outdated(self, current: SchedulingPass, state: State) -> bool:
        return (
            current.queue_version != state.queue_version
            or self._ledger.clock() >= min(current.due_at, self._searches.due_at)
            or any(search.future.done() for search in list(current.skipped))
        )

    def _wake_if_due(self, state: State) -> None:
        if state.queue and (self._pass is None or self._pass.queue_version != state.queue_version):
            self.wake.set()
