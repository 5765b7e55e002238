"""A link is the connection to one part's wrapper. The header of attached.sh describes the protocol."""

import os
import selectors
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import IO, NamedTuple

from promalloc.launch.run import streams, wrapper
from promalloc.launch.run.parts import JobPart
from promalloc.launch.run.spec import JobSpec
from promalloc.launch.run.ssh import Login, LoginError, Shell, SshClient, start_shell
from promalloc.launch.run.streams import JobOutput, LineBuffer, ReportFilter
from promalloc.launch.run.terminal import Terminal
from promalloc.launch.run.variables import local_login_variables, without_withheld

_READ_SIZE = 1 << 20  # the largest size of a pipe buffer
_POLL_SECONDS = 0.1
_STATUS_TIMEOUT = 5
HEARTBEAT_SECONDS = 0.5
_ENDING_HEARTBEAT_SECONDS = 0.1  # a stopping wrapper checks for processes at each heartbeat


class RunSettings(NamedTuple):
    """The settings that all the links of one job share."""

    lease: str
    job: JobSpec
    output: JobOutput
    has_input: bool
    terminal: Terminal | None = None  # for the part that `has_terminal`
    forwards: tuple[tuple[int, int], ...] = ()  # ports, to the node of the part that reads our input


class Link:
    """Connects to the wrapper that runs one part, sends it commands, and relays its output.

    It works in its own threads, which call `on_change` after they update `ready`, `status`, `mpi_launches`,
    `wants_terminal` or `closed`.
    """

    def __init__(
        self, part: JobPart, settings: RunSettings, labelled: bool, on_change: Callable[[], None]
    ) -> None:
        self.part = part
        self.opened = self.ready = self.started = self.closed = False
        self.status: int | None = None
        self.error_message: str | None = None
        self.needed_sigkill = self.wants_terminal = False
        # Each entry is "ADDRESS COMMAND", for a daemon that mpirun wants started.
        self.mpi_launches: SimpleQueue[str] = SimpleQueue()
        self._settings = settings
        self._label = f"[{part.label}] " if labelled else ""
        self._on_change = on_change
        self._ssh_client = SshClient(tuple(settings.job.ssh), settings.job.always_ssh)
        self._login: Login | None = None
        self._commands: SimpleQueue[bytes] = SimpleQueue()
        self._pipe: IO[bytes] | None = None
        self._write_lock = threading.Lock()
        self._has_ended = threading.Event()
        self._input_acknowledged = threading.Semaphore(0)
        self._ending = self._abandoned = self._confirmed_gone = False

    @property
    def is_cleaned_up(self) -> bool:
        """Whether it is certain that none of the part's processes is left."""
        return self._confirmed_gone or not self.started

    def open(self) -> None:
        """Starts the wrapper in the background. `ready` is set once it answers."""
        self.opened = True
        threading.Thread(target=self._connect, daemon=True).start()

    def start(self) -> None:
        """Tells the wrapper to start the part."""
        self.started = True
        self._send("go")
        if self.part.reads_input and self._settings.has_input and not self.part.has_terminal:
            threading.Thread(target=self._forward_input, daemon=True).start()
        elif not self.part.starts_mpi_daemon:
            self._send("input end")

    def open_terminal(self) -> None:
        """Logs in a second time, with a terminal, to run the part. Call it once `wants_terminal` is set."""
        assert self._settings.terminal
        self.wants_terminal = False
        command, env = wrapper.terminal_command_line(self._settings.lease, self.part), local_login_variables()
        if self._login:
            command = self._ssh_client.argv(self._login, command, with_terminal=True)
            env = without_withheld(os.environ)
        self._settings.terminal.start(command, env, self._on_terminal_exit)

    def _on_terminal_exit(self) -> None:
        """Reports a login that ended without the job's status. That comes by the link, and may be later."""
        if not self._has_ended.wait(_STATUS_TIMEOUT):
            self.error_message = "the login for its terminal failed or broke"
            self._on_change()

    def send_input(self, block: bytes) -> None:
        self._commands.put(b"input %d\n%s" % (len(block), block))

    def forward_signal(self, number: signal.Signals) -> None:
        if self.started:
            self._send(f"signal {number.name.removeprefix('SIG')}")

    def warn_in(self, seconds: int) -> None:
        """Has the wrapper send the job's warning signal after this time, even if we are suspended by then."""
        self._send(f"warn {seconds}")

    def preempt(self, seconds: float) -> None:
        """Sends the part the job's signal, and has the wrapper kill it after this time."""
        self._send(f"preempt {max(0, round(seconds) - 1)}")

    def request_exit(self, number: signal.Signals) -> None:
        """Sends a terminating signal to the part, which has no time limit until `stop` is called."""
        self._send(f"end {number.value}")

    def stop(self, at_once: bool = False) -> None:
        """Ends the part with SIGTERM and the grace period, or with SIGKILL if `at_once` is set."""
        self._ending = True
        if not self.opened:
            self._close(None)
        elif not self.ready:
            self._abandoned = True
        else:
            self._send("kill" if at_once else "stop")

    @contextmanager
    def borrow_pipe(self) -> Iterator[int | None]:
        """Yields the descriptor of the wrapper's input, and keeps this link from writing to it meanwhile.

        It yields None if the wrapper has not answered yet, has exited, or does not read its input.
        """
        if not self.ready or not self._write_lock.acquire(timeout=self._settings.job.link_timeout / 3):
            yield None
            return
        try:
            yield self._pipe.fileno() if self._pipe and not self._pipe.closed else None
        finally:
            self._write_lock.release()

    def _send(self, command: str) -> None:
        self._commands.put(f"{command}\n".encode())

    def _forward_input(self) -> None:
        try:
            for block in streams.input_blocks(lambda: not self.closed):
                self.send_input(block)
                self._input_acknowledged.acquire()
        except OSError as error:
            self.error_message = f"its standard input cannot be read: {error.strerror}"
            self._on_change()
        else:
            self._send("input end")

    def _connect(self) -> None:
        settings, member = self._settings, self.part.member
        ssh_client = self._ssh_client._replace(forwards=settings.forwards if self.part.reads_input else ())
        command, timeout = wrapper.command_line(settings.lease), settings.job.link_timeout
        try:
            shell = start_shell(ssh_client, member, command, timeout, lambda: not self._abandoned)
        except LoginError as error:
            self._close(None if self._abandoned else str(error))
            return
        is_local, self._pipe, self._login = shell.login is None, shell.process.stdin, shell.login
        first_line = wrapper.first_line(self.part, settings.job, is_local)
        threading.Thread(target=self._write_commands, args=(self._pipe, first_line), daemon=True).start()
        streams.allow_background_writes()  # only now, so that the job does not inherit the signal mask
        code = self._relay_output(shell)
        if code is None and not (is_local and self.started):  # a local wrapper still has to end its job
            with suppress(ProcessLookupError):
                os.killpg(shell.process.pid, signal.SIGKILL)
        if code in (wrapper.CLEAN_EXIT + wrapper.KILLED, wrapper.TIMED_OUT + wrapper.KILLED):
            self.needed_sigkill, code = True, code - wrapper.KILLED
        self._confirmed_gone = code in (wrapper.CLEAN_EXIT, wrapper.TIMED_OUT)
        self._close(self.error_message or self._describe_exit(code))

    def _write_commands(self, pipe: IO[bytes], line: bytes) -> None:
        """Writes `line`, then each queued command. It sends a heartbeat whenever the queue is idle."""
        with suppress(OSError):
            while not self.closed:
                with self._write_lock:
                    pipe.write(line)
                    pipe.flush()
                interval = _ENDING_HEARTBEAT_SECONDS if self._ending else HEARTBEAT_SECONDS
                try:
                    line = self._commands.get(timeout=interval)
                except Empty:
                    line = b"beat\n"
        with self._write_lock, suppress(OSError):
            pipe.close()

    def _relay_output(self, shell: Shell) -> int | None:
        """Relays output until the wrapper exits. Returns its exit code, or None if it did not exit."""
        process, output = shell.process, self._settings.output
        assert process.stdout and process.stderr
        lines, errors = LineBuffer(output.stdout, self._label), LineBuffer(output.stderr, self._label)
        reports = ReportFilter(self.part.marker, self._handle_report)
        errors.feed(shell.warnings)
        code, silence = None, 0.0
        with selectors.PollSelector() as pipes, process.stdout, process.stderr:
            pipes.register(process.stdout, selectors.EVENT_READ, lines.feed)
            pipes.register(
                process.stderr, selectors.EVENT_READ, lambda data: errors.feed(reports.remove_from(data))
            )
            while code is None and not self._abandoned and silence <= self._settings.job.link_timeout:
                # Wait for the exit and not for EOF, because a multiplexed ssh keeps the pipes open.
                code, before = process.poll(), time.monotonic()
                readable = pipes.select(_POLL_SECONDS if code is None and pipes.get_map() else 0.01)
                # Time spent suspended, or blocked on our own output, does not count as silence.
                silence = 0 if readable else silence + min(time.monotonic() - before, 1)
                for key, _ in readable:
                    if data := os.read(key.fd, _READ_SIZE):
                        key.data(data)
                    else:
                        pipes.unregister(key.fd)
                lines.flush_overdue()
                errors.flush_overdue()
        errors.feed(reports.held)
        lines.close()
        errors.close()
        return code

    def _handle_report(self, report: str) -> None:
        word, _, value = report.partition(" ")
        if word == "taken":
            self._input_acknowledged.release()
            return
        if word == "ready":
            self.ready = True
        elif word == "exited":
            self.status, self._ending = int(value), True
            self._has_ended.set()
        elif word == "terminal":
            self.wants_terminal = True
        elif word == "launch":
            self.mpi_launches.put(value)
        else:
            return
        self._on_change()

    def _describe_exit(self, code: int | None) -> str | None:
        """Returns the error message for the wrapper's exit code, or None for a normal exit."""
        if self._abandoned or (code == wrapper.CLEAN_EXIT and self._ending):
            return None
        timeout = self._settings.job.link_timeout
        if code is None:
            return f"nothing was heard from it for {timeout} s"
        if code == wrapper.TIMED_OUT:
            return f"it heard nothing from this command for {timeout} s"
        if code == 1 and self.ready:
            return "some of its processes could not be ended"
        return "the link to it broke, or its wrapper was killed"

    def _close(self, error_message: str | None) -> None:
        self.error_message, self.closed = error_message, True
        self._has_ended.set()
        self._input_acknowledged.release()
        self._on_change()
