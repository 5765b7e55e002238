"""Every panel's query, on a real Prometheus that scrapes real exporters and a real allocator."""

import math
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from promalloc_exporter import names
from tests.deploy.dashboards import PANELS, expression
from tests.support.allocator import Allocator
from tests.support.exporter import running_exporter
from tests.support.prometheus import Prometheus, Target
from tests.support.waiting import wait_until

LEASE = "paneltest1"
MIB = 1 << 20


@contextmanager
def leased_job() -> Iterator[int]:
    """The pid of a process that runs until its input closes."""
    environment = os.environ | {names.LEASE_VARIABLE: LEASE}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=environment) as job:
        yield job.pid


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with (
        leased_job() as pid,
        running_exporter("dgx-h100", "--node=dgx-1", lines=[f"gpu.0.compute_processes={pid}:100"]) as dgx,
        running_exporter(None, "--node=cpu-1") as cpu_only,
    ):
        dgx.scrape()
        dgx.append("gpu.3.*=!gpu_lost")
        server = Prometheus(tmp_path_factory.mktemp("prometheus"), scrape_interval=1)
        allocator = Allocator(tmp_path_factory.mktemp("allocator"), f"--prometheus={server.url}")
        server.set_targets(
            [dgx.target, cpu_only.target, Target(allocator.address, job="promalloc-allocator")]
        )
        with allocator, server:
            server.wait_for("promalloc_allocator_requests_total", 60)  # a rate needs a scrape from before
            wait_until(lambda: allocator.ask(gpus=2).ok, 60, what="a grant")
            server.wait_for('promalloc_allocator_gpus{state="leased"} > 0')
            server.wait_for(f"count({names.CPU_USED}) == 2 and count({names.GPU_FAULT})")
            server.wait_for(f'{names.USAGE_CPU}{{lease="{LEASE}"}}')
            yield server


def shown(prometheus: Prometheus, panel, node: str = ".*") -> dict[str, float]:
    """The panel's values, by the text of their legend."""
    legend = panel["targets"][0].get("legendFormat", "")
    samples = prometheus.query(expression(panel, node))
    values = {re.sub(r"{{(\w+)}}", r"{\1}", legend).format_map(s.labels): s.value for s in samples}
    assert len(values) == len(samples), f"{panel['title']}: two series share a legend"
    return values


def titled(title: str):
    (panel,) = (panel for panel in PANELS if panel["title"] == title)
    return panel


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_panel_has_data(prometheus, panel):
    # A busy machine misses a scrape now and then, which empties a panel until the next.
    wait_until(lambda: any(map(math.isfinite, shown(prometheus, panel).values())), 10, what=expression(panel))


def test_panels_count_the_lease_and_its_cards(prometheus):
    wait_until(lambda: shown(prometheus, titled("Active leases")) == {"": 1})
    wait_until(lambda: shown(prometheus, titled("Leased GPUs")) == {"": 2})
    wait_until(lambda: shown(prometheus, titled("Free GPUs")) == {"": 3})
    wait_until(lambda: shown(prometheus, titled("Requests by outcome")).get("granted"))


def test_panels_name_the_card_and_the_lease(prometheus):
    wait_until(lambda: shown(prometheus, titled("GPU load")).get("dgx-1 GPU 1") == 0.97)
    by_lease = {LEASE: 100 * MIB, "no lease": 61430 * MIB}
    wait_until(lambda: shown(prometheus, titled("GPU memory by lease")) == by_lease)
    wait_until(lambda: shown(prometheus, titled("Unhealthy GPUs")) == {"": 1})
    (fault,) = prometheus.wait_for(expression(titled("GPU faults")))
    assert (fault.labels["node"], fault.labels["index"]) == ("dgx-1", "3")


def test_the_node_variable_filters(prometheus):
    wait_until(lambda: shown(prometheus, titled("RAM in use")).keys() == {"dgx-1", "cpu-1"})
    wait_until(lambda: shown(prometheus, titled("RAM in use"), node="cpu-1").keys() == {"cpu-1"})
    assert shown(prometheus, titled("GPU load"), node="cpu-1") == {}
