"""Run as `python -m benchmarks.jobs`."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from typing import NamedTuple

import click

from benchmarks.jobs import systems
from benchmarks.jobs.systems import PROMALLOC, SLOTS, SLURM_PROGRAMS, Submit, system_program
from benchmarks.rig import IN_NAMESPACES, machine, paced, rounded, scratch, verdict
from promalloc import Jobs
from tests.support.tools import tool
from tests.support.waiting import wait_until

_SINGLE_JOBS, _CLIENT_STARTS = 9, 21
_LARGE_SWEEP, _TASKS_RUN_OF_IT = 100_000, 2000
_BASELINE = (sys.executable, "-c", "import click, requests")
_CLIENT_COMMANDS = ("jobs", "leases", "nodes", "submit --help", "run --help")


class Times(NamedTuple):
    sweep: float  # seconds
    first_instruction: float  # milliseconds


def _seconds_until_all_ran(submit: Submit, tasks: int, folder: Path) -> float:
    """Returns the time from submitting the tasks until the last of them has written its line."""
    lines = Path(mkdtemp(dir=folder), "lines")
    lines.touch()
    started = time.time()
    submit(f"echo >>{shlex.quote(str(lines))}", tasks)
    wait_until(lambda: lines.stat().st_size >= tasks, 1200, interval=0.1)
    return lines.stat().st_mtime - started


def _first_instruction(submit: Submit, folder: Path, before_each: Callable[[], object] = tuple) -> float:
    seconds = []
    for _ in paced(_SINGLE_JOBS, 1.37):  # out of step with any tick of whole seconds
        before_each()
        # A file's time is too coarse for this, so the job reads the clock itself.
        stamp, started = Path(mkdtemp(dir=folder), "stamp"), time.time()
        submit(f"date +%s.%N >{shlex.quote(str(stamp))}", 1)
        seconds.append(float(wait_until(partial(_text_of, stamp))) - started)
    return 1000 * median(seconds)


def _text_of(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def _times(submit: Submit, tasks: int, folder: Path) -> Times:
    first = _first_instruction(submit, folder)
    return Times(_seconds_until_all_ran(submit, tasks, folder), first)


def _stop_idle_runner() -> None:
    wait_until(lambda: not Jobs().runner_status()["has_work"])
    Jobs().stop_runner()


def _runner_mib() -> float:
    """Returns the peak resident size of a runner that is working through a large sweep."""
    jobs, job = Jobs(), int(str(systems.promalloc()("true", _LARGE_SWEEP)))
    wait_until(lambda: jobs.get(job, False)["tasks"]["succeeded"] >= _TASKS_RUN_OF_IT, 600, interval=2)
    status = Path(f"/proc/{jobs.runner_status()['pid']}/status").read_text()
    jobs.cancel(job)
    jobs.wait(job, with_tasks=False)
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def _client_starts() -> dict[str, float]:
    """Returns the median time of each command, as a multiple of the baseline's."""
    seconds = defaultdict(list)
    commands = {"": _BASELINE} | {each: (PROMALLOC, *each.split()) for each in _CLIENT_COMMANDS}
    for name, command in list(commands.items()) * _CLIENT_STARTS:
        started = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        seconds[name].append(time.perf_counter() - started)
    return {name: median(seconds[name]) / median(seconds[""]) for name in _CLIENT_COMMANDS}


def _measure(tasks: int, folder: Path) -> bool:
    """Prints the figures, and returns whether every target was met."""
    times = {"xargs": _times(systems.xargs, tasks, folder)}
    for name, start in (("HyperQueue", systems.hyperqueue), ("Slurm", systems.slurm)):
        with start(Path(mkdtemp(dir=folder))) as submit:
            times[name] = _times(submit, tasks, folder)
    with systems.promalloc_site(folder):
        starts = _client_starts()
        times["promalloc, local"] = local = _times(systems.promalloc(), tasks, folder)
        times["promalloc, over ssh"] = remote = _times(systems.promalloc("--always-ssh"), tasks, folder)
        cold = _first_instruction(systems.promalloc(), folder, _stop_idle_runner)
        memory = _runner_mib()

    print(f"{SLOTS} slots; {machine()}\n\n| | {tasks:,} tasks | To the first instruction |\n|---|---|---|")
    for name, each in times.items():
        print(f"| {name} | {rounded(each.sweep)} s | {rounded(each.first_instruction)} ms |")
    print(f"| promalloc, local, with no runner running | | {rounded(cold)} ms |\n")
    slurm = times["Slurm"]
    floors = [
        ("Times as fast as Slurm, local", slurm.sweep / local.sweep, 5),
        ("Times as fast as Slurm, over ssh", slurm.sweep / remote.sweep, 3),
        ("Times sooner than sbatch", slurm.first_instruction / local.first_instruction, 1),
        ("The same with no runner running", slurm.first_instruction / cold, 1),
    ]
    ceilings = [
        (f"The runner's MiB with {_LARGE_SWEEP:,} tasks", memory, 100),
        *((f"`promalloc {name}` against the baseline", ratio, 1.5) for name, ratio in starts.items()),
    ]
    results = [(name, figure, f"at least {limit}", figure >= limit) for name, figure, limit in floors]
    results += [(name, figure, f"at most {limit}", figure <= limit) for name, figure, limit in ceilings]
    print("| | Measured | Target |\n|---|---|---|")
    for name, figure, target, met in results:
        print(f"| {name} | {rounded(figure)} | {target}: {verdict(met)} |")
    print(f"| Times as slow as HyperQueue, local | {rounded(local.sweep / times['HyperQueue'].sweep)} | |")
    return all(met for *_, met in results)


@click.command()
@click.option("--tasks", type=click.IntRange(2, 10_000), default=1000, show_default=True)
@click.option("--isolated", is_flag=True, hidden=True)
def main(tasks: int, isolated: bool) -> None:
    """Runs the same trivial tasks on each system. Exits with 1 if promalloc misses a target."""
    if isolated:
        # Slurm resolves no name on a machine whose only address is 127.0.0.1.
        subprocess.run([str(system_program("ip")), "addr", "add", "127.0.0.2/8", "dev", "lo"], check=True)
        with scratch() as folder:
            raise SystemExit(not _measure(tasks, folder))
    if os.geteuid() or not (all(map(system_program, SLURM_PROGRAMS)) and find_spec("hyperqueue")):
        raise SystemExit(
            "This needs root, `pip install hyperqueue`, and the packages slurmctld, slurmd and slurm-client."
        )
    tool("sshd")  # nothing can be fetched inside the namespaces
    command = [sys.executable, "-m", "benchmarks.jobs", "--isolated", *sys.argv[1:]]
    raise SystemExit(subprocess.call([*IN_NAMESPACES, *command]))


if __name__ == "__main__":
    main()
