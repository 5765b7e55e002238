"""Which cards this machine has, and which are faulty. A fault lasts until an operator clears it."""

import copy
import logging
import os
from contextlib import ExitStack

from promalloc_exporter.gpu.model import UNKNOWN_MODEL, Outcome, Poll, Slot
from promalloc_exporter.gpu.store import CardStore, DamagedStateError, Record

log = logging.getLogger(__name__)

LOST = "lost"
ECC_UNCORRECTED = "ecc_uncorrected"
REMAP_FAILED = "remap_failed"
HISTORY_LOST = "history_lost"


class NoSuchCardError(Exception):
    pass


class Health:
    def __init__(self, store: CardStore, fault_xids: frozenset[int], node: str) -> None:
        self._store = store
        self._fault_xids = fault_xids
        self._node = node
        self._records: dict[str, Record] = {}
        self._on_disk: dict[str, Record] = {}
        self._store_failing = False
        self._loaded = False
        self._history_lost = False
        self._doubts: dict[str, str] = {}

    def vouches_for(self, uuid: str) -> bool:
        """Whether all that could show a fault was read in the last poll."""
        return self._doubts.get(uuid) == ""

    def update(self, poll: Poll) -> dict[str, Record]:
        """Applies a poll. Returns every card to be listed, by UUID."""
        with ExitStack() as stack:
            failure = None
            try:
                if poll.slots:  # a machine without cards gets no directory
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
        # Path.exists raises where the directory may not be entered.
        unread = not self._loaded and os.path.exists(self._store.path)  # noqa: PTH110
        earlier, self._doubts = self._doubts, {}
        for slot in poll.slots:
            if card := slot.card:
                doubt = ", ".join(sorted(card.missed) + ([str(self._store.path)] if unread else []))
                self._doubts[card.uuid] = doubt
                if doubt and doubt != earlier.get(card.uuid):
                    log.warning("the health of GPU %d is unknown: cannot read %s", slot.position, doubt)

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
        """Returns stand-ins for the cards that were lost before they ever told their UUID."""
        for slot in poll.slots:
            self._observe(slot)
        for uuid, code in poll.xids:
            if code in self._fault_xids and uuid in self._records:
                self._fault(uuid, f"xid_{code}")

        seen = {slot.identity.uuid for slot in poll.slots if slot.identity}
        unseen = {uuid: record for uuid, record in self._records.items() if uuid not in seen}
        silent = {slot.position: slot.outcome for slot in poll.slots if not slot.identity}
        for uuid, record in unseen.items():
            if silent.get(record.index) is Outcome.LOST:
                self._fault(uuid, LOST)
            elif record.cleared and not poll.problems:
                del self._records[uuid]
            elif record.index not in silent and not poll.problems and not poll.no_driver:
                self._fault(uuid, LOST)

        named = {record.index for record in unseen.values()}
        return {
            f"unknown-{self._node}-{index}": Record(index, UNKNOWN_MODEL, [LOST])
            for index, outcome in silent.items()
            if outcome is Outcome.LOST and index not in named
        }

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
        if slot.outcome is Outcome.LOST:
            self._fault(uuid, LOST)
        if slot.card is None:
            return
        if slot.card.remap_failed:
            self._fault(uuid, REMAP_FAILED)
        if (errors := slot.card.uncorrected_ecc_errors) is not None:
            # A lower count that is not zero has been reset and has risen again.
            if errors not in (0, record.ecc_errors):
                self._fault(uuid, ECC_UNCORRECTED)
            record.ecc_errors = errors

    def _fault(self, uuid: str, reason: str) -> None:
        record = self._records[uuid]
        record.cleared = False
        if reason not in record.faults:
            record.faults.append(reason)
            log.error(
                "GPU %d has fault %s; once it is mended, run --clear-fault %s", record.index, reason, uuid
            )


def clear_faults(store: CardStore, target: str) -> dict[str, list[str]]:
    """Clears the cards that a UUID, an index or "all" names. Returns the faults that they had."""
    with store.locked(wait=True):
        records = store.load()
        chosen = {uuid: r for uuid, r in records.items() if target in ("all", uuid, str(r.index))}
        if not chosen and target != "all":
            faulty = ", ".join(f"{r.index} ({uuid})" for uuid, r in records.items() if r.faults) or "none"
            raise NoSuchCardError(
                f"no GPU {target!r} is recorded; give a UUID, an index or all. Faulty: {faulty}"
            )
        cleared = {uuid: record.faults for uuid, record in chosen.items() if record.faults}
        for record in chosen.values():
            record.faults, record.cleared = [], True
        store.save(records)
    return cleared
