"""Relays the parts' output with a label on each line, and reads our standard input for the job."""

import errno
import os
import re
import select
import signal
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from queue import Queue

from promalloc.model.units import printable

_MAX_LINE_LENGTH = 1 << 16
_PIECE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # progress bars end their lines with \r
_LINE_ENDS = (b"\r", b"\n")
_OWN_LABEL = b"promalloc: "
# How long to wait for the rest of a line, so that the lines of different parts do not get mixed.
_LINE_WAIT_SECONDS = 0.2
_BLOCK_WAIT_SECONDS = 1.0  # longer, because flushing a full buffer can split any line
_BUFFER_SIZE = 4096
_write_lock = threading.Lock()  # shared, since stdout and stderr are often the same file


@dataclass
class _LineState:
    """The label and the last byte of the latest write to a file or terminal."""

    label: bytes = b""
    last: bytes = b"\n"


class OutputStream:
    """Our stdout or stderr. A write error is stored in `failure`, and later writes are dropped."""

    def __init__(self, descriptor: int, state: _LineState) -> None:
        self._descriptor = descriptor
        self._state = state
        self.failure: OSError | None = None
        self.ends_lines_with_cr = False  # labelled lines only: the rest come from the job's own terminal

    def write(self, label: bytes, data: bytes) -> None:
        """Writes data with the label before each line, after ending any unfinished line of another part."""
        with _write_lock:
            data = self._labelled(label, data)
            while data and not self.failure:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:
                    select.select([], [self._descriptor], [])
                except OSError as error:
                    self.failure = error

    def end_line(self, label: bytes) -> None:
        if (self._state.label, self._state.last in _LINE_ENDS) == (label, False):
            self.write(label, b"\n")

    def _labelled(self, label: bytes, data: bytes) -> bytes:
        state, parts = self._state, []
        if not label:  # a job with one part has no labels, and its output is unchanged
            state.label, state.last = label, data[-1:]
            return data
        if state.label != label and state.last not in _LINE_ENDS:
            parts.append(b"\n")
            state.last = b"\n"
        for piece in _PIECE.findall(data):
            only_moves = piece == b"\r" or (piece == b"\n" and state.last == b"\r")
            parts += [label, piece] if state.last in _LINE_ENDS and not only_moves else [piece]
            state.label, state.last = label, piece[-1:]
        return b"".join(parts).replace(b"\n", b"\r\n" if self.ends_lines_with_cr else b"\n")


class JobOutput:
    """Holds our stdout and stderr, and writes promalloc's own messages between the job's lines."""

    def __init__(self) -> None:
        state, shared = _LineState(), False
        with suppress(OSError):
            shared = os.path.sameopenfile(1, 2)
        self.stdout, self.stderr = OutputStream(1, state), OutputStream(2, state if shared else _LineState())
        self._messages: Queue[str] = Queue()
        threading.Thread(target=self._write_messages, daemon=True).start()

    def set_raw(self, is_raw: bool) -> None:
        """Says whether our terminal is raw, in which case a newline does not return the cursor."""
        self.stdout.ends_lines_with_cr = is_raw and os.isatty(1)
        self.stderr.ends_lines_with_cr = is_raw and os.isatty(2)

    def say(self, message: str) -> None:
        """Queues a message for stderr. It never blocks, so a stalled reader cannot stop the supervisor."""
        self._messages.put(message)

    def flush(self) -> None:
        self._messages.join()

    def _write_messages(self) -> None:
        allow_background_writes()
        while True:
            self.stderr.write(_OWN_LABEL, f"{printable(self._messages.get())}\n".encode())
            self._messages.task_done()


def allow_background_writes() -> None:
    """Blocks SIGTTOU in this thread. Under `stty tostop` it would suspend us, and stop the heartbeats."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU})


class LineBuffer:
    """Buffers one part's stdout or stderr, and writes each complete line with the part's label."""

    def __init__(self, stream: OutputStream, label: str) -> None:
        self._stream = stream
        self._label = label.encode()
        self._unfinished = b""
        self._due = inf

    def feed(self, data: bytes) -> None:
        hold = _BLOCK_WAIT_SECONDS if len(data) >= _BUFFER_SIZE else _LINE_WAIT_SECONDS
        data = self._unfinished + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if not self._label or len(data) - end > _MAX_LINE_LENGTH:
            end = len(data)
        if end or not self._unfinished:
            self._due = time.monotonic() + hold
        self._unfinished = data[end:]
        if end:
            self._stream.write(self._label, data[:end])

    def flush_overdue(self) -> None:
        """Writes an unfinished line, such as a prompt or a progress bar, once it has waited long enough."""
        if self._unfinished and time.monotonic() >= self._due:
            self._stream.write(self._label, self._unfinished)
            self._unfinished = b""

    def close(self) -> None:
        self._due = -inf
        self.flush_overdue()
        if self._label:
            self._stream.end_line(self._label)


class ReportFilter:
    """Extracts a wrapper's reports from its stderr, even from mid-line or split across two reads."""

    def __init__(self, marker: str, on_report: Callable[[str], None]) -> None:
        self._start = f"\x01{marker} ".encode()
        self._report = re.compile(re.escape(self._start) + rb"([^\n]*)\n")
        self._on_report = on_report
        self.held = b""  # what may be the start of a report

    def remove_from(self, data: bytes) -> bytes:
        """Passes each complete report to `on_report`, and returns the data without the reports."""
        data = self.held + data
        for report in self._report.findall(data):
            self._on_report(os.fsdecode(report))
        data = self._report.sub(b"", data)
        before, byte, after = data.rpartition(self._start[:1])
        self.held = (
            byte + after if byte and self._start.startswith((byte + after)[: len(self._start)]) else b""
        )
        return before if self.held else data


_INPUT_BLOCK_SIZE = 1 << 18  # small, so that heartbeats still get through on a slow link
_POLL_SECONDS = 0.2


def input_blocks(keep_going: Callable[[], bool]) -> Iterator[bytes]:
    """Yields blocks of standard input as they arrive, until EOF or until `keep_going` returns False."""
    # With SIGTTIN blocked, a background read of a terminal fails instead of suspending us.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN})
    while keep_going():
        try:
            if not _is_readable(_POLL_SECONDS):
                continue
            if not (block := os.read(0, _INPUT_BLOCK_SIZE)):
                return
            # A terminal reports EOF only once, so do not read ahead on one.
            while len(block) < _INPUT_BLOCK_SIZE and not os.isatty(0) and _is_readable(0):
                if not (more := os.read(0, _INPUT_BLOCK_SIZE - len(block))):
                    break
                block += more
        except OSError as error:
            if error.errno == errno.EBADF:  # nohup opens it for writing only
                return
            if error.errno != errno.EAGAIN and not (error.errno == errno.EIO and _is_a_device()):
                raise
            time.sleep(_POLL_SECONDS)
        else:
            yield block


def _is_readable(timeout: float) -> bool:
    return bool(select.select([0], [], [], timeout)[0])


def _is_a_device() -> bool:
    """Returns whether stdin is a character device. Unlike `isatty`, it detects a hung-up terminal."""
    return stat.S_ISCHR(os.fstat(0).st_mode)
