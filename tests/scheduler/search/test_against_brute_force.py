"""On small random clusters: a placement that exists is found, and a total is on the fewest nodes."""

import os
from collections import Counter
from itertools import combinations, product
from random import Random

import numpy as np
import pytest

from promalloc.scheduler.search.budget import Budget
from promalloc.scheduler.search.totals import fewest_nodes
from promalloc.site.demo import Process
from tests.scheduler.search.brute_force import GIB, as_installed, faults, fewest_workers, fits, gib, wants_of
from tests.support.cluster import node, nodes_of

SEEDS = range(int(os.environ.get("FLEETS", "12")))
MODELS = ("Alpha", "Beta")
RULES = "version: 1\nnodes: [{match: {label.lead: 'no'}, head_eligible: false}]"


def random_cluster(make_cluster, random, most_nodes):
    nodes = []
    for number in range(random.randint(2, most_nodes)):
        labels = {
            "rack": random.choice("aab"),
            "row": random.choice("xyz"),
            "lead": random.choice(["yes", "no"]),
        }
        if random.random() < 0.1:
            del labels[random.choice(["rack", "row"])]
        sizes = {"cpus": random.choice([4, 6, 8, 12]), "memory": random.choice([8, 12, 16]) * GIB}
        gpu = {"model": random.choice([MODELS[0], *MODELS])}
        nodes.append(node(f"n{number}", random.choice([0, 1, 2, 3, 4, 4]), gpu=gpu, labels=labels, **sizes))
        for gpu in nodes[-1].gpus:
            gpu.model = random.choice(MODELS) if random.random() < 0.1 else gpu.model
            gpu.processes = [Process("someone", 70 * GIB)] if random.random() < 0.15 else []
    cluster = make_cluster(*nodes, rules=RULES)
    for _ in range(random.randint(0, 3)):
        cluster.ask(**random_amounts(random))
    return cluster


def some(random, **options):
    """Each option is a chance and the values to choose from."""
    return {
        name: random.choice(values) for name, (chance, *values) in options.items() if random.random() < chance
    }


def random_amounts(random):
    return {"cpus": random.choice([1, 2, 3, 4])} | some(
        random, gpus=(0.7, 0.25, 0.5, 1, 1, 2, 3), memory=(0.5, "2GiB", "4GiB", "7GiB")
    )


def random_group(random):
    group = random_amounts(random) | some(random, select=(0.15, {"rack": "a"}, {"row": "x"}))
    return group | (some(random, gpu_model=(0.2, *MODELS)) if "gpus" in group else {})


def random_shape(random):
    shape = some(random, same=(0.25, "rack"), spread=(0.2, "row"), mix_models=(0.3, True))
    if random.random() < 0.4:
        shape["head"] = random_group(random) | some(random, own_node=(0.3, True))
    return shape


def assignments_of(wants, reply):
    members = zip(wants, reply["members"], strict=True)
    return [(want, member["node"], [gpu["index"] for gpu in member["gpus"]]) for want, member in members]


