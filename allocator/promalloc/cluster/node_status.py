"""Turns scrape targets into nodes, and decides each node's hardware and status."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from promalloc.cluster.free import can_be_opened
from promalloc.cluster.gpu_history import with_history
from promalloc.model.hardware import NodeSpec
from promalloc.model.node import NodeState, NodeStatus
from promalloc.model.policy import TelemetrySettings
from promalloc.model.snapshot import Report, Snapshot


class TrackedNodes(Struct, frozen=True):
    """The hardware and the status of every node, both in order of name."""

    specs: list[NodeSpec]
    statuses: list[NodeStatus]


class _CachedStatus(Struct, frozen=True, gc=False):
    spec: NodeSpec
    status: NodeStatus
    reports: tuple[Report, ...]  # that it was worked out from


class NodeTracker:
    """Follows the nodes from one snapshot to the next, and skips those whose reports have not changed."""

    def __init__(self) -> None:
        self._settings = TelemetrySettings()
        self._cache: dict[str, _CachedStatus] = {}
        self._specs: list[NodeSpec] = []
        self._shared_gpus: frozenset[str] = frozenset()

    def update(
        self,
        inventory: Mapping[str, NodeSpec],
        snapshot: Snapshot,
        settings: TelemetrySettings,
        sampled_at: Mapping[str, float],
    ) -> TrackedNodes:
        """Returns every node in the inventory or the snapshot.

        `sampled_at` has the time of each node's newest sample so far. A node whose sample is older than that
        is stale.
        """
        if settings != self._settings:
            self._settings, self._cache = settings, {}
        targets = _targets_by_node(inventory, snapshot)
        for name in [name for name in self._cache if name not in targets]:
            del self._cache[name]
        untargeted = NodeStatus(NodeState.LOST, "it is no longer a scrape target")
        if not snapshot.is_whole:
            untargeted = NodeStatus(NodeState.STALE, "telemetry has not been read yet", unread=True)
        specs, statuses = [], []
        # The inventory is mostly in order already, which makes the sort short.
        for name in sorted([*inventory, *(name for name in targets if name not in inventory)]):
            if name in targets:
                spec, status = self._cached_status(name, inventory.get(name), targets[name])
                if status.sample and status.sample.taken_at < sampled_at.get(name, -inf):
                    reason = "its newest scrape is no longer there"
                    status = NodeStatus(min(status.state, NodeState.STALE), reason)
            else:
                spec, status = inventory[name], untargeted
            specs.append(spec)
            statuses.append(status)
        if specs != self._specs:
            listings = Counter(gpu.uuid for spec in specs for gpu in spec.gpus)
            self._specs = specs
            self._shared_gpus = frozenset(uuid for uuid, count in listings.items() if count > 1)
        return TrackedNodes(specs, _with_disputed_gpus(specs, statuses, self._shared_gpus))

    def trusted_part(self, inventory: Mapping[str, NodeSpec], part: Snapshot) -> Snapshot:
        """Returns the reports of an unfinished first read that are safe to grant from.

        Those are the nodes that match their stored records. If a machine is new, has moved or shares a GPU,
        it returns none, since a conflicting node may be among those not yet read.
        """
        unchanged = []
        for report in part.reports:
            seen, known = report.spec, inventory.get(report.spec.name)
            if known is None or known.instance != seen.instance:
                return Snapshot()
            uuids = {gpu.uuid for gpu in known.gpus}
            if not uuids.isdisjoint(self._shared_gpus) or any(gpu.uuid not in uuids for gpu in seen.gpus):
                return Snapshot()
            if seen == known:
                unchanged.append(report)
        return Snapshot(tuple(unchanged), part.signals, is_part=True)

    def _cached_status(
        self, name: str, known: NodeSpec | None, reports: tuple[Report, ...]
    ) -> tuple[NodeSpec, NodeStatus]:
        cached = self._cache.get(name)
        if cached is None or cached.spec is not known or cached.reports != reports:
            cached = self._cache[name] = _CachedStatus(*_status_of(known, reports, self._settings), reports)
        return cached.spec, cached.status


def _targets_by_node(inventory: Mapping[str, NodeSpec], snapshot: Snapshot) -> dict[str, tuple[Report, ...]]:
    """Groups reports by node. A target with no sample takes the name that was last seen at its address."""
    name_at = {}
    if not all(report.sample for report in snapshot.reports):
        name_at = {spec.instance: spec.name for spec in inventory.values()}
        name_at |= {report.spec.instance: report.spec.name for report in snapshot.reports if report.sample}
    targets: dict[str, tuple[Report, ...]] = {}
    for report in snapshot.reports:
        spec = report.spec
        name = spec.name if report.sample else name_at.get(spec.instance, spec.name)
        targets[name] = (*targets.get(name, ()), report)
    return targets


def _status_of(
    known: NodeSpec | None, reports: Sequence[Report], settings: TelemetrySettings
) -> tuple[NodeSpec, NodeStatus]:
    """Returns one node's hardware and status, from the reports of all its targets."""
    # Replicas, relabelling and a changed address all give one node several targets: the newest counts.
    best = max(reports, key=lambda report: (_sampled_at(report), report.scraped_at))
    copies = [report for report in reports if report.spec.instance == best.spec.instance]
    last_scrape = max(copies, key=lambda report: report.scraped_at)
    sample, max_age = best.sample, settings.max_age(best.interval)
    spec = known
    if sample:
        spec, sample = with_history(known, _agreed(best, reports), sample)
    failure = f"the scrape of {best.spec.instance} fails"
    if last_scrape.scraped_at == -inf:
        state = NodeState.STALE if spec else NodeState.PROVISIONING
        return spec or best.spec, NodeStatus(state, "its first scrape has not ended yet")
    if spec is None:
        reason = last_scrape.problem or ("no complete scrape yet" if last_scrape.up else failure)
        return best.spec, NodeStatus(NodeState.PROVISIONING, reason)
    if not last_scrape.up:
        reason = last_scrape.problem or failure
        return spec, NodeStatus(NodeState.DOWN, reason, sample, last_scrape.scraped_at + max_age)
    if sample is None:
        return spec, NodeStatus(NodeState.STALE, last_scrape.problem or "no complete scrape yet")
    if rival := next((report for report in reports if _is_rival(report, best)), None):
        addresses = " and ".join(sorted((best.spec.instance, rival.spec.instance)))
        reason = f"two machines, {addresses}, report this name: give each its own --node or node label"
        return known or spec, NodeStatus(
            NodeState.STALE, reason, None, sample.taken_at + max_age, disputed_name=True
        )
    last_down_at = max(report.last_down_at for report in copies)
    return spec, NodeStatus(
        NodeState.READY,
        last_scrape.problem,
        sample,
        fresh_until=sample.taken_at + max_age,
        steady_at=last_down_at + settings.steady_for,
        interval=best.interval,
    )


