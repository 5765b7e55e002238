"""Which leases use nothing, and which use more than they were granted."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from promalloc.core.attribution import card_uses, host_uses
from promalloc.core.fleet import Fleet
from promalloc.core.lease import Lease, Member
from promalloc.core.running import fresh_sample
from promalloc.core.snapshot import NodeSample
from promalloc.core.units import WHOLE
from promalloc.core.usage import activity, idle_time


class Idle(NamedTuple):
    lease: Lease
    seconds: float


class Overuse(NamedTuple):
    lease: Lease
    resource: str
    ratio: float  # of use to grant, where it is highest


def idle_leases(leases: Sequence[Lease], fleet: Fleet, now: float) -> list[Idle]:
    """Every job starts idle, so a lease counts only once that has lasted for `warm_up`."""
    warm_up = fleet.catalog.policy.telemetry.warm_up
    return [
        Idle(lease, seconds)
        for lease in leases
        if lease.idle_since is not None
        and now - lease.idle_since >= warm_up
        and (seconds := idle_time(lease, activity(lease, fleet, now)))
    ]


def overuses(leases: Sequence[Lease], fleet: Fleet, now: float) -> list[Overuse]:
    found = []
    for lease in leases:
        by_node: dict[str, list[Member]] = defaultdict(list)
        for member in lease.members:
            by_node[member.node].append(member)
        worst: dict[str, float] = {}
        for members in by_node.values():
            if seen := fresh_sample(members[0], fleet, now):
                for resource, used, granted in _uses_on_node(lease, members, seen[1]):
                    if used > granted:
                        worst[resource] = max(worst.get(resource, 0), used / granted if granted else inf)
        found += [Overuse(lease, resource, ratio) for resource, ratio in worst.items()]
    return found


def gpus_by_user(leases: Sequence[Lease]) -> dict[str, float]:
    shares = Counter[str]()
    for lease in leases:
        shares[lease.request.user] += sum(gpu.share for member in lease.members for gpu in member.gpus)
    return {user: share / WHOLE for user, share in shares.items() if share}


def _uses_on_node(lease: Lease, members: list[Member], sample: NodeSample) -> Iterator[tuple[str, int, int]]:
    """Resource, use and grant. CPU and RAM that were not asked for have no limit."""
    on_host = host_uses(lease, sample)
    if memory := sum(member.memory for member in members):
        yield "memory", sum(use.memory or 0 for use in on_host), memory
    cpus, cpus_used = sum(member.cpus for member in members), sum(use.cpus or 0 for use in on_host)
    if cpus and cpus_used >= cpus + WHOLE:  # less than a core is noise
        yield "cpus", cpus_used, cpus
    grants = [grant for member in members for grant in member.gpus]
    for grant in grants:
        if grant.share < WHOLE:
            used = sum(use.memory or 0 for use in card_uses(lease, grant, sample))
            yield "vram", used, sum(each.vram for each in grants if each.uuid == grant.uuid)
    own = {grant.uuid for grant in grants}
    in_use = {uuid for uuid, card in sample.gpus.items() for use in card.uses if use.lease == lease.id}
    yield "gpus", len(own) + len(in_use - own - {grant.parent for grant in grants}), len(own)
