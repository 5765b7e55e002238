"""Finds running jobs whose leases the database lacks, as when the allocator was started on another one."""

import logging
import re
from functools import partial

from promalloc.model.snapshot import NodeSample
from promalloc.model.units import counted, quoted
from promalloc.service.ledger import Ledger

log = logging.getLogger(__name__)
CHECK_INTERVAL = 2.0
# The database can change only at a start, and any user can invent a tag later. So a node is searched only
# when it is first seen, and what was found is reported for a limited time.
SEARCHED_FOR = 300.0
REPORTED_FOR = 3600.0
MAX_REPORTED = 100
_MAX_LOOKUPS = 200  # in one check
_LEASE_ID = re.compile("[0-9a-z]{10}")


class UnknownLeases:
    """Counts the lease ids on running jobs that the database lacks, and words a warning about them.

    Call `check` from one thread. Any thread may read `count` and `warning`.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.count = 0
        self.warning: str | None = None
        self._ledger = ledger
        self._first_seen: dict[str, float] = {}  # by node
        self._unknown: dict[str, str] = {}  # the node of each such lease id
        self._tags: dict[str, tuple[float, list[str]]] = {}  # by node, with the time of their sample
        self._ended: set[str] = set()  # ids that only the database has

    def check(self) -> None:
        state, now = self._ledger.state, self._ledger.clock()
        cluster = state.cluster
        unknown, ended, lookups = dict[str, str](), set[str](), 0
        reported_nodes = set(self._unknown.values())
        for spec, status in zip(cluster.table.specs, cluster.statuses, strict=True):
            if status.sample is None:
                continue
            seen_for = abs(now - self._first_seen.setdefault(spec.name, now))
            if seen_for > (REPORTED_FOR if spec.name in reported_nodes else SEARCHED_FOR):
                continue
            if spec.name not in self._tags or self._tags[spec.name][0] != status.sample.taken_at:
                self._tags[spec.name] = (
                    status.sample.taken_at,
                    _tags(status.sample, self._ledger.state.policy.retention.leases),
                )
            for tag in self._tags[spec.name][1]:
                if state.lease(tag) or tag in ended or len(unknown) == MAX_REPORTED:
                    continue
                if tag in self._unknown:
                    unknown.setdefault(tag, spec.name)
                elif tag in self._ended:
                    ended.add(tag)
                elif seen_for <= SEARCHED_FOR and (lookups := lookups + 1) <= _MAX_LOOKUPS:
                    if self._ledger.read(partial(self._ledger.store.lease, tag)):
                        ended.add(tag)
                    else:
                        unknown.setdefault(tag, spec.name)
        warning = _warning(unknown) if unknown else None
        if warning and not self.warning:
            log.warning("Found %s", warning)
        self._unknown, self._ended, self.count, self.warning = unknown, ended, len(unknown), warning


def _tags(sample: NodeSample, kept_for: float) -> list[str]:
    """Returns the lease ids in a sample, except those of jobs so old that their lease may be pruned."""
    uses = [*sample.uses, *(use for gpu in sample.gpus.values() for use in gpu.uses)]
    too_old = {use.lease for use in uses if (use.oldest_age or 0) > kept_for}
    return sorted(filter(_LEASE_ID.fullmatch, {use.lease for use in uses} - too_old))


def _warning(unknown: dict[str, str]) -> str:
    lease_id, node = min(unknown.items())
    number = ("at least " if len(unknown) == MAX_REPORTED else "") + counted(len(unknown), "lease")
    return (
        f"unknown leases: running jobs carry {number} that this database has never held, such as {lease_id} "
        f"on {quoted(node)}, so what they were granted may be granted again. If --db was changed, stop the "
        "allocator, and copy the old database into an empty one with `promalloc db copy`"
    )
