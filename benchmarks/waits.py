"""Replays production traces through the queue, beside two plain policies on the same jobs.

Each file is in the format of `promalloc simulate`, and its first line is `# nodes: N`.
"""

import time
from collections.abc import Sequence
from heapq import heappop, heappush
from math import inf
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import NamedTuple

import click
from msgspec.structs import replace

from benchmarks.rig import machine, rounded, verdict
from promalloc.model.policy import Policy
from promalloc.model.request import DEFAULT_GRACE
from promalloc.model.units import MILLI
from promalloc.simulation.report import Outcome, outcomes
from promalloc.simulation.simulator import Fleet, Simulation
from promalloc.simulation.trace import Stretch, TraceJob, read_trace

_GPUS_PER_NODE, _LONG, _RESTART_COST, _SHORTEST_WAIT, _MAX_SECONDS = 8, 4 * 3600, 120, 60, 120


class Ratios(NamedTuple):
    """promalloc's figures for one trace, each against its baseline."""

    mean_wait: float
    weighted_wait: float
    short_jobs_sooner: float
    long_jobs_longer: float


_TARGETS = (  # with the limit, and whether it is an upper one
    ("Mean wait, against first come, first served", 0.55, True),
    ("The same, weighted by GPUs", 0.85, True),
    ("Short jobs start this many times sooner", 20, False),
    ("Long jobs take this many times as long", 1.1, True),
)


def baseline(jobs: Sequence[TraceJob], nodes: int, skips: bool) -> list[Outcome]:
    """Runs the jobs in order of arrival on the fullest nodes that fit. `skips` passes blocked jobs."""
    free, runs, waiting = [_GPUS_PER_NODE] * nodes, [], list[int]()
    coming = sorted(range(len(jobs)), key=lambda job: (jobs[job].submit, job), reverse=True)
    ends: list[tuple[float, int, list[int]]] = []
    while coming or ends:
        now = min(jobs[coming[-1]].submit if coming else inf, ends[0][0] if ends else inf)
        while ends and ends[0][0] <= now:
            _, gpus, rows = heappop(ends)
            free = [count + gpus * (row in rows) for row, count in enumerate(free)]
        while coming and jobs[coming[-1]].submit <= now:
            waiting.append(coming.pop())
        for job in list(waiting):
            gpus, workers = (jobs[job].request.gpus or 0) // MILLI, jobs[job].request.workers
            rows = sorted((row for row in range(nodes) if free[row] >= gpus), key=free.__getitem__)[:workers]
            if len(rows) == workers:
                free = [count - gpus * (row in rows) for row, count in enumerate(free)]
                heappush(ends, (now + jobs[job].duration, gpus, rows))
                runs.append(Stretch(job, now, now + jobs[job].duration, ()))
                waiting.remove(job)
            elif not (skips and any(free)):
                break
    return outcomes(jobs, runs)


def _simulated(jobs: Sequence[TraceJob], nodes: int, estimating: bool = False) -> Simulation:
    simulation = Simulation(jobs, Fleet(nodes, _GPUS_PER_NODE), Policy(), _RESTART_COST, estimating)
    simulation.run()
    if simulation.refused:
        raise SystemExit(f"Some jobs did not run: {next(iter(simulation.refused.values()))}")
    return simulation


def _wait(ran: Sequence[Outcome], by_gpus: bool = False) -> float:
    return fmean([each.wait for each in ran], [each.gpus if by_gpus else 1 for each in ran])


def _short_and_long(ran: Sequence[Outcome]) -> tuple[float, float]:
    """Returns the mean wait of the short jobs, and the mean time from submission to the end of the long."""
    short, long = ([each for each in ran if (each.job.duration > _LONG) == kind] for kind in (False, True))
    return max(_SHORTEST_WAIT, _wait(short)), fmean(each.stretches[-1].end - each.job.submit for each in long)


