"""The largest legal jobs cost bounded work. The tests count calls, so the machine's speed does not matter."""

from math import inf
from unittest.mock import Mock

import pytest

from promalloc.cluster.allocations import AllocationIndex
from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.model.hardware import GpuSpec, NodeSpec
from promalloc.model.lease import GpuGrant, Member, granted, released
from promalloc.model.node import NodeState, NodeStatus
from promalloc.model.policy import Policy
from promalloc.model.request import Request
from promalloc.model.snapshot import GpuSample, NodeSample
from promalloc.model.units import GIB, MILLI
from promalloc.scheduler.place import place
from promalloc.scheduler.queue import hold_planner, what_if
from promalloc.scheduler.queue.hold_planner import HoldInputs, plan_hold
from promalloc.scheduler.search import workers

NOW = 1.0


def cluster_of(nodes, gpus, busy):
    """If `busy`, every GPU has a lease. They end a second apart, the first GPU of every node first."""
    specs, statuses, allocations = [], [], AllocationIndex()
    for row in range(nodes):
        name = f"n{row:04}"
        own = tuple(GpuSpec(f"{name}-{at}", at, "A100", 80 * GIB, 80 * GIB) for at in range(gpus))
        specs.append(NodeSpec(name, cpus=64 * MILLI, memory=512 * GIB, gpus=own))
        sample = NodeSample(0, 0, 0, {gpu.uuid: GpuSample(True, 0, 0) for gpu in own})
        statuses.append(NodeStatus(NodeState.READY, None, sample, inf))
        for gpu in own if busy else ():
            grant = GpuGrant(gpu.uuid, gpu.index, gpu.model, MILLI, 80 * GIB)
            request = Request(gpus=MILLI, max_runtime=1 + row + gpu.index * nodes)
            member = Member("worker-0", "worker", 0, name, "", gpus=(grant,))
            allocations.put(granted(gpu.uuid, request, (member,), NOW))
    return ClusterState(NodeTable(specs, Policy()), statuses, {}, allocations, {}), allocations


def count_calls(monkeypatch, module, name):
    monkeypatch.setattr(module, name, spy := Mock(wraps=getattr(module, name)))
    return spy


@pytest.mark.parametrize("count", [1001, 1200])
def test_a_large_colocated_job_does_not_rank_all_nodes_for_each_node_that_it_fills(monkeypatch, count):
    cluster, _ = cluster_of(600, 2, busy=False)
    request = Request(gpus=500, workers=count, colocate=True)
    rankings = count_calls(monkeypatch, workers, "best_rows")
    members = place(cluster, request, NOW).members
    assert rankings.call_count <= 11
    monkeypatch.setattr(workers, "_ROWS_RANKED_AT_ONCE", 1)
    assert place(cluster, request, NOW).members == members


def test_a_small_job_gets_the_earliest_start():
    cluster, _ = cluster_of(40, 4, busy=True)
    hold = plan_hold(cluster, HoldInputs(Request(gpus=500, workers=70, colocate=True)), NOW)
    assert hold.starts_by == NOW + 70


def test_planning_for_a_very_large_job_stops_early_with_a_hold_that_is_sound(monkeypatch):
    cluster, allocations = cluster_of(250, 8, busy=True)
    request = Request(gpus=500, workers=1700, colocate=True)
    searches = count_calls(monkeypatch, hold_planner, "search")
    hold = plan_hold(cluster, HoldInputs(request), NOW)
    bounded = searches.call_count
    uuids = {gpu.uuid for member in hold.members for gpu in member.gpus}
    assert len(uuids) == 1700
    assert max(allocations.leases[uuid].runs_until for uuid in uuids) <= hold.starts_by
    monkeypatch.setattr(hold_planner, "PLAN_BUDGET", 1)
    assert plan_hold(cluster, HoldInputs(request, hold), NOW).starts_by <= hold.starts_by
    monkeypatch.setattr(hold_planner, "PLAN_BUDGET", inf)
    searches.reset_mock()
    assert plan_hold(cluster, HoldInputs(request), NOW).starts_by == NOW + 1700
    assert bounded < searches.call_count


def test_only_the_nodes_that_changed_are_worked_out_again_beside_a_hold(monkeypatch):
    cluster, allocations = cluster_of(50, 2, busy=True)
    hold, rows = plan_hold(cluster, HoldInputs(Request(gpus=2000, workers=50)), NOW), range(50)
    what_if.beside_holds(cluster, [hold], rows)
    allocations.put(lease := released(allocations.leases["n0007-1"], NOW, stopped=True))
    cluster.update(cluster.rows_of(lease), allocations, {})
    nodes = count_calls(monkeypatch, what_if, "free_after")
    assert cluster.is_free.sum() == 1
    assert what_if.beside_holds(cluster, [hold], rows).is_free.sum() == 0
    assert nodes.call_count == 1
