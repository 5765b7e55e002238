"""Random traffic on two allocators that share a database, checked against a count of the test's own."""

import random
from collections import Counter

import pytest

from tests.support.cluster import Cluster, node

RULES = "version: 1\nquotas: [{team: x, gpus: 6}, {user: '*', cpus: 20}]\nqueue: {hold_for: 1d}"


def some_request(rng):
    return {
        "gpus": rng.choice([0.25, 0.5, 1, 1, 2, 4]),
        "cpus": rng.choice([1, 4, 8]),
        "workers": rng.choice([1, 1, 2]),
        "team": rng.choice("xyz"),
        "user": rng.choice("pq"),
        "priority": rng.choice([0, 0, 1]),
        "max_runtime": rng.choice([None, "1h", "5h"]),
        "ttl": "1d",
        "wait": rng.random() < 0.7,
    }


def check(cluster, asked):
    leases = cluster.get("/leases")["leases"]
    held = Counter()
    for lease in leases:
        for member in lease["members"]:
            held.update({member["node"]: member["cpus"], lease["user"]: member["cpus"]})
            for gpu in member["gpus"]:
                held.update({gpu["uuid"]: gpu["share"], lease["team"]: gpu["share"]})
    limits = {"a": 16, "b": 16, "c": 16, "p": 20, "q": 20, "x": 6, "y": 12, "z": 12}
    assert all(amount <= limits.get(name, 1) for name, amount in held.items()), held
    waiting = sorted((each for each in leases if each["queue"]), key=lambda each: each["queue"]["position"])
    assert [each["queue"]["position"] for each in waiting] == list(range(1, len(waiting) + 1))
    assert sorted(waiting, key=lambda each: -each["priority"]) == waiting
    assert all(each["queue"]["blocked_by"] for each in waiting), "one that fits was not started"
    unlimited = [each for each in waiting if "has a quota" not in each["queue"]["blocked_by"]["detail"]]
    holds = {each["lease"]: hold for each in waiting if (hold := each["queue"]["hold"]) and hold["nodes"]}
    if not any(hold["starts_by"] for hold in holds.values()):
        assert list(holds) == [each["lease"] for each in unlimited[:1]], asked
    return leases


@pytest.mark.parametrize("seed", range(2))
def test_the_queue_keeps_its_promises_and_empties(make_cluster, seed):
    rng, first = (
        random.Random(seed),
        make_cluster(*(node(name, gpus=4, cpus=16) for name in "abc"), rules=RULES),
    )
    second = Cluster(first.database.parent, first.nodes.values(), RULES)
    leases = []
    for step in range(400):
        cluster, asked = rng.choice([first, second]), None
        if step < 60 and rng.random() < 0.65:
            cluster.ask(**(asked := some_request(rng)))
        elif running := [each for each in leases if step < 60 or each["members"]]:
            cluster.release(rng.choice(running), stopped=True)
        elif step >= 60:
            break
        cluster.wait(0)
        leases = check(cluster, asked)
    second.close()
    assert leases == []
