"""Which targets still serve the very series that they served when they were last read.

The scraper records, beside `up`, how many series each scrape had and how many of them were new. If none was
new and their number stayed, none has come, gone or changed a label.
"""

from collections import defaultdict
from collections.abc import Iterable

from promalloc.telemetry.connection import Series, number
from promalloc.telemetry.target import Target, identity

_ADDED, _COUNT = WITNESSES = ("scrape_series_added", "scrape_samples_scraped")


def with_same_series(targets: Iterable[Target], witnesses: Iterable[Series]) -> list[Target]:
    """`witnesses` must reach back to each target's last read scrape. One that they omit has changed."""
    points: dict[bytes, dict[str, list[tuple[float, str]]]] = defaultdict(dict)
    for series in witnesses:
        name = series.metric.get("__name__", "")
        points[identity(series.metric)][name] = series.values
    same = []
    for target in targets:
        found, first, last = points[identity(target.labels)], target.sample_stamp, target.stamp
        counts = {stamp: number(text) for stamp, text in found.get(_COUNT, ()) if first <= stamp <= last}
        added = {stamp: number(text) for stamp, text in found.get(_ADDED, ())}
        # Nor may the last read scrape have had new series: VictoriaMetrics shows those a little late.
        if last in counts and all(
            count == counts.get(first) and added.get(stamp) == 0 for stamp, count in counts.items()
        ):
            same.append(target)
    return same
