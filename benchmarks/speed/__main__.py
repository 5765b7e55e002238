"""Run as `python -m benchmarks.speed [PART]...`. It exits with 1 if a must is missed or a part fails."""

import gc
import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from pathlib import Path

import click
import psutil

from benchmarks.exporters import equal_nodes
from benchmarks.rig import Json, machine, resident_mib, stolen_since
from benchmarks.scraped import Site, scraped
from benchmarks.speed import peers
from benchmarks.speed.full import mixed_nodes, with_a_full_fleet
from benchmarks.speed.growth import with_leases, with_nodes
from benchmarks.speed.kubernetes import kubernetes
from benchmarks.speed.nomad import nomad
from benchmarks.speed.ours import promalloc
from benchmarks.speed.plot import draw
from benchmarks.speed.report import show
from benchmarks.speed.timing import System, measure
from tests.support.tools import TOOLS, tool

PARTS = ("promalloc", "leases", "kubernetes", "nomad", "nodes", "full")
_ON_THE_SAME_SITE = ("promalloc", "leases")
# In there only loopback exists, and no process outlives the run.
_ISOLATED = (
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh"),
)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--nodes", type=click.IntRange(200, 20_000), default=5000, show_default=True)
@click.option(
    "--interval", type=click.IntRange(2, 60), default=60, show_default=True, help="Of scrapes, in s."
)
@click.option("--out", type=Path, default=TOOLS / "speed.json", help="The results; the plot goes beside it.")
@click.option("--again", is_flag=True, help="Only print and draw the results that are in --out.")
@click.option("--isolated", is_flag=True, hidden=True)
def main(parts: tuple[str, ...], nodes: int, interval: int, out: Path, again: bool, isolated: bool) -> None:
    """Measures the named parts, or all of them, one system at a time."""
    wanted = [part for part in PARTS if part in parts or not parts]
    if isolated:
        gc.disable()  # a pause of the client would count against the system
        _run(wanted, nodes, interval, out)
        return
    if not again:
        tool("prometheus")
        if {"kubernetes", "nomad"} & set(wanted):
            peers.install()
        out.parent.mkdir(parents=True, exist_ok=True)
        if subprocess.call(
            [*_ISOLATED, sys.executable, "-m", "benchmarks.speed", "--isolated", *sys.argv[1:]]
        ):
            raise SystemExit(
                "The run did not finish. It needs Linux, `ip`, and `unshare` with user namespaces."
            )
    results = json.loads(out.read_text())
    met = show(results)
    draw(results, out.with_suffix(".svg"))
    print(f"Written: {out} and {out.with_suffix('.svg')}")
    raise SystemExit(not met)


def _run(parts: list[str], size: int, interval: int, out: Path) -> None:
    """A part that fails loses nothing of the others."""
    results: Json = {"machine": machine(), "size": size, "interval": interval, "failed": {}, "stolen": {}}
    results["load_before"] = os.getloadavg()[0]
    with ExitStack() as shared:
        site = cache(lambda: shared.enter_context(scraped(equal_nodes(size), interval)))
        for part in parts:
            if part not in _ON_THE_SAME_SITE:
                shared.close()
            started, before = time.monotonic(), psutil.cpu_times()
            try:
                results[part] = _measure(part, site, size, interval)
            except Exception as error:
                traceback.print_exc()
                results["failed"][part] = repr(error)
            results["stolen"][part] = stolen_since(before)
            print(f"{part}, in {time.monotonic() - started:.0f} s: {results.get(part)}", file=sys.stderr)
            out.write_text(json.dumps(results, indent=2) + "\n")


def _measure(part: str, site: Callable[[], Site], size: int, interval: int) -> Json:
    def timed(running: AbstractContextManager[System]) -> Json:
        with running as system:
            return measure(system, size, interval)

    def of_size(nodes: int) -> Json:
        with scraped(equal_nodes(nodes), interval) as own:
            return with_nodes(own)

    match part:
        case "promalloc":
            return timed(promalloc(site())) | {"prometheus_mib": resident_mib(site().prometheus.pid)}
        case "leases":
            return with_leases(site())
        case "kubernetes":
            return timed(kubernetes(size))
        case "nomad":
            return timed(nomad(size))
        case "nodes":
            return {"small": of_size(size // 5), "large": of_size(2 * size)}
    with scraped(mixed_nodes(size), interval) as mixed:
        return with_a_full_fleet(mixed)


if __name__ == "__main__":
    main()
