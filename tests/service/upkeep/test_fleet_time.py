"""The usage report accounts for every GPU-hour of the fleet."""

from collections import Counter
from random import Random

import pytest

from promalloc.model.periods import Period
from promalloc.model.units import GIB
from promalloc.service.upkeep import meter
from promalloc.site.demo import Process, SimulatedGpu
from tests.support.cluster import node

PARTS = ("granted", "hand_started", "idle", "unavailable")


def parts(row):
    return {name: row[f"{name}_gpu_hours"] for name in PARTS}


def test_a_month_adds_up_to_the_fleet_and_each_part_is_right(make_cluster, monkeypatch):
    """The meter counts once in each step of two hours here, and not once a minute."""
    step, random, truth = 7200, Random(1), Counter()
    monkeypatch.setattr(meter, "READING_SPAN", 2 * step)
    cluster = make_cluster(
        node("a", 4),
        node("b", 4),
        node("c", 2, gpu={"model": "NVIDIA L40S"}),
        rules="version: 1\ntelemetry: {steady_for: 0s}",
    )
    cluster.scrape(after=Period.MONTH.end(cluster.now) - cluster.now)
    cluster.run_loops("usage")
    gpus, leases = [(host, gpu) for host in cluster.nodes.values() for gpu in host.gpus], []
    for _ in range(28 * 86400 // step):
        shares = Counter()
        if leases and random.random() < 0.4:
            cluster.release(leases.pop(random.randrange(len(leases))), stopped=True)
        if (
            reply := cluster.ask(gpus=random.choice((0.25, 1, 2, 4)), ttl="40d", user="ann")
        ).status_code == 201:
            leases.append(reply.json)
        for grant in (gpu for lease in leases for gpu in lease["members"][0]["gpus"]):
            shares[grant["uuid"]] += grant["share"]
        host, gpu = random.choice(gpus)
        host.up, gpu.fault = random.random() > 0.1, "xid_48" if random.random() < 0.1 else None
        gpu.processes = [Process("bob", GIB)] if random.random() < 0.4 else []
        for host, gpu in gpus:
            rest = "unavailable" if gpu.fault or not host.up else "hand_started" if gpu.processes else "idle"
            truth.update(
                {"granted": shares[gpu.uuid] * step / 3600, rest: (1 - shares[gpu.uuid]) * step / 3600}
            )
        cluster.scrape(after=step)
        cluster.run_loops("usage")
    report = cluster.get("/usage?by=gpu_model&since=2027-02-01&until=2027-02-28")
    assert sum(parts(report["total"]).values()) == pytest.approx(10 * 28 * 24, rel=0.001)
    assert [row["fleet_gpu_hours"] for row in report["usage"]] == pytest.approx([8 * 672, 2 * 672], rel=0.001)
    assert min(truth.values()) > 100
    assert parts(report["total"]) == pytest.approx(truth, rel=0.005)


def test_hours_have_their_model_s_price_and_hand_started_ones_their_login(make_cluster):
    mig = node("mig", 1, gpu={"model": "NVIDIA A100-SXM4-40GB"})
    mig.gpus[0].slices = [SimulatedGpu(f"MIG-{at}", "3g.20gb", 19 * GIB, 0) for at in range(2)]
    rules = "version: 1\nprices: {H100 80GB: 4, H100: 3, 3g.20gb: 0.5, A100 SXM4 40GB: 2}"
    cluster = make_cluster(node("a", 4), mig, node("z", 1, gpu={"model": "Tesla T4"}), rules=rules)
    cluster.scrape(after=10)
    cluster.run_loops("usage")
    for request in (
        {"gpus": 2, "gpu_model": "H100"},
        {"gpus": 1, "gpu_model": "3g.20gb"},
        {"gpus": 1, "gpu_model": "T4"},
    ):
        cluster.grant(user="ann", ttl="1d", **request)
    cluster.nodes["a"].gpus[3].processes.append(Process("bob", GIB))
    for _ in range(60):
        cluster.scrape(after=60)
        cluster.run_loops("usage")
    report = cluster.get("/usage?by=user")
    costs = [figure for row in report["usage"] for figure in (row["cost"], row["hand_started_cost"])]
    assert costs == pytest.approx([8.5, 0, 0, 4], abs=0.02)
    assert [(row["user"], row["idle_gpu_hours"]) for row in report["usage"]] == [("ann", None), ("bob", None)]
    assert (report["total"]["fleet_gpu_hours"], report["unpriced"]) == (
        pytest.approx(7, abs=0.03),
        ["Tesla T4"],
    )


def test_time_with_no_allocator_was_unavailable_unless_it_was_granted(make_cluster):
    cluster = make_cluster(node("a", 4))
    cluster.run_loops("usage")
    cluster.grant(gpus=1, ttl="1d")
    cluster.now += 36000
    cluster.restart()
    cluster.run_loops("usage")
    assert parts(cluster.get("/usage")["total"]) == pytest.approx(
        dict(zip(PARTS, (10, 0, 0, 30), strict=True)), abs=0.1
    )
