"""Tracks which GPUs this machine has, and which of them are faulty.

A fault lasts until an operator clears it, unless the driver itself shows that it is over.
"""

import copy
import logging
import os
from contextlib import ExitStack

from promalloc_exporter.gpu.device import MIG_SLICES, RECOVERY_ACTION
from promalloc_exporter.gpu.model import (
    UNKNOWN_MODEL,
    DriverFault,
    DriverPoll,
    GpuReading,
    PolledGpu,
    PollStatus,
)
from promalloc_exporter.gpu.state_file import DamagedStateError, GpuRecord, GpuStateFile, SliceRecord

log = logging.getLogger(__name__)

LOST = "lost"
ECC_UNCORRECTED = "ecc_uncorrected"
REMAP_FAILED = "remap_failed"
HISTORY_LOST = "history_lost"

_DRIVER_FAULTS = frozenset(fault.value for fault in DriverFault)
_RESET_FAULTS = frozenset({DriverFault.NEEDS_RESET, DriverFault.NEEDS_REBOOT})
# Xids 64, 74 and 79 are left out, because they point to damage that a reset does not repair.
_CLEARED_BY_RESET = frozenset(
    f"xid_{code}" for code in (46, 48, 62, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158)
)


class NoSuchGpuError(Exception):
    """The argument of --clear-fault matches no recorded GPU."""


