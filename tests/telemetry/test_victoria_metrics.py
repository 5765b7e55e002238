"""The real VictoriaMetrics in place of Prometheus."""

import pytest

from promalloc.site.demo import simulated_exporters
from promalloc.telemetry.shards import SHARD_TARGETS
from tests.support.cluster import node
from tests.support.prometheus import Target
from tests.support.victoria import victoria_metrics
from tests.telemetry.nodes import MINIMAL, TextNode
from tests.telemetry.other_exporters import Dcgm, NodeExporter
from tests.telemetry.reader import rules_for
from tests.telemetry.test_shards import AWKWARD

STEADY, FAILING, SILENT = node("steady", 2), node("failing", 1), TextNode(MINIMAL)
THIRD_PARTY = {"127.0.0.2:9100": NodeExporter("joined"), "127.0.0.2:9400": Dcgm("joined", 1)}
LARGE = {
    instance: TextNode(MINIMAL.replace("plain", f"n{at}"))
    for at, instance in enumerate([*AWKWARD, *(f"host-{each}:10835" for each in range(SHARD_TARGETS))])
}
JOBS = {
    "promalloc": {"steady": STEADY, "failing": FAILING, "silent": SILENT},
    "large": LARGE | THIRD_PARTY,
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    entries = [(job, instance, each) for job, fleet in JOBS.items() for instance, each in fleet.items()]
    with simulated_exporters([each for _, _, each in entries]) as addresses:
        targets = [
            Target.simulated(address, job, instance=instance)
            for (job, instance, _), address in zip(entries, addresses, strict=True)
        ]
        with victoria_metrics(tmp_path_factory.mktemp("victoria"), targets) as served:
            yield served


def test_a_mixed_fleet_is_read_in_shards(url, make_reader):
    reader = make_reader(url, rules_for("large", sources=["promalloc", "dcgm"]))
    reader.until(lambda: reader.http.get("/cluster").json["free_gpus"] == len(LARGE) + 1)
    assert set(reader.states()) == {f"n{at}" for at in range(len(LARGE))} | {"joined"}


def test_a_grant_a_lost_gpu_a_dead_node_and_old_data(url, make_reader):
    reader = make_reader(url, rules_for(stale_after="6s"))
    reader.until_states(steady="ready", failing="ready", plain="ready")
    reader.until(lambda: reader.http.post("/allocate", json={"gpus": 2}).status_code == 201)
    assert reader.gpus("steady") == ["leased", "leased"]

    FAILING.up, SILENT.text = False, "something_else 1\n"
    del STEADY.gpus[1]
    reader.until(
        lambda: (
            reader.states() == {"steady": "ready", "failing": "down", "plain": "stale"}
            and reader.gpus("steady") == ["leased"]
        )
    )
    assert reader.dry_run(gpus=1)["code"] == "busy"
    reader.skew = 60
    assert reader.dry_run(cpus=1)["code"] == "telemetry_stale"
