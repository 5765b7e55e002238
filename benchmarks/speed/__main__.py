"""Run as `python -m benchmarks.speed`."""

import gc
import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import click
import psutil

from benchmarks.exporters import equal_nodes
from benchmarks.rig import IN_NAMESPACES, Json, machine, resident_mib, stolen_since
from benchmarks.scraped import scraped
from benchmarks.speed import peers
from benchmarks.speed.kubernetes import kubernetes
from benchmarks.speed.nomad import nomad
from benchmarks.speed.ours import DATABASES, promalloc
from benchmarks.speed.plot import draw
from benchmarks.speed.report import show
from benchmarks.speed.timing import System, measure
from tests.support.tools import TOOLS, tool

_PEERS: dict[str, Callable[[int], AbstractContextManager[System]]] = {
    "Kubernetes": kubernetes,
    "Nomad": nomad,
}
Setup = tuple[int, str]  # the scrape interval and the database


@click.command()
@click.option(
    "--setup",
    "setups",
    type=(click.IntRange(2, 60), click.Choice(list(DATABASES))),
    multiple=True,
    default=[(15, "sqlite"), (60, "sqlite"), (15, "postgres")],
    metavar="SECONDS DATABASE",
    help="A scrape interval and a database. Repeatable. Default: 15 sqlite, 60 sqlite, 15 postgres.",
)
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True, help="Of each setup and peer.")
@click.option("--nodes", type=click.IntRange(200, 20_000), default=5000, show_default=True)
@click.option("--no-peers", is_flag=True, help="Measure only promalloc.")
@click.option("--out", type=Path, default=TOOLS / "speed.json", help="The results. The plot goes beside it.")
@click.option("--again", is_flag=True, help="Only print and draw the results that are in --out.")
@click.option("--isolated", is_flag=True, hidden=True)
def main(
    setups: tuple[Setup, ...], runs: int, nodes: int, no_peers: bool, out: Path, again: bool, isolated: bool
) -> None:
    """Times the same jobs on promalloc, Kubernetes and Nomad, and prints the range of several runs."""
    if isolated:
        gc.disable()  # a pause of the client would count against the system
        _Runner(nodes, out).run(setups, runs, 0 if no_peers else runs)
        return
    if not again:
        for program in {"prometheus"} | {database for _, database in setups} - {"sqlite"}:
            tool(program)  # nothing can be fetched inside the namespaces
        if not no_peers:
            peers.install()
        out.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "benchmarks.speed", "--isolated", *sys.argv[1:]]
        if subprocess.call([*IN_NAMESPACES, *command]):
            raise SystemExit("The run did not finish. It needs Linux, `ip` and `unshare`.")
    results = json.loads(out.read_text())
    show(results)
    draw(results, out.with_suffix(".svg"))
    print(f"Written: {out} and {out.with_suffix('.svg')}")


class _Runner:
    """Measures one system at a time, and saves the results after each."""

    def __init__(self, nodes: int, out: Path) -> None:
        self._nodes, self._out = nodes, out
        self._results: Json = {"machine": machine(), "nodes": nodes, "promalloc": {}, "peers": {}}

    def run(self, setups: tuple[Setup, ...], runs: int, peer_runs: int) -> None:
        """Setups with the same interval share a Prometheus, because filling one takes a whole interval.

        The peers run only while no Prometheus does: before, between and after those setups.
        """
        for interval in dict.fromkeys(interval for interval, _ in setups):
            if peer_runs:
                self._measure_peers()
                peer_runs -= 1
            self._measure_promalloc(interval, [name for each, name in setups if each == interval] * runs)
        for _ in range(peer_runs):
            self._measure_peers()

    def _measure_peers(self) -> None:
        for name, start in _PEERS.items():
            self._measure("peers", name, start(self._nodes))

    def _measure_promalloc(self, interval: int, databases: list[str]) -> None:
        with scraped(equal_nodes(self._nodes), interval) as site:
            for database in databases:
                name = f"{DATABASES[database]}, {interval} s scrape"
                self._measure("promalloc", name, promalloc(site, database), site.prometheus.pid)

    def _measure(
        self, side: str, name: str, running: AbstractContextManager[System], prometheus_pid: int = 0
    ) -> None:
        started, cpu_times = time.monotonic(), psutil.cpu_times()
        with running as system:
            figures = measure(system, self._nodes)
        figures["stolen"] = stolen_since(cpu_times)
        if prometheus_pid:
            figures["prometheus_mib"] = resident_mib(prometheus_pid)
        print(f"{name}, in {time.monotonic() - started:.0f} s: {figures}", file=sys.stderr)
        self._results[side].setdefault(name, []).append(figures)
        self._out.write_text(json.dumps(self._results, indent=2) + "\n")


if __name__ == "__main__":
    main()
