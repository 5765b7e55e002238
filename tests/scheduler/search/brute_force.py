"""Tries every placement on a small cluster. It reads the API's JSON, and shares no code with the search."""

from collections import Counter
from itertools import combinations

GIB = 2**30


def gib(size):
    return int(size.removesuffix("GiB")) * GIB if size else 0


def as_installed(nodes):
    def idle(node):
        indices = [gpu | {"state": "free", "free_share": 1} for gpu in node["gpus"]]
        return node | {"free_cpus": node["cpus"], "free_memory_bytes": node["memory_bytes"], "gpus": indices}

    return [idle(node) for node in nodes]


def wants_of(request):
    """One entry for each member, in the order of the reply."""
    groups = request.get("groups") or [request | {"name": None}]
    workers = [group for group in groups for _ in range(group.get("workers", 1))]
    return ([request["head"] | {"name": "head"}] if "head" in request else []) + workers


def faults(request, assignments, nodes):
    """What is wrong with `assignments`: a (want, node name, GPU indices) for each member so far."""
    node_of = {node["name"]: node for node in nodes}
    cpus, memory, shares, models = Counter(), Counter(), Counter(), {}
    for want, name, indices in assignments:
        node = node_of[name]
        cpus[name] += want.get("cpus", 0)
        memory[name] += gib(want.get("memory")) + want.get("memory_bytes", 0)
        if cpus[name] > node["free_cpus"] + 1e-9 or memory[name] > node["free_memory_bytes"]:
            yield "host oversold"
        if node["free_memory_bytes"] < GIB:
            yield "no RAM to start in"
        if any(node["labels"].get(key) != value for key, value in want.get("select", {}).items()):
            yield "select"
        if want["name"] == "head" and not node["head_eligible"]:
            yield "head on an ineligible node"
        for gpu in (node["gpus"][index] for index in indices):
            shares[gpu["uuid"]] += min(1, want["gpus"])
            if shares[gpu["uuid"]] > gpu["free_share"] or (want["gpus"] >= 1 and gpu["state"] != "free"):
                yield "GPU oversold"
            if want.get("gpu_model", gpu["model"]) != gpu["model"]:
                yield "gpu_model"
            if models.setdefault(want["name"], gpu["model"]) != gpu["model"] and not request.get(
                "mix_models"
            ):
                yield "models mixed"
    of_workers = [
        (name, index) for want, name, indices in assignments if want["name"] != "head" for index in indices
    ]
    if len(set(of_workers)) < len(of_workers):
        yield "workers share a GPU"
    yield from _shape_faults(request, [(want, node_of[name]) for want, name, _ in assignments])


def _shape_faults(request, assignments):
    workers = [node for want, node in assignments if want["name"] != "head"]
    if not request.get("colocate") and len({node["name"] for node in workers}) < len(workers):
        yield "workers share a node"
    if request.get("head", {}).get("own_node") and assignments[0][1] in workers:
        yield "the head shares its node"
    if "total" not in request and len(wants_of(request)) == 1:
        return
    if "same" in request:
        values = {node["labels"].get(request["same"]) for _, node in assignments}
        if len(values) > 1 or None in values:
            yield "same"
    if "spread" in request:
        values = [node["labels"].get(request["spread"]) for node in workers]
        if len(set(values)) < len(values) or None in values:
            yield "spread"


def _all_assignments(request, wants, nodes, assignments=()):
    if not wants:
        yield assignments
        return
    want = wants[0]
    gpus_needed = int(want.get("gpus", 0)) or int(bool(want.get("gpus")))
    for node in nodes:
        seen = set()
        for indices in combinations(range(len(node["gpus"])), gpus_needed):
            taken = Counter()
            for other, name, held in assignments:
                taken.update({index: min(1, other["gpus"]) for index in held if name == node["name"]})
            by_workers = {
                at
                for other, name, held in assignments
                for at in held
                if name == node["name"] and other["name"] != "head"
            }
            kinds = [(node["gpus"][at], (taken[at], at in by_workers)) for at in indices]
            kind = tuple(sorted((gpu["model"], gpu["state"], gpu["free_share"], use) for gpu, use in kinds))
            more = (*assignments, (want, node["name"], indices))
            if kind not in seen and not any(faults(request, more, nodes)):
                seen.add(kind)
                yield from _all_assignments(request, wants[1:], nodes, more)


def fits(request, nodes):
    return any(_all_assignments(request, wants_of(request), nodes))


def fewest_workers(request, nodes):
    """For a total. None if it does not fit."""
    heads = (
        list(_all_assignments(request, [request["head"] | {"name": "head"}], nodes))
        if "head" in request
        else [()]
    )
    models = (
        [None] if request.get("mix_models") else {gpu["model"] for n in nodes for gpu in n["gpus"]} or [None]
    )
    for count in range(1, len(nodes) + 1):
        for chosen in combinations(nodes, count):
            if any(_meets_total(request, chosen, head, model, nodes) for head in heads for model in models):
                return count
    return None


def _meets_total(request, chosen, head, model, nodes):
    total = request["total"]
    if any(faults(request, [*head, *(({"name": None}, node["name"], ()) for node in chosen)], nodes)):
        return False
    cpus, memory, indices = [], [], []
    for node in chosen:
        want, _, held = head[0] if head and head[0][1] == node["name"] else ({}, None, ())
        cpus.append(node["free_cpus"] - want.get("cpus", 0))
        memory.append(node["free_memory_bytes"] - gib(want.get("memory")))
        free = [gpu for gpu in node["gpus"] if gpu["state"] == "free" and gpu["index"] not in held]
        indices.append(sum(model in (None, gpu["model"]) for gpu in free))
    for have, need in ((cpus, total.get("cpus", 0)), (memory, gib(total.get("memory")))):
        if need and (sum(have) < need or min(have) <= 0):
            return False
    gpus = total.get("gpus", 0)
    return (
        sum(indices) >= gpus
        if request.get("uneven")
        else not gpus % len(chosen) and min(indices) * len(chosen) >= gpus
    )
