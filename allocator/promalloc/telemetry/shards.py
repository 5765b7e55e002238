"""Splits a large fleet into shards, so that the size of each query and reply is bounded."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import islice
from math import ceil
from operator import attrgetter
from typing import NamedTuple, TypeVar

import msgspec

from promalloc.telemetry.limited_http import in_background
from promalloc.telemetry.prometheus_api import TimeSeries
from promalloc.telemetry.scrape import number
from promalloc.telemetry.target import Target, target_key

T = TypeVar("T")

SHARD_TARGETS = 100
CONCURRENT_QUERIES = 3
# The scraper records these beside `up`: how many series of a scrape were new, and how many it had.
_ADDED, _COUNT = SCRAPE_COUNTS = ("scrape_series_added", "scrape_samples_scraped")
_SHARD_BYTES = 8000  # VictoriaMetrics refuses a query over 16 KiB
# Escape only these. Any other escape makes Prometheus test every instance instead of using its index.
_ESCAPES = str.maketrans({mark: "\\" + mark for mark in r"\.+*?()|[]{}^$"})
_quoted = msgspec.json.encode  # a JSON string is also a PromQL string


class Shard(NamedTuple):
    """Holds some targets, and a label selector that matches only their instances."""

    targets: list[Target]
    selector: str
    at: float  # when to evaluate its queries, on the server's clock

    def window(self, since: float | None = None) -> int:
        """Returns a range in seconds that reaches back to `since`, by default each target's newest scrape."""
        since = min(target.timestamp for target in self.targets) if since is None else since
        return ceil(max(0, self.at - since)) + 1


def shards(targets: list[Target], selector: str, server_now: float) -> Iterator[Shard]:
    """Yields shards of targets that were scraped at about the same time, which keeps ranges short."""
    batch: list[Target] = []
    patterns, size = [], 0
    for count, target in enumerate(sorted(targets, key=attrgetter("timestamp")), start=1):
        batch.append(target)
        patterns.append(target.instance.translate(_ESCAPES))
        size += len(_quoted(patterns[-1]))
        if len(batch) == SHARD_TARGETS or size > _SHARD_BYTES or count == len(targets):
            matcher = f"instance=~{_quoted('|'.join(patterns)).decode()}"
            yield Shard(batch, f"{selector},{matcher}", min(server_now, target.timestamp + 1))
            batch, patterns, size = [], [], 0


def prefetched(query: Callable[[Shard], T], all_shards: Iterable[Shard]) -> Iterator[tuple[Shard, T]]:
    """Yields each shard with the result of its query, while the next shards' queries already run.

    Prometheus needs more time to answer than the allocator needs to process the answer. Without the
    overlap, a read would take the sum of both times.
    """
    running: deque[tuple[Shard, Future[T]]] = deque()
    remaining = iter(all_shards)
    while True:
        for shard in islice(remaining, CONCURRENT_QUERIES - len(running)):
            running.append((shard, in_background(partial(query, shard))))
        if not running:
            return
        shard, result = running.popleft()
        yield shard, result.result()


def with_same_series(targets: Iterable[Target], scrape_counts: Iterable[TimeSeries]) -> list[Target]:
    """Returns the targets that serve exactly the same series as when they were last read.

    If no scrape since then added a series or changed their number, none has come, gone or changed a label.
    `scrape_counts` has the SCRAPE_COUNTS series since that read. A target that it omits counts as changed.
    """
    points: dict[bytes, dict[str, list[tuple[float, str]]]] = defaultdict(dict)
    for series in scrape_counts:
        name = series.metric.get("__name__", "")
        points[target_key(series.metric)][name] = series.values
    same = []
    for target in targets:
        found, first, last = points[target_key(target.labels)], target.sample_timestamp, target.timestamp
        counts = {
            timestamp: number(text) for timestamp, text in found.get(_COUNT, ()) if first <= timestamp <= last
        }
        added = {timestamp: number(text) for timestamp, text in found.get(_ADDED, ())}
        # The last read scrape must have added none either, because VictoriaMetrics shows new series late.
        if last in counts and all(
            count == counts.get(first) and added.get(timestamp) == 0 for timestamp, count in counts.items()
        ):
            same.append(target)
    return same
