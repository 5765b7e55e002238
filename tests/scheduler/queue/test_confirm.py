"""A placement from an earlier state is granted only if it still fits, and a copy of a state is its own."""

from collections import Counter

import pytest
from msgspec.structs import replace

from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.model.lease import Hold, granted, queued, released, with_hold
from promalloc.model.policy import Quota
from promalloc.model.request import Group, Request
from promalloc.model.resources import Resources
from promalloc.model.units import MILLI
from promalloc.scheduler.outcome import Placement
from promalloc.scheduler.place import is_quick, place
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.pending import FRONT, PendingQueue, enqueue_key
from promalloc.scheduler.queue.summary import Room, summarize
from promalloc.scheduler.quota.usage import QuotaUsage
from tests.scheduler.packing.fleets import POLICY, some_request
from tests.scheduler.world import World

QUOTA = 6 * MILLI


class Site(World):
    def __init__(self, seed, nodes):
        super().__init__(seed, nodes, replace(POLICY, quotas=(Quota(None, "even", {"gpus": QUOTA}),)))
        self.usage = QuotaUsage()
        self.queue = PendingQueue(self.usage)

    def put(self, lease):
        self.usage.follow(self.allocations.leases.get(lease.id), lease, self.now)
        super().put(lease)

    def admission(self):
        return Admission(self.cluster, self.usage, self.queue, self.now)

    def grant(self, lease_id, placement):
        self.put(granted(lease_id, placement.request, placement.members, self.now))

    def hold(self, placement):
        lease = queued("holder", replace(placement.request, priority=1), 0, self.now)
        self.queue.follow(with_hold(lease, Hold(placement.members, self.now)))

    def live(self):
        return [lease for lease in self.allocations.leases.values() if lease.live]


def check_usable(site, placement):
    """Goes by the samples and by what was free of each node, and not by the scheduler's columns."""
    cluster = site.cluster
    held = [member for each in site.queue.holders.values() for member in each.hold.members]
    held_whole = {gpu.uuid for member in held for gpu in member.gpus if gpu.share == MILLI}
    for name in {member.node for member in placement.members}:
        row, members = cluster.table.row_of[name], [each for each in placement.members if each.node == name]
        node, status = cluster.nodes[row], cluster.statuses[row]
        assert status.steady_at <= site.now <= status.fresh_until
        assert row not in cluster.drains
        assert sum(each.cpus for each in members) <= node.cpus
        assert sum(each.memory for each in members) <= node.memory
        assert node.ports_taken.isdisjoint(port for each in members for port in each.ports)
        for grant in (grant for each in members for grant in each.gpus):
            reading = status.sample.gpus[grant.uuid]
            assert reading.healthy and reading.temperature <= 80
            assert grant.uuid not in held_whole | set(cluster.gpu_drains)
            assert grant.share < MILLI or grant.vram == 0 or not reading.processes


@pytest.mark.parametrize(("seed", "nodes"), [(1, 4), (2, 6), (3, 10), (4, 25)])
def test_old_placements_never_grant_twice(seed, nodes):
    site, waiting, results = Site(seed, nodes), [], Counter()
    random = site.random
    for number in range(300):
        site.now += random.choice((0, 0, 0.5))
        random.choice([*[site.release] * 6, site.scrape, site.drain_or_lift])()
        for _ in range(2):
            request = some_request(random)
            if random.random() < 0.15:
                request = replace(request, head=Group(gpus=random.choice((250, 600))))
            if isinstance(placement := site.admission().decide(request, explained=False), Placement):
                assert site.admission().confirm(placement) == placement
                waiting.append(placement)
        if waiting and number % 50 == 25:
            site.hold(waiting[-1])
        while len(waiting) > 3:
            confirmed = site.admission().confirm(waiting.pop(random.randrange(len(waiting))))
            results[bool(confirmed)] += 1
            if confirmed:
                check_usable(site, confirmed)
                site.grant(f"{number}-{len(waiting)}", confirmed)
        shares, of_user = Counter(), Counter()
        for lease in site.live():
            for grant in (grant for member in lease.members for grant in member.gpus):
                shares[grant.uuid] += grant.share
                of_user[lease.request.user] += grant.share
        assert max(shares.values(), default=0) <= MILLI
        assert of_user["even"] <= QUOTA
    assert min(results[True], results[False]) > 20


