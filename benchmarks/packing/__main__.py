"""Run as `python -m benchmarks.packing TRACES_DIR`."""

import json
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.packing.placers import PLACERS, Placer
from benchmarks.packing.plot import draw
from benchmarks.packing.runs import MAX_ASKED, SHRUNK_TO, fill, replay
from benchmarks.packing.traces import JOBS_PREFIX, NODES_FILE, Job, Node, read_jobs, read_nodes, trace_names

Experiment = Callable[[type[Placer], list[Node], list[Job], int], list[float]]
Results = dict[str, NDArray[np.float64]]  # by trace, then by placer, seed and figure


class Run(NamedTuple):
    folder: Path
    experiment: Experiment
    trace: str
    placer: str
    seed: int

    def result(self) -> list[float]:
        nodes, jobs = read_nodes(self.folder), read_jobs(self.folder, self.trace)
        return self.experiment(PLACERS[self.placer], nodes, jobs, self.seed)


@click.command(context_settings={"show_default": True})
@click.argument("folder", metavar="TRACES_DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", default=5, type=click.IntRange(1), help="For each fill.")
@click.option("--replay-seeds", default=50, type=click.IntRange(1), help="Each draws another small fleet.")
@click.option(
    "--shrink",
    default=SHRUNK_TO,
    type=click.FloatRange(0, min_open=True),
    help="The replay's fleet, as a part of the GPU that the jobs hold at their peak.",
)
@click.option("--processes", default=2, type=click.IntRange(1))
@click.option("--out", default="build/packing", type=click.Path(file_okay=False, path_type=Path))
def main(folder: Path, seeds: int, replay_seeds: int, shrink: float, processes: int, out: Path) -> None:
    """Compares `pack` with best fit, and writes packing.json and packing.svg."""
    traces = trace_names(folder)
    if not traces or not (folder / NODES_FILE).is_file():
        raise click.UsageError(f"{folder} must hold {NODES_FILE} and at least one {JOBS_PREFIX}NAME.csv.")
    timed = [trace for trace in traces if all(job.times for job in read_jobs(folder, trace))]
    out.mkdir(parents=True, exist_ok=True)

    with ProcessPoolExecutor(processes) as pool:

        def results(experiment: Experiment, names: list[str], count: int) -> Results:
            runs = [Run(folder, experiment, *each) for each in product(names, PLACERS, range(count))]
            found = pool.map(Run.result, runs)
            return {name: np.array([[next(found) for _ in range(count)] for _ in PLACERS]) for name in names}

        filled = results(fill, traces, seeds)
        _print(f"% of the fleet's GPU granted at 100% / {MAX_ASKED}% asked", filled, [100, MAX_ASKED])
        draw(_means(filled), out / "packing.svg")
        replayed = results(partial(replay, shrunk_to=shrink), timed, replay_seeds)
        _print("Replay: % granted of the GPU / GPU time / jobs asked for", replayed, [0, 1, 2])
    settings = {"seeds": seeds, "replay_seeds": replay_seeds, "shrink": shrink}
    (out / "packing.json").write_text(
        json.dumps(settings | {"fill": _means(filled), "replay": _means(replayed)})
    )
    click.echo(f"Means over {seeds} and {replay_seeds} seeds. Wrote packing.json and packing.svg in {out}.")


def _means(results: Results) -> dict[str, dict[str, list[float]]]:
    """Returns the mean figures by trace and placer."""
    return {
        trace: dict(zip(PLACERS, figures.mean(axis=1).round(3).tolist(), strict=True))
        for trace, figures in results.items()
    }


def _print(title: str, results: Results, columns: list[int]) -> None:
    rows = {trace: figures[..., columns] for trace, figures in results.items()}
    if not rows:
        return
    rows["mean"] = np.mean(list(rows.values()), axis=0)
    heads = "".join(f"{placer:>24}" for placer in PLACERS)
    click.echo(f"{title}\n{'':14}{heads}   difference, seed by seed (standard error)")
    for trace, (theirs, ours) in rows.items():
        cells = (" / ".join(f"{figure:.2f}" for figure in each.mean(axis=0)) for each in (theirs, ours))
        leads = " / ".join(map(_with_error, (ours - theirs).T))
        click.echo(f"{trace:14}" + "".join(f"{cell:>24}" for cell in cells) + f"   {leads}")


def _with_error(by_seed: NDArray[np.float64]) -> str:
    error = f" ({by_seed.std(ddof=1) / len(by_seed) ** 0.5:.2f})" if len(by_seed) > 1 else ""
    return f"{by_seed.mean():+.2f}{error}"


if __name__ == "__main__":
    main()
