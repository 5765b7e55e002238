"""Run as `python -m benchmarks.packing TRACES_DIR`."""

import json
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks.packing.placers import PLACERS
from benchmarks.packing.plot import draw
from benchmarks.packing.runs import MOST_ASKED, fill, replay
from benchmarks.packing.traces import JOBS_PREFIX, NODES_FILE, read_jobs, read_nodes, trace_names

Means = dict[str, dict[str, list[float]]]  # by trace and placer
EXPERIMENTS = {"fill": fill, "replay": replay}


class Run(NamedTuple):
    folder: Path
    experiment: str
    trace: str
    placer: str
    seed: int

    def result(self) -> list[float]:
        nodes, jobs = read_nodes(self.folder), read_jobs(self.folder, self.trace)
        return EXPERIMENTS[self.experiment](PLACERS[self.placer], nodes, jobs, self.seed)


@click.command()
@click.argument("folder", metavar="TRACES_DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", default=5, show_default=True, type=click.IntRange(1))
@click.option("--processes", default=2, show_default=True, type=click.IntRange(1))
@click.option(
    "--out", default="build/packing", show_default=True, type=click.Path(file_okay=False, path_type=Path)
)
def main(folder: Path, seeds: int, processes: int, out: Path) -> None:
    """Compares `pack` with best fit, and writes packing.json and packing.svg."""
    traces = trace_names(folder)
    if not traces or not (folder / NODES_FILE).is_file():
        raise click.UsageError(f"{folder} must hold {NODES_FILE} and at least one {JOBS_PREFIX}NAME.csv.")
    timed = [trace for trace in traces if all(job.times for job in read_jobs(folder, trace))]
    out.mkdir(parents=True, exist_ok=True)

    with ProcessPoolExecutor(processes) as pool:

        def means(experiment: str, names: list[str]) -> Means:
            found: Means = {name: {} for name in names}
            runs = [Run(folder, experiment, *each) for each in product(names, PLACERS, range(seeds))]
            results = pool.map(Run.result, runs)
            for run in runs[::seeds]:
                found[run.trace][run.placer] = (
                    np.mean([next(results) for _ in range(seeds)], 0).round(3).tolist()
                )
            return found

        filled = means("fill", traces)
        _print(f"% of the fleet's GPU granted at 100% / {MOST_ASKED}% asked", filled, [100, MOST_ASKED])
        draw(filled, out / "packing.svg")
        replayed = means("replay", timed)
        _print("Replay: % granted of the GPU / GPU time / jobs asked for", replayed, [0, 1, 2])
    (out / "packing.json").write_text(json.dumps({"seeds": seeds, "fill": filled, "replay": replayed}))
    click.echo(f"Means over {seeds} seeds. Wrote packing.json and packing.svg in {out}.")


def _print(title: str, means: Means, columns: list[int]) -> None:
    rows = {trace: np.array(list(by_placer.values()))[:, columns] for trace, by_placer in means.items()}
    if not rows:
        return
    rows["mean"] = np.mean(list(rows.values()), axis=0)
    click.echo(f"{title}\n{'':14}" + "".join(f"{placer:>24}" for placer in PLACERS))
    for trace, figures in rows.items():
        cells = (" / ".join(f"{figure:.2f}" for figure in each) for each in figures)
        click.echo(f"{trace:14}" + "".join(f"{cell:>24}" for cell in cells))


if __name__ == "__main__":
    main()
