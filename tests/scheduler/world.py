"""A random cluster that changes as a real one does."""

from random import Random

from msgspec.structs import replace

from promalloc.cluster.allocations import AllocationIndex
from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.model.lease import released
from promalloc.model.node import DrainTarget
from promalloc.scheduler.packing.training import Demand
from promalloc.scheduler.place import place
from tests.scheduler.packing.fleets import POLICY, some_request, some_specs, some_standing


class World:
    def __init__(self, seed, nodes, policy=POLICY):
        self.random, self.now, self.packing = Random(seed), 100.0, None
        self.allocations, self.drains, self.demand = AllocationIndex(), {}, Demand()
        specs = some_specs(self.random, nodes)
        standings = [some_standing(self.random, spec, self.now) for spec in specs]
        self.fleet = ClusterState(NodeTable(specs, policy), standings, {}, self.allocations, self.drains)

    def built_afresh(self):
        table = NodeTable(self.fleet.table.specs, self.fleet.table.policy)
        return ClusterState(table, self.fleet.statuses, {}, self.allocations, self.drains)

    def place(self, fleet, request):
        packing = self.packing
        if packing and fleet.table is not packing.table:
            packing = packing._replace(table=fleet.table, cases={})
        return place(fleet, request, self.now, packing=packing)

    def put(self, lease):
        self.allocations.put(lease)
        self.fleet.update(self.fleet.rows_of(lease), self.allocations, self.drains)

    def release(self):
        if live := [lease for lease in self.allocations.leases.values() if lease.live]:
            self.put(released(self.random.choice(live), self.now, stopped=self.random.random() < 0.7))

    def scrape(self):
        standings = [
            some_standing(self.random, spec, self.now) if self.random.random() < 0.3 else before
            for spec, before in zip(self.fleet.table.specs, self.fleet.statuses, strict=True)
        ]
        self.fleet = self.fleet.copy()
        self.fleet.follow(standings, {}, self.allocations, self.drains)

    def drain_or_lift(self):
        catalog = self.fleet.table
        card, node = self.random.choice(catalog.gpus).uuid, self.random.choice(catalog.specs).name
        subject = self.random.choice([DrainTarget("gpu", card), DrainTarget("node", node), *self.drains])
        if self.drains.pop(subject, None) is None:
            self.drains[subject] = ""
        self.fleet.update(catalog.rows_drained_by(subject), self.allocations, self.drains)

    def decide_on_a_twin(self):
        row = self.random.randrange(len(self.fleet.table))
        supposed, request = {row: replace(self.fleet.nodes[row], cpus=5000)}, some_request(self.random)
        twins = (fleet.supposing(supposed) for fleet in (self.fleet, self.built_afresh()))
        kept, fresh = (self.place(twin, request) for twin in twins)
        assert kept == fresh
