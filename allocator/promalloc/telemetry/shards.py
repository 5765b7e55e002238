"""Splits targets over queries whose text and answer are bounded, whatever the fleet's size."""

import json
from collections.abc import Iterator

from promalloc.telemetry.target import Target

SHARD_TARGETS = 100
_SHARD_BYTES = 8000  # VictoriaMetrics refuses a query over 16 KiB
# Only these: with any other escape, Prometheus tries the pattern on every instance and uses no index.
_ESCAPES = str.maketrans({mark: "\\" + mark for mark in r"\.+*?()|[]{}^$"})


def shards(targets: list[Target]) -> Iterator[tuple[list[Target], str]]:
    """Runs of `targets`, each with a label matcher for their instances."""
    shard: list[Target] = []
    size = 0
    for target in targets:
        shard.append(target)
        size += len(_matcher([target]).encode())
        if len(shard) == SHARD_TARGETS or size > _SHARD_BYTES:
            yield shard, _matcher(shard)
            shard, size = [], 0
    if shard:
        yield shard, _matcher(shard)


def _matcher(targets: list[Target]) -> str:
    pattern = "|".join(target.labels.get("instance", "").translate(_ESCAPES) for target in targets)
    return f"instance=~{json.dumps(pattern, ensure_ascii=False)}"
