"""Runs three allocators on one database, and a Prometheus that scrapes the simulated nodes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from promalloc.site.demo import SimulatedGpu, SimulatedNode, simulated_exporters
from tests.faults.site import SITE, rules
from tests.support.allocator import Allocator
from tests.support.postgres import Postgres
from tests.support.prometheus import Prometheus, Target


class Servers(NamedTuple):
    allocators: list[Allocator]
    prometheus: Prometheus
    postgres: Postgres | None
    database: str | Path  # a PostgreSQL URL or a SQLite file

    def by_name(self):
        named = {f"allocator-{number}": each for number, each in enumerate(self.allocators)}
        return (
            named | {"prometheus": self.prometheus} | ({"postgres": self.postgres} if self.postgres else {})
        )

    def start_allocators(self):
        with ThreadPoolExecutor() as pool:
            list(pool.map(Allocator.start, self.allocators))
        for allocator in self.allocators:
            allocator.wait_for_nodes(len(SITE["nodes"]))


@contextmanager
def running(directory, backend):
    """Yields the servers, with the allocators not yet started. `backend` is "postgres" or "sqlite"."""
    with ExitStack() as stack:
        addresses = stack.enter_context(simulated_exporters(_nodes()))
        targets = map(Target.simulated, addresses)
        prometheus = stack.enter_context(Prometheus(directory / "prometheus", targets, scrape_interval=1))
        postgres = stack.enter_context(Postgres(directory / "postgres")) if backend == "postgres" else None
        database = postgres.new_database() if postgres else directory / "leases.db"
        options = {"rules": rules(SITE["quotas"]), "database": database}
        allocators = [
            Allocator(directory / f"allocator-{n}", "--prometheus", prometheus.url, **options)
            for n in range(3)
        ]
        for allocator in allocators:
            stack.callback(allocator.kill)
        yield Servers(allocators, prometheus, postgres, database)


def _nodes():
    return [
        SimulatedNode(
            name,
            [SimulatedGpu(uuid, "Simulated", memory, reserved=0) for uuid, memory in node["gpus"].items()],
            node["cpus"],
            node["memory"],
            labels=dict(node["labels"]),
        )
        for name, node in SITE["nodes"].items()
    ]
