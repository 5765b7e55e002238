"""What changed while Prometheus was stopped lingers in its instant queries for five minutes."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from promalloc.site.demo import simulated_exporters
from tests.support.cluster import node
from tests.support.prometheus import Prometheus, Target
from tests.telemetry.proxy import running_proxy
from tests.telemetry.reader import Reader, rules_for

RULES = rules_for(stale_after="4s")


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    """`veteran` read it before the restart too."""
    directory = tmp_path_factory.mktemp("restart")
    shrunk = node("shrunk", 2)
    with simulated_exporters([node("removed", 1), node("moved", 1), shrunk]) as (removed, moved, kept):
        targets = [Target.simulated(removed), Target.simulated(moved, rack="old"), Target.simulated(kept)]
        with (
            Prometheus(directory, targets) as prometheus,
            closing(Reader(directory / "reader", prometheus.url, RULES)) as veteran,
        ):

            def stopped_with_all_up():
                prometheus.stop()
                prometheus.set_targets([])
                prometheus.start()
                if len(prometheus.query("up == 1")) == 3:
                    return True
                prometheus.set_targets(targets)  # a busy machine failed the last scrape
                return False

            veteran.until_states(removed="ready", moved="ready", shrunk="ready")
            while not stopped_with_all_up():
                veteran.until_newer_scrape("removed")
            shrunk.gpus.pop()
            prometheus.set_targets([Target.simulated(moved, rack="new"), Target.simulated(kept)])
            veteran.until_newer_scrape("moved")
            veteran.until_newer_scrape("shrunk")
            yield SimpleNamespace(prometheus=prometheus, veteran=veteran, removed=removed)


@pytest.fixture(params=["running through the restart", "started after it"])
def reader(request, restarted, make_reader):
    if request.param == "started after it":
        return make_reader(restarted.prometheus.url, RULES)
    return restarted.veteran


def test_a_removed_node_gets_no_work(restarted, reader):
    assert restarted.prometheus.query(f'up{{instance="{restarted.removed}"}} == 1')
    reader.until(lambda: [name for name, s in reader.states().items() if s == "ready"] == ["moved", "shrunk"])
    (gone,) = (each for each in reader.nodes().values() if each["state"] != "ready")
    assert "old" in gone["reason"]
    assert "members" in reader.dry_run(workers=2, gpus=1)
    assert "members" not in reader.dry_run(workers=3, gpus=1)


def test_a_relabelled_node_counts_once_with_its_new_label(restarted, reader):
    assert len(restarted.prometheus.query('promalloc_node_info{node="moved"}')) == 2
    reader.until(lambda: "members" in reader.dry_run(gpus=1, select={"rack": "new"}))
    assert reader.gpus("moved") == ["free"]
    assert reader.dry_run(gpus=1, select={"rack": "old"})["code"] == "never_fits"


def test_a_lost_gpu_is_not_offered_beside_a_fresh_up(restarted, reader):
    assert restarted.prometheus.query('promalloc_gpu_healthy{uuid="GPU-shrunk-1"} == 1')
    reader.until(lambda: reader.gpus("shrunk") == ["free"])
    assert reader.dry_run(gpus=2)["code"] == "never_fits"


def test_a_known_node_is_lost_once_prometheus_no_longer_lists_it(restarted, make_reader):
    with running_proxy(restarted.prometheus.url) as proxy:
        reader = make_reader(proxy.url, rules_for(stale_after="5m"))
        reader.until(lambda: "removed" in reader.states())

        def five_minutes_on(query):
            status, reply = query.forward()
            result = reply["data"]["result"]
            result[:] = [each for each in result if each["metric"]["instance"] != restarted.removed]
            return status, reply

        proxy.answer = five_minutes_on
        reader.until_states(removed="lost", moved="ready", shrunk="ready")
        assert reader.dry_run(workers=3, gpus=1)["code"] == "busy"
