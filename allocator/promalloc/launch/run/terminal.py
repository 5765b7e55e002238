"""Connects the user's terminal to a job's, for `shell` and `run --pty`."""

import os
import select
import signal
import subprocess
import termios
import threading
import tty
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Self

from promalloc.launch.run.streams import JobOutput, input_blocks

# A session's leader gets the first terminal that it opens as its controlling terminal.
_TAKE_TERMINAL = 'exec "$@" <>"$0" >&0 2>&0'
_END_OF_INPUT = b"\x04"
_POLL_SECONDS = 0.1
_EXIT_TIMEOUT = 2


class Terminal:
    """A pseudo-terminal for one command, relayed to our standard input and output.

    Our own terminal is raw meanwhile, so Ctrl-C and Ctrl-Z go to the command. Enter it in the main thread.
    """

    def __init__(self, output: JobOutput) -> None:
        self._output = output
        self._ours, self._theirs = os.openpty()
        self._cleanup = ExitStack()
        self._is_closing = False

    def __enter__(self) -> Self:
        self._cleanup.callback(os.close, self._ours)
        self._cleanup.callback(os.close, self._theirs)
        with suppress(termios.error):  # our standard input is no terminal
            termios.tcsetattr(self._theirs, termios.TCSANOW, termios.tcgetattr(0))
        self._copy_size()
        self._cleanup.callback(
            signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, self._copy_size)
        )
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def start(self, command: Sequence[str], env: Mapping[str, str], on_exit: Callable[[], None]) -> None:
        """Runs the command on the terminal. Another thread calls `on_exit` once it has ended."""
        process = subprocess.Popen(
            ["/bin/sh", "-c", _TAKE_TERMINAL, os.ttyname(self._theirs), *command],
            stdin=subprocess.DEVNULL,
            env=env,
            start_new_session=True,
        )
        with suppress(termios.error):
            self._cleanup.callback(self._restore, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSADRAIN)
            self._output.set_raw(True)
        relay = threading.Thread(target=self._relay_output, args=(process, on_exit), daemon=True)
        relay.start()
        threading.Thread(target=self._relay_input, daemon=True).start()
        self._cleanup.callback(self._finish, process, relay)

    def _copy_size(self, *_signal: object) -> None:
        with suppress(termios.error):
            termios.tcsetwinsize(self._ours, termios.tcgetwinsize(0))

    def _restore(self, settings: list[int | list[bytes]]) -> None:
        self._output.set_raw(False)
        with suppress(termios.error):  # it has hung up
            termios.tcsetattr(0, termios.TCSADRAIN, settings)

    def _finish(self, process: subprocess.Popen[bytes], relay: threading.Thread) -> None:
        """Lets the last output arrive. After a broken link the command may never end, so it is killed."""
        self._is_closing = True
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_TIMEOUT)
        process.kill()
        relay.join()

    def _relay_output(self, process: subprocess.Popen[bytes], on_exit: Callable[[], None]) -> None:
        with suppress(OSError):
            while True:
                has_exited = process.poll() is not None
                if select.select([self._ours], [], [], _POLL_SECONDS)[0]:
                    self._output.stdout.write(b"", os.read(self._ours, 1 << 16))
                elif has_exited:
                    break
        on_exit()

    def _relay_input(self) -> None:
        with suppress(OSError), open(self._ours, "wb", closefd=False) as terminal:
            for block in input_blocks(lambda: not self._is_closing):
                terminal.write(block)
                terminal.flush()
            if not self._is_closing:
                terminal.write(_END_OF_INPUT)
