"""Times varied requests on mixed nodes under ten rules, with the fleet empty and then 90% full."""

import random
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from statistics import median

import yaml

from benchmarks.rig import Caller, Json, Reply, paced
from benchmarks.scale.growth import one_round, rounds_for
from benchmarks.scraped import Site
from promalloc.site.demo import SimulatedNode, mixed_fleet

_FULL = 0.9
_MAX_BATCHES, _MAX_DRAWS = 500, 5000
_GRANTED_OR_BUSY = (201, 409)
_TEAMS = ("vision", "speech", "serving", "robots", "students")


def mixed_nodes(count: int) -> list[SimulatedNode]:
    """Returns the demo's mix of nodes, in racks of 40."""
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
    result = {"taken": taken}
    for name, replies, status in (("empty", empty, 201), ("grant", full, 201), ("refusal", full, 409)):
        result[f"{name}_ms"] = median(reply.milliseconds for reply in replies if reply.status == status)
    return result


def _replies(caller: Caller, site: Site) -> list[Reply]:
    """Sends the timed requests, which are the same at every call."""
    rng, replies = random.Random(1), []
    for _ in paced(rounds_for(site), 1):
        replies += one_round(caller, lambda: _request(_shape(rng), rng), _GRANTED_OR_BUSY)
    return replies


def _fill(caller: Caller, catch_up: Callable[[], object]) -> None:
    """Fills the fleet to 90%. H100s are the most wanted, so later requests for them are refused."""
    rng, refused, gpus = random.Random(2), set[str](), caller.get("/cluster")["gpus"]
    for _ in range(_MAX_BATCHES):
        catch_up()  # a stale node's GPUs would count as taken
        if (missing := (_FULL - _taken(caller)) * gpus) <= 0:
            return
        drawn = (_shape(rng) for _ in range(_MAX_DRAWS))
        shapes = (shape for shape in drawn if str(shape) not in refused)
        for shape in islice(shapes, min(int(missing / 10) + 1, 500)):
            status = caller.call("POST", "/allocate", _request(shape, rng), [201, 409, 503]).status
            if status == 409:
                refused.add(str(shape))
            elif status == 503:
                break
    raise RuntimeError(f"No request fits, with the fleet only {_taken(caller):.1%} full")


def _taken(caller: Caller) -> float:
    totals = caller.get("/cluster")
    return float(1 - totals["free_gpus"] / totals["gpus"])


def _shape(rng: random.Random) -> Json:
    pick = rng.choice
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
    return rng.choices([shape for _, shape in shapes], [weight for weight, _ in shapes])[0]


def _request(shape: Json, rng: random.Random) -> Json:
    gpus, user = max(1, shape.get("gpus", 1)), rng.randrange(100)
    size = {"cpus": gpus * rng.randint(1, 6), "memory": f"{gpus * rng.randint(4, 32)}GiB"}
    return (
        shape
        | ({} if "total" in shape else size)
        | {"user": f"user-{user}", "team": _TEAMS[user % len(_TEAMS)]}
    )
