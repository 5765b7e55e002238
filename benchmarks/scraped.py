"""Runs a real Prometheus that scrapes simulated nodes, and real allocators that read it."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.exporters import exporters
from benchmarks.rig import TIMEOUT, Caller, Json, Program, scratch
from promalloc.site.demo import SimulatedNode
from promalloc.site.programs import static_config
from tests.support.allocator import Allocator
from tests.support.ports import free_port
from tests.support.tools import REPOSITORY, tool
from tests.support.waiting import wait_until

_CAUGHT_UP = 8  # the backlog is read once the newest sample is at most this many seconds old


class Site(NamedTuple):
    """Describes a running Prometheus and its nodes. `interval` is the scrape interval in seconds."""

    nodes: Sequence[SimulatedNode]
    interval: int
    directory: Path
    prometheus: Program
    prometheus_address: str

    def allocator(self, rules: Json | None = None) -> Allocator:
        """Returns an allocator with a new database and the default rules, of which `rules` replaces keys."""
        document = yaml.safe_load((REPOSITORY / "rules" / "default.yaml").read_text()) | (rules or {})
        # This is the value that `auto` would choose, but `auto` needs two scrapes to learn the interval.
        document["telemetry"]["stale_after"] = f"{max(45, 3 * self.interval)}s"
        text = yaml.safe_dump({key: value for key, value in document.items() if value})
        arguments = ["--prometheus", self.prometheus_address, "--rate-limit", "1000000"]
        return Allocator(Path(tempfile.mkdtemp(dir=self.directory)), *arguments, rules=text)

    def wait_until_read(self, allocator: Allocator) -> float:
        """Returns the seconds until the allocator has a fresh reading of every node.

        Before returning, it also waits for the backlog of scrapes to be read, so that a steady state follows.
        """
        started, caller = time.monotonic(), Caller(allocator.address)
        wait_until(
            lambda: caller.get("/cluster")["ready_nodes"] == len(self.nodes),
            TIMEOUT,
            what="every node to be ready",
            interval=0.5,
        )
        seconds, give_up_at = time.monotonic() - started, time.monotonic() + 2 * self.interval
        while caller.get("/cluster")["telemetry_age_seconds"] > _CAUGHT_UP and time.monotonic() < give_up_at:
            time.sleep(0.5)
        return seconds


@contextmanager
def scraped(nodes: Sequence[SimulatedNode], interval: int) -> Iterator[Site]:
    """Starts the nodes and a Prometheus, and yields once every node has been scraped."""
    with scratch() as directory, exporters(nodes) as targets:
        job = {"job_name": "promalloc", "static_configs": list(map(static_config, targets))}
        timing = {"scrape_interval": f"{interval}s", "scrape_timeout": f"{interval}s"}
        config = yaml.safe_dump({"global": timing, "scrape_configs": [job]})
        (directory / "prometheus.yml").write_text(config)
        address = f"127.0.0.1:{free_port()}"
        caller = Caller(address)

        def has_all() -> bool:
            found = caller.get("/api/v1/query?query=sum(up)")["data"]["result"]
            return [float(each["value"][1]) for each in found] == [len(nodes)]

        flags = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        ]
        with Program(directory, tool("prometheus"), *flags) as prometheus:
            prometheus.wait_for(has_all, interval=1)
            yield Site(nodes, interval, directory, prometheus, address)


def release(caller: Caller, lease: str) -> None:
    caller.call("DELETE", f"/leases/{lease}?stopped=true")
