"""A decision changes nothing that it was given, so many threads can share one state."""

import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from promalloc.model.lease import granted
from promalloc.model.request import Request
from promalloc.scheduler.outcome import Placement
from promalloc.scheduler.place import place
from promalloc.scheduler.queue.hold_planner import HoldInputs, plan_hold
from tests.scheduler.packing.fleets import some_request
from tests.scheduler.world import World


@pytest.fixture
def world():
    """A half-full cluster with a packing model, on a state that no decision has read yet."""
    world = World(7, 30)
    for number in range(60):
        world.demand.note(request := some_request(world.random))
        if isinstance(outcome := world.place(world.cluster, request), Placement):
            world.put(granted(str(number), outcome.request, outcome.members, world.now))
    packing = world.demand.refit(world.cluster, world.now)
    world.cluster = world.built_afresh()
    world.packing = packing._replace(table=world.cluster.table)
    return world


def test_placing_and_planning_change_no_argument(world):
    requests = [some_request(world.random) for _ in range(80)]
    # A pickle covers every attribute at every depth, so it also shows a cache that has been filled.
    arguments = world.cluster, world.packing, requests
    before = pickle.dumps(arguments)
    outcomes = [place(world.cluster, each, world.now, packing=world.packing) for each in requests]
    holds = [plan_hold(world.cluster, HoldInputs(each), world.now, world.packing) for each in requests[:20]]
    assert pickle.dumps(arguments) == before
    assert {isinstance(outcome, Placement) for outcome in outcomes} == {True, False}
    assert any(holds)


def test_threads_that_share_a_table_decide_as_one_thread_does(world):
    states = [world.cluster.copy()]
    for _ in range(10):
        world.release()
    world.scrape()
    states.append(world.cluster)
    cases = [(state, some_request(world.random)) for _ in range(60) for state in states]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            outcomes = list(pool.map(lambda case: world.place(*case), cases))
    finally:
        sys.setswitchinterval(interval)
    for (state, request), outcome in zip(cases, outcomes, strict=True):
        unshared = pickle.loads(pickle.dumps(state))
        assert world.place(unshared, request) == outcome


def test_memoized_results_do_not_keep_an_old_table_alive(world):
    cluster = world.built_afresh()
    for request in (Request(gpus=250), Request(gpus=0, workers=2, same=("rack",))):
        assert isinstance(world.place(cluster, request), Placement)
    table = weakref.ref(cluster.table)
    del cluster
    gc.collect()
    assert table() is None
