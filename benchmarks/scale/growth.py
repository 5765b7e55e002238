"""Times grants on fleets of different sizes, and with few and many live leases."""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import datetime
from statistics import median

from benchmarks.rig import TIMEOUT, Caller, Json, Reply, paced, resident_mib
from benchmarks.scraped import Site, release
from benchmarks.speed.ours import request_for
from benchmarks.speed.timing import JOBS_PER_ROUND, Job
from promalloc.model.lease import GpuGrant, Member, granted
from promalloc.model.request import Request
from promalloc.model.units import GIB, MILLI
from promalloc.site.demo import SimulatedNode
from promalloc.store.store import Store
from tests.support.allocator import Allocator
from tests.support.waiting import wait_until

FEW_LEASES, LEASES_PER_NODE = 100, 10
_ONE_GPU = request_for(Job("one"))
_NODES_CHECKED_PER_ROUND = 30


def rounds_for(site: Site) -> int:
    """Returns how many rounds of a second to time: about a quarter of a scrape interval."""
    return max(3, site.interval // 4)


def one_round(caller: Caller, request: Callable[[], Json], expect: Sequence[int] = (201,)) -> list[Reply]:
    """Sends a round of requests. It then releases the grants, so that the fleet stays as full as it was."""
    replies = [caller.call("POST", "/allocate", request(), expect) for _ in range(JOBS_PER_ROUND)]
    for reply in replies:
        if reply.status == 201:
            release(caller, reply.json["lease"])
    return replies


def with_nodes(site: Site) -> Json:
    with site.allocator() as allocator:
        first_read = site.wait_until_read(allocator)
        caller, times, ages = Caller(allocator.address), [], []
        for _ in paced(2 * rounds_for(site), 1):
            times += [reply.milliseconds for reply in one_round(caller, _ONE_GPU.copy)]
            ages += [_age(caller, node) for node in random.choices(site.nodes, k=_NODES_CHECKED_PER_ROUND)]
        assert allocator.process
        return {
            "nodes": len(site.nodes),
            "median_ms": median(times),
            "first_read_s": first_read,
            # Once a reading is older than the interval, a newer one is waiting in Prometheus.
            "lag_s": max(0, max(ages) - site.interval),
            "memory_mib": resident_mib(allocator.process.pid),
            "prometheus_mib": resident_mib(site.prometheus.pid),
        }


def with_leases(site: Site) -> Json:
    allocator, many = site.allocator(), LEASES_PER_NODE * len(site.nodes)
    _load(allocator, site.nodes, range(FEW_LEASES))
    with allocator:
        few_ms = _median_with(FEW_LEASES, site, allocator)
        allocator.kill()
        _load(allocator, site.nodes, range(FEW_LEASES, many))
        restart = _restart(allocator)
        return {"leases": many, "few_ms": few_ms, "many_ms": _median_with(many, site, allocator), **restart}


def _age(caller: Caller, node: SimulatedNode) -> float:
    return time.time() - datetime.fromisoformat(caller.get(f"/nodes/{node.name}")["last_seen"]).timestamp()


def _median_with(leases: int, site: Site, allocator: Allocator) -> float:
    site.wait_until_read(allocator)
    caller = Caller(allocator.address)
    replies = [each for _ in paced(rounds_for(site), 1) for each in one_round(caller, _ONE_GPU.copy)]
    if (live := caller.get("/cluster")["leases"]) != leases:
        raise RuntimeError(f"{live} leases are live, not {leases}")
    return median(reply.milliseconds for reply in replies)


def _restart(allocator: Allocator) -> Json:
    started, caller = time.perf_counter(), Caller(allocator.address)
    allocator.start()
    renewal = caller.call("POST", f"/leases/{_lease_id(0)}/renew")

    def ask() -> Reply | None:
        reply = caller.call("POST", "/allocate", _ONE_GPU, [201, 409, 503])
        return reply if reply.status == 201 else None

    grant = wait_until(ask, TIMEOUT, what="a grant", interval=0.1)
    release(caller, grant.json["lease"])
    return {"renewal_s": renewal.ended_at - started, "grant_s": grant.ended_at - started}


def _load(allocator: Allocator, nodes: Sequence[SimulatedNode], numbers: range) -> None:
    """Writes leases of half a GPU straight to the database, spread evenly over the nodes."""
    now, half = time.time(), MILLI // 2
    with closing(Store(allocator.database)) as store, store.write() as transaction:
        for number in numbers:
            slot, row = divmod(number, len(nodes))
            node, index = nodes[row], slot // 2
            gpu = node.gpus[index]
            grant = GpuGrant(gpu.uuid, index, gpu.model, half, (gpu.memory - gpu.reserved) // 2)
            cpus, memory, ports = 4 * MILLI, 32 * GIB, (29500 + slot,)
            member = Member("worker-0", "worker", 0, node.name, node.address, cpus, memory, (grant,), ports)
            request = Request(half, None, cpus, memory, job=f"job-{number}", user=f"user-{number % 200}")
            transaction.add(granted(_lease_id(number), request, (member,), now), None)


def _lease_id(number: int) -> str:
    return f"{number:010}"
