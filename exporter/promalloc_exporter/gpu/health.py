"""Which GPUs this machine has, and which are faulty.

A fault lasts until an operator clears it, unless the driver itself shows that it is over.
"""

import copy
import logging
import os
from contextlib import ExitStack

from promalloc_exporter.gpu.device import MIG_SLICES, RECOVERY_ACTION
from promalloc_exporter.gpu.model import UNKNOWN_MODEL, Card, Condition, Outcome, Poll, Slot
from promalloc_exporter.gpu.state_file import DamagedStateError, GpuStateFile, Record, SliceRecord

log = logging.getLogger(__name__)

LOST = "lost"
ECC_UNCORRECTED = "ecc_uncorrected"
REMAP_FAILED = "remap_failed"
HISTORY_LOST = "history_lost"

_CONDITIONS = frozenset(condition.value for condition in Condition)
_RESET_CONDITIONS = frozenset({Condition.NEEDS_RESET, Condition.NEEDS_REBOOT})
# Not 64, 74 or 79, which point to damage that a reset does not mend.
_MENDED_BY_RESET = frozenset(
    f"xid_{code}" for code in (46, 48, 62, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158)
)


class NoSuchGpuError(Exception):
    pass


class Health:
    def __init__(self, store: GpuStateFile, fault_xids: frozenset[int], node: str) -> None:
        self._store = store
        self._fault_xids = fault_xids
        self._node = node
        self._records: dict[str, Record] = {}
        self._on_disk: dict[str, Record] = {}
        self._store_failing = False
        self._loaded = False
        self._history_lost = False
        self._vouched_for: set[str] = set()
        self._doubts: set[str] = set()

    def vouches_for(self, uuid: str) -> bool:
        """Whether all that could show a fault was read in the last poll."""
        return uuid in self._vouched_for

    def is_fault(self, xid: int) -> bool:
        return xid in self._fault_xids

    def _has_records(self) -> bool:
        # Path.exists raises where the directory may not be entered.
        return os.path.exists(self._store.path)  # noqa: PTH110

    def update(self, poll: Poll) -> dict[str, Record]:
        """Applies a poll. Returns every GPU to be listed, by UUID."""
        with ExitStack() as stack:
            failure = None
            try:
                if poll.slots:  # a machine without GPUs gets no directory
                    self._store.directory.mkdir(parents=True, exist_ok=True)
                # Without the lock only the save is put off, so whoever holds it cannot stall scrapes.
                stack.enter_context(self._store.locked(wait=False))
            except OSError as error:
                failure = error
            try:
                self._load()
            except OSError as error:
                failure = error
            nameless = self._apply(poll)
            if self._records != self._on_disk:
                self._report(failure or self._save())
        self._note_doubts(poll)
        return self._records | nameless

    def _note_doubts(self, poll: Poll) -> None:
        unread = [str(self._store.path)] if not self._loaded and self._has_records() else []
        earlier, self._doubts, self._vouched_for = self._doubts, set(), set()
        for slot in poll.slots:
            if slot.card and (missed := ", ".join(sorted(slot.card.missed) + unread)):
                self._doubts.add(f"the health of GPU {slot.position} is unknown: cannot read {missed}")
            elif slot.card:
                self._vouched_for.add(slot.card.uuid)
            elif not poll.problems:  # otherwise the collector fails, and logs why
                self._doubts.add(f"GPU {slot.position} cannot be read: {slot.error}")
        for doubt in sorted(self._doubts - earlier):
            log.warning("%s", doubt)

    def _load(self) -> None:
        try:
            stored = self._store.load()
        except FileNotFoundError:
            self._on_disk = {}
            return
        except DamagedStateError as error:
            # It stays in place until a save replaces it, so that a restart before then finds it too.
            if self._on_disk or not (self._loaded or self._history_lost):
                log.error("%s; a copy is in %s", error, self._store.copy_aside().name)
            if not self._loaded:
                self._history_lost = True
                for uuid in self._records:
                    self._fault(uuid, HISTORY_LOST)
            self._on_disk = {}
            return
        self._loaded = True
        # Only what another writer changed is taken over, so faults that could not be saved survive.
        for uuid, record in stored.items():
            if record != self._on_disk.get(uuid):
                known = self._records.get(uuid, record).faults
                saved = self._on_disk[uuid].faults if uuid in self._on_disk else []
                self._records[uuid] = copy.deepcopy(record)
                self._records[uuid].faults += [f for f in known if f not in saved and f not in record.faults]
        self._on_disk = stored

    def _save(self) -> OSError | None:
        try:
            self._store.save(self._records)
        except OSError as error:
            return error
        self._on_disk = copy.deepcopy(self._records)
        self._loaded = True
        return None

    def _report(self, failure: OSError | None) -> None:
        if failure and not self._store_failing:
            log.error(
                "cannot keep GPU faults in %s (%s), so a restart forgets them; give a writable --state-dir",
                self._store.directory,
                failure.strerror,
            )
        self._store_failing = failure is not None

    def _apply(self, poll: Poll) -> dict[str, Record]:
        """Returns stand-ins for the GPUs that failed before they ever told their UUID."""
        for slot in poll.slots:
            self._observe(slot)
        for uuid, code in poll.xids:
            if self.is_fault(code) and uuid in self._records:
                self._fault(uuid, f"xid_{code}")

        seen = {slot.identity.uuid for slot in poll.slots if slot.identity}
        unseen = {uuid: record for uuid, record in self._records.items() if uuid not in seen}
        silent = {slot.position: slot for slot in poll.slots if not slot.identity}
        # A GPU that gave no name may be any of the unseen ones, at a new index.
        unsure = (
            poll.problems or poll.released or any(each.outcome is Outcome.FAILED for each in silent.values())
        )
        for uuid, record in unseen.items():
            if record.index in silent and (faults := _faults_of(silent[record.index])):
                self._fault(uuid, *faults)
            elif record.cleared and not unsure:
                del self._records[uuid]
            elif record.index not in silent and not unsure and not poll.no_driver:
                self._fault(uuid, LOST)
        self._renumber([record for uuid, record in self._records.items() if uuid in unseen], poll)

        named = {record.index for record in self._records.values()}
        return {
            f"unknown-{self._node}-{index}": Record(index, UNKNOWN_MODEL, _faults_of(slot))
            for index, slot in silent.items()
            if index not in named
            and (_faults_of(slot) or (slot.outcome is Outcome.FAILED and not poll.problems))
        }

    def _renumber(self, absent: list[Record], poll: Poll) -> None:
        """Moves an absent GPU to the end of the list once the driver has given its index to another."""
        taken = {slot.position for slot in poll.slots if slot.identity}
        for record in absent:
            if record.index in taken:
                index = max(len(poll.slots), *(each.index + 1 for each in self._records.values()))
                log.warning(
                    "another GPU now has index %d, so the absent one is listed as %d", record.index, index
                )
                record.index = index

    def _observe(self, slot: Slot) -> None:
        if slot.identity is None:
            return
        uuid, model = slot.identity
        if uuid not in self._records:
            self._records[uuid] = Record(slot.position, model)
            if self._history_lost:
                self._fault(uuid, HISTORY_LOST)
        record = self._records[uuid]
        record.index, record.cleared = slot.position, False
        if model != UNKNOWN_MODEL:
            record.model = model
        for fault in _faults_of(slot):
            self._fault(uuid, fault)
        if slot.card is None:
            return
        listed = {part.uuid: SliceRecord(part.gpu_instance, part.profile) for part in slot.card.slices or ()}
        record.slices = record.slices | listed if MIG_SLICES in slot.card.missed else listed
        if RECOVERY_ACTION not in slot.card.missed:
            self._follow_driver(record, slot.card)
        if slot.card.remap_failed:
            self._fault(uuid, REMAP_FAILED)
        if (errors := slot.card.uncorrected_ecc_errors) is not None:
            # A lower count that is not zero has been reset and has risen again.
            if errors not in (0, record.ecc_errors):
                self._fault(uuid, ECC_UNCORRECTED)
            record.ecc_errors = errors

    def _follow_driver(self, record: Record, card: Card) -> None:
        """Raises the fault that the driver reports now, and clears those that it no longer reports."""
        over = {fault for fault in record.faults if fault in _CONDITIONS and fault != card.recovery_action}
        if card.recovery_action:
            self._fault(card.uuid, card.recovery_action.value)
        elif over & _RESET_CONDITIONS:  # the reset that the driver asked for has been done
            over |= _MENDED_BY_RESET | ({ECC_UNCORRECTED} if card.uncorrected_ecc_errors == 0 else set())
        for fault in [fault for fault in record.faults if fault in over]:
            record.faults.remove(fault)
            log.info("GPU %d no longer has fault %s", record.index, fault)

    def _fault(self, uuid: str, reason: str) -> None:
        record = self._records[uuid]
        record.cleared = False
        if reason not in record.faults:
            record.faults.append(reason)
            ending = "it clears by itself" if reason in _CONDITIONS else f"run --clear-fault {uuid}"
            log.error("GPU %d has fault %s; once it is mended, %s", record.index, reason, ending)


def _faults_of(slot: Slot) -> list[str]:
    """Returns the fault, if any, that explains why a GPU gave no readings."""
    if slot.condition:
        return [slot.condition.value]
    return [LOST] if slot.outcome is Outcome.LOST else []


def clear_faults(store: GpuStateFile, target: str) -> dict[str, list[str]]:
    """Clears the GPUs that a UUID, an index or "all" names. Returns the faults that they had."""
    with store.locked(wait=True):
        records = store.load()
        chosen = {uuid: r for uuid, r in records.items() if target in ("all", uuid, str(r.index))}
        if not chosen and target != "all":
            faulty = ", ".join(f"{r.index} ({uuid})" for uuid, r in records.items() if r.faults) or "none"
            raise NoSuchGpuError(
                f"no GPU {target!r} is recorded; give a UUID, an index or all. Faulty: {faulty}"
            )
        cleared = {uuid: record.faults for uuid, record in chosen.items() if record.faults}
        for record in chosen.values():
            record.faults, record.cleared = [], True
        store.save(records)
    return cleared
