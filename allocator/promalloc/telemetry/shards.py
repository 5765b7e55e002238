"""Splits targets over queries whose text and answer are bounded, whatever the fleet's size."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import msgspec

from promalloc.telemetry.target import Target

SHARD_TARGETS = 100
_SHARD_BYTES = 8000  # VictoriaMetrics refuses a query over 16 KiB
# Only these: with any other escape, Prometheus tries the pattern on every instance and uses no index.
_ESCAPES = str.maketrans({mark: "\\" + mark for mark in r"\.+*?()|[]{}^$"})


class Shard(NamedTuple):
    targets: list[Target]
    selector: str
    at: float  # when to evaluate its queries, on the server's clock

    def window(self, since: float | None = None) -> int:
        """A range in seconds that reaches back to `since`, or to each target's newest scrape."""
        since = min(target.stamp for target in self.targets) if since is None else since
        return ceil(max(0, self.at - since)) + 1


def shards(targets: list[Target], selector: str, server_now: float) -> Iterator[Shard]:
    """Targets that were scraped at about the same time go together, so that windows are short."""
    for run in _runs(sorted(targets, key=lambda target: target.stamp)):
        matcher = f"instance=~{_quoted('|'.join(map(_pattern, run)))}"
        yield Shard(run, f"{selector},{matcher}", min(server_now, run[-1].stamp + 1))


def _runs(targets: list[Target]) -> Iterator[list[Target]]:
    run: list[Target] = []
    size = 0
    for target in targets:
        run.append(target)
        size += len(msgspec.json.encode(_pattern(target)))
        if len(run) == SHARD_TARGETS or size > _SHARD_BYTES:
            yield run
            run, size = [], 0
    if run:
        yield run


def _pattern(target: Target) -> str:
    return target.instance.translate(_ESCAPES)


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()
