"""Reads and writes gpus.json, which keeps this machine's GPUs and their faults across restarts.

The field names of the records are the file's keys, so renaming one changes the format.
"""

import fcntl
import json
import logging
import shutil
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from promalloc_exporter.host.files import open_directory, write_atomically
from promalloc_exporter.options import PROGRAM
from promalloc_exporter.withdrawal import Withdrawal

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


@dataclass
class SliceRecord:
    """What is saved about one MIG slice."""

    gpu_instance: int | None
    profile: str


@dataclass
class GpuRecord:
    """What is saved about one GPU."""

    index: int
    model: str
    faults: list[str] = field(default_factory=list)
    ecc_errors: int = 0
    """The last count of uncorrected ECC errors. Only new ones are a fault, so that clearing it lasts."""
    cleared: bool = False
    """Whether an operator has cleared the GPU since it was last seen. If so, it is forgotten when absent."""
    slices: dict[str, SliceRecord] = field(default_factory=dict)
    """The MIG slices last seen, by UUID. They stay listed while the GPU fails, so their leases do not end."""


class DamagedStateError(Exception):
    """The state file cannot be parsed, or has an unknown format."""


class GpuStateFile:
    """The file gpus.json in one state directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path = directory / "gpus.json"

    @contextmanager
    def locked(self, *, wait: bool) -> Iterator[None]:
        """Locks the directory, so that the exporter and --clear-fault do not undo each other's writes."""
        with open_directory(self.directory) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield

    def load(self) -> dict[str, GpuRecord]:
        """Returns the records by UUID. Raises DamagedStateError, or OSError if the file cannot be read."""
        try:
            match json.loads(self.path.read_bytes()):
                case {"format": version, "gpus": dict(gpus)} if version == FORMAT_VERSION:
                    return {uuid: _parse_record(fields) for uuid, fields in gpus.items()}
        except (ValueError, RecursionError):
            pass
        raise DamagedStateError(f"{self.path} is damaged or from another version")

    def back_up_damaged(self) -> Path:
        """Copies the file to gpus.damaged, and returns that path."""
        copy = self.path.with_suffix(".damaged")
        copy.write_bytes(self.path.read_bytes())
        return copy

    def save(self, records: dict[str, GpuRecord]) -> None:
        """Replaces the file atomically, and syncs it to disk."""
        gpus = {uuid: asdict(record) for uuid, record in records.items()}
        write_atomically(self.path, json.dumps({"format": FORMAT_VERSION, "gpus": gpus}, indent=2))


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
    """Copies the faults and the withdrawal that this machine saved under an earlier host name.

    The default state directory is named after the host, so a renamed machine starts with an empty one. The
    earlier directory is recognised by the UUIDs of the GPUs recorded in it.
    """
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
            log.info("copied the saved state from this machine's earlier host name, %s", old.directory.name)
    except FileNotFoundError:  # no exporter has run under any name
        return
    except OSError as error:
        log.warning("cannot look for this machine's state under an earlier host name: %s", error)


def _is_same_machine(state_file: GpuStateFile, uuids: Set[str]) -> bool:
    """Returns whether most of the GPUs match. One match is not enough, as a GPU can move between machines."""
    with suppress(OSError, DamagedStateError):
        recorded = state_file.load().keys()
        return 2 * len(recorded & uuids) > max(len(recorded), len(uuids))
    return False
