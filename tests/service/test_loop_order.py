"""The background loops run in seeded random order between calls, and no order breaks the allocator."""

import random
from collections import Counter

import pytest

from tests.support.cluster import node

REQUESTS = [
    {"gpus": 1},
    {"gpus": 0.5},
    {"gpus": 4},
    {"gpus": 2, "workers": 3},
    {"gpus": 0.5, "workers": 3, "colocate": True},
    {"total": {"gpus": 6}},
]
RULES = "version: 1\ntelemetry: {probe: disabled}\nquotas: [{user: '*', gpus: 8}]"


def live_leases(cluster):
    return cluster.get("/leases")["leases"]


def check_nothing_is_granted_twice(cluster):
    shares, by_user = Counter(), Counter()
    for lease in live_leases(cluster):
        for gpu in (gpu for member in lease["members"] for gpu in member["gpus"]):
            shares[gpu["uuid"]] += gpu["share"]
            by_user[lease["user"]] += gpu["share"]
    assert max(shares.values(), default=0) <= 1 and max(by_user.values(), default=0) <= 8


@pytest.mark.parametrize("seed", range(6))
def test_in_any_order_nothing_is_granted_twice_or_lost_and_every_job_starts(make_cluster, seed):
    chance, cluster = random.Random(seed), make_cluster(*(node(name, 4) for name in "abc"), rules=RULES)
    loops, kept, ever = [loop.name for loop in cluster.service.loops()], {}, []
    for _ in range(120):
        cluster.run_loops(*chance.sample(loops, chance.randrange(4)))
        cluster.now += chance.random()
        cluster.take_samples()
        action = chance.choices(["ask", "release", "restart"], [10, 7, 1])[0]
        if action == "ask":
            reply = cluster.ask(**chance.choice(REQUESTS), user=chance.choice("xyz"), ttl="1h", wait=True)
            assert reply.json.get("code") in (None, "telemetry_stale"), reply.text
            if "lease" in reply.json:
                kept[reply.json["lease"]] = reply.json
        elif action == "release" and kept:
            cluster.release(kept.pop(chance.choice(list(kept))), stopped=chance.random() < 0.5)
        elif action == "restart":
            cluster.close()
            cluster._open()
        assert {lease["lease"] for lease in live_leases(cluster)} == kept.keys()
        check_nothing_is_granted_twice(cluster)
        assert cluster.get("/events?kind=node,gpu,reboot")["events"] == []

    for _ in range(2 * len(kept) + 2):
        cluster.now += 5
        cluster.take_samples()
        cluster.run_loops(*chance.sample(loops, len(loops)))
        check_nothing_is_granted_twice(cluster)
        ever += [cluster.release(each, stopped=True) for each in live_leases(cluster) if each["members"]]
    assert {lease["lease"] for lease in ever} == kept.keys()
    cluster.scrape()
    assert [cluster.gpus(name) for name in "abc"] == [["free"] * 4] * 3
