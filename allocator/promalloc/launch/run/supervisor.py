"""Starts a job's tasks together, and ends them together."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import inf
from queue import Empty, SimpleQueue
from typing import NamedTuple

from promalloc.core.units import printable
from promalloc.launch.run.link import Link, Setup
from promalloc.launch.run.tasks import Task

BROKEN = 125  # the job was ended by something other than its own exit or a signal
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_LOGINS_AT_ONCE = 8  # by default sshd drops some beyond 10, and all may pass one jump host


class Outcome(NamedTuple):
    status: int
    all_gone: bool


class Supervisor:
    def __init__(self, tasks: Sequence[Task], setup: Setup, lease_lost: threading.Event) -> None:
        self._setup = setup
        self._lease_lost = lease_lost
        self._wakeups: SimpleQueue[signal.Signals | None] = SimpleQueue()
        self._links = [Link(task, setup, len(tasks) > 1, lambda: self._wakeups.put(None)) for task in tasks]
        self._status: int | None = None  # set once the job is ending
        self._signalled: signal.Signals | None = None
        self._first_failed: Link | None = None
        self._kill_at = inf
        self._messages: list[str] = []

    def run(self) -> Outcome:
        with self._catching_signals():
            while not all(link.closed for link in self._links):
                if self._status is None and not self._signalled:
                    self._connect_and_start()
                with suppress(Empty):
                    if number := self._wakeups.get(timeout=0.2):
                        self._take_signal(number)
                self._judge()
        self._judge()
        self._report()  # only now, so that a reader that has stalled cannot keep us from ending the job
        # A wrapper that has lost us ends its own task, whose status then says nothing of the job.
        status = BROKEN if self._first_failed and self._first_failed.trouble else self._status or 0
        return Outcome(status, all(link.left_nothing for link in self._links))

    def _report(self) -> None:
        troubles = [f"{_name(link)}: {link.trouble}." for link in self._links if link.trouble]
        for message in self._messages + troubles:
            self._setup.stderr.write(f"promalloc: {printable(message)}\n".encode())

    def _connect_and_start(self) -> None:
        """Nothing starts until every node has answered."""
        for link in [link for link in self._links if not link.ready][:_LOGINS_AT_ONCE]:
            if not link.opened:
                link.open()
        if all(link.ready and not link.started for link in self._links):
            for link in self._links:
                link.start()

    def _take_signal(self, number: signal.Signals) -> None:
        if number in _OTHER_SIGNALS:
            for link in self._links:
                if not link.task.serves:
                    link.pass_on(number)
        elif self._signalled or self._status is not None or not self._links[0].started:
            self._kill(number)
        else:
            self._signalled, self._kill_at = number, time.monotonic() + self._setup.timing.grace
            for link in self._links:
                if not link.task.serves:  # those stay up while the job saves its work
                    link.pass_on(number)

    def _kill(self, number: signal.Signals) -> None:
        if self._status is None:
            self._status = 128 + number
        self._kill_at = inf
        for link in self._links:
            link.stop(at_once=True)

    def _judge(self) -> None:
        if self._status is not None:
            return
        awaited = [link for link in self._links if not link.task.serves]
        failed = [link for link in self._links if link.status]
        if any(link.trouble for link in self._links):
            self._end(BROKEN)
        elif failed and not self._signalled:
            if len(self._links) > 1:
                self._messages.append(f"{_name(failed[0])} exited with {failed[0].status}, ending the job.")
            self._first_failed = failed[0]
            self._end(failed[0].status or BROKEN)
        elif all(link.status is not None for link in awaited):
            self._end(next((link.status for link in awaited if link.status), 0))
        elif self._signalled:
            if time.monotonic() > self._kill_at:
                self._kill(self._signalled)
        elif self._lease_lost.is_set():
            self._messages.append("The lease was lost, ending the job.")
            self._end(BROKEN)
        elif failure := self._setup.stdout.failure or self._setup.stderr.failure:
            self._end_unheard(failure)

    def _end_unheard(self, failure: OSError) -> None:
        if isinstance(failure, BrokenPipeError):
            self._end(128 + signal.SIGPIPE)
        else:
            self._messages.append(f"The job's output cannot be written: {failure.strerror}.")
            self._end(BROKEN)

    def _end(self, status: int) -> None:
        self._status = status
        for link in self._links:
            link.stop()

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        before = {
            number: signal.signal(number, lambda caught, _: self._wakeups.put(signal.Signals(caught)))
            for number in (*_ENDING_SIGNALS, *_OTHER_SIGNALS)
            if signal.getsignal(number) is not signal.SIG_IGN  # as under nohup
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _name(link: Link) -> str:
    return f"[{link.task.label}] on {link.task.member.node}"
