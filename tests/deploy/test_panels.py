"""Runs every panel's query on a real Prometheus that scrapes the demo's nodes and a real allocator."""

import math
import re

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process, mixed_fleet, simulated_exporters
from tests.deploy.dashboards import DASHBOARDS, PANELS, expression
from tests.live.harness import granted, release
from tests.support.allocator import Allocator
from tests.support.prometheus import Prometheus, Target
from tests.support.waiting import wait_until

ODD_NAME = 'a.*"} or up{x="\\|\'$node'
FAULTY_NODE = "demo-08-a100"


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Runs the demo with a row for each problem table: a dead node, leases in trouble, and a queue."""
    nodes = mixed_fleet(10)
    nodes[3].name, nodes[8].name = ODD_NAME, "back`tick"
    server = Prometheus(tmp_path_factory.mktemp("prometheus"), scrape_interval=1)
    allocator = Allocator(tmp_path_factory.mktemp("allocator"), f"--prometheus={server.url}")
    with simulated_exporters(nodes) as addresses:
        server.set_targets(
            [*map(Target.simulated, addresses), Target(allocator.address, job="promalloc-allocator")]
        )
        with server, allocator:
            server.wait_for("promalloc_allocator_requests_total", 60)  # a rate needs a scrape from before
            allocator.wait_for_nodes(len(nodes))
            granted(allocator, gpus=2, user="ada", select={"node": nodes[0].name})
            greedy = granted(allocator, gpus=1, memory="1GiB", user="bo", select={"node": FAULTY_NODE})
            nodes[7].processes.append(Process("bo", 3 * GIB, greedy["lease"], cpus=1))
            gpu = nodes[7].gpus[greedy["members"][0]["gpus"][0]["index"]]
            gpu.processes.append(Process("bo", 5 * GIB, greedy["lease"]))
            on_cpus = {"cpus": 60, "user": "cy", "team": "data", "select": {"node": nodes[4].name}}
            first = granted(allocator, **on_cpus)
            for _ in range(2):
                assert allocator.ask(**on_cpus, wait=True).status_code == 202
            release(allocator, first, stopped="true")
            wait_until(lambda: allocator.get("/cluster")["queued"] == 1)
            nodes[4].up = False
            yield server


def shown(prometheus: Prometheus, panel, node: str | None = None) -> dict[str, float]:
    """Returns the panel's values, by the text of their legend or table row."""
    legend = re.sub(r"{{(\w+)}}", r"{\1}", panel["targets"][0].get("legendFormat", ""))
    samples = prometheus.query(expression(panel, node))
    values = {legend.format_map(s.labels) or " ".join(s.labels.values()): s.value for s in samples}
    assert len(values) == len(samples), f"{panel['title']}: two series share a legend"
    return values


def titled(title: str):
    (panel,) = (panel for panel in PANELS if panel["title"] == title)
    return panel


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_panel_has_data(prometheus, panel):
    node = FAULTY_NODE if panel["dashboard"] == "promalloc-node" else None
    wait_until(
        lambda: any(map(math.isfinite, shown(prometheus, panel, node).values())), what=expression(panel)
    )


def test_panels_count_the_leases_and_their_gpus(prometheus):
    wait_until(lambda: shown(prometheus, titled("Active leases")) == {"": 3})
    wait_until(lambda: shown(prometheus, titled("Leased GPUs")) == {"": 3})
    wait_until(lambda: shown(prometheus, titled("GPUs granted by user")) == {"ada": 2, "bo": 1})
    wait_until(lambda: shown(prometheus, titled("Requests by outcome")).get("granted"))
    wait_until(lambda: list(shown(prometheus, titled("Leases using more than granted")).values()) == [3])


def test_panels_say_who_waits_and_what_is_in_trouble(prometheus):
    wait_until(lambda: shown(prometheus, titled("Waiting jobs")) == {"": 1})
    wait_until(lambda: list(shown(prometheus, titled("Longest wait by user"))) == ["data cy"])
    wait_until(lambda: shown(prometheus, titled("GPUs held by team")) == {"no team": 3})
    wait_until(lambda: "node_silent cy" in "".join(shown(prometheus, titled("Leases in trouble"))))


def test_panels_name_the_node_and_the_gpu(prometheus):
    wait_until(lambda: shown(prometheus, titled("Node problems")) == {"demo-05-cpu down": 1})
    wait_until(lambda: shown(prometheus, titled("GPU utilization"), "demo-02-a100").get("GPU 1") == 0.9)
    wait_until(lambda: shown(prometheus, titled("Node's GPU memory by user"), FAULTY_NODE) == {"bo": 5 * GIB})
    wait_until(
        lambda: shown(prometheus, titled("GPU faults"), FAULTY_NODE) == {"3 xid_79 GPU-simulated-8-3": 1}
    )
    assert shown(prometheus, titled("GPU faults"), "demo-02-a100") == {}


def test_a_node_name_cannot_inject_promql(prometheus):
    wait_until(lambda: shown(prometheus, titled("RAM in use"), ODD_NAME).keys() == {ODD_NAME})
    for panel in PANELS:
        assert {s.labels.get("node", ODD_NAME) for s in prometheus.query(expression(panel, ODD_NAME))} <= {
            ODD_NAME
        }


@pytest.mark.parametrize(
    "dashboard",
    [each for each in DASHBOARDS if each["uid"] != "promalloc-sharing"],
    ids=lambda dashboard: dashboard["uid"],
)
def test_a_node_name_with_a_backtick_is_not_selectable(prometheus, dashboard):
    (choice,) = (each for each in dashboard["templating"]["list"] if each["name"] == "node")
    series = re.fullmatch(r"label_values\((.*), node\)", choice["query"])[1]
    wait_until(lambda: len(prometheus.query(series)) == 8)  # the dead node is left out too
    assert "back`tick" not in {sample.labels["node"] for sample in prometheus.query(series)}
