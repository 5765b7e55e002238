"""Measures the exporter's peak RSS and CPU use with 8 GPUs, scraped at a real pace.

Run as `python -m benchmarks.exporter_cost`. It exits with 1 if any case is over the budget.
"""

import argparse
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from promalloc_exporter import names
from tests.support.exporter import Metrics, running_exporter

BUDGET_MIB = 35
BUDGET_PERCENT = 0.5

FORKING_JOB = """
import os, sys
data = b"x" * (2 << 30)
for _ in range(3):
    if os.fork() == 0:
        break
else:
    print(flush=True)
sys.stdin.read()
"""


@dataclass(frozen=True)
class Cost:
    processes: int
    series: int
    peak_mib: float
    cpu_percent: float
    scrape_ms: float


@contextmanager
def child(command: list[str], lease: str) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command under a lease. It must exit when its input closes, so that none is left behind."""
    environment = {**os.environ, names.LEASE_VARIABLE: lease}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process


def nothing(stack: ExitStack) -> list[int]:
    return []


def many_processes(stack: ExitStack) -> list[int]:
    leases = [f"lease{number % 20}" if number < 100 else "" for number in range(400)]
    return [stack.enter_context(child(["cat"], lease)).pid for lease in leases]


def forking_job(stack: ExitStack) -> list[int]:
    job = stack.enter_context(child([sys.executable, "-c", FORKING_JOB], "forks"))
    assert job.stdout
    job.stdout.readline()
    return [job.pid]


Load = Callable[[ExitStack], list[int]]

CASES: dict[str, Load] = {
    "no jobs": nothing,
    "400 more processes, 20 leases": many_processes,
    "a lease of 4 forks x 2 GiB": forking_job,
}


def measure(load: Load, scrapes: int, interval: float) -> Cost:
    with ExitStack() as stack:
        on_gpus = [f"gpu.{index}.compute_processes={pid}:1024" for index, pid in enumerate(load(stack)[:8])]
        exporter = stack.enter_context(running_exporter("dgx-h100", lines=on_gpus))
        process = psutil.Process(exporter.pid)
        began, cpu_before = time.monotonic(), sum(process.cpu_times()[:2])
        durations = []
        for number in range(1, scrapes + 1):
            time.sleep(max(0.0, began + number * interval - time.monotonic()))
            asked = time.monotonic()
            exporter.get("/metrics", {"Accept-Encoding": "gzip"})
            durations.append(time.monotonic() - asked)
        cpu_share = (sum(process.cpu_times()[:2]) - cpu_before) / (time.monotonic() - began)
        peak_kib = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{exporter.pid}/status").read_text())[0]
        metrics = exporter.scrape()
        check_complete(metrics, exporter.log)
        return Cost(
            processes=int(sum(value for _, value in metrics.series(names.USAGE_PROCESSES))),
            series=len(metrics.samples),
            peak_mib=int(peak_kib) / 1024,
            cpu_percent=100 * cpu_share,
            scrape_ms=1000 * statistics.median(durations),
        )


def check_complete(metrics: Metrics, log: str) -> None:
    """Exits unless the exporter read every GPU, since one that fails to would look cheap."""
    if "fails" in log or len(metrics.series(names.GPU_MEMORY_USED)) != 8:
        raise SystemExit(f"The exporter did not read everything:\n{log}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scrapes", type=int, default=12, help="for each case (default: %(default)s)")
    parser.add_argument("--interval", type=float, default=15, help="in seconds (default: %(default)s)")
    options = parser.parse_args()
    if options.scrapes < 1 or not options.interval > 0:
        parser.error("--scrapes and --interval must be above zero")

    print(f"Python {platform.python_version()}, {psutil.cpu_count()} cores, 8 GPUs on the NVML stand-in")
    print(f"{options.scrapes} scrapes, {options.interval:g} s apart")
    print(f"Budget: {BUDGET_MIB} MiB and {BUDGET_PERCENT}% of a core\n")
    print(f"{'case':32}{'processes':>10}{'series':>8}{'peak MiB':>10}{'% of core':>11}{'median ms':>11}")
    missed = False
    for name, load in CASES.items():
        cost = measure(load, options.scrapes, options.interval)
        over = cost.peak_mib >= BUDGET_MIB or cost.cpu_percent >= BUDGET_PERCENT
        missed |= over
        print(
            f"{name:32}{cost.processes:10}{cost.series:8}{cost.peak_mib:10.1f}{cost.cpu_percent:11.2f}"
            f"{cost.scrape_ms:11.0f}{'  over' if over else ''}",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
