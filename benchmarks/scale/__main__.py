"""Run as `python -m benchmarks.scale [PART]...`."""

import gc
from collections.abc import Iterator
from typing import NamedTuple

import click

from benchmarks.exporters import equal_nodes
from benchmarks.rig import machine, rounded, verdict
from benchmarks.scale.full_fleet import mixed_nodes, with_a_full_fleet
from benchmarks.scale.growth import FEW_LEASES, with_leases, with_nodes
from benchmarks.scraped import scraped

_RESTART_SECONDS = 5


class Figure(NamedTuple):
    title: str
    value: float
    unit: str
    limit: float | None = None


def _nodes(size: int, interval: int) -> Iterator[Figure]:
    medians = []
    for count in (size // 5, 2 * size):
        with scraped(equal_nodes(count), interval) as site:
            result, title = with_nodes(site), f"{count:,} nodes"
        medians.append(result["median_ms"])
        yield Figure(f"{title}: median grant", result["median_ms"], " ms")
        yield Figure(f"{title}: first read of every node", result["first_read_s"], " s", interval)
        yield Figure(f"{title}: longest time from a scrape until it is read", result["lag_s"], " s", interval)
        yield Figure(f"{title}: the allocator's memory", result["memory_mib"], " MiB")
        yield Figure(f"{title}: Prometheus's memory", result["prometheus_mib"], " MiB")
    yield Figure(
        f"Median grant on {2 * size:,} nodes, against {size // 5:,}", medians[1] / medians[0], "x", 2
    )


def _leases(size: int, interval: int) -> Iterator[Figure]:
    with scraped(equal_nodes(size), interval) as site:
        result = with_leases(site)
    title = f"{result['leases']:,} leases"
    yield Figure(f"{title}: median grant", result["many_ms"], " ms")
    yield Figure(f"{title}: the same, against {FEW_LEASES}", result["many_ms"] / result["few_ms"], "x", 1.5)
    yield Figure(f"{title}: from a restart to the first renewal", result["renewal_s"], " s", _RESTART_SECONDS)
    yield Figure(f"{title}: from a restart to the first grant", result["grant_s"], " s", _RESTART_SECONDS)


def _full(size: int, interval: int) -> Iterator[Figure]:
    with scraped(mixed_nodes(size), interval) as site:
        result = with_a_full_fleet(site)
    yield Figure("Empty mixed fleet: median grant", result["empty_ms"], " ms")
    for kind in ("grant", "refusal"):
        title = f"{result['taken']:.0%} full: median {kind}, against a grant on the empty fleet"
        yield Figure(title, result[f"{kind}_ms"] / result["empty_ms"], "x", 3)


PARTS = {"nodes": _nodes, "leases": _leases, "full": _full}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--nodes", type=click.IntRange(200, 20_000), default=5000, show_default=True)
@click.option(
    "--interval", type=click.IntRange(2, 60), default=60, show_default=True, help="Seconds between scrapes."
)
def main(parts: tuple[str, ...], nodes: int, interval: int) -> None:
    """Measures the named parts, or all of them. Exits with 1 if a figure is over its limit."""
    gc.disable()  # a pause of the client would count against the allocator
    print(f"Nodes of 8 GPUs, scraped every {interval} s; {machine()}")
    missed = False
    for part in parts or PARTS:
        for title, value, unit, limit in PARTS[part](nodes, interval):
            against = f" (at most {limit}{unit}: {verdict(value <= limit)})" if limit else ""
            print(f"{title}: {rounded(value)}{unit}{against}", flush=True)
            missed |= limit is not None and value > limit
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
