"""Sums up a simulation: the waits and the use, overall and by user, as figures and as a plot."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from promalloc.model.units import MILLI
from promalloc.simulation.trace import Stretch, TraceJob

_HOUR = 3600


class Outcome(NamedTuple):
    """Pairs a simulated job with the times at which it ran."""

    job: TraceJob
    stretches: list[Stretch]

    @property
    def gpus(self) -> float:
        return (self.job.request.gpus or 0) * self.job.request.workers / MILLI

    @property
    def seconds_run(self) -> float:
        return sum(each.end - each.start for each in self.stretches)

    @property
    def wait(self) -> float:
        """Returns all its time in the queue, also after a preemption."""
        return max(0, self.stretches[-1].end - self.job.submit - self.seconds_run)


class Figures(NamedTuple):
    jobs: int
    gpu_hours: float
    mean_wait_seconds: float
    median_wait_seconds: float
    p95_wait_seconds: float
    longest_wait_seconds: float
    preemptions: int


def outcomes(jobs: Sequence[TraceJob], runs: Sequence[Stretch]) -> list[Outcome]:
    """Returns the outcome of each job that ran."""
    by_job = defaultdict(list)
    for each in runs:
        by_job[each.job].append(each)
    return [Outcome(jobs[job], stretches) for job, stretches in by_job.items()]


def figures(some: Sequence[Outcome]) -> Figures:
    waits = [each.wait for each in some]
    median, p95, longest = np.percentile(waits, (50, 95, 100)).tolist()
    gpu_hours = sum(each.gpus * each.seconds_run for each in some) / _HOUR
    preemptions = sum(len(each.stretches) - 1 for each in some)
    return Figures(len(some), gpu_hours, sum(waits) / len(waits), median, p95, longest, preemptions)


def by_user(ran: Sequence[Outcome]) -> dict[str, Figures]:
    """Returns each user's figures, with the heaviest user first."""
    own = defaultdict(list)
    for each in ran:
        own[each.job.request.user].append(each)
    return dict(
        sorted(((user, figures(some)) for user, some in own.items()), key=lambda each: -each[1].gpu_hours)
    )


def span(ran: Sequence[Outcome]) -> tuple[float, float]:
    """Returns the first submission and the last end."""
    return min(each.job.submit for each in ran), max(each.stretches[-1].end for each in ran)


def plot(ran: Sequence[Outcome], gpus: int, path: Path) -> None:
    """Draws the GPUs in use and each job's wait over time. The file's extension chooses its format."""
    from matplotlib.figure import Figure  # an optional extra

    figure, first = Figure(figsize=(10, 6), layout="constrained"), span(ran)[0]
    use, waits = figure.subplots(2, sharex=True)
    steps = sorted(
        (moment, sign * each.gpus)
        for each in ran
        for stretch in each.stretches
        for moment, sign in ((stretch.start, 1), (stretch.end, -1))
    )
    moments, changes = np.array(steps).T
    use.fill_between((moments - first) / _HOUR, changes.cumsum(), step="post", linewidth=0)
    use.set(ylabel=f"GPUs in use, of {gpus}", ylim=(0, gpus))
    submits = [(each.job.submit - first) / _HOUR for each in ran]
    waits.scatter(
        submits, [each.wait / _HOUR for each in ran], s=[4 + 2 * each.gpus for each in ran], alpha=0.4
    )
    waits.set(ylabel="Wait in hours (a larger dot has more GPUs)", xlabel="Hours since the first job")
    figure.savefig(path)
