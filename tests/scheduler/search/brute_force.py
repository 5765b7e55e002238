"""Tries every placement on a small fleet. It reads the API's JSON, and shares no code with the search."""

from collections import Counter
from itertools import combinations

GIB = 2**30


def gib(size):
    return int(size.removesuffix("GiB")) * GIB if size else 0


def as_installed(nodes):
    def idle(node):
        cards = [card | {"state": "free", "free_share": 1} for card in node["gpus"]]
        return node | {"free_cpus": node["cpus"], "free_memory_bytes": node["memory_bytes"], "gpus": cards}

    return [idle(node) for node in nodes]


def wants_of(request):
    """One entry for each member, in the order of the reply."""
    groups = request.get("groups") or [request | {"name": None}]
    workers = [group for group in groups for _ in range(group.get("workers", 1))]
    return ([request["head"] | {"name": "head"}] if "head" in request else []) + workers


def faults(request, seats, nodes):
    """What is wrong with `seats`: a (want, node name, GPU indices) for each member so far."""
    node_of = {node["name"]: node for node in nodes}
    cpus, memory, shares, models = Counter(), Counter(), Counter(), {}
    for want, name, cards in seats:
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
        for card in (node["gpus"][index] for index in cards):
            shares[card["uuid"]] += min(1, want["gpus"])
            if shares[card["uuid"]] > card["free_share"] or (want["gpus"] >= 1 and card["state"] != "free"):
                yield "GPU oversold"
            if want.get("gpu_model", card["model"]) != card["model"]:
                yield "gpu_model"
            if models.setdefault(want["name"], card["model"]) != card["model"] and not request.get(
                "mix_models"
            ):
                yield "models mixed"
    of_workers = [(name, index) for want, name, cards in seats if want["name"] != "head" for index in cards]
    if len(set(of_workers)) < len(of_workers):
        yield "workers share a GPU"
    yield from _shape_faults(request, [(want, node_of[name]) for want, name, _ in seats])


def _shape_faults(request, seats):
    workers = [node for want, node in seats if want["name"] != "head"]
    if not request.get("colocate") and len({node["name"] for node in workers}) < len(workers):
        yield "workers share a node"
    if request.get("head", {}).get("own_node") and seats[0][1] in workers:
        yield "the head shares its node"
    if "total" not in request and len(wants_of(request)) == 1:
        return
    if "same" in request:
        values = {node["labels"].get(request["same"]) for _, node in seats}
        if len(values) > 1 or None in values:
            yield "same"
    if "spread" in request:
        values = [node["labels"].get(request["spread"]) for node in workers]
        if len(set(values)) < len(values) or None in values:
            yield "spread"


def _seatings(request, wants, nodes, seats=()):
    if not wants:
        yield seats
        return
    want = wants[0]
    gpus_needed = int(want.get("gpus", 0)) or int(bool(want.get("gpus")))
    for node in nodes:
        seen = set()
        for cards in combinations(range(len(node["gpus"])), gpus_needed):
            taken = Counter()
            for other, name, held in seats:
                taken.update({index: min(1, other["gpus"]) for index in held if name == node["name"]})
            by_workers = {
                at
                for other, name, held in seats
                for at in held
                if name == node["name"] and other["name"] != "head"
            }
            kinds = [(node["gpus"][at], (taken[at], at in by_workers)) for at in cards]
            kind = tuple(
                sorted((card["model"], card["state"], card["free_share"], use) for card, use in kinds)
            )
            more = (*seats, (want, node["name"], cards))
            if kind not in seen and not any(faults(request, more, nodes)):
                seen.add(kind)
                yield from _seatings(request, wants[1:], nodes, more)


def fits(request, nodes):
    return any(_seatings(request, wants_of(request), nodes))


def fewest_workers(request, nodes):
    """For a total. None if it does not fit."""
    heads = (
        list(_seatings(request, [request["head"] | {"name": "head"}], nodes)) if "head" in request else [()]
    )
    models = (
        [None]
        if request.get("mix_models")
        else {card["model"] for n in nodes for card in n["gpus"]} or [None]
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
    cpus, memory, cards = [], [], []
    for node in chosen:
        want, _, held = head[0] if head and head[0][1] == node["name"] else ({}, None, ())
        cpus.append(node["free_cpus"] - want.get("cpus", 0))
        memory.append(node["free_memory_bytes"] - gib(want.get("memory")))
        free = [card for card in node["gpus"] if card["state"] == "free" and card["index"] not in held]
        cards.append(sum(model in (None, card["model"]) for card in free))
    for have, need in ((cpus, total.get("cpus", 0)), (memory, gib(total.get("memory")))):
        if need and (sum(have) < need or min(have) <= 0):
            return False
    gpus = total.get("gpus", 0)
    return (
        sum(cards) >= gpus
        if request.get("uneven")
        else not gpus % len(chosen) and min(cards) * len(chosen) >= gpus
    )
