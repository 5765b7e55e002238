"""Follows the waste in the cluster, words the warnings for holders, and carries out `reclaim_unused`."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.cluster.usage.reclaim import Load, after_unused, unused_span, without_warning
from promalloc.cluster.usage.streaks import Streaks
from promalloc.cluster.usage.waste import Waste, WasteFinder, WasteKind
from promalloc.model.batches import batches
from promalloc.model.lease import Lease
from promalloc.model.units import rough_duration
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.scheduler.job import rules_of_lease
from promalloc.service.ledger import Ledger
from promalloc.service.state import State
from promalloc.service.writer import Write

log = logging.getLogger(__name__)

RECLAIM = "reclaim"  # the kind of the warning that `reclaim_unused` gives

_LEASES_PER_WRITE = 50
_PAUSE_PER_WORK = 20
_MAX_AGE = 15.0  # seconds; some waste comes with time alone
_LeaseUpdate = Callable[[Lease], Lease]


class HolderWarning(NamedTuple):
    kind: str
    detail: str


class WasteWatch:
    def __init__(self, ledger: Ledger) -> None:
        self.found: Sequence[Waste] = ()  # the costliest first
        self.pause = 0.0  # extra seconds to wait before the next `look`
        self._ledger = ledger
        self._finder, self._unused = WasteFinder(), Streaks()
        self._by_lease: Mapping[str, Sequence[Waste]] = {}
        self._telemetry_seen, self._looked_at = -1, -inf

    def look(self) -> None:
        """Finds the waste in the newest readings, and warns of or ends the leases that are due for it."""
        ledger, state, now = self._ledger, self._ledger.state, self._ledger.clock()
        if state.telemetry_version == self._telemetry_seen and now < self._looked_at + _MAX_AGE:
            return
        self._telemetry_seen, self._looked_at, started = state.telemetry_version, now, time.thread_time()
        self.found, by_lease = self._finder.look(_running(state), state.cluster, now), defaultdict(list)
        for each in self.found:
            by_lease[each.lease.id if each.lease else ""].append(each)
        self._by_lease, due = by_lease, list(self._due_updates(state, now))
        self.pause = (time.thread_time() - started) * _PAUSE_PER_WORK
        for some in () if ledger.store_problem or ledger.clock_in_doubt else batches(due, _LEASES_PER_WRITE):
            ledger.write(partial(_carry_out, some))

    def current(self) -> list[Waste]:
        """Returns what the last look found, less the waste of the leases that have ended since."""
        leases = self._ledger.state.allocations.leases
        pairs = ((each, each.lease and leases.get(each.lease.id)) for each in self.found)
        return [
            each._replace(lease=lease) for each, lease in pairs if not each.lease or (lease and lease.live)
        ]

    def warnings_for(self, lease: Lease) -> list[HolderWarning]:
        """Returns what the holder of a live lease should be told about its waste."""
        if not (lease.live and (lease.warning or lease.id in self._by_lease)):
            return []
        now, warn_after, warnings = self._ledger.clock(), self._ledger.state.policy.waste.warn_after, []
        for each in self._by_lease.get(lease.id, ()):
            if each.kind in (WasteKind.PARKED, WasteKind.IDLE) and now - each.since >= warn_after:
                detail = (
                    f"For {rough_duration(now - each.since)}, {each.detail}. Release what you do not need."
                )
                warnings.append(HolderWarning(each.kind, f"This lease goes unused. {detail}"))
        if (warning := lease.warning) and not warning.trial:
            left = rough_duration(warning.reclaim_at - now)
            detail = f"Its GPUs have had no load for {rough_duration(now - warning.since)}"
            ending = (
                f"Unless they get some, rule {warning.rule} takes this lease back in {left}: save your work."
            )
            warnings.append(HolderWarning(RECLAIM, f"{detail}. {ending}"))
        return warnings

    def _due_updates(self, state: State, now: float) -> Iterator[tuple[str, _LeaseUpdate]]:
        """Yields each lease that `reclaim_unused` changes, with the function that changes it."""
        rules = [each for each in state.policy.rules if each.reclaim_unused]
        warm_up = state.policy.telemetry.warm_up
        for lease in _running(state):
            has_gpus = rules and any(member.gpus for member in lease.members)
            rule = max(rules_of_lease(rules, lease), key=rules.index, default=None) if has_gpus else None
            update: _LeaseUpdate = without_warning
            if rule and rule.reclaim_unused:
                span = unused_span(lease, rule.reclaim_unused.below, state.cluster, now, self._unused)
                if span is Load.UNKNOWN:
                    continue
                if not isinstance(span, Load):
                    update = partial(after_unused, rule=rule, span=span, warm_up=warm_up, now=now)
            if update(lease) is not lease:
                yield lease.id, update
        self._unused.end_look()


def _running(state: State) -> Iterator[Lease]:
    for lease in state.allocations.leases.values():
        checkpoint()
        if lease.live:
            yield lease


def _carry_out(updates: Sequence[tuple[str, _LeaseUpdate]], write: Write) -> None:
    """Judges the leases again in the write, since their holders may have changed them meanwhile."""
    for lease_id, update in updates:
        if (lease := write.state.lease(lease_id)) and lease.live and (new := update(lease)) is not lease:
            write.change(new if new.live else replace(new, ended_at=write.clock()))
            if new.end_reason:
                write.after_commit.append(partial(log.info, "Lease %s has ended: %s", new.id, new.end_reason))
