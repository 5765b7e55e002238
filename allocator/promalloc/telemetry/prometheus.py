"""Reads nodes from a Prometheus, by each sample's true time.

An instant query stamps its answer with the time of the query, and goes on showing a series for five minutes
after a restart, so dead data looks alive in it. Only raw range selectors carry true times. So `up` says when
each target was last scraped, and a value counts only if it has exactly that timestamp.

The server pays for each series that a query touches. So a large fleet is read in shards that name their
targets, and a target's CARD_INVENTORY is left out while nothing says that it has changed.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from math import ceil, inf, isnan
from sys import intern

from promalloc.model.policy import Policy, TelemetrySettings
from promalloc.model.snapshot import Report, Snapshot
from promalloc.telemetry.connection import PrometheusClient, QueryRejected, Series, number
from promalloc.telemetry.same_series import WITNESSES, with_same_series
from promalloc.telemetry.scrape import GPU_INVENTORY, METRICS, Labels, Scrape
from promalloc.telemetry.shards import SHARD_TARGETS, Shard, shards
from promalloc.telemetry.signals import Signals
from promalloc.telemetry.source import Clock, OnPart, TelemetryError
from promalloc.telemetry.target import Target, identity
from promalloc.telemetry.third_party import node_exporter
from promalloc.telemetry.third_party.join import Joiner
from promalloc.telemetry.wanted import needs_node_exporter, whole_metrics

_LOOKBACK = 330.0  # a little more than the five minutes for which an instant query shows a series
_OWN_LABELS = frozenset(
    {"node", "address", "arch", "collector", "uuid", "index", "model", "key", "value"}
    | {"reason", "parent", "profile", "user", "lease", "peers", "ports"}
    | {"UUID", "gpu", "modelName", "name", "xid", "nodename", "machine"}
    | {"gpu_instance", "vendor", "pid", "process_name", "pod", "pod_name", "hpc_job"}
)
_OPTIONAL_LABELS = frozenset({"uuid", "user", "lease", "gpu_instance", "pod", "pod_name", "hpc_job"})
_RETRY_ONE_QUERY_AFTER = 600.0
# Targets times seconds in one query for `up`. At a scrape a second its answer still fits in MAX_BYTES.
_LIVENESS_PER_QUERY = 2_000_000
_READINGS = METRICS - GPU_INVENTORY


class PrometheusSource:
    def __init__(self, connection: PrometheusClient, clock: Clock, known_instances: Collection[str]) -> None:
        self.description = f"Prometheus at {connection.url}"
        self.pause = 0.5
        self._connection = connection
        self._clock = clock
        self._known_instances = known_instances
        self._targets: dict[bytes, Target] = {}
        self._signals = Signals(connection, clock)
        self.signal_problems: Mapping[str, str] = self._signals.problems
        self._split_until = -inf
        self._joiner = Joiner(known_instances)
        self._sources: Sequence[str] = ()

    def read(self, policy: Policy, on_part: OnPart | None = None) -> Snapshot:
        settings = policy.telemetry
        if self._sources != settings.sources:
            self._sources, self._targets = settings.sources, {}
        asked_at = self._clock()
        server_now = self._list_targets(settings)
        # Our clock was read first, so ages err on the old side.
        self._read_liveness(settings, server_now, asked_at - server_now)
        for _ in self._read_scrapes(settings, server_now):
            if on_part and not needs_node_exporter(self._sources):  # else a machine has several targets
                reports = (target.report() for target in self._targets.values())
                on_part(self._snapshot(policy, tuple(report for report in reports if report.sample)))
        return self._snapshot(policy, self._joiner.reports(self._targets.values(), settings))

    def start_over(self) -> None:
        self._targets, self._joiner, self._split_until = {}, Joiner(self._known_instances), -inf
        self._signals = Signals(self._connection, self._clock)
        self.signal_problems = self._signals.problems

    def _snapshot(self, policy: Policy, reports: tuple[Report, ...]) -> Snapshot:
        interval = min((report.interval for report in reports if report.interval), default=1.5)
        self.pause = min(max(interval / 3, 0.25), 5)
        return Snapshot(reports, self._signals.read(policy.signals, reports, interval))

    def _list_targets(self, settings: TelemetrySettings) -> float:
        """Gives the time on the server's clock."""
        targets, server_now = {}, None
        for series in self._connection.query(f"up{{{settings.selector}}}"):
            if not series.value:
                continue
            server_now = series.value[0] if server_now is None else server_now
            target = self._targets.get(key := identity(series.metric))
            # After the server's clock was set far back, no new scrape would count as newer.
            if target is None or target.stamp > server_now + _LOOKBACK:
                labels = {intern(k): v for k, v in sorted(series.metric.items()) if k != "__name__"}
                target = Target(labels, was_up=labels.get("instance") in self._known_instances)
            targets[key] = target
        if server_now is None:
            raise TelemetryError(
                f"{self.description} has no up{{{settings.selector}}}: it has not scraped yet, "
                "or telemetry.selector in the rules does not match its scrape job"
            )
        self._targets = targets
        return server_now

    def _read_liveness(self, settings: TelemetrySettings, server_now: float, offset: float) -> None:
        """Reads back to the oldest scrape already seen, so that no short outage is missed."""
        unseen_for = max(server_now - target.stamp for target in self._targets.values())
        window = ceil(min(max(unseen_for, 0), max(_LOOKBACK, settings.steady_for)))
        step = max(1, _LIVENESS_PER_QUERY // len(self._targets))
        oldest_first = (
            self._connection.query(
                f"up{{{settings.selector}}}[{min(step, window - ago) + 1}s]", server_now - ago
            )
            for ago in reversed(range(0, max(window, 1), step))
        )
        for series in chain.from_iterable(oldest_first):
            if target := self._targets.get(identity(series.metric)):
                for stamp, text in series.values:
                    if stamp <= server_now + 1 and not isnan(value := number(text)):
                        target.note_scrape(stamp, min(stamp, server_now) + offset, value == 1)

    def _read_scrapes(self, settings: TelemetrySettings, server_now: float) -> Iterator[None]:
        """Pauses each time that the shards read in full have doubled, once every unknown target is read."""
        unread = []
        for target in self._targets.values():
            if not target.has_unread_scrape:
                continue
            if server_now - target.stamp > settings.max_age(target.interval):
                target.skip_old_scrape()
            else:
                unread.append(target)
        if len(self._targets) > SHARD_TARGETS:
            self._read_without_inventory(unread, settings, server_now)
            known: list[Target] = []
            unknown: list[Target] = []
            for target in unread:
                if target.has_unread_scrape:
                    (known if target.instance in self._known_instances else unknown).append(target)
            for shard in shards(unknown, settings.selector, server_now):
                self._read_in_full(shard)
            for done, shard in enumerate(shards(known, settings.selector, server_now)):
                if done.bit_count() == 1:
                    yield
                self._read_in_full(shard)
        elif unread:
            self._read_in_full(Shard(unread, settings.selector, server_now))

    def _read_without_inventory(
        self, targets: list[Target], settings: TelemetrySettings, server_now: float
    ) -> None:
        known = [
            each for each in targets if each.knows_its_gpus and each.sample_stamp > server_now - _LOOKBACK
        ]
        same = []
        for shard in shards(known, settings.selector, server_now):
            window = shard.window(min(target.sample_stamp for target in shard.targets))
            witnesses = self._query_metrics(WITNESSES, shard.selector, window, shard.at)
            same += with_same_series(shard.targets, witnesses)
        for shard in shards(same, settings.selector, server_now):
            found = self._query_metrics(_READINGS, shard.selector, shard.window(), shard.at)
            for target, scrape in _scrapes(shard.targets, found):
                target.take_readings(scrape)

    def _read_in_full(self, shard: Shard) -> None:
        targets, selector, at = shard
        found = [self._query_metrics(whole_metrics(self._sources), selector, shard.window(), at)]
        if needs_node_exporter(self._sources) and not all(target.is_ours for target in targets):
            disks = f"{selector},{node_exporter.ROOT_DISK}"
            found.append(self._query_metrics(node_exporter.DISK_METRICS, disks, shard.window(), at))
            # With the scrape before, CPU use is known from the first read.
            window = shard.window() + ceil(max(target.interval or 0 for target in targets))
            idle = f"{node_exporter.CPU_SECONDS}{{{selector},{node_exporter.IDLE_MODE}}}[{window}s]"
            found.append(self._connection.query(idle, at))
        for target, scrape in _scrapes(targets, chain.from_iterable(found)):
            target.take(scrape, may_be_partial=True)

    def _query_metrics(
        self, metrics: Collection[str], selector: str, window: int, at: float
    ) -> Iterator[Series]:
        try_one_query = self._clock() >= self._split_until
        if try_one_query:
            try:
                return self._connection.query(
                    f'{{__name__=~"{"|".join(sorted(metrics))}",{selector}}}[{window}s]', at
                )
            except QueryRejected:
                pass  # some services forbid a pattern on the name, and others limit a query's size
        found = [self._connection.query(f"{name}{{{selector}}}[{window}s]", at) for name in metrics]
        if try_one_query:  # not for good, since the refusal may have been a timeout
            self._split_until = self._clock() + _RETRY_ONE_QUERY_AFTER
        return chain.from_iterable(found)


def _scrapes(targets: list[Target], found: Iterable[Series]) -> list[tuple[Target, Scrape]]:
    """Each target's newest scrape. The loop runs for every series of the fleet, so it is kept short."""
    scrapes = [(target, Scrape()) for target in targets]
    by_address: dict[tuple[str | None, str | None], list[tuple[Target, Scrape]]] = defaultdict(list)
    for target, scrape in scrapes:
        by_address[target.labels.get("job"), target.labels.get("instance")].append((target, scrape))
    renaming = {target for target in targets if not _OWN_LABELS.isdisjoint(target.labels)}
    for series in found:
        labels = series.metric
        name = labels.get("__name__", "")
        candidates = by_address.get((labels.get("job"), labels.get("instance")), ())
        for target, scrape in candidates:
            if len(candidates) == 1 or target.labels.items() <= labels.items():
                for stamp, text in series.values:
                    if stamp == target.stamp:
                        own = _own(labels, target.labels) if target in renaming else labels
                        scrape.add(name, own, number(text))
                    elif name == node_exporter.CPU_SECONDS and stamp < target.stamp:
                        scrape.earlier_idle.setdefault(stamp, []).append(number(text))
    return scrapes


def _own(labels: Labels, target: Labels) -> Labels:
    """The labels as the exporter wrote them: Prometheus renames those that a target label takes."""
    own = dict(labels)
    for key in _OWN_LABELS.intersection(target):
        if f"exported_{key}" in labels:
            own[key] = labels[f"exported_{key}"]
        elif key in _OPTIONAL_LABELS and labels.get(key) == target[key]:
            del own[key]
    return own