class FaultTracker:
    """Keeps a record of each GPU and its faults, and keeps the state file in step with it.

    --clear-fault edits the same file from another process, so each update first merges the file's changes.
    """

    def __init__(self, state_file: GpuStateFile, fault_xids: frozenset[int], node: str) -> None:
        self._state_file = state_file
        self._fault_xids = fault_xids
        self._node = node
        self._records: dict[str, GpuRecord] = {}
        self._on_disk: dict[str, GpuRecord] = {}
        self._save_failing = False
        self._loaded = False
        self._history_lost = False
        self._fully_checked: set[str] = set()
        self._warnings: set[str] = set()

    def is_fully_checked(self, uuid: str) -> bool:
        """Returns whether the last poll took every reading that could show a fault on this GPU."""
        return uuid in self._fully_checked

    def is_fault(self, xid: int) -> bool:
        """Returns whether this Xid error marks a GPU as faulty."""
        return xid in self._fault_xids

    def update(self, poll: DriverPoll) -> dict[str, GpuRecord]:
        """Applies a poll and saves any change. Returns the record of every GPU to report, by UUID."""
        with ExitStack() as stack:
            failure = None
            try:
                if poll.gpus:  # a machine without GPUs gets no directory
                    self._state_file.directory.mkdir(parents=True, exist_ok=True)
                # If another process holds the lock, postpone the save rather than stall the scrape.
                stack.enter_context(self._state_file.locked(wait=False))
            except OSError as error:
                failure = error
            try:
                self._load()
            except OSError as error:
                failure = error
            placeholders = self._apply(poll)
            if self._records != self._on_disk:
                self._log_save_failure(failure or self._save())
        self._note_unchecked_gpus(poll)
        return self._records | placeholders

    def _note_unchecked_gpus(self, poll: DriverPoll) -> None:
        """Notes which GPUs were fully checked, and logs once why any other was not."""
        path = str(self._state_file.path)
        # Path.exists is avoided because it raises where the directory may not be entered.
        unread_files = [path] if not self._loaded and os.path.exists(path) else []  # noqa: PTH110
        earlier, self._warnings, self._fully_checked = self._warnings, set(), set()
        for polled in poll.gpus:
            if polled.reading and (failed := ", ".join(sorted(polled.reading.failed) + unread_files)):
                self._warnings.add(f"the health of GPU {polled.index} is unknown: cannot read {failed}")
            elif polled.reading:
                self._fully_checked.add(polled.reading.uuid)
            elif not poll.problems:  # otherwise the collector fails, and logs why
                self._warnings.add(f"GPU {polled.index} cannot be read: {polled.error}")
        for warning in sorted(self._warnings - earlier):
            log.warning("%s", warning)

    def _load(self) -> None:
        """Merges the state file into the records. If it is damaged at start-up, every GPU gets a fault."""
        try:
            stored = self._state_file.load()
        except FileNotFoundError:
            self._on_disk = {}
            return
        except DamagedStateError as error:
            # The damaged file stays until a save replaces it, so that a restart before then also notices it.
            if self._on_disk or not (self._loaded or self._history_lost):
                log.error("%s; a copy is in %s", error, self._state_file.back_up_damaged().name)
            if not self._loaded:
                self._history_lost = True
                for uuid in self._records:
                    self._add_fault(uuid, HISTORY_LOST)
            self._on_disk = {}
            return
        self._loaded = True
        # Merge only what another process has changed, so that faults which are not saved yet survive.
        for uuid, record in stored.items():
            if record != self._on_disk.get(uuid):
                known = self._records.get(uuid, record).faults
                saved = self._on_disk[uuid].faults if uuid in self._on_disk else []
                self._records[uuid] = copy.deepcopy(record)
                self._records[uuid].faults += [f for f in known if f not in saved and f not in record.faults]
        self._on_disk = stored

    def _save(self) -> OSError | None:
        try:
            self._state_file.save(self._records)
        except OSError as error:
            return error
        self._on_disk = copy.deepcopy(self._records)
        self._loaded = True
        return None

    def _log_save_failure(self, failure: OSError | None) -> None:
        if failure and not self._save_failing:
            log.error(
                "cannot save GPU faults in %s (%s), so a restart loses them; give a writable --state-dir",
                self._state_file.directory,
                failure.strerror,
            )
        self._save_failing = failure is not None

    def _apply(self, poll: DriverPoll) -> dict[str, GpuRecord]:
        """Updates the records from a poll. Returns placeholders for failed GPUs whose UUID was never read."""
        for polled in poll.gpus:
            self._update_record(polled)
        for uuid, code in poll.xids:
            if self.is_fault(code) and uuid in self._records:
                self._add_fault(uuid, f"xid_{code}")

        seen = {polled.identity.uuid for polled in poll.gpus if polled.identity}
        unseen = {uuid: record for uuid, record in self._records.items() if uuid not in seen}
        unidentified = {polled.index: polled for polled in poll.gpus if not polled.identity}
        # A recorded GPU that was not seen may still be present, as one whose UUID could not be read.
        inconclusive = (
            poll.problems
            or poll.released
            or any(each.status is PollStatus.FAILED for each in unidentified.values())
        )
        for uuid, record in unseen.items():
            if record.index in unidentified and (faults := _faults_of(unidentified[record.index])):
                self._add_fault(uuid, *faults)
            elif record.cleared and not inconclusive:
                del self._records[uuid]
            elif record.index not in unidentified and not inconclusive and not poll.no_driver:
                self._add_fault(uuid, LOST)
        self._renumber([record for uuid, record in self._records.items() if uuid in unseen], poll)

        recorded_indices = {record.index for record in self._records.values()}
        return {
            f"unknown-{self._node}-{index}": GpuRecord(index, UNKNOWN_MODEL, _faults_of(polled))
            for index, polled in unidentified.items()
            if index not in recorded_indices
            and (_faults_of(polled) or (polled.status is PollStatus.FAILED and not poll.problems))
        }

    def _renumber(self, absent: list[GpuRecord], poll: DriverPoll) -> None:
        """Moves an absent GPU to the end of the list once the driver has given its index to another."""
        taken = {polled.index for polled in poll.gpus if polled.identity}
        for record in absent:
            if record.index in taken:
                index = max(len(poll.gpus), *(each.index + 1 for each in self._records.values()))
                log.warning(
                    "another GPU now has index %d, so the absent one is listed as %d", record.index, index
                )
                record.index = index

    def _update_record(self, polled: PolledGpu) -> None:
        if polled.identity is None:
            return
        uuid, model = polled.identity
        if uuid not in self._records:
            self._records[uuid] = GpuRecord(polled.index, model)
            if self._history_lost:
                self._add_fault(uuid, HISTORY_LOST)
        record = self._records[uuid]
        record.index, record.cleared = polled.index, False
        if model != UNKNOWN_MODEL:
            record.model = model
        for fault in _faults_of(polled):
            self._add_fault(uuid, fault)
        if polled.reading is None:
            return
        listed = {
            mig_slice.uuid: SliceRecord(mig_slice.gpu_instance, mig_slice.profile)
            for mig_slice in polled.reading.slices or ()
        }
        record.slices = record.slices | listed if MIG_SLICES in polled.reading.failed else listed
        if RECOVERY_ACTION not in polled.reading.failed:
            self._sync_driver_faults(record, polled.reading)
        if polled.reading.remap_failed:
            self._add_fault(uuid, REMAP_FAILED)
        if (errors := polled.reading.uncorrected_ecc_errors) is not None:
            # A count that is lower but not zero was reset and has risen again, so it too means new errors.
            if errors not in (0, record.ecc_errors):
                self._add_fault(uuid, ECC_UNCORRECTED)
            record.ecc_errors = errors

    def _sync_driver_faults(self, record: GpuRecord, reading: GpuReading) -> None:
        """Adds the fault that the driver reports, and clears those that it has stopped reporting."""
        resolved = {
            fault for fault in record.faults if fault in _DRIVER_FAULTS and fault != reading.recovery_action
        }
        if reading.recovery_action:
            self._add_fault(reading.uuid, reading.recovery_action.value)
        elif resolved & _RESET_FAULTS:  # the reset that the driver asked for has been done
            resolved |= _CLEARED_BY_RESET | (
                {ECC_UNCORRECTED} if reading.uncorrected_ecc_errors == 0 else set()
            )
        for fault in [fault for fault in record.faults if fault in resolved]:
            record.faults.remove(fault)
            log.info("GPU %d no longer has fault %s", record.index, fault)

    def _add_fault(self, uuid: str, reason: str) -> None:
        record = self._records[uuid]
        record.cleared = False
        if reason not in record.faults:
            record.faults.append(reason)
            ending = "it clears by itself" if reason in _DRIVER_FAULTS else f"run --clear-fault {uuid}"
            log.error("GPU %d has fault %s; once it is repaired, %s", record.index, reason, ending)


def _faults_of(polled: PolledGpu) -> list[str]:
    """Returns the fault, if any, that explains why a GPU gave no readings."""
    if polled.fault:
        return [polled.fault.value]
    return [LOST] if polled.status is PollStatus.LOST else []


def clear_faults(state_file: GpuStateFile, target: str) -> dict[str, list[str]]:
    """Clears the faults of the GPUs that match a UUID, an index or "all". Returns those faults by UUID."""
    with state_file.locked(wait=True):
        records = state_file.load()
        chosen = {uuid: r for uuid, r in records.items() if target in ("all", uuid, str(r.index))}
        if not chosen and target != "all":
            faulty = ", ".join(f"{r.index} ({uuid})" for uuid, r in records.items() if r.faults) or "none"
            raise NoSuchGpuError(
                f"no GPU {target!r} is recorded; give a UUID, an index or all. Faulty: {faulty}"
            )
        cleared = {uuid: record.faults for uuid, record in chosen.items() if record.faults}
        for record in chosen.values():
            record.faults, record.cleared = [], True
        state_file.save(records)
    return cleared
