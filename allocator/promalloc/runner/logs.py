"""Keeps the runner's copy of each task's output, and reads it back.

A log is a row of segments, each named after the offset at which it starts. A node and the runner both keep
only the first segment and the last few, so a job that prints without end fills neither disk.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from promalloc.model.units import MIB, format_size

SEGMENT_SIZE = 8 * MIB  # a segment ends within 4 MiB after this
LAST_SEGMENTS = 8
CHUNK_SIZE = MIB  # read at once
ONLY_PART = "job"  # the label of a part that has no others beside it
_MAX_LINE_LENGTH = 1 << 16


class LogCopy:
    """The copy of one part's log in one attempt. The files themselves say how far it has come."""

    def __init__(self, folder: Path, restarts: int, label: str) -> None:
        self._folder, self._name = folder, f"{restarts}.{label}"
        self._segments = _segments(folder).get(self._name, [])
        self.segment = self._segments[-1] if self._segments else 0
        self.size = self._path(self.segment).stat().st_size if self._segments else 0

    def add(self, data: bytes, segments_on_node: list[int]) -> bool:
        """Appends what the node sent from `segment` and `size` on. Returns whether it has more."""
        if data:
            self._append(data)
        later = [each for each in segments_on_node if each > self.segment]
        if later and len(data) < CHUNK_SIZE:
            self.segment, self.size = min(later), 0
        return bool(later) or len(data) == CHUNK_SIZE

    def sync(self) -> None:
        """Puts the copy on disk. Call it before the node's log is deleted."""
        if not self._segments:
            return
        for path in (*map(self._path, self._segments), self._folder, self._folder.parent):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _append(self, data: bytes) -> None:
        with self._path(self.segment).open("ab") as file:
            file.truncate(self.size)  # a write to a full disk may have left a part of this data
            file.write(data)
        self.size += len(data)
        if self.segment not in self._segments:
            self._segments.append(self.segment)
        while len(self._segments) > 1 + LAST_SEGMENTS:
            self._path(self._segments.pop(1)).unlink()

    def _path(self, segment: int) -> Path:
        return self._folder / f"{self._name}.{segment}.log"


class LogChunk(NamedTuple):
    log: str  # RESTARTS.LABEL
    offset: int
    data: bytes


def read_chunks(folder: Path, offsets: Mapping[str, int]) -> list[LogChunk]:
    """Returns the next chunk of each log of the earliest attempt that has any after these offsets."""
    chunks: list[LogChunk] = []
    for log, segments in sorted(_segments(folder).items(), key=lambda each: _order(each[0])):
        if chunks and _order(log)[0] > _order(chunks[0].log)[0]:
            break
        for segment in segments:
            start = max(segment, offsets.get(log, 0))
            with suppress(FileNotFoundError), (folder / f"{log}.{segment}.log").open("rb") as file:
                file.seek(start - segment)
                if data := file.read(CHUNK_SIZE):
                    chunks.append(LogChunk(log, start, data))
                    break
    return chunks


class LogFormatter:
    """Joins the chunks of a task's logs into one text. With several parts, each line gets a label."""

    def __init__(self) -> None:
        self.offsets: dict[str, int] = {}
        self._restarts = 0
        self._unfinished: dict[str, bytes] = {}
        self._is_mid_line = False

    def format(self, chunk: LogChunk) -> Iterator[bytes]:
        restarts, _, label = _order(chunk.log)
        if restarts != self._restarts:
            yield from self.flush()
            yield self._note(f"restart {restarts}")
            self._restarts = restarts
        if gap := chunk.offset - self.offsets.get(chunk.log, 0):
            yield self._note(f"{format_size(gap)} of output is left out here, as the log is too long")
        self.offsets[chunk.log] = chunk.offset + len(chunk.data)
        if label == ONLY_PART:
            self._is_mid_line = not chunk.data.endswith(b"\n")
            yield chunk.data
            return
        *lines, self._unfinished[label] = (self._unfinished.get(label, b"") + chunk.data).split(b"\n")
        if len(self._unfinished[label]) > _MAX_LINE_LENGTH:
            lines.append(self._unfinished.pop(label))
        yield b"".join(b"[%s] %s\n" % (label.encode(), line) for line in lines)

    def flush(self) -> Iterator[bytes]:
        """Yields the labelled lines that have no end."""
        unfinished, self._unfinished = self._unfinished, {}
        yield from (b"[%s] %s\n" % (label.encode(), line) for label, line in unfinished.items() if line)

    def _note(self, text: str) -> bytes:
        start, self._is_mid_line = "\n" if self._is_mid_line else "", False
        return f"{start}promalloc: {text}\n".encode()


def _order(log: str) -> tuple[int, int, str]:
    restarts, label = log.split(".")
    return int(restarts), int(label) if label.isdecimal() else -1, label


def _segments(folder: Path) -> dict[str, list[int]]:
    found = defaultdict(list)
    for path in folder.glob("*.*.*.log"):
        log, _, segment = path.stem.rpartition(".")
        found[log].append(int(segment))
    return {log: sorted(segments) for log, segments in found.items()}