def _consenting(job: TraceJob) -> TraceJob:
    request = replace(job.request, preemptible=True, grace=DEFAULT_GRACE)
    return job._replace(request=request) if job.duration > _LONG else job


def _measure(jobs: Sequence[TraceJob], nodes: int) -> tuple[Ratios, float, float]:
    """Returns the ratios, and the seconds that the simulation took without preemption and with it."""
    started = time.monotonic()
    plain, between = outcomes(jobs, _simulated(jobs, nodes).runs), time.monotonic()
    short, long = _short_and_long(outcomes(jobs, _simulated(list(map(_consenting, jobs)), nodes).runs))
    seconds = between - started, time.monotonic() - between
    strict = baseline(jobs, nodes, skips=False)
    skipped_short, skipped_long = _short_and_long(baseline(jobs, nodes, skips=True))
    waits = _wait(plain) / _wait(strict), _wait(plain, by_gpus=True) / _wait(strict, by_gpus=True)
    return Ratios(*waits, skipped_short / short, long / skipped_long), *seconds


def _show_estimates(name: str, jobs: Sequence[TraceJob], nodes: int) -> None:
    simulation = _simulated(jobs, nodes, estimating=True)
    waits = {each.job: each.start - jobs[each.job].submit for each in simulation.runs}
    told = {job: start - jobs[job].submit for job, start in simulation.estimates.items() if start is not None}
    usual = median(waits[job] for job in simulation.estimates)
    print(f"\n{name}: {len(simulation.estimates)} jobs waited, and {len(told)} of them got an estimate.\n")
    print("| | Median error | Mean error | Within a factor of 2, or a minute |\n|---|---|---|---|")
    for label, guesses in (("The estimates", told), ("Always the median wait", dict.fromkeys(told, usual))):
        errors = [abs(guess - waits[job]) for job, guess in guesses.items()]
        close = fmean(
            abs(guess - waits[job]) <= max(60, min(guess, waits[job])) for job, guess in guesses.items()
        )
        print(f"| {label} | {rounded(median(errors))} s | {rounded(fmean(errors))} s | {close:.0%} |")


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", default="*", metavar="GLOB", help="Replay only these files.")
@click.option("--estimates", default="venus", metavar="GLOB", help="Judge the start estimates on these.")
def main(folder: Path, only: str, estimates: str) -> None:
    """Replays each CSV file in FOLDER. Exits with 1 if a target is missed."""
    traces, rows, slowest = {}, [], 0.0
    print(f"{machine()}\n\n| Trace | Jobs | Mean wait | By GPUs | Short | Long | Seconds |\n{'|---' * 7}|")
    for path in sorted(folder.glob(f"{only}.csv")):
        lines = path.read_text().splitlines()
        jobs, nodes = traces[path] = read_trace(lines), int(lines[0].partition(":")[2])
        ratios, *seconds = _measure(jobs, nodes)
        rows.append(ratios)
        slowest = max(slowest, *seconds)
        figures = " | ".join(map(rounded, ratios))
        print(f"| {path.stem} | {len(jobs):,} | {figures} | {seconds[0]:.0f}, {seconds[1]:.0f} |", flush=True)
    results = [
        (
            name,
            mean,
            f"at {'most' if is_upper else 'least'} {limit}",
            mean <= limit if is_upper else mean >= limit,
        )
        for (name, limit, is_upper), mean in zip(
            _TARGETS, map(geometric_mean, zip(*rows, strict=True)), strict=True
        )
    ]
    results.append(
        ("Seconds for the slowest simulation", slowest, f"at most {_MAX_SECONDS}", slowest <= _MAX_SECONDS)
    )
    print("\n| | Measured | Target |\n|---|---|---|")
    for name, figure, target, met in results:
        print(f"| {name} | {rounded(figure)} | {target}: {verdict(met)} |")
    for path in filter(lambda each: each.match(f"{estimates}.csv"), traces):
        _show_estimates(path.stem, *traces[path])
    raise SystemExit(not all(met for *_, met in results))


if __name__ == "__main__":
    main()