def check_refusal(cluster, request, problem, fits_ever):
    assert problem["code"] == ("busy" if fits_ever else "never_fits"), (request, problem)
    assert "search_exhausted" not in problem
    assert sum(each["nodes"] for each in problem["reasons"]) or problem["reasons"] == [], problem
    if problem["suggestion"]:
        cluster.grant(**problem["suggestion"], dry_run=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_groups_and_heads(make_cluster, seed):
    random = Random(seed)
    cluster = random_cluster(make_cluster, random, 4)
    nodes, outcomes = cluster.get("/nodes")["nodes"], Counter()
    for _ in range(40):
        sizes = random.choice([[1], [2], [3], [1, 1], [2, 1], [2, 2], [1, 1, 1]])
        groups = [random_group(random) | {"name": f"g{at}", "workers": size} for at, size in enumerate(sizes)]
        request = {"groups": groups} | random_shape(random) | some(random, colocate=(0.6, True))
        reply = cluster.ask(**request, dry_run=True)
        outcomes[reply.status_code] += 1
        assert (reply.status_code == 200) == fits(request, nodes), (request, reply.json)
        if reply.status_code != 200:
            check_refusal(cluster, request, reply.json, fits(request, as_installed(nodes)))
            continue
        wants = wants_of(request)
        assert list(faults(request, assignments_of(wants, reply.json), nodes)) == [], (request, reply.json)
        for want, member in zip(wants, reply.json["members"], strict=True):
            assert (member["group"] or "head", member["cpus"]) == (want["name"], want["cpus"])
            assert sum(gpu["share"] for gpu in member["gpus"]) == want.get("gpus", 0)
    assert len(outcomes) > 1


@pytest.mark.parametrize("seed", SEEDS)
def test_totals(make_cluster, seed):
    random = Random(seed)
    cluster = random_cluster(make_cluster, random, 7)
    nodes = cluster.get("/nodes")["nodes"]
    for _ in range(40):
        total = some(
            random, gpus=(0.7, *range(1, 9)), cpus=(0.6, 3, 9, 14, 22), memory=(0.5, "10GiB", "25GiB")
        )
        request = {"total": total or {"cpus": 17}} | random_shape(random) | some(random, uneven=(0.4, True))
        total, reply = request["total"], cluster.ask(**request, dry_run=True)
        fewest = fewest_workers(request, nodes)
        assert (reply.status_code == 200) == bool(fewest), (request, reply.json)
        if not fewest:
            check_refusal(cluster, request, reply.json, fewest_workers(request, as_installed(nodes)))
            continue
        workers = [member for member in reply.json["members"] if member["role"] == "worker"]
        assert len(workers) == fewest, (request, reply.json)
        assert sum(len(each["gpus"]) for each in workers) == total.get("gpus", 0)
        assert sum(each["cpus"] for each in workers) == pytest.approx(total.get("cpus", 0))
        assert sum(each["memory_bytes"] for each in workers) == gib(total.get("memory"))
        assert request.get("uneven") or len({len(each["gpus"]) for each in workers}) == 1
        wants = [request["head"] | {"name": "head"}] if "head" in request else []
        wants += [each | {"name": None, "gpus": len(each["gpus"])} for each in workers]
        assert list(faults(request, assignments_of(wants, reply.json), nodes)) == [], (request, reply.json)


@pytest.mark.parametrize("seed", range(6))
def test_groups_that_compete_for_the_same_nodes(make_cluster, seed):
    random, names = Random(seed), "abcde"
    cluster = make_cluster(*map(node, names))
    for _ in range(30):
        allowed = [random.sample(names, random.randint(1, 3)) for _ in range(random.randint(3, 5))]
        groups = [{"name": f"g{at}", "select": {"node": each}} for at, each in enumerate(allowed)]
        possible = [chosen for chosen in product(*allowed) if len(set(chosen)) == len(chosen)]
        reply = cluster.ask(groups=groups, dry_run=True).json
        assert tuple(nodes_of(reply)) in possible if possible else reply["code"] == "never_fits", allowed


@pytest.mark.parametrize("seed", range(4))
def test_the_fewest_of_nodes_that_are_strong_in_different_things(seed):
    random = np.random.default_rng(seed)
    for _ in range(100):
        need = random.integers(10, 30, 3)
        have = np.minimum(random.integers(0, 4, (9, 3)) ** 2 + 1, need)
        places = random.integers(0, 7, 9) if seed % 2 else np.arange(9)
        enough = [
            list(rows)
            for count in range(1, 10)
            for rows in combinations(range(9), count)
            if len(set(places[list(rows)])) == count and (have[list(rows)].sum(axis=0) >= need).all()
        ]
        chosen = fewest_nodes(have, need, places, range(1, 10), Budget())
        assert (sorted(chosen) in enough and len(chosen) == len(enough[0])) if enough else chosen is None
