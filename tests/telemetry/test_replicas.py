"""Two servers behind one address. One of them stopped scraping, and still shows the GPU as idle."""

from itertools import cycle
from types import SimpleNamespace

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process, simulated_exporters
from tests.support.cluster import node
from tests.support.prometheus import Prometheus, Target
from tests.telemetry.reader import rules_for

RULES = rules_for(stale_after="5m")


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    machine = node("a", 1)
    with simulated_exporters([machine]) as (address,):
        targets = [Target.simulated(address)]
        with (
            Prometheus(tmp_path_factory.mktemp("behind"), targets, scrape_interval=1) as behind,
            Prometheus(tmp_path_factory.mktemp("current"), targets) as current,
        ):
            behind.wait_for("up == 1", 60)
            behind.stop()
            behind.set_targets([])
            behind.start()
            machine.gpus[0].processes.append(Process("someone", 40 * GIB))
            current.wait_for("promalloc_gpu_memory_used_bytes > 0", 60)
            yield SimpleNamespace(current=current, behind=behind)


@pytest.fixture
def prometheus(replicas):
    return replicas.current


def test_a_replica_that_is_behind_does_not_bring_an_old_reading_back(replicas, proxy, make_reader):
    reader = make_reader(proxy.url, RULES)
    reader.until(lambda: reader.gpus("a") == ["foreign"])
    newest = reader.sampled_at("a")

    proxy.upstream = replicas.behind.url
    reader.refresh()
    assert not replicas.behind.query("promalloc_gpu_memory_used_bytes > 0")
    assert (reader.gpus("a"), reader.sampled_at("a")) == (["foreign"], newest)


def test_time_only_moves_on_when_replicas_answer_in_turn(replicas, proxy, make_reader):
    reader = make_reader(proxy.url, RULES)
    reader.until(lambda: reader.gpus("a") == ["foreign"])
    turns, times = cycle([replicas.behind.url, replicas.current.url]), []

    def in_turn(query):
        query.upstream = next(turns)
        return query.forward()

    def has_seen_three_scrapes():
        assert "members" not in reader.dry_run(gpus=1)
        times.append(reader.sampled_at("a"))
        return len(set(times)) >= 3

    proxy.answer = in_turn
    reader.until(has_seen_three_scrapes)
    assert times == sorted(times)
