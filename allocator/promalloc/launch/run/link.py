"""The connection to one task's wrapper: commands, input and a heartbeat out, output and reports in."""

import os
import selectors
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import IO, NamedTuple

from promalloc.launch.run import wrapper
from promalloc.launch.run.ssh import NoLogin, Route, Shell, start_shell
from promalloc.launch.run.streams import Lines, Output, Reports, allow_writing_in_the_background, input_blocks
from promalloc.launch.run.tasks import Task

_READ_SIZE = 1 << 20  # all that a pipe can hold
_POLL = 0.1
BEAT = 0.5
_BEAT_WHILE_ENDING = 0.1  # a stopping wrapper looks for processes at each beat


class Setup(NamedTuple):
    lease: str
    route: Route
    timing: wrapper.Timing
    directory: str
    output: Output
    has_input: bool


class Link:
    """Connects to the wrapper that runs one task, sends it commands, and relays its output.

    It works in threads of its own. They call `changed` after they update `ready`, `status`, `launches` or
    `closed`.
    """

    def __init__(self, task: Task, setup: Setup, labelled: bool, changed: Callable[[], None]) -> None:
        self.task = task
        self.opened = self.ready = self.started = self.closed = False
        self.status: int | None = None
        self.trouble: str | None = None
        self.needed_sigkill = False
        # Each entry is "ADDRESS COMMAND", for a daemon that mpirun wants started.
        self.launches: SimpleQueue[str] = SimpleQueue()
        self._setup = setup
        self._label = f"[{task.label}] " if labelled else ""
        self._changed = changed
        self._commands: SimpleQueue[bytes] = SimpleQueue()
        self._pipe: IO[bytes] | None = None
        self._speaking = threading.Lock()
        self._input_taken = threading.Semaphore(0)
        self._ending = self._abandoned = self._confirmed_gone = False

    @property
    def left_nothing(self) -> bool:
        return self._confirmed_gone or not self.started

    def open(self) -> None:
        self.opened = True
        threading.Thread(target=self._connect, daemon=True).start()

    def start(self) -> None:
        self.started = True
        self._send("go")
        if self.task.reads_input and self._setup.has_input:
            threading.Thread(target=self._pass_input_on, daemon=True).start()
        elif not self.task.starts_a_daemon:
            self._send("input end")

    def send_input(self, block: bytes) -> None:
        self._commands.put(b"input %d\n%s" % (len(block), block))

    def pass_on(self, number: signal.Signals) -> None:
        if self.started:
            self._send(f"signal {number.name.removeprefix('SIG')}")

    def ask_to_end(self, number: signal.Signals) -> None:
        """Passes the signal on. Until `stop`, the task may take as long as it needs."""
        self._send(f"end {number.value}")

    def stop(self, at_once: bool = False) -> None:
        self._ending = True
        if not self.opened:
            self._close(None)
        elif not self.ready:
            self._abandoned = True
        else:
            self._send("kill" if at_once else "stop")

    @contextmanager
    def lent(self) -> Iterator[int | None]:
        """Yields the descriptor that commands go to, if it can be used, and writes nothing meanwhile."""
        if not self.ready or not self._speaking.acquire(timeout=self._setup.timing.link_timeout / 3):
            yield None
            return
        try:
            yield self._pipe.fileno() if self._pipe and not self._pipe.closed else None
        finally:
            self._speaking.release()

    def _send(self, command: str) -> None:
        self._commands.put(f"{command}\n".encode())

    def _pass_input_on(self) -> None:
        try:
            for block in input_blocks(lambda: not self.closed):
                self.send_input(block)
                self._input_taken.acquire()
        except OSError as error:
            self.trouble = f"its standard input cannot be read: {error.strerror}"
            self._changed()
        else:
            self._send("input end")

    def _connect(self) -> None:
        setup, member = self._setup, self.task.member
        try:
            timeout = setup.timing.link_timeout
            shell = start_shell(setup.route, member, setup.lease, timeout, lambda: not self._abandoned)
        except NoLogin as error:
            self._close(None if self._abandoned else str(error))
            return
        is_local, self._pipe = setup.route.is_local(member.address), shell.process.stdin
        first_line = wrapper.first_line(self.task, setup.directory, setup.timing, is_local)
        threading.Thread(target=self._speak, args=(self._pipe, first_line), daemon=True).start()
        allow_writing_in_the_background()  # only now, so that the job does not inherit it
        code = self._relay(shell)
        if code is None and not (is_local and self.started):  # a local wrapper must live to end its job
            with suppress(ProcessLookupError):
                os.killpg(shell.process.pid, signal.SIGKILL)
        if code in (wrapper.ALL_GONE + wrapper.KILLED, wrapper.UNHEARD + wrapper.KILLED):
            self.needed_sigkill, code = True, code - wrapper.KILLED
        self._confirmed_gone = code in (wrapper.ALL_GONE, wrapper.UNHEARD)
        self._close(self.trouble or self._explain(code))

    def _speak(self, pipe: IO[bytes], line: bytes) -> None:
        with suppress(OSError):
            while not self.closed:
                with self._speaking:
                    pipe.write(line)
                    pipe.flush()
                try:
                    line = self._commands.get(timeout=_BEAT_WHILE_ENDING if self._ending else BEAT)
                except Empty:
                    line = b"beat\n"
        with self._speaking, suppress(OSError):
            pipe.close()

    def _relay(self, shell: Shell) -> int | None:
        """Returns the process's exit code, or None if it fell silent or was abandoned."""
        process, output = shell.process, self._setup.output
        assert process.stdout and process.stderr
        lines, errors = Lines(output.stdout, self._label), Lines(output.stderr, self._label)
        reports = Reports(self.task.marker, self._take_report)
        errors.feed(shell.warnings)
        code, silence = None, 0.0
        with selectors.PollSelector() as pipes, process.stdout, process.stderr:
            pipes.register(process.stdout, selectors.EVENT_READ, lines.feed)
            pipes.register(
                process.stderr, selectors.EVENT_READ, lambda data: errors.feed(reports.remove_from(data))
            )
            while code is None and not self._abandoned and silence <= self._setup.timing.link_timeout:
                # The exit, not the end of output: a shared ssh connection keeps the pipes open.
                code, before = process.poll(), time.monotonic()
                readable = pipes.select(_POLL if code is None and pipes.get_map() else 0.01)
                # Neither a slow reader of our output nor the time for which we were stopped is silence.
                silence = 0 if readable else silence + min(time.monotonic() - before, 1)
                for key, _ in readable:
                    if data := os.read(key.fd, _READ_SIZE):
                        key.data(data)
                    else:
                        pipes.unregister(key.fd)
                lines.show_overdue()
                errors.show_overdue()
        errors.feed(reports.held)
        lines.close()
        errors.close()
        return code

    def _take_report(self, report: str) -> None:
        word, _, value = report.partition(" ")
        if word == "taken":
            self._input_taken.release()
            return
        if word == "ready":
            self.ready = True
        elif word == "exited":
            self.status, self._ending = int(value), True
        elif word == "launch":
            self.launches.put(value)
        else:
            return
        self._changed()

    def _explain(self, code: int | None) -> str | None:
        if self._abandoned or (code == wrapper.ALL_GONE and self._ending):
            return None
        timeout = self._setup.timing.link_timeout
        if code is None:
            return f"nothing was heard from it for {timeout} s"
        if code == wrapper.UNHEARD:
            return f"it heard nothing from this command for {timeout} s"
        if code == 1 and self.ready:
            return "some of its processes could not be ended"
        return "the link to it broke, or its wrapper was killed"

    def _close(self, trouble: str | None) -> None:
        self.trouble, self.closed = trouble, True
        self._input_taken.release()
        self._changed()
