"""Prints the range of each figure over the runs, and how promalloc compares with the better peer."""

from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.rig import Json, rounded


class Metric(NamedTuple):
    title: str
    key: str
    unit: str
    more_is_better: bool = False

    def values(self, runs: list[Json]) -> list[float]:
        return [run[self.key] for run in runs]

    def ratios(self, runs: list[Json], peers: Json) -> list[float]:
        """Returns how many times better each run was than the better peer's run of the same number."""
        by_run = zip(self.values(runs), *map(self.values, peers.values()), strict=False)
        return [ours / max(rest) if self.more_is_better else min(rest) / ours for ours, *rest in by_run]


METRICS = (
    Metric("One job, median", "median_ms", "ms"),
    Metric("One job, p99", "p99_ms", "ms"),
    Metric("16 clients", "jobs_per_second", "jobs/s", more_is_better=True),
    Metric("64 workers of 8 GPUs", "gang_ms", "ms"),
    Metric("Memory", "memory_mib", "MiB"),
)


def show(results: Json) -> None:
    """Prints the results as Markdown tables."""
    ours, peers = results["promalloc"], results["peers"]
    print(f"{results['nodes']:,} nodes of 8 GPUs; {results['machine']}")
    _print_header("", [f"{metric.title} ({metric.unit})" for metric in METRICS])
    systems = {f"promalloc: {name}": runs for name, runs in ours.items()}
    systems |= {f"{name} {runs[0]['version']}": runs for name, runs in peers.items()}
    for name, runs in systems.items():
        _print_row(name, [_range(metric.values(runs)) for metric in METRICS])
    if peers:
        _print_header("Times better than the better peer", [metric.title for metric in METRICS])
        for name, runs in ours.items():
            _print_row(name, [_range(metric.ratios(runs, peers), digits=2) for metric in METRICS])
    prometheus = _range(run["prometheus_mib"] for runs in ours.values() for run in runs)
    stolen = max(run["stolen"] for runs in systems.values() for run in runs)
    print(f"\nPrometheus's memory: {prometheus} MiB")
    print(f"The hypervisor took up to {stolen:.0%} of a run's CPU time, which makes the figures vary.")


def _print_header(corner: str, titles: list[str]) -> None:
    print()
    _print_row(corner, titles)
    print("|---" * (1 + len(titles)) + "|")


def _print_row(name: str, cells: list[str]) -> None:
    print(f"| {name} | {' | '.join(cells)} |")


def _range(values: Iterable[float], digits: int = 3) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(rounded(each, digits) for each in (ordered[0], ordered[-1])))