def test_a_head_and_a_worker_on_one_gpu_must_both_still_fit():
    site = Site(4, 25)
    both = site.admission().decide(Request(gpus=400, head=Group(gpus=400)))
    one = site.admission().decide(Request(gpus=400))
    assert len({member.gpus[0].uuid for member in (*both.members, *one.members)}) == 1
    site.grant("one", one)
    assert site.admission().confirm(both) is None
    assert site.admission().confirm(one).members[0].ports != one.members[0].ports


def test_only_the_holder_and_those_ahead_of_it_may_have_what_is_held():
    site = Site(4, 25)
    placement = site.admission().decide(Request(gpus=MILLI, priority=1))
    site.hold(placement)
    assert site.admission().confirm(placement) is None
    assert site.admission().confirm(placement, enqueue_key(site.queue.holders["holder"])) == placement


def test_new_hardware_or_rules_void_a_placement():
    site = Site(4, 25)
    placement, table = site.admission().decide(Request(gpus=MILLI)), site.cluster.table
    site.cluster = ClusterState(
        NodeTable(table.specs, POLICY), site.cluster.statuses, {}, site.allocations, {}
    )
    assert site.admission().confirm(placement) is None


def test_changes_to_a_copy_never_show_in_the_original():
    site = Site(4, 25)
    first, second = (queued(name, Request(gpus=MILLI, team=name), 1, 1) for name in "ab")
    site.queue.follow(first)
    site.queue.follow(second)
    original, cluster, allocations = site.admission(), site.cluster, site.allocations
    queue, request = site.queue, Request(gpus=4 * MILLI, user="even", team="a")
    placement = original.decide(request)

    site.cluster, site.allocations, site.usage = cluster.copy(), allocations.copy(), site.usage.copy()
    site.queue = queue.copy(site.usage)
    site.grant("x", placement)
    assert [lease.id for _, lease in site.queue.after(cluster.table, FRONT)] == ["b", "a"]
    site.queue.follow(released(second, 2, stopped=False))
    assert site.admission().decide(request).code == "over_quota"

    assert [lease.id for _, lease in queue.after(cluster.table, FRONT)] == ["a", "b"]
    assert (queue.count_of(first.request), site.queue.count_of(first.request)) == (2, 1)
    assert original.decide(request) == placement
    assert not any(map(allocations.on, cluster.table.specs))


def test_only_small_and_plain_requests_are_quick():
    assert is_quick(Request(gpus=8 * MILLI, workers=8, same=("rack",), gpu_model=("A100", "H100")))
    for slow in (
        Request(workers=65),
        Request(workers=2, colocate=True),
        Request(total=Resources(cpus=MILLI)),
        Request(head=Group()),
        Request(near="head"),
        Request(gpu_model=tuple("abcdefghi")),
    ):
        assert not is_quick(slow)


@pytest.mark.parametrize(("seed", "nodes"), [(1, 3), (2, 6), (3, 12)])
def test_the_quick_test_of_room_skips_most_jobs_that_do_not_fit_and_none_that_does(seed, nodes):
    site, results = Site(seed, nodes), Counter()
    shapes = (
        {"total": Resources(gpus=6 * MILLI, cpus=20 * MILLI)},
        {"total": Resources(gpus=3 * MILLI, cpus=90 * MILLI), "uneven": True},
        {"gpus": MILLI // 2, "workers": 5, "colocate": True},
        {"groups": (Group("a", 2, gpus=MILLI), Group("b", 1, cpus=MILLI))},
    )
    for number in range(300):
        request = Request(**site.random.choice(shapes)) if number % 3 == 0 else some_request(site.random)
        outcome = place(site.cluster, request, site.now, explained=False)
        fits = isinstance(outcome, Placement)
        results[fits, Room(site.cluster, site.now).may_fit(summarize(site.cluster.table, request))] += 1
        if fits:
            site.grant(str(number), outcome)
        elif site.random.random() < 0.4:
            site.release()
            site.scrape()
    assert results[True, True] > 20 and results[True, False] == 0
    assert results[False, False] > results[False, True]
