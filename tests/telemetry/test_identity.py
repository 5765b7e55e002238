"""A node is its name and a GPU its UUID, whatever labels and targets Prometheus puts round them."""

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process, SimulatedGpu, SimulatedNode
from tests.support.cluster import indices, node
from tests.telemetry.nodes import MINIMAL, TextNode, scraped
from tests.telemetry.reader import rules_for

DOUBLED, ALIASED = node("doubled", 2), node("aliased", 1)
NAMESAKE = SimulatedNode("twin", [SimulatedGpu("GPU-other")], address="127.0.2.2")
SHADOWED = node("shadowed", 2, labels={"rack": "by-exporter", "pool": "by-exporter"})
SHADOWED.gpus[0].processes.append(Process("someone", 40 * GIB))
SHADOWING = dict.fromkeys(["node", "uuid", "index", "model", "address", "user", "lease", "rack"], "by-target")
JOBS = {
    "minimal": [TextNode(MINIMAL)],
    "shadowed": [(SHADOWED, SHADOWING | {"pool": "by-target", "room": "by-target"})],
    "doubled": [(DOUBLED, {"replica": "a", "rack": "r1"}), (DOUBLED, {"replica": "b", "rack": "r1"})],
    "aliased": [(ALIASED, {"instance": "by-name:10835"}), (ALIASED, {"instance": "192.0.2.9:10835"})],
    "one-name": [node("twin", 1), NAMESAKE],
    "one-uuid": [
        SimulatedNode(name, [SimulatedGpu("GPU-cloned"), SimulatedGpu(f"GPU-{name}")]) for name in ("a", "b")
    ],
    "foreign": [(TextNode("node_load1 1\n"), {"instance": "other"})],
}


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with scraped(tmp_path_factory.mktemp("prometheus"), JOBS) as server:
        yield server


def test_the_minimal_series_make_a_node_usable(prometheus, make_reader):
    reader = make_reader(prometheus.url, rules_for("minimal"))
    reader.until_states(plain="ready")
    (member,) = reader.dry_run(gpus=1, gpu_model="L4", cpus=6, memory="32GiB")["members"]
    assert (member["address"], member["gpus"][0]["uuid"]) == ("127.0.2.7", "GPU-plain")
    assert reader.dry_run(cpus=7)["code"] == reader.dry_run(memory="33GiB")["code"] == "busy"


def test_target_labels_do_not_hide_the_exporters_own(prometheus, make_reader):
    assert prometheus.query('promalloc_node_info{exported_node="shadowed",node="by-target"}')
    reader = make_reader(prometheus.url, rules_for("shadowed"))
    reader.until_states(shadowed="ready")
    placed = reader.dry_run(gpus=1, gpu_model="H100")
    assert (placed["head"]["address"], indices(placed)) == (SHADOWED.address, [1])
    assert placed["members"][0]["gpus"][0]["uuid"] == "GPU-shadowed-1"


def test_labels_come_from_the_target_then_the_exporter_then_the_rules(prometheus, make_reader):
    entry = "nodes: [{match: {name: shadowed}, labels: {pool: by-rules}}]"
    reader = make_reader(prometheus.url, rules_for("shadowed", entry))
    reader.until_states(shadowed="ready")
    labels = reader.nodes()["shadowed"]["labels"]
    assert [labels[key] for key in ("room", "rack", "pool")] == ["by-target", "by-exporter", "by-rules"]


def test_signals_find_their_node_and_gpu_under_target_labels(prometheus, make_reader):
    signals = """
signals:
  alive: {query: 'up{job="shadowed"}'}
  used: {query: 'promalloc_gpu_memory_used_bytes{job="shadowed"}'}
rules: [{name: busy-gpus-only, require: {signal.alive: {min: 1}, signal.used: {min: 1}}}]
"""
    reader = make_reader(prometheus.url, rules_for("shadowed", signals))
    reader.until(lambda: "members" in reader.dry_run(vram="1GiB"))
    assert indices(reader.dry_run(vram="1GiB")) == [0]


def test_replicas_that_double_every_series_give_one_node(prometheus, make_reader):
    reader = make_reader(prometheus.url, rules_for("doubled"))
    reader.until(
        lambda: reader.gpus("doubled") == ["free"] * 2 and "replica" not in labels(reader, "doubled")
    )
    cluster = reader.http.get("/cluster").json
    assert (cluster["nodes"], cluster["gpus"], cluster["cpus"]) == (1, 2, 64)
    assert labels(reader, "doubled")["rack"] == "r1"


def labels(reader, name):
    return reader.nodes()[name]["labels"]


def test_one_machine_at_two_addresses_is_one_node(prometheus, make_reader):
    reader = make_reader(prometheus.url, rules_for("aliased"))
    # Otherwise the label, and the stored inventory with it, would change at every scrape.
    reader.until(
        lambda: reader.states() == {"aliased": "ready"} and "instance" not in labels(reader, "aliased")
    )
    assert reader.gpus("aliased") == ["free"]


def test_two_machines_with_one_name_get_no_work_until_one_is_renamed(prometheus, make_reader):
    reader = make_reader(prometheus.url, rules_for("one-name"))
    reader.until_states(twin="stale")
    assert "give each its own --node" in reader.nodes()["twin"]["reason"]
    assert reader.dry_run(cpus=1)["code"] == "busy"

    NAMESAKE.name = "renamed"
    reader.until(lambda: "members" in reader.dry_run(workers=2, gpus=1))
    assert [gpu["uuid"] for gpu in reader.nodes()["twin"]["gpus"]] == ["GPU-twin-0"]


def test_two_nodes_that_report_one_uuid_get_no_work(prometheus, make_reader):
    reader = make_reader(prometheus.url, rules_for("one-uuid"))
    reader.until_states(a="stale", b="stale")
    assert "a and b, report the GPU GPU-cloned" in reader.nodes()["b"]["reason"]
    assert reader.gpus("a") == reader.gpus("b") == ["unknown", "unknown"]
    assert "members" not in reader.dry_run(cpus=1)


def test_a_target_that_is_another_exporter_says_so(prometheus, make_reader):
    reader = make_reader(prometheus.url, rules_for("foreign"))
    reader.until(lambda: "is it a promalloc exporter?" in reader.readiness()["detail"])
    assert reader.states() == {"other": "provisioning"}
