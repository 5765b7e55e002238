"""A program that lives exactly as long as this one."""

import ctypes
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_TIMEOUT = 60


class ChildFailed(Exception):
    pass


class Child:
    def __init__(self, name: str, process: subprocess.Popen[bytes], port: int, log_file: Path) -> None:
        self.name = name
        self.address = f"127.0.0.1:{port}"
        self._process = process
        self._port = port
        self._log_file = log_file

    def check(self) -> None:
        if self._process.poll() is not None:
            last_words = self._log_file.read_text(errors="replace").strip().rpartition("\n")[2]
            raise ChildFailed(f"{self.name} has stopped; {self._log_file} ends with: {last_words}")

    def wait_until_listening(self) -> None:
        deadline = time.monotonic() + _TIMEOUT
        while time.monotonic() < deadline:
            self.check()
            with suppress(OSError), socket.create_connection(("127.0.0.1", self._port), timeout=1):
                return
            time.sleep(0.05)
        raise ChildFailed(f"{self.name} does not listen after {_TIMEOUT} s: see {self._log_file}")


@contextmanager
def child(name: str, command: Sequence[str], port: int, log_file: Path) -> Iterator[Child]:
    # Its own session keeps Ctrl-C from it, so that we choose the order of stopping. On Linux the kernel
    # stops it if we are killed.
    tie = (
        partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
        if sys.platform == "linux"
        else None
    )
    with log_file.open("wb") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, preexec_fn=tie
        )
    try:
        running = Child(name, process, port, log_file)
        running.wait_until_listening()
        yield running
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def free_port(preferred: int) -> int:
    try:
        probe = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return int(probe.getsockname()[1])
