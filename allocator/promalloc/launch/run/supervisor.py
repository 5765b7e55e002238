"""Starts a job's parts together, watches them and the lease, and ends them together."""

import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from math import inf
from queue import Empty, SimpleQueue
from typing import NamedTuple, Protocol

from promalloc.launch.run.link import Link, RunSettings
from promalloc.launch.run.parts import JobPart

ABORTED = 125  # the exit status when promalloc ends the job, as after a lost lease or link
_TERMINATING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_MAX_CONCURRENT_LOGINS = 8  # sshd drops logins beyond 10 by default, and all may share a jump host
# `timeout` and similar tools signal both us and our process group. Two signals this close count as one.
_DUPLICATE_SIGNAL_SECONDS = 0.025
_RESUME_DELAY_SECONDS = 1  # lets the links catch up after we were suspended


class SupervisedLease(Protocol):
    """The interface through which the supervisor watches the lease."""

    @property
    def max_runtime(self) -> float:
        """The lease's time limit in seconds, or infinity. Its holder may raise it."""

    @property
    def seconds_left(self) -> float: ...

    def is_lost(self) -> bool: ...

    def is_preempted(self) -> bool:
        """Tells whether it was lost by a notice to leave. `seconds_left` is then the rest of its grace."""

    def has_member(self, member: str) -> bool: ...

    def renew_in_subprocess(self, pipes: Mapping[int, bool]) -> AbstractContextManager[None]:
        """Renews the lease and sends heartbeats from a subprocess while the block runs.

        `pipes` maps each link's command pipe to whether the job waits for that link's part.
        """


class JobResult(NamedTuple):
    """The exit status of a job, and whether all of its processes are known to be gone."""

    status: int
    is_cleaned_up: bool
    cause: str | None = None  # why it ended, in the API's words, unless it exited by itself
    should_resume: bool = False  # it was preempted, and nobody has asked it to end since


class _CaughtSignal(NamedTuple):
    number: signal.Signals
    at: float