def _sampled_at(report: Report) -> float:
    return report.sample.taken_at if report.sample else -inf


def _is_current(other: Report, best: Report) -> bool:
    return _sampled_at(other) > _sampled_at(best) - 2 * max(best.interval or 15, other.interval or 0)


def _agreed(best: Report, reports: Sequence[Report]) -> NodeSpec:
    """Returns the node's record without the labels on which its targets differ, since those would flap."""
    specs = [report.spec for report in reports if _is_current(report, best)]
    if len(specs) == 1:
        return best.spec
    labels = {k: v for k, v in best.spec.labels.items() if all(spec.labels.get(k) == v for spec in specs)}
    return replace(best.spec, labels=labels, instance=min(spec.instance for spec in specs))


def _is_rival(other: Report, best: Report) -> bool:
    """Tells whether `other` is a different machine that is being scraped under the same name now."""
    return (
        other.up
        and other.spec.instance != best.spec.instance
        and _is_current(other, best)
        and (other.spec.address, other.spec.gpus) != (best.spec.address, best.spec.gpus)
    )


def _with_disputed_gpus(
    specs: list[NodeSpec], statuses: list[NodeStatus], shared: frozenset[str]
) -> list[NodeStatus]:
    """Marks as stale the nodes that report the same GPU.

    They may well be one machine, so their cores and RAM are in doubt too. `shared` has the UUIDs that are in
    two records, and one is disputed only while both nodes can read it.
    """
    if not shared:
        return statuses
    newest = max((s.sample.taken_at for s in statuses if s.sample), default=0)
    listed = [
        {uuid for uuid in shared.intersection(s.sample.gpus) if can_be_opened(s.sample.gpus[uuid])}
        if s.sample and s.state is NodeState.READY and s.fresh_until >= newest
        else set()
        for s in statuses
    ]
    counts = Counter(uuid for gpus in listed for uuid in gpus)
    disputed = frozenset(uuid for uuid, count in counts.items() if count > 1)
    claimants = defaultdict(list)
    for spec, gpus in zip(specs, listed, strict=True) if disputed else ():
        for uuid in disputed.intersection(gpus):
            claimants[uuid].append(spec.name)

    def checked(status: NodeStatus) -> NodeStatus:
        own = disputed.intersection(status.sample.gpus) if status.sample else frozenset()
        if not own or status.state is not NodeState.READY:
            return status
        names = " and ".join(claimants[min(own)][:2])
        reason = f"two nodes, {names}, report the GPU {min(own)}: run one exporter on each machine"
        return replace(status, state=NodeState.STALE, reason=reason, disputed_gpus=own)

    return list(map(checked, statuses)) if disputed else statuses


_MEMORY_DRIFT = 0.02  # another kernel keeps a little more or less of the RAM for itself


def related_names(specs: Iterable[NodeSpec]) -> dict[str, set[str]]:
    """Returns, for each node that shares a GPU or a scrape target with others, the names of them all."""
    first: dict[str, str] = {}
    groups: dict[str, set[str]] = defaultdict(set)
    for spec in specs:
        for mark in (spec.instance, *(gpu.uuid for gpu in spec.gpus)):
            if first.setdefault(mark, spec.name) != spec.name:
                groups[mark] |= {first[mark], spec.name}
    related: dict[str, set[str]] = defaultdict(set)
    for names in groups.values():
        for name in names:
            related[name] |= names
    return dict(related)


def is_same_machine(spec: NodeSpec, other: NodeSpec, has_new_name: bool) -> bool:
    """Tells whether `spec` is the machine that `other` was, and has not just been given one of its GPUs."""
    own, others = ({gpu.uuid for gpu in each.gpus if not gpu.parent} for each in (spec, other))
    shared = len(own & others)
    same_host = (spec.arch, spec.cpus, spec.cpu_model) == (other.arch, other.cpus, other.cpu_model) and (
        abs(spec.memory - other.memory) <= other.memory * _MEMORY_DRIFT
    )
    if spec.instance == other.instance:
        # With no GPU to go by, as while its driver fails, all else must be the same.
        return shared > 0 if own and others else same_host and spec.address == other.address
    if shared * 2 <= max(len(own), len(others)):
        return False
    return shared > 1 or (has_new_name and same_host)
