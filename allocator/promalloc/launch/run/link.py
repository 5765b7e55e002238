"""The connection to one task's wrapper: commands and a heartbeat out, output and reports in."""

import os
import secrets
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, NamedTuple

from promalloc.launch.run import wrapper
from promalloc.launch.run.output import Lines, Stream
from promalloc.launch.run.route import Route
from promalloc.launch.run.tasks import Task

_READ_SIZE = 1 << 20  # all that a pipe can hold
_BEAT = 0.5
_BEAT_WHILE_ENDING = 0.1  # a stopping wrapper looks for processes at each beat


class Setup(NamedTuple):
    lease: str
    route: Route
    timing: wrapper.Timing
    directory: str
    stdout: Stream
    stderr: Stream


class Link:
    """Its threads call `changed` whenever `ready`, `status` or `closed` has."""

    def __init__(self, task: Task, setup: Setup, labelled: bool, changed: Callable[[], None]) -> None:
        self.task = task
        self.opened = self.ready = self.started = self.closed = False
        self.status: int | None = None
        self.trouble: str | None = None
        self._setup = setup
        self._label = f"[{task.label}] " if labelled else ""
        self._changed = changed
        self._marker = f"promalloc-{secrets.token_hex(8)}"
        self._commands: SimpleQueue[bytes] = SimpleQueue()
        self._ending = self._abandoned = self._confirmed_gone = False

    @property
    def left_nothing(self) -> bool:
        return self._confirmed_gone or not self.started

    def open(self) -> None:
        self.opened = True
        setup, address = self._setup, self.task.member.address
        argv = setup.route.argv(address, setup.lease)
        path = None if setup.route.is_local(address) else os.environ.get("PATH")
        self._commands.put(wrapper.first_line(self.task, self._marker, setup.directory, setup.timing, path))
        env = {name: value for name, value in os.environ.items() if name != "PROMALLOC_TOKEN"}
        pipe = subprocess.PIPE
        try:
            # In a session of its own, so that Ctrl-C reaches the job once, and through us.
            process = subprocess.Popen(
                argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
            )
        except OSError as error:
            self._close(f"{argv[0]} cannot be run: {error.strerror}")
            return
        threading.Thread(target=self._speak, args=(process.stdin,), daemon=True).start()
        threading.Thread(target=self._listen, args=(process,), daemon=True).start()

    def start(self) -> None:
        self.started = True
        self._send("go")

    def pass_on(self, number: signal.Signals) -> None:
        if self.started:
            self._send(f"signal {number.name.removeprefix('SIG')}")

    def stop(self, at_once: bool = False) -> None:
        self._ending = True
        if not self.opened:
            self._close(None)
        elif not self.ready:
            self._abandoned = True
        else:
            self._send("kill" if at_once else "stop")

    def _send(self, command: str) -> None:
        self._commands.put(f"{command}\n".encode())

    def _speak(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:
            while not self.closed:
                try:
                    line = self._commands.get(timeout=_BEAT_WHILE_ENDING if self._ending else _BEAT)
                except Empty:
                    line = b"beat\n"
                pipe.write(line)
                pipe.flush()

    def _listen(self, process: subprocess.Popen[bytes]) -> None:
        code = self._relay(process)
        if code is None:
            with suppress(ProcessLookupError):
                if not self._setup.route.is_local(self.task.member.address) or not self.started:
                    os.killpg(process.pid, signal.SIGKILL)  # a local wrapper must live to end its job
        self._confirmed_gone = code in (wrapper.ALL_GONE, wrapper.UNHEARD)
        self._close(self._explain(code))

    def _relay(self, process: subprocess.Popen[bytes]) -> int | None:
        """Returns the process's exit code, or None if it fell silent or was abandoned."""
        assert process.stdout and process.stderr
        streams = {process.stdout: self._setup.stdout, process.stderr: self._setup.stderr}
        lines = {
            pipe.fileno(): Lines(stream, self._label, self._marker, self._take_report)
            for pipe, stream in streams.items()
        }
        code, heard = None, time.monotonic()
        with selectors.PollSelector() as pipes, process.stdout, process.stderr:
            for descriptor in lines:
                pipes.register(descriptor, selectors.EVENT_READ)
            while code is None and not self._abandoned:
                # The exit, not the end of output: a shared ssh connection keeps the pipes open.
                code = process.poll()
                readable = pipes.select(0.2 if code is None and pipes.get_map() else 0.01)
                for key, _ in readable:
                    if data := os.read(key.fd, _READ_SIZE):
                        lines[key.fd].feed(data)
                    else:
                        pipes.unregister(key.fd)
                    heard = time.monotonic()  # after the write, as a slow reader of ours is no silence
                if time.monotonic() - heard > self._setup.timing.link_timeout:
                    break
        for each in lines.values():
            each.close()
        return code

    def _take_report(self, report: str) -> None:
        word, _, value = report.partition(" ")
        if word == "ready":
            self.ready = True
        elif word == "exited":
            self.status, self._ending = int(value), True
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
        if not self.ready:
            return f"it cannot be reached: check that `ssh {self.task.member.address}` works with no prompt"
        if code == 1:
            return "some of its processes could not be ended"
        return "the link to it broke, or its wrapper was killed"

    def _close(self, trouble: str | None) -> None:
        self.trouble, self.closed = trouble, True
        self._changed()