class Supervisor:
    """Runs the parts of one job, forwards signals to them, and decides when and how the job ends."""

    def __init__(self, parts: Sequence[JobPart], settings: RunSettings, lease: SupervisedLease) -> None:
        self._settings = settings
        self._say = settings.output.say
        self._lease = lease
        self._wakeups: SimpleQueue[_CaughtSignal | None] = SimpleQueue()
        self._links = [
            Link(part, settings, len(parts) > 1, lambda: self._wakeups.put(None)) for part in parts
        ]
        self._active = list(self._links)  # the links whose member is still in the lease
        self._status: int | None = None  # set once the job is ending
        self._signalled: _CaughtSignal | None = None
        self._first_failed: Link | None = None
        self._kill_at = inf
        self._kill_reason = f"they were still running after the --grace of {settings.job.grace} s"
        self._all_stopped = False
        self._check_after = -inf
        self._warning_is_for = inf  # the max_runtime for which the wrappers were told when to warn
        self._cause: str | None = None
        self._is_preempted = self._is_unwanted = False

    @property
    def _awaited(self) -> list[Link]:
        """The links whose parts must exit before the job is finished."""
        return [link for link in self._active if not link.part.is_service]

    def run(self) -> JobResult:
        """Runs the job until every link has closed. It must be called from the main thread."""
        with self._catching_signals():
            while not all(link.closed for link in self._links):
                if self._status is None and not self._signalled:
                    self._connect_and_start()
                with suppress(Empty):
                    if caught := self._wakeups.get(timeout=0.2):
                        self._handle_signal(caught)
                self._start_mpi_daemons()
                self._schedule_warning()
                if self._links[0].wants_terminal and self._status is None:
                    self._links[0].open_terminal()
                if time.monotonic() >= self._check_after:
                    self._check_job()
        self._check_job()
        self._report_failures()
        # A wrapper that loses its link kills its part, so that part's status is not the job's.
        status = ABORTED if self._first_failed and self._first_failed.error_message else self._status or 0
        if status == ABORTED and any(link.error_message for link in self._links):
            self._cause = "node_lost" if any(link.started for link in self._links) else "launch_failed"
        cause = self._cause or ("cancelled" if self._signalled and status else None)
        is_cleaned_up = all(link.is_cleaned_up for link in self._links)
        should_resume = self._is_preempted and is_cleaned_up and not self._is_unwanted
        return JobResult(status, is_cleaned_up, cause, should_resume)

    def _report_failures(self) -> None:
        for link in self._links:
            if link.error_message:
                self._say(f"{_name(link)}: {link.error_message}.")
            if link.status == 128 + signal.SIGKILL:
                self._say(
                    f"{_name(link)} was killed by SIGKILL, and not by promalloc. The usual cause is that the "
                    "node ran out of memory: look for the OOM killer in `dmesg` there."
                )
            if link.needed_sigkill:
                why = "the link had failed" if link.error_message else self._kill_reason
                self._say(f"{_name(link)}: its processes were killed with SIGKILL, because {why}.")

    def _connect_and_start(self) -> None:
        """Opens the links a few at a time, and starts the parts once every node has answered."""
        for link in [link for link in self._active if not link.ready][:_MAX_CONCURRENT_LOGINS]:
            if not link.opened:
                link.open()
        if all(link.ready and not link.started for link in self._active):
            for link in self._active:
                link.start()

    def _schedule_warning(self) -> None:
        """Tells the wrappers when to send the job's warning signal, and again if the limit is raised."""
        job, max_runtime = self._settings.job, self._lease.max_runtime
        if job.signal and max_runtime != self._warning_is_for and any(link.started for link in self._links):
            self._warning_is_for = max_runtime
            for link in self._signal_targets():
                link.warn_in(job.seconds_to_warning(max_runtime, self._lease.seconds_left))

    def _start_mpi_daemons(self) -> None:
        """Sends each daemon command that mpirun wanted to run by ssh through the link to that node."""
        while not self._links[0].mpi_launches.empty():
            address, _, command = self._links[0].mpi_launches.get().partition(" ")
            hosts = [link for link in self._links[1:] if link.part.member.address.lower() == address.lower()]
            if hosts:
                hosts[0].send_input(f"{command}\n".encode(errors="surrogateescape"))
            elif self._status is None:
                self._say(f"mpirun asked for {address}, which is not one of the other nodes. Ending the job.")
                self._end(ABORTED)

    def _handle_signal(self, caught: _CaughtSignal) -> None:
        number = caught.number
        self._is_unwanted |= number in _TERMINATING_SIGNALS
        if number == signal.SIGTSTP:
            self._suspend()
        elif number in _FORWARDED_SIGNALS:
            for link in self._signal_targets():
                link.forward_signal(number)
        elif not any(link.started for link in self._links):
            self._kill(128 + number)
        elif not self._signalled:
            self._signalled = caught
            self._handle_first_terminating_signal(number)
        elif number != signal.SIGHUP and caught.at - self._signalled.at > _DUPLICATE_SIGNAL_SECONDS:
            # A closing terminal sends SIGHUP more than once, and never means "kill it now".
            self._kill_reason = f"a second signal, {number.name}, came"
            self._kill(128 + number)

    def _handle_first_terminating_signal(self, number: signal.Signals) -> None:
        grace = self._settings.job.grace
        if self._status is not None:
            self._say(f"The job is already ending, within {grace} s. Another Ctrl-C kills it at once.")
            return
        if number == signal.SIGINT:
            self._say("Waiting for the job to end, for as long as it needs. Another Ctrl-C kills it at once.")
        else:
            self._say(f"Passed {number.name} on. The job has {grace} s to end, which --grace changes.")
            self._kill_at = time.monotonic() + grace
        for link in self._signal_targets():
            link.request_exit(number)

    def _signal_targets(self) -> list[Link]:
        return [link for link in self._active if link.part.gets_signals]

    def _suspend(self) -> None:
        """Suspends this process for Ctrl-Z, while a subprocess keeps the job and its lease alive."""
        self._say("The job goes on while this command is stopped. Its output waits for `fg` or `bg`.")
        with ExitStack() as stack:
            borrowed = {
                stack.enter_context(link.borrow_pipe()): link in self._awaited for link in self._links
            }
            pipes = {pipe: is_awaited for pipe, is_awaited in borrowed.items() if pipe is not None}
            stack.enter_context(self._lease.renew_in_subprocess(pipes))
            stack.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, signal.SIG_DFL))
            signal.raise_signal(signal.SIGTSTP)
        self._check_after = time.monotonic() + _RESUME_DELAY_SECONDS

    def _check_job(self) -> None:
        if time.monotonic() > self._kill_at:
            self._kill(128 + self._signalled.number if self._signalled else ABORTED)
        if self._status is None:
            self._stop_released_members()
            self._check_running_job()
        if self._status is not None and all(link.closed for link in self._awaited):
            self._end(self._status)

    def _check_running_job(self) -> None:
        """Ends the job if it has finished, a part or link has failed, or the lease was lost."""
        awaited, output = self._awaited, self._settings.output
        failed = [link for link in self._active if link.status]
        succeeded = all(link.status == 0 and not link.error_message for link in awaited)
        if awaited and succeeded and not self._signalled:
            self._end(0)
        elif self._lease.is_preempted():
            self._make_way()
        elif self._lease.is_lost() or not awaited:
            self._end_after_lost_lease()
        elif self._signalled:
            # Even if one worker has failed, the others may still be checkpointing.
            if all(link.closed for link in awaited):
                self._end(_first_failure(awaited))
        elif any(link.error_message for link in self._active):
            self._end(ABORTED)
        elif failed:
            if len(self._links) > 1:
                self._say(f"{_name(failed[0])} exited with {failed[0].status}, ending the job.")
            self._first_failed = failed[0]
            self._end(failed[0].status or ABORTED)
        elif failure := output.stdout.failure or output.stderr.failure:
            self._end_after_output_error(failure)

    def _stop_released_members(self) -> None:
        for link in [link for link in self._active if not self._lease.has_member(link.part.member.id)]:
            self._say(f"{_name(link)} is no longer in the lease, so its processes are being ended.")
            self._active.remove(link)
            link.stop()

    def _make_way(self) -> None:
        """Signals the job, and gives it what is left of its grace. Its services are stopped after it."""
        left = self._lease.seconds_left
        self._status, self._is_preempted = ABORTED, True
        self._kill_at, self._kill_reason = time.monotonic() + left, "the lease's grace was over"
        if not any(link.started for link in self._links):
            self._end(ABORTED)
            return
        for link in self._signal_targets():
            link.preempt(left)

    def _end_after_lost_lease(self) -> None:
        """Stops the job's own parts before its services, so that it can still checkpoint."""
        self._say("The lease was lost, ending the job.")
        self._status, self._cause = ABORTED, None if self._lease.seconds_left > 1 else "time_limit"
        if not any(link.started for link in self._links):
            self._end(ABORTED)
            return
        self._kill_at = min(self._kill_at, time.monotonic() + self._settings.job.grace)
        for link in self._signal_targets():
            if link.part.signal_filter:
                link.request_exit(signal.SIGTERM)
            else:
                link.stop()

    def _end_after_output_error(self, failure: OSError) -> None:
        if isinstance(failure, BrokenPipeError):
            self._end(128 + signal.SIGPIPE)
        else:
            self._say(f"The job's output cannot be written: {failure.strerror}.")
            self._end(ABORTED)

    def _end(self, status: int) -> None:
        """Sets the exit status, and stops every part with the grace period."""
        self._status = status
        if not self._all_stopped:
            self._all_stopped = True
            for link in self._links:
                link.stop()

    def _kill(self, status: int) -> None:
        """Kills every part at once. `status` is used only if the job has no exit status of its own."""
        if self._status is None:  # the job may have exited already, leaving only stray processes
            has_exited = all(link.status is not None for link in self._awaited)
            self._status = _first_failure(self._awaited) if has_exited else status
        self._kill_at, self._all_stopped = inf, True
        for link in self._links:
            link.stop(at_once=True)

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def enqueue(number: int, _frame: object) -> None:
            self._wakeups.put(_CaughtSignal(signal.Signals(number), time.monotonic()))

        before = {
            number: signal.signal(number, enqueue)
            for number in (*_TERMINATING_SIGNALS, *_FORWARDED_SIGNALS, signal.SIGTSTP)
            if signal.getsignal(number) is not signal.SIG_IGN  # respect nohup
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _first_failure(links: Sequence[Link]) -> int:
    return next(filter(None, (ABORTED if link.error_message else link.status for link in links)), 0)


def _name(link: Link) -> str:
    return f"[{link.part.label}] on {link.part.member.node}"
