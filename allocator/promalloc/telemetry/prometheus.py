"""Reads nodes from a Prometheus, by each sample's true time.

An instant query stamps its answer with the time of the query, and goes on showing a series for five minutes
after a restart, so dead data looks alive in it. Only raw range selectors carry true times. So `up` says when
each target was last scraped, and a value counts only if it has exactly that timestamp.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from math import ceil, inf, isnan

from promalloc.core.policy import Policy, TelemetrySettings
from promalloc.core.snapshot import Snapshot
from promalloc.telemetry.assembler import Labels, Scrape
from promalloc.telemetry.connection import Connection, QueryRejected, Series, number
from promalloc.telemetry.others import node_exporter
from promalloc.telemetry.others.join import Joiner
from promalloc.telemetry.shards import SHARD_TARGETS, shards
from promalloc.telemetry.signals import Signals
from promalloc.telemetry.source import Clock, TelemetryError
from promalloc.telemetry.target import Target
from promalloc.telemetry.wanted import needs_node_exporter, whole_metrics

_LOOKBACK = 330.0  # a little more than the five minutes for which an instant query shows a series
_OWN_LABELS = frozenset(
    {"node", "address", "arch", "collector", "uuid", "index", "model", "key", "value"}
    | {"reason", "parent", "profile", "user", "lease", "peers", "ports"}
    | {"UUID", "gpu", "modelName", "name", "xid", "nodename", "machine"}
)
_OPTIONAL_LABELS = frozenset({"uuid", "user", "lease"})
_RETRY_ONE_QUERY_AFTER = 600.0
_Identity = frozenset[tuple[str, str]]


class PrometheusSource:
    def __init__(self, connection: Connection, clock: Clock, known_instances: Collection[str]) -> None:
        self.description = f"Prometheus at {connection.url}"
        self.pause = 0.5
        self._connection = connection
        self._clock = clock
        self._known_instances = known_instances
        self._targets: dict[_Identity, Target] = {}
        self._signals = Signals(connection, clock)
        self.signal_problems: Mapping[str, str] = self._signals.problems
        self._split_until = -inf
        self._joiner = Joiner(known_instances)
        self._sources: Sequence[str] = ()

    def read(self, policy: Policy) -> Snapshot:
        settings = policy.telemetry
        if self._sources != settings.sources:
            self._sources, self._targets = settings.sources, {}
        asked_at = self._clock()
        listed = [each for each in self._connection.query(f"up{{{settings.selector}}}") if each.value]
        if not listed or not listed[0].value:
            raise TelemetryError(
                f"{self.description} has no up{{{settings.selector}}}: it has not scraped yet, "
                "or telemetry.selector in the rules does not match its scrape job"
            )
        # Our clock was read first, so ages err on the old side.
        server_now = listed[0].value[0]
        self._list_targets(listed, server_now)
        self._read_liveness(settings, server_now, asked_at - server_now)
        self._read_scrapes(settings, server_now)
        reports = self._joiner.reports(self._targets.values(), self._sources)
        interval = min((report.interval for report in reports if report.interval), default=1.5)
        self.pause = min(max(interval / 3, 0.25), 5)
        return Snapshot(reports, self._signals.read(policy.signals, reports, interval))

    def _list_targets(self, listed: list[Series], server_now: float) -> None:
        targets = {}
        for series in listed:
            identity = _identity(series)
            target = self._targets.get(identity)
            # After the server's clock was set far back, no new scrape would count as newer.
            if target is None or target.stamp > server_now + _LOOKBACK:
                was_up = series.metric.get("instance") in self._known_instances
                target = Target(dict(sorted(identity)), was_up)
            targets[identity] = target
        self._targets = targets

    def _read_liveness(self, settings: TelemetrySettings, server_now: float, offset: float) -> None:
        """Reads back to the oldest scrape already seen, so that no short outage is missed."""
        unseen_for = max(server_now - target.stamp for target in self._targets.values())
        window = ceil(min(max(unseen_for, 0), max(_LOOKBACK, settings.steady_for))) + 1
        for series in self._connection.query(f"up{{{settings.selector}}}[{window}s]", server_now):
            if target := self._targets.get(_identity(series)):
                for stamp, text in series.values:
                    if stamp <= server_now + 1 and not isnan(value := number(text)):
                        target.note_scrape(stamp, min(stamp, server_now) + offset, value == 1)

    def _read_scrapes(self, settings: TelemetrySettings, server_now: float) -> None:
        """The server pays for each series that a query touches, so a large fleet's are named in shards."""
        unread = []
        for target in self._targets.values():
            if not target.has_unread_scrape:
                continue
            if server_now - target.stamp > settings.max_age(target.interval):
                target.skip_old_scrape()
            else:
                unread.append(target)
        if len(self._targets) > SHARD_TARGETS:
            for shard, matcher in shards(sorted(unread, key=lambda target: target.stamp)):
                self._read_shard(
                    shard, f"{settings.selector},{matcher}", min(server_now, shard[-1].stamp + 1)
                )
        elif unread:
            self._read_shard(unread, settings.selector, server_now)

    def _read_shard(self, targets: list[Target], selector: str, at: float) -> None:
        unread: dict[tuple[str | None, str | None], list[tuple[Target, Scrape]]] = defaultdict(list)
        for target in targets:
            unread[target.labels.get("job"), target.labels.get("instance")].append((target, Scrape()))
        renaming = {target for target in targets if not _OWN_LABELS.isdisjoint(target.labels)}
        for series in self._query_scrapes(targets, selector, at):
            labels = series.metric
            name = labels.get("__name__", "")
            candidates = unread.get((labels.get("job"), labels.get("instance")), ())
            for target, scrape in candidates:
                if len(candidates) == 1 or target.labels.items() <= labels.items():
                    for stamp, text in series.values:
                        if stamp == target.stamp:
                            own = _own(labels, target.labels) if target in renaming else labels
                            scrape.add(name, own, number(text))
                        elif name == node_exporter.CPU_SECONDS and stamp < target.stamp:
                            scrape.earlier_idle.setdefault(stamp, []).append(number(text))
        for candidates in unread.values():
            for target, scrape in candidates:
                target.take(scrape, may_be_partial=True)

    def _query_scrapes(self, targets: list[Target], selector: str, at: float) -> list[Series]:
        window = ceil(max(0, at - min(target.stamp for target in targets))) + 1
        found = self._query_metrics(whole_metrics(self._sources), selector, window, at)
        if needs_node_exporter(self._sources) and not all(target.is_ours for target in targets):
            disks = f"{selector},{node_exporter.ROOT_DISK}"
            found += self._query_metrics(node_exporter.DISK_METRICS, disks, window, at)
            # With the scrape before, CPU use is known from the first read.
            window += ceil(max(target.interval or 0 for target in targets))
            idle = f"{node_exporter.CPU_SECONDS}{{{selector},{node_exporter.IDLE_MODE}}}[{window}s]"
            found += self._connection.query(idle, at)
        return found

    def _query_metrics(self, metrics: Collection[str], selector: str, window: int, at: float) -> list[Series]:
        try_one_query = self._clock() >= self._split_until
        if try_one_query:
            try:
                return self._connection.query(
                    f'{{__name__=~"{"|".join(sorted(metrics))}",{selector}}}[{window}s]', at
                )
            except QueryRejected:
                pass  # some services forbid a pattern on the name, and others limit a query's size
        found = [
            each
            for name in metrics
            for each in self._connection.query(f"{name}{{{selector}}}[{window}s]", at)
        ]
        if try_one_query:  # not for good, since the refusal may have been a timeout
            self._split_until = self._clock() + _RETRY_ONE_QUERY_AFTER
        return found


def _identity(series: Series) -> _Identity:
    return frozenset(pair for pair in series.metric.items() if pair[0] != "__name__")


def _own(labels: Labels, target: Labels) -> Labels:
    """The labels as the exporter wrote them: Prometheus renames those that a target label takes."""
    own = dict(labels)
    for key in _OWN_LABELS.intersection(target):
        if f"exported_{key}" in labels:
            own[key] = labels[f"exported_{key}"]
        elif key in _OPTIONAL_LABELS and labels.get(key) == target[key]:
            del own[key]
    return own
