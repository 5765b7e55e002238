"""A real allocator on a real Prometheus that scrapes simulated nodes."""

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

_CAUGHT_UP = 8  # seconds since the newest scrape that was read


class Site(NamedTuple):
    nodes: Sequence[SimulatedNode]
    interval: int
    directory: Path
    prometheus: Program
    prometheus_address: str

    def allocator(self, rules: Json | None = None) -> Allocator:
        """On a new database, under the shipped rules with these keys replaced."""
        document = yaml.safe_load((REPOSITORY / "rules" / "default.yaml").read_text()) | (rules or {})
        # What `auto` comes to, but without the wait for a second scrape to show the interval.
        document["telemetry"]["stale_after"] = f"{max(45, 3 * self.interval)}s"
        text = yaml.safe_dump({key: value for key, value in document.items() if value})
        arguments = ["--prometheus", self.prometheus_address, "--rate-limit", "1000000"]
        return Allocator(Path(tempfile.mkdtemp(dir=self.directory)), *arguments, rules=text)

    def wait_until_read(self, allocator: Allocator) -> float:
        """The seconds until it has a fresh reading of every node.

        It then waits for the scrapes that piled up meanwhile to be read, so that a steady state is timed.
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
    """Yields once Prometheus has every node, which takes one interval."""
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
