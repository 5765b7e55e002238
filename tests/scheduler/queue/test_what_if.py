"""What the planner expects to be free once leases have gone is what the accounting then finds."""

import pytest
from msgspec.structs import replace

from promalloc.cluster.state import ClusterState
from promalloc.model.lease import granted
from promalloc.model.snapshot import Use
from promalloc.scheduler.outcome import Placement
from promalloc.scheduler.queue.what_if import free_after
from tests.scheduler.packing.fleets import some_request
from tests.scheduler.world import World


def with_jobs_running(status, allocations):
    """Returns the status of a later scrape, in which each lease's tagged job uses its whole grant."""
    sample = replace(status.sample, taken_at=status.sample.taken_at + 200)
    for held in allocations:
        owner, member, gpus = (held.lease.request.user, held.lease.id, 1), held.member, dict(sample.gpus)
        for grant in member.gpus:
            reading = gpus[grant.uuid]
            uses = (*reading.uses, Use(*owner, grant.vram))
            gpus[grant.uuid] = replace(
                reading, used=reading.used + grant.vram, processes=len(uses), uses=uses
            )
        sample = replace(
            sample,
            cpus_used=sample.cpus_used + member.cpus,
            memory_used=sample.memory_used + member.memory,
            gpus=gpus,
            uses=(*sample.uses, Use(*owner, member.memory, member.cpus)),
            listening=sample.listening.union(member.ports),
        )
    return replace(status, sample=sample)


def scraped(world):
    table, allocations = world.cluster.table, world.allocations
    statuses = list(map(with_jobs_running, world.cluster.statuses, map(allocations.on, table.specs)))
    return ClusterState(table, statuses, {}, allocations, world.drains)


def amounts(node):
    return node.cpus, node.memory, node.ports_taken, [(gpu.state, gpu.share, gpu.vram) for gpu in node.gpus]


@pytest.mark.parametrize("seed", range(4))
def test_a_node_is_expected_to_have_free_what_it_then_has(seed):
    world = World(seed, 20)
    for number in range(80):
        if isinstance(outcome := world.place(world.cluster, some_request(world.random)), Placement):
            world.put(granted(str(number), outcome.request, outcome.members, world.now))
    for _ in range(5):
        world.drain_or_lift()
    before, leaving = scraped(world), set(list(world.allocations.leases)[::2])
    expected = [amounts(free_after(before, row, leaving)) for row in range(20)]
    world.allocations.remove(leaving)
    assert expected == list(map(amounts, scraped(world).nodes))
    assert expected != list(map(amounts, before.nodes))
