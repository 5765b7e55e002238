"""A large fleet's GPUs are not read in full at each scrape, and yet every change shows in the next."""

import time
from collections import Counter
from contextlib import suppress
from copy import deepcopy

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process, SimulatedGpu, simulated_exporters
from promalloc.telemetry import prometheus, target
from promalloc.telemetry.assembler import assemble
from promalloc.telemetry.direct import parse_scrape
from promalloc.telemetry.prometheus_api import PrometheusAccess, PrometheusClient, TimeSeries
from promalloc.telemetry.scrape import GPU_INVENTORY, METRICS
from promalloc.telemetry.shards import with_same_series
from promalloc.telemetry.source import TelemetryError
from tests.rules.loading import load
from tests.support.cluster import node
from tests.support.prometheus import Prometheus, Target
from tests.support.victoria import victoria_metrics
from tests.support.waiting import wait_until
from tests.telemetry.reader import rules_for

CHANGES = {
    "nothing": lambda host: None,
    "reading": lambda host: setattr(host.gpus[0], "unlisted_use", 9 * GIB),
    "process": lambda host: host.gpus[0].processes.append(Process("someone", GIB)),
    "fault": lambda host: setattr(host.gpus[0], "fault", "xid_79"),
    "vanished": lambda host: host.gpus.pop(),
    "added": lambda host: host.gpus.append(SimulatedGpu("GPU-more")),
    "swapped": lambda host: setattr(host.gpus[0], "uuid", "GPU-other"),
    "renumbered": lambda host: host.gpus.reverse(),
    "model": lambda host: setattr(host.gpus[0], "model", "NVIDIA H200"),
    "size": lambda host: setattr(host.gpus[0], "memory", 70 * GIB),
    "reserve": lambda host: setattr(host.gpus[0], "reserved", GIB),
    "mode": lambda host: setattr(host.gpus[0], "compute_mode", 3),
    "unlinked": lambda host: setattr(host.gpus[0], "links", ()),
    "split": lambda host: host.gpus[0].slices.append(SimulatedGpu("MIG-1", "3g.40gb", 40 * GIB)),
    "label": lambda host: host.labels.update(rack="b"),
    "reboot": lambda host: (setattr(host, "booted_at", 1.8e9), setattr(host.gpus[0], "numa", 1)),
}


class Changing:
    """Simulates a node that changes once. Its free disk is 0 before the change, and 1 after."""

    up = True

    def __init__(self, name):
        before = node(name, 2, gpu={"links": (0, 1), "numa": 0}, labels={"rack": "a"}, disk_free=0)
        after = deepcopy(before)
        CHANGES[name](after)
        after.disk_free = 1
        self.texts, self.changed = (before.exposition(), after.exposition()), False

    def exposition(self):
        return self.texts[self.changed]


@pytest.fixture(params=["prometheus", "victoria"])
def fleet(request, tmp_path):
    nodes = {name: Changing(name) for name in CHANGES}
    with simulated_exporters(list(nodes.values())) as addresses:
        targets = [Target.simulated(at, instance=name) for name, at in zip(nodes, addresses, strict=True)]
        if request.param == "victoria":
            with victoria_metrics(tmp_path, targets) as url:
                yield nodes, url, False  # it shows a new series a second or two after the others
        else:
            with Prometheus(tmp_path, targets, scrape_interval=1) as server:
                yield nodes, server.url, True


def test_each_scrape_reads_as_it_would_in_full(fleet, monkeypatch):
    nodes, url, is_exact_at_once = fleet
    monkeypatch.setattr(prometheus, "SHARD_TARGETS", 0)
    monkeypatch.setattr(target, "INVENTORY_PERIOD", 2**40)
    source, policy = (
        prometheus.PrometheusSource(PrometheusClient(PrometheusAccess(url)), time.time, ()),
        load(rules_for()),
    )
    read_without_inventory, ingest_readings = set(), target.Target.ingest_readings

    def noting(self, scrape):
        ingest_readings(self, scrape)
        if not self.has_unread_scrape:
            read_without_inventory.add((self.instance, self.report().sample.disk_free))

    monkeypatch.setattr(target.Target, "ingest_readings", noting)

    def is_exact(report):
        name, sample = report.spec.instance, report.sample
        scrape = parse_scrape(nodes[name].texts[sample.disk_free])
        return (report.spec, sample) == assemble(
            scrape, {"job": "promalloc", "instance": name}, sample.taken_at
        )

    def all_read_without_inventory(form):
        with suppress(TelemetryError):
            wrong = [each for each in source.read(policy).reports if each.sample and not is_exact(each)]
            assert not (wrong and is_exact_at_once), wrong
            return not wrong and read_without_inventory >= {(name, form) for name in nodes}

    wait_until(lambda: all_read_without_inventory(0), 90, interval=0.2)
    for each in nodes.values():
        each.changed = True
    wait_until(lambda: all_read_without_inventory(1), 90, interval=0.2)


@pytest.mark.parametrize(
    ("added", "counts", "same"),
    [
        ("000", "999", True),
        ("900", "999", False),
        ("010", "999", False),  # in a scrape that was never read
        ("000", "988", False),
        ("000", "909", False),  # an outage
        ("000", "-99", False),
        ("000", "99-", False),
        ("0-0", "999", False),
        ("---", "---", False),
    ],
)
def test_series_are_unchanged_only_if_every_scrape_since_the_last_read_shows_it(added, counts, same):
    known = target.Target({"instance": "a"}, was_up=True)
    known.sample_timestamp, known.timestamp = 0, 2
    scrape_counts = [
        TimeSeries(
            {"__name__": name, "instance": "a"}, None, [each for each in enumerate(texts) if each[1] != "-"]
        )
        for name, texts in (("scrape_series_added", added), ("scrape_samples_scraped", counts))
    ]
    assert with_same_series([known], scrape_counts) == [known] * same


@pytest.mark.parametrize(
    "change",
    [
        {"reserved": 78 * GIB},
        {"reserved": -9 * GIB},
        {"unlisted_use": -9 * GIB, "processes": [Process("ann", 9 * GIB)]},
    ],
)
def test_a_contradiction_is_found_without_the_inventory_too(change):
    known = target.Target({"instance": "a"}, was_up=True)
    known.record_scrape(0, 0, up=True)
    known.ingest(parse_scrape(node("a", 1, gpu={"reserved": 0}).exposition()))
    known.record_scrape(15, 15, up=True)
    known.ingest_readings(parse_scrape(node("a", 1, gpu=change).exposition(), METRICS - GPU_INVENTORY))
    assert known.has_unread_scrape or known.report().sample.gpus["GPU-a-0"].healthy is None


def test_inventories_expire_at_different_times():
    scrape, due = parse_scrape(node("a", 1).exposition()), Counter()
    for number in range(200):
        each = target.Target({"instance": f"host-{number}"}, was_up=True)
        each.record_scrape(0, 0, up=True)
        each.ingest(scrape)
        while each.has_current_inventory:
            each.record_scrape(each.timestamp + 15, 0, up=True)
        due[each.timestamp] += 1
    assert max(due) <= target.INVENTORY_PERIOD and max(due.values()) < 20
