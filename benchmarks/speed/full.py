"""Varied requests on mixed nodes under ten rules, with the fleet empty and then 90% full."""

import random
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from statistics import median

import yaml

from benchmarks.rig import Caller, Json, Reply, paced, percentile
from benchmarks.scraped import Site
from benchmarks.speed.growth import one_round, rounds_for
from promalloc.site.demo import SimulatedNode, mixed_fleet

_FULL = 0.9
_MAX_BATCHES, _MAX_DRAWS = 500, 5000
_GRANTED_OR_BUSY = (201, 409)
_TEAMS = ("vision", "speech", "serving", "robots", "students")


def mixed_nodes(count: int) -> list[SimulatedNode]:
    """The demo's, in larger racks."""
    nodes = mixed_fleet(count)
    for number, node in enumerate(nodes):
        node.labels["rack"] = f"r{number // 40}"
    return nodes


def with_a_full_fleet(site: Site) -> Json:
    rules = yaml.safe_load(Path(__file__).with_name("ten-rules.yaml").read_text())
    with site.allocator(rules) as allocator:
        site.wait_until_read(allocator)
        caller = Caller(allocator.address)
        empty = _replies(caller, site)
        _fill(caller, lambda: site.wait_until_read(allocator))
        taken, full = _taken(caller), _replies(caller, site)
        result = {"taken": taken, "leases": caller.get("/cluster")["leases"]}
    for name, replies, status in (("empty", empty, 201), ("grant", full, 201), ("refusal", full, 409)):
        times = [reply.milliseconds for reply in replies if reply.status == status]
        result |= {
            f"{name}_ms": median(times),
            f"{name}_p90_ms": percentile(times, 90),
            f"{name}_count": len(times),
        }
    return result


def _replies(caller: Caller, site: Site) -> list[Reply]:
    """The same requests each time."""
    chance, replies = random.Random(1), []
    for _ in paced(rounds_for(site), 1):
        replies += one_round(caller, lambda: _request(_shape(chance), chance), _GRANTED_OR_BUSY)
    return replies


def _fill(caller: Caller, catch_up: Callable[[], object]) -> None:
    """H100s are the most wanted, so they run out first, and later requests for them are refused."""
    chance, refused, gpus = random.Random(2), set[str](), caller.get("/cluster")["gpus"]
    for _ in range(_MAX_BATCHES):
        catch_up()  # a stale node's GPUs would count as taken
        if (missing := (_FULL - _taken(caller)) * gpus) <= 0:
            return
        drawn = (_shape(chance) for _ in range(_MAX_DRAWS))
        shapes = (shape for shape in drawn if str(shape) not in refused)
        for shape in islice(shapes, min(int(missing / 10) + 1, 500)):
            status = caller.call("POST", "/allocate", _request(shape, chance), [201, 409, 503]).status
            if status == 409:
                refused.add(str(shape))
            elif status == 503:
                break
    raise RuntimeError(f"No request fits, with the fleet only {_taken(caller):.1%} full")


def _taken(caller: Caller) -> float:
    totals = caller.get("/cluster")
    return float(1 - totals["free_gpus"] / totals["gpus"])


def _shape(chance: random.Random) -> Json:
    pick = chance.choice
    model = pick([{"gpu_model": "H100"}, {"gpu_model": "H100"}, {"gpu_model": "A100"}, {}])
    shapes: list[tuple[int, Json]] = [
        (8, {"gpus": pick([1, 1, 2, 4, 8]), **model}),
        (3, {"gpus": pick([4, 8]), "workers": pick([2, 4, 8]), **model}),
        (1, {"gpus": 8, "workers": 2, "same": "rack", **model}),
        (1, {"total": {"gpus": pick([16, 32])}, **model}),
        (1, {"gpus": pick([1, 2, 4]), "select": {"pool": "inference"}}),
        (1, {"gpus": 1, "select": {"pool": "desks"}}),
        (2, {"gpus": pick([0.25, 0.5])}),
        (1, {"vram": pick(["8GiB", "20GiB"])}),
        (5, {"gpus": 1, "gpu_model": "MIG"}),
        (1, {"workers": pick([1, 4])}),
    ]
    return chance.choices([shape for _, shape in shapes], [weight for weight, _ in shapes])[0]


def _request(shape: Json, chance: random.Random) -> Json:
    cards, user = max(1, shape.get("gpus", 1)), chance.randrange(100)
    size = {"cpus": cards * chance.randint(1, 6), "memory": f"{cards * chance.randint(4, 32)}GiB"}
    return (
        shape
        | ({} if "total" in shape else size)
        | {"user": f"user-{user}", "team": _TEAMS[user % len(_TEAMS)]}
    )
