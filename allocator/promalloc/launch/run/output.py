"""A task's output on its way to ours: whole lines under a label, less the wrapper's reports."""

import os
import re
import select
import threading
from collections.abc import Callable

_LONGEST_LINE = 1 << 16
_LONGEST_REPORT = 100
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")  # progress bars end their lines with \r
_writing = threading.Lock()  # one for both streams, which often lead to one place


class Stream:
    """Our standard output or error."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.failure: OSError | None = None

    def write(self, data: bytes) -> None:
        with _writing:
            while data and not self.failure:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:
                    select.select([], [self._descriptor], [])
                except OSError as error:
                    self.failure = error


class Lines:
    def __init__(self, stream: Stream, label: str, marker: str, on_report: Callable[[str], None]) -> None:
        self._stream = stream
        self._label = label.encode()
        self._report = re.compile(marker.encode() + rb" ([a-z0-9 ]+)\n")
        self._on_report = on_report
        self._rest = b""

    def feed(self, data: bytes) -> None:
        # A report is written whole, but may land inside one of the job's lines.
        data = self._rest + data
        for report in self._report.findall(data):
            self._on_report(report.decode())
        data = self._report.sub(b"", data)
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        lines, self._rest = _LINE.findall(data, 0, end), data[end:]
        if len(self._rest) > _LONGEST_LINE:
            lines.append(self._ended(self._rest[:-_LONGEST_REPORT]))
            self._rest = self._rest[-_LONGEST_REPORT:]
        if lines:
            self._stream.write(b"".join(self._label + line for line in lines))

    def close(self) -> None:
        if self._rest:
            self._stream.write(self._label + self._ended(self._rest))

    def _ended(self, part: bytes) -> bytes:
        return part + b"\n" if self._label else part
