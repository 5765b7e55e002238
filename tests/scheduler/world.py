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
from tests.scheduler.packing.fleets import POLICY, some_request, some_specs, some_status


class World:
    def __init__(self, seed, nodes, policy=POLICY):
        self.random, self.now, self.packing = Random(seed), 100.0, None
        self.allocations, self.drains, self.demand = AllocationIndex(), {}, Demand()
        specs = some_specs(self.random, nodes)
        statuses = [some_status(self.random, spec, self.now) for spec in specs]
        self.cluster = ClusterState(NodeTable(specs, policy), statuses, {}, self.allocations, self.drains)

    def built_afresh(self):
        table = NodeTable(self.cluster.table.specs, self.cluster.table.policy)
        return ClusterState(table, self.cluster.statuses, {}, self.allocations, self.drains)

    def place(self, cluster, request):
        packing = self.packing
        if packing and cluster.table is not packing.table:
            packing = packing._replace(table=cluster.table)
        return place(cluster, request, self.now, packing=packing)

    def put(self, lease):
        self.allocations.put(lease)
        self.cluster.update(self.cluster.rows_of(lease), self.allocations, self.drains)

    def release(self):
        if live := [lease for lease in self.allocations.leases.values() if lease.live]:
            self.put(released(self.random.choice(live), self.now, stopped=self.random.random() < 0.7))

    def scrape(self):
        statuses = [
            some_status(self.random, spec, self.now) if self.random.random() < 0.3 else before
            for spec, before in zip(self.cluster.table.specs, self.cluster.statuses, strict=True)
        ]
        self.cluster = self.cluster.copy()
        self.cluster.follow(statuses, {}, self.allocations, self.drains)

    def drain_or_lift(self):
        table = self.cluster.table
        gpu, node = self.random.choice(table.gpus).uuid, self.random.choice(table.specs).name
        target = self.random.choice([DrainTarget("gpu", gpu), DrainTarget("node", node), *self.drains])
        if self.drains.pop(target, None) is None:
            self.drains[target] = ""
        self.cluster.update(table.rows_drained_by(target), self.allocations, self.drains)

    def decide_on_a_what_if_copy(self):
        row = self.random.randrange(len(self.cluster.table))
        what_if, request = {row: replace(self.cluster.nodes[row], cpus=5000)}, some_request(self.random)
        copies = (cluster.with_free(what_if) for cluster in (self.cluster, self.built_afresh()))
        kept, fresh = (self.place(copy, request) for copy in copies)
        assert kept == fresh
