"""The figures of a run against their targets."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.rig import Json

SYSTEMS = {"promalloc": "promalloc", "kubernetes": "Kubernetes", "nomad": "Nomad"}


class Contest(NamedTuple):
    """`must` and `aim` say how many times better than the better peer promalloc is to be."""

    title: str
    key: str
    unit: str
    must: float
    aim: float
    more_is_better: bool = False

    def figures(self, results: Json) -> dict[str, float]:
        return {title: results[name][self.key] for name, title in SYSTEMS.items() if name in results}

    def ratio(self, results: Json) -> float | None:
        if not SYSTEMS.keys() <= results.keys():
            return None
        ours, *peers = self.figures(results).values()
        return ours / max(peers) if self.more_is_better else min(peers) / ours


class Bound(NamedTuple):
    title: str
    detail: str
    value: float
    most: float
    unit: str


CONTESTS = (
    Contest("One job, median", "median_ms", "ms", 4, 10),
    Contest("One job, p99", "p99_ms", "ms", 1, 4),
    Contest("16 clients", "jobs_a_second", "jobs/s", 3, 7, more_is_better=True),
    Contest("64 workers x 8 GPUs", "gang_ms", "ms", 8, 20),
    Contest("Memory", "memory_mib", "MiB", 1, 2),
)


def bounds(results: Json) -> Iterator[Bound]:
    if nodes := results.get("nodes"):
        small, large = nodes["small"], nodes["large"]
        title, interval = f"{large['nodes']:,} nodes", results["interval"]
        yield _growth(f"{title} against {small['nodes']:,}", large["median_ms"], small["median_ms"], 2)
        yield Bound(f"{title}: reading all at once", "", large["whole_read_s"], interval, " s")
        yield Bound(f"{title}: from a scrape until it is read", "", large["lag_s"], interval, " s")
    if leases := results.get("leases"):
        title = f"{leases['leases']:,} leases"
        yield _growth(f"{title} against 100", leases["many_ms"], leases["few_ms"], 1.5)
        yield Bound(f"{title}: restart to first renewal", "", leases["first_renewal_s"], 5, " s")
        yield Bound(f"{title}: restart to first grant", "", leases["first_grant_s"], 5, " s")
    if full := results.get("full"):
        for kind in ("grant", "refusal"):
            yield _growth(
                f"{full['taken']:.0%} full against empty: {kind}s", full[f"{kind}_ms"], full["empty_ms"], 3
            )


def show(results: Json) -> bool:
    """Whether every must that was measured is met."""
    print(f"{results['size']:,} nodes x 8 GPUs, scraped every {results['interval']} s; {results['machine']}")
    met = []
    for contest in CONTESTS:
        figures = ", ".join(f"{name} {short(value)}" for name, value in contest.figures(results).items())
        line = f"{contest.title} ({contest.unit}): {figures}"
        if (ratio := contest.ratio(results)) is not None:
            met.append(ratio >= contest.must)
            line += f"; {ratio:.2f}x better; must {contest.must}x {_verdict(met[-1])}"
            line += f", aim {contest.aim}x {_verdict(ratio >= contest.aim)}"
        if figures:
            print(line)
    if "promalloc" in results:
        print(f"Prometheus's memory (MiB): {short(results['promalloc']['prometheus_mib'])}")
    for bound in bounds(results):
        met.append(bound.value <= bound.most)
        figure = f"{bound.value:.2f}{bound.unit}{bound.detail}"
        print(f"{bound.title}: {figure}; must be at most {bound.most}{bound.unit}: {_verdict(met[-1])}")
    stolen = ", ".join(f"{part} {share:.0%}" for part, share in results.get("stolen", {}).items())
    print(f"CPU time taken by the hypervisor, which slows a part at random: {stolen}")
    for part, error in results["failed"].items():
        print(f"The part {part} FAILED: {error}")
    return all(met) and not results["failed"]


def short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _growth(title: str, after: float, before: float, most: float) -> Bound:
    return Bound(title, f" ({short(after)} ms against {short(before)})", after / before, most, "x")


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"
