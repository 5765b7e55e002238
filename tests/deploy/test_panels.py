"""Every panel's query, on a real Prometheus that scrapes real exporters."""

import math
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from promalloc_exporter import names
from tests.deploy.dashboards import PANELS, expression
from tests.support.exporter import running_exporter
from tests.support.prometheus import Prometheus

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
        with Prometheus(tmp_path_factory.mktemp("prometheus"), [dgx.target, cpu_only.target]) as server:
            server.wait_for(f"count({names.CPU_USED}) == 2 and count({names.GPU_FAULT})")
            server.wait_for(f'{names.USAGE_CPU}{{lease="{LEASE}"}}')
            yield server


def is_the_allocators(panel) -> bool:
    return "promalloc_allocator_" in expression(panel)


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


def test_the_exporters_panels_have_data(prometheus):
    values = {panel["title"]: shown(prometheus, panel) for panel in PANELS if not is_the_allocators(panel)}
    assert [title for title, series in values.items() if not any(map(math.isfinite, series.values()))] == []


def test_the_allocators_panels_are_accepted(prometheus):
    # An invalid query raises; a valid one is empty, as no allocator is scraped.
    values = [shown(prometheus, panel) for panel in PANELS if is_the_allocators(panel)]
    assert values
    assert not any(values)


def test_panels_name_the_card_and_the_lease(prometheus):
    assert shown(prometheus, titled("GPU load"))["dgx-1 GPU 1"] == 0.97
    assert shown(prometheus, titled("GPU memory by lease")) == {LEASE: 100 * MIB, "no lease": 61430 * MIB}
    assert shown(prometheus, titled("Unhealthy GPUs")) == {"": 1}
    (fault,) = prometheus.query(expression(titled("GPU faults")))
    assert (fault.labels["node"], fault.labels["index"]) == ("dgx-1", "3")


def test_the_node_variable_filters(prometheus):
    assert shown(prometheus, titled("RAM in use")).keys() == {"dgx-1", "cpu-1"}
    assert shown(prometheus, titled("RAM in use"), node="cpu-1").keys() == {"cpu-1"}
    assert shown(prometheus, titled("GPU load"), node="cpu-1") == {}
