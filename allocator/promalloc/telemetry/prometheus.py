"""Reads nodes from a Prometheus, using each sample's own timestamp.

An instant query stamps its answer with the time of the query, and goes on showing a series for five minutes
after a restart, so dead data looks alive in it. Only raw range selectors carry true times. So `up` says when
each target was last scraped, and a value counts only if it has exactly that timestamp.

A query costs in proportion to the series that it returns. So a large fleet is read in shards that name their
targets, and a target's GPU_INVENTORY metrics are left out while there is no sign that they have changed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from math import ceil, inf, isnan
from sys import intern

from promalloc.model.policy import Policy, SignalQuery, TelemetrySettings
from promalloc.model.snapshot import Report, Snapshot
from promalloc.telemetry.prometheus_api import PrometheusClient, QueryRejected, TimeSeries
from promalloc.telemetry.scrape import GPU_INVENTORY, METRICS, LabelSet, Scrape, number
from promalloc.telemetry.shards import (
    SCRAPE_COUNTS,
    SHARD_TARGETS,
    Shard,
    prefetched,
    shards,
    with_same_series,
)
from promalloc.telemetry.signals import Signals, try_signals
from promalloc.telemetry.source import Clock, OnPart, SignalTrial, TelemetryError
from promalloc.telemetry.target import Target, target_key
from promalloc.telemetry.third_party import node_exporter
from promalloc.telemetry.third_party.join import Joiner
from promalloc.telemetry.third_party.registry import (
    THIRD_PARTY_LABELS,
    needs_node_exporter,
    unfiltered_metrics,
)

_LOOKBACK = 330.0  # a little more than the five minutes for which an instant query shows a series
# The labels that are read from exporters. Prometheus renames one to exported_NAME if the target has it too.
_EXPORTER_LABELS = THIRD_PARTY_LABELS | {
    *("node", "address", "arch", "collector", "uuid", "index", "model", "key", "value", "reason"),
    *("parent", "profile", "user", "lease", "peers", "ports", "gpu_instance", "vendor"),
}
# An exporter may leave these out, and then the target's label of that name must not be taken for its own.
_OPTIONAL_LABELS = frozenset({"uuid", "user", "lease", "gpu_instance", "pod", "pod_name", "hpc_job"})
_RETRY_ONE_QUERY_AFTER = 600.0
# The limit on targets times seconds in one query for `up`. Even at one scrape a second, the reply fits.
_LIVENESS_PER_QUERY = 2_000_000
_READINGS = METRICS - GPU_INVENTORY


class PrometheusSource:
    """Reads snapshots from a Prometheus. `known_instances` are the targets of the stored nodes."""

    def __init__(self, client: PrometheusClient, clock: Clock, known_instances: Collection[str]) -> None:
        self.description = f"Prometheus at {client.url}"
        self.pause = 0.5
        self._client = client
        self._clock = clock
        self._known_instances = known_instances
        self._targets: dict[bytes, Target] = {}
        self._signals = Signals(client, clock)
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
        # The allocator's clock was read first, so a sample can only seem older than it is.
        self._read_liveness(settings, server_now, asked_at - server_now)
        for _ in self._read_scrapes(settings, server_now):
            if on_part and not needs_node_exporter(self._sources):  # joining needs every target
                reports = (target.report() for target in self._targets.values())
                on_part(self._snapshot(policy, tuple(report for report in reports if report.sample)))
        return self._snapshot(policy, self._joiner.reports(self._targets.values(), settings))

    def try_signals(self, queries: Mapping[str, SignalQuery], reports: Sequence[Report]) -> SignalTrial:
        return try_signals(self._client, queries, reports)

    def start_over(self) -> None:
        self._targets, self._joiner, self._split_until = {}, Joiner(self._known_instances), -inf
        self._signals = Signals(self._client, self._clock)
        self.signal_problems = self._signals.problems

    def _snapshot(self, policy: Policy, reports: tuple[Report, ...]) -> Snapshot:
        interval = min((report.interval for report in reports if report.interval), default=1.5)
        self.pause = min(max(interval / 3, 0.25), 5)
        return Snapshot(reports, self._signals.read(policy.signals, reports, interval))

    def _list_targets(self, settings: TelemetrySettings) -> float:
        """Updates the set of targets from `up`, and returns the time on the server's clock."""
        targets, server_now = {}, None
        for series in self._client.query(f"up{{{settings.selector}}}"):
            if not series.value:
                continue
            server_now = series.value[0] if server_now is None else server_now
            target = self._targets.get(key := target_key(series.metric))
            # Reset a target if the server's clock was set far back, or no later scrape would count as new.
            if target is None or target.timestamp > server_now + _LOOKBACK:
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
        """Records every scrape of each target since the last read, so that no short outage is missed.

        `offset` converts the server's time to the allocator's.
        """
        unseen_for = max(server_now - target.timestamp for target in self._targets.values())
        window = ceil(min(max(unseen_for, 0), max(_LOOKBACK, settings.steady_for)))
        step = max(1, _LIVENESS_PER_QUERY // len(self._targets))
        oldest_first = (
            self._client.query(f"up{{{settings.selector}}}[{min(step, window - ago) + 1}s]", server_now - ago)
            for ago in reversed(range(0, max(window, 1), step))
        )
        for series in chain.from_iterable(oldest_first):
            if target := self._targets.get(target_key(series.metric)):
                for timestamp, text in series.values:
                    if timestamp <= server_now + 1 and not isnan(value := number(text)):
                        target.record_scrape(timestamp, min(timestamp, server_now) + offset, value == 1)

    def _read_scrapes(self, settings: TelemetrySettings, server_now: float) -> Iterator[None]:
        """Reads the newest scrape of each target that has an unread one.

        It yields whenever a partial snapshot is worth publishing: after all new targets, and then after
        1, 2, 4, ... shards of the known ones.
        """
        unread = []
        for target in self._targets.values():
            if not target.has_unread_scrape:
                continue
            if server_now - target.timestamp > settings.max_age(target.interval):
                target.skip_old_scrape()
            else:
                unread.append(target)
        if len(self._targets) <= SHARD_TARGETS:
            if unread:
                _ingest(unread, self._query_everything(Shard(unread, settings.selector, server_now)))
            return
        split = partial(shards, selector=settings.selector, server_now=server_now)
        self._read_without_inventory(unread, split, server_now)
        known: list[Target] = []
        unknown: list[Target] = []
        for target in unread:
            if target.has_unread_scrape:
                (known if target.instance in self._known_instances else unknown).append(target)
        for shard, found in prefetched(self._query_everything, split(unknown)):
            _ingest(shard.targets, found)
        for done, (shard, found) in enumerate(prefetched(self._query_everything, split(known))):
            if done.bit_count() == 1:
                yield
            _ingest(shard.targets, found)

    def _read_without_inventory(
        self, targets: list[Target], split: Callable[[list[Target]], Iterator[Shard]], server_now: float
    ) -> None:
        """Reads the changing metrics of targets whose series are unchanged. The others stay unread."""
        since = server_now - _LOOKBACK
        known = [each for each in targets if each.has_current_inventory and each.sample_timestamp > since]
        same = []
        for shard, counts in prefetched(self._query_scrape_counts, split(known)):
            same += with_same_series(shard.targets, counts)
        for shard, found in prefetched(self._query_readings, split(same)):
            for target, scrape in _scrapes(shard.targets, found):
                target.ingest_readings(scrape)

    def _query_scrape_counts(self, shard: Shard) -> Iterator[TimeSeries]:
        window = shard.window(min(target.sample_timestamp for target in shard.targets))
        return self._query_metrics(SCRAPE_COUNTS, shard.selector, window, shard.at)

    def _query_readings(self, shard: Shard) -> Iterator[TimeSeries]:
        return self._query_metrics(_READINGS, shard.selector, shard.window(), shard.at)

    def _query_everything(self, shard: Shard) -> Iterator[TimeSeries]:
        targets, selector, at = shard
        found = [self._query_metrics(unfiltered_metrics(self._sources), selector, shard.window(), at)]
        if needs_node_exporter(self._sources) and not all(target.is_promalloc for target in targets):
            disks = f"{selector},{node_exporter.ROOT_DISK}"
            found.append(self._query_metrics(node_exporter.DISK_METRICS, disks, shard.window(), at))
            # Include the previous scrape, so that the first read can already compute CPU use.
            window = shard.window() + ceil(max(target.interval or 0 for target in targets))
            idle = f"{node_exporter.CPU_SECONDS}{{{selector},{node_exporter.IDLE_MODE}}}[{window}s]"
            found.append(self._client.query(idle, at))
        return chain.from_iterable(found)

    def _query_metrics(
        self, metrics: Collection[str], selector: str, window: int, at: float
    ) -> Iterator[TimeSeries]:
        """Returns the raw samples of some metrics, in one query if the server allows, or else one each."""
        try_one_query = self._clock() >= self._split_until
        if try_one_query:
            try:
                return self._client.query(
                    f'{{__name__=~"{"|".join(sorted(metrics))}",{selector}}}[{window}s]', at
                )
            except QueryRejected:
                pass  # some services forbid a pattern on the name, and others limit a query's size
        found = [self._client.query(f"{name}{{{selector}}}[{window}s]", at) for name in metrics]
        if try_one_query:  # the refusal may have been a passing timeout, so retry later
            self._split_until = self._clock() + _RETRY_ONE_QUERY_AFTER
        return chain.from_iterable(found)


def _ingest(targets: list[Target], found: Iterable[TimeSeries]) -> None:
    for target, scrape in _scrapes(targets, found):
        target.ingest(scrape, may_be_partial=True)


def _scrapes(targets: list[Target], found: Iterable[TimeSeries]) -> list[tuple[Target, Scrape]]:
    """Sorts series into each target's newest scrape.

    The loop runs for every series of the fleet, so whatever depends only on the target is worked out first.
    """
    scrapes = [(target, Scrape()) for target in targets]
    at_address = Counter((target.labels.get("job"), target.labels.get("instance")) for target in targets)
    by_instance = defaultdict(list)
    for target, scrape in scrapes:
        job, instance = target.labels.get("job"), target.labels.get("instance")
        is_alone = at_address[job, instance] == 1  # replicas share an address, and differ in other labels
        displaces = not _EXPORTER_LABELS.isdisjoint(target.labels)
        by_instance[instance].append((job, is_alone, displaces, target, scrape))
    for series in found:
        labels = series.metric
        for job, is_alone, displaces, target, scrape in by_instance[labels.get("instance")]:
            if labels.get("job") == job and (is_alone or target.labels.items() <= labels.items()):
                name = labels.get("__name__", "")
                for timestamp, text in series.values:
                    if timestamp == target.timestamp:
                        own = _exporter_labels(labels, target.labels) if displaces else labels
                        scrape.add(name, own, number(text))
                    elif name == node_exporter.CPU_SECONDS and timestamp < target.timestamp:
                        scrape.earlier_idle.setdefault(timestamp, []).append(number(text))
    return scrapes


def _exporter_labels(labels: LabelSet, target: LabelSet) -> LabelSet:
    """Returns a series' labels as the exporter wrote them, before target labels displaced any."""
    own = dict(labels)
    for key in _EXPORTER_LABELS.intersection(target):
        if f"exported_{key}" in labels:
            own[key] = labels[f"exported_{key}"]
        elif key in _OPTIONAL_LABELS and labels.get(key) == target[key]:
            del own[key]
    return own
