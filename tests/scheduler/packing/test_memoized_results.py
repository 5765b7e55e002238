"""Memoized results never change a decision."""

import numpy as np
import pytest

from promalloc.cluster.columns import GpuLayout
from promalloc.model.lease import granted
from promalloc.model.request import Request
from promalloc.scheduler import filters
from promalloc.scheduler.filters import apply_filters, feasible_for
from promalloc.scheduler.job import jobs_for
from promalloc.scheduler.outcome import Placement
from promalloc.scheduler.packing import costs
from promalloc.scheduler.packing.training import Demand
from promalloc.scheduler.place import place
from promalloc.scheduler.search.candidates import SchedulingContext
from tests.scheduler.packing.fleets import POLICY, some_request
from tests.scheduler.world import World


@pytest.mark.parametrize(("seed", "nodes"), [(1, 5), (2, 12), (3, 70)])
def test_a_long_lived_cluster_decides_as_one_built_afresh(seed, nodes):
    world, grants = World(seed, nodes), 0
    for number in range(150):
        world.now += world.random.choice((0, 0.5, 2))
        events = [*[world.release] * 5, world.scrape, world.drain_or_lift, world.decide_on_a_what_if_copy]
        world.random.choice(events)()
        request, fresh = some_request(world.random), world.built_afresh()
        assert world.cluster.nodes == fresh.nodes
        outcome = world.place(world.cluster, request)
        assert outcome == world.place(fresh, request)
        if isinstance(outcome, Placement):
            world.put(granted(str(number), outcome.request, outcome.members, world.now))
            grants += 1
        world.demand.note(request)
        if number >= 30 and world.demand.is_due():
            world.packing = world.demand.refit(world.cluster, world.now)
    assert world.packing
    assert 30 < grants < 150


@pytest.mark.parametrize("ignore_usage", [False, True])
def test_the_search_and_the_explanation_filter_alike(ignore_usage):
    world = World(4, 40)
    for _ in range(200):
        for group in jobs_for(POLICY, some_request(world.random), 40)[0].groups:
            explained = apply_filters(
                world.cluster,
                SchedulingContext(world.cluster, 103, ignore_usage).filters(group),
                group.least_gpus,
            )
            assert all(map(np.array_equal, feasible_for(world.cluster, group, 103, ignore_usage), explained))


def test_memoized_results_are_bounded(monkeypatch):
    monkeypatch.setattr(costs, "_MAX_ROWS_KEPT", 200)
    world = World(5, 20)
    packing = Demand([Request(gpus=500)]).refit(world.cluster, 106)
    for number in range(1, 100):
        request = Request(gpus=number, min_gpu_memory=number)
        assert isinstance(place(world.cluster, request, 106, packing=packing), Placement)
    assert 0 < len(costs._costs_by_shape.results_of(world.cluster.table, 1000)) <= 11
    assert 0 < len(filters._suitable.results_of(world.cluster.table, 1000)) <= 33


@pytest.mark.parametrize("sizes", [[], [0], [8, 8], [0, 3, 8, 0, 9, 1, 300, 16, 0]])
def test_gpus_are_counted_by_node(sizes):
    starts = np.cumsum([0, *sizes])
    for chance in (0, 0.5, 1):
        marked = np.random.default_rng(1).random(starts[-1]) < chance
        expected = [marked[start : start + size].sum() for start, size in zip(starts, sizes, strict=False)]
        assert GpuLayout(starts).count(marked).tolist() == expected
