"""Three allocators on one PostgreSQL, and a Prometheus that scrapes the site's simulated nodes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from promalloc.site.demo import SimulatedGpu, SimulatedNode, simulated_exporters
from tests.faults.site import SITE, rules
from tests.support.allocator import Allocator
from tests.support.postgres import Postgres
from tests.support.prometheus import Prometheus, Target


class Rig(NamedTuple):
    allocators: list[Allocator]
    postgres: Postgres
    prometheus: Prometheus
    database: str


@contextmanager
def running(directory):
    with ExitStack() as stack:
        addresses = stack.enter_context(simulated_exporters(_nodes()))
        targets = map(Target.simulated, addresses)
        prometheus = stack.enter_context(Prometheus(directory / "prometheus", targets, scrape_interval=1))
        postgres = stack.enter_context(Postgres(directory / "postgres"))
        database, text = postgres.new_database(), rules(SITE["quotas"])
        allocators = [
            Allocator(
                directory / f"allocator-{n}", "--prometheus", prometheus.url, rules=text, database=database
            )
            for n in range(3)
        ]
        for allocator in allocators:
            stack.callback(allocator.kill)
        yield Rig(allocators, postgres, prometheus, database)


def start_allocators(rig):
    with ThreadPoolExecutor() as pool:
        list(pool.map(Allocator.start, rig.allocators))
    for allocator in rig.allocators:
        allocator.wait_for_nodes(len(SITE["nodes"]))


def _nodes():
    return [
        SimulatedNode(
            name,
            [SimulatedGpu(uuid, "Simulated", memory, reserved=0) for uuid, memory in node["cards"].items()],
            node["cpus"],
            node["memory"],
        )
        for name, node in SITE["nodes"].items()
    ]
