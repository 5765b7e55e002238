"""The `simulate` command, which shows what a policy or more nodes would do to a list of jobs."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

import click

from promalloc.cli.output import say, table
from promalloc.csv_files import CsvError
from promalloc.model.policy import Policy
from promalloc.model.units import counted, parse_duration, printable, rough_duration
from promalloc.rules.document import RulesError
from promalloc.rules.file import RulesFile, problem_lines
from promalloc.simulation import report
from promalloc.simulation.simulator import Fleet, Simulation
from promalloc.simulation.trace import TraceJob, read_trace, write_runs

_MAX_USERS_SHOWN, _MAX_REFUSALS_SHOWN = 30, 3
_new_file = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command()
@click.argument("file", type=click.File(encoding="utf-8-sig"), metavar="JOBS.csv")
@click.option(
    "--nodes", type=click.IntRange(1, 10_000), required=True, metavar="N", help="The number of nodes."
)
@click.option("--gpus-per-node", type=click.IntRange(1, 64), default=8, metavar="N", help="[default: 8]")
@click.option("--rules", type=Path, metavar="FILE", help="The rules to try. By default there are none.")
@click.option(
    "--restart-cost",
    type=parse_duration,
    default="2m",
    metavar="TIME",
    help="The time that a preempted job loses when it resumes. [default: 2m]",
)
@click.option("--out", type=_new_file, metavar="RUNS.csv", help="Write when and where each job ran.")
@click.option(
    "--plot", type=_new_file, metavar="FILE", help="Draw the use and the waits, as .png, .svg or .pdf."
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def simulate(
    file: TextIO,
    nodes: int,
    gpus_per_node: int,
    rules: Path | None,
    restart_cost: float,
    out: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Replay a list of jobs through the scheduler, and print their waits. It needs no allocator.

    JOBS.csv has the columns submit and duration, in seconds, and gpus for each worker. It may also have
    workers, user, team, priority, max_runtime and preemptible.
    """
    _check_outputs(file, out, plot)
    jobs = _read(file)
    simulation = Simulation(jobs, Fleet(nodes, gpus_per_node), _policy(rules), restart_cost)
    with click.progressbar(length=len(jobs), label="Simulating", file=sys.stderr, show_pos=True) as bar:
        simulation.run(lambda done: bar.update(done) if done else None)
    for why, count in Counter(simulation.refused.values()).most_common(_MAX_REFUSALS_SHOWN):
        say(f"{counted(count, 'job')} did not finish: {why}", "yellow", err=True)
    if not (ran := report.outcomes(jobs, simulation.runs)):
        raise click.ClickException("No job ran.")
    with _writing():
        if out:
            with out.open("w", newline="") as runs:
                write_runs(runs, simulation.runs)
        if plot:
            report.plot(ran, nodes * gpus_per_node, plot)
    _show(simulation, ran, nodes * gpus_per_node, as_json)


def _check_outputs(file: TextIO, out: Path | None, plot: Path | None) -> None:
    """Finds out now what would otherwise fail after a long run."""
    for path in filter(None, (out, plot)):
        if not path.parent.is_dir():
            raise click.UsageError(f"{printable(path)} cannot be written: there is no such folder.")
        if path.resolve() == Path(getattr(file, "name", "-")).resolve():
            raise click.UsageError(f"{printable(path)} is the list of jobs itself: choose another name.")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.UsageError("--plot takes a name that ends in .png, .svg or .pdf.")
    if plot and not find_spec("matplotlib"):
        raise click.ClickException("--plot needs Matplotlib: install promalloc with its extra, as '.[plot]'.")


def _read(file: TextIO) -> list[TraceJob]:
    try:
        return read_trace(file)
    except UnicodeError:
        raise click.ClickException("The list of jobs is not UTF-8 text: save it as CSV in UTF-8.") from None
    except CsvError as error:
        raise click.ClickException(printable(f"{getattr(file, 'name', '-')}: {error}.")) from None


def _policy(path: Path | None) -> Policy:
    try:
        return RulesFile(path).policy
    except RulesError as error:
        raise click.ClickException("\n".join(problem_lines(path, error.problems))) from None


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise click.ClickException(
            printable(f"{error.filename} cannot be written: {error.strerror}.")
        ) from None


def _show(simulation: Simulation, ran: list[report.Outcome], gpus: int, as_json: bool) -> None:
    overall, users, (first, last) = report.figures(ran), report.by_user(ran), report.span(ran)
    use = overall.gpu_hours * 3600 / (gpus * (last - first) or 1)
    if as_json:
        counts = {"refused": len(simulation.refused), "cut_short": len(simulation.cut_short)}
        by_user = {user: each._asdict() for user, each in users.items()}
        click.echo(json.dumps({**overall._asdict(), **counts, "use": use, "users": by_user}, indent=2))
        return
    took, refused, cut_short = rough_duration(last - first), simulation.refused, simulation.cut_short
    say(f"{counted(overall.jobs, 'job')} ran in {took}, and used {use:.1%} of {counted(gpus, 'GPU')}.")
    if refused or cut_short:
        say(f"{len(refused)} did not finish, and {len(cut_short)} reached their max_runtime.")
    say()
    rows = [("(all)", overall), *(list(users.items())[:_MAX_USERS_SHOWN] if len(users) > 1 else ())]
    table(
        ("USER", "JOBS", "GPU-HOURS", "MEAN WAIT", "MEDIAN", "P95", "LONGEST", "PREEMPTED"),
        (
            (user, each.jobs, f"{each.gpu_hours:.0f}", *map(rough_duration, each[2:6]), each.preemptions)
            for user, each in rows
        ),
    )
    if len(users) > _MAX_USERS_SHOWN:
        say(f"--json has the other {counted(len(users) - _MAX_USERS_SHOWN, 'user')}.")
