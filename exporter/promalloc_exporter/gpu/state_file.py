"""The file that remembers this machine's GPUs and their faults."""

import fcntl
import json
import logging
import os
import shutil
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from promalloc_exporter.options import PROGRAM
from promalloc_exporter.withdrawal import Withdrawal

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


@dataclass
class SliceRecord:
    gpu_instance: int | None
    profile: str


@dataclass
class GpuRecord:
    index: int
    model: str
    faults: list[str] = field(default_factory=list)
    ecc_errors: int = 0
    """The count last seen. Only a rise is a fault, or clearing one would not last."""
    cleared: bool = False
    """An operator cleared the GPU and it has not been seen since, so it may be forgotten if absent."""
    slices: dict[str, SliceRecord] = field(default_factory=dict)
    """The MIG slices last seen, by UUID. A lease on one that left the list would be taken for ended."""


class DamagedStateError(Exception):
    pass


class GpuStateFile:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path = directory / "gpus.json"

    @contextmanager
    def locked(self, *, wait: bool) -> Iterator[None]:
        """Keeps the exporter and --clear-fault from undoing each other's writes."""
        descriptor = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        finally:
            os.close(descriptor)

    def load(self) -> dict[str, GpuRecord]:
        try:
            match json.loads(self.path.read_bytes()):
                case {"format": version, "gpus": dict(gpus)} if version == FORMAT_VERSION:
                    return {uuid: _parse_record(fields) for uuid, fields in gpus.items()}
        except (ValueError, RecursionError):
            pass
        raise DamagedStateError(f"{self.path} is damaged or from another version")

    def back_up_damaged(self) -> Path:
        copy = self.path.with_suffix(".damaged")
        copy.write_bytes(self.path.read_bytes())
        return copy

    def save(self, records: dict[str, GpuRecord]) -> None:
        document = {
            "format": FORMAT_VERSION,
            "gpus": {uuid: asdict(record) for uuid, record in records.items()},
        }
        temporary = self.path.with_suffix(".new")
        temporary.unlink(missing_ok=True)
        with temporary.open("x") as file:
            os.fchmod(file.fileno(), 0o644)  # the exporter must be able to read what root has cleared
            json.dump(document, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(self.path)
        # A bad GPU often takes the machine down with it.
        descriptor = os.open(self.directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _parse_record(fields: object) -> GpuRecord:
    match fields:
        case {
            "index": int(index),
            "model": str(model),
            "faults": list(faults),
            "ecc_errors": int(ecc_errors),
            "cleared": bool(cleared),
            **rest,
        } if all(isinstance(fault, str) for fault in faults):
            return GpuRecord(index, model, faults, ecc_errors, cleared, _parse_slices(rest.get("slices", {})))
    raise ValueError(fields)


def _parse_slices(by_uuid: object) -> dict[str, SliceRecord]:
    if not isinstance(by_uuid, dict):
        raise ValueError(by_uuid)
    return {uuid: _parse_slice(each) for uuid, each in by_uuid.items()}


def _parse_slice(fields: object) -> SliceRecord:
    match fields:
        case {"gpu_instance": int() | None as gpu_instance, "profile": str(profile)}:
            return SliceRecord(gpu_instance, profile)
    raise ValueError(fields)


def inherit_state(directory: Path, uuids: Set[str]) -> None:
    """Fills a new default state directory from the one that has these GPUs under another host name."""
    state_file = GpuStateFile(directory)
    try:
        if directory.parent.name != PROGRAM or state_file.path.exists():
            return
        others = [GpuStateFile(each) for each in directory.parent.iterdir()]
        if matches := [each for each in others if _is_same_machine(each, uuids)]:
            old = max(matches, key=lambda each: each.path.stat().st_mtime)
            if (reason := Withdrawal(old.directory).reason()) is not None:
                Withdrawal(directory).withdraw(reason)
            directory.mkdir(exist_ok=True)
            shutil.copy(old.path, state_file.path)
            log.info("this machine was called %s before, and keeps that state", old.directory.name)
    except FileNotFoundError:  # no exporter has run under any name
        return
    except OSError as error:
        log.warning("cannot look for this machine's state under an earlier host name: %s", error)


def _is_same_machine(state_file: GpuStateFile, uuids: Set[str]) -> bool:
    """Tells whether most GPUs on both sides are the same. One GPU may have moved between two machines."""
    with suppress(OSError, DamagedStateError):
        recorded = state_file.load().keys()
        return 2 * len(recorded & uuids) > max(len(recorded), len(uuids))
    return False
