"""Indexes the leases that matter to placement: live ones, and ended ones whose jobs may still be there."""

from collections import defaultdict
from collections.abc import Mapping, Set
from copy import copy

from msgspec import Struct

from promalloc.model.hardware import NodeSpec
from promalloc.model.layered_dict import LayeredDict
from promalloc.model.lease import Lease, Member, released

_MemberKey = tuple[str, str]  # the ids of a lease and its member


class Allocation(Struct, frozen=True, gc=False):
    """One member of a lease, on its node."""

    lease: Lease  # shown as ended if this member was given back
    member: Member


class AllocationIndex:
    """Finds leases by id, and their members by node."""

    def __init__(self) -> None:
        self.leases = LayeredDict[Lease]()
        # The inner values are replaced, never changed, so that a copy can share them.
        self._on_node = LayeredDict[dict[_MemberKey, Allocation]]()
        # The node names under which each GPU was ever granted. All copies share this: it only grows, and it
        # only tells `on` where to look, so a name that another copy added changes no result.
        self._names_of_gpu: dict[str, tuple[str, ...]] = {}
        self.noticed: Mapping[str, Lease] = {}  # the live leases that have been told to leave

    def copy(self) -> "AllocationIndex":
        """Returns an independent index. Only one thread may call `put` on an index and its copies."""
        other = copy(self)
        other.leases, other._on_node = self.leases.copy(), self._on_node.copy()
        return other

    def put(self, lease: Lease) -> None:
        """Adds or replaces a lease. Members are never added or moved, so no old entry can be left behind."""
        if lease.id not in self.leases:
            self._note_names(lease)
        self.leases[lease.id] = lease
        if lease.notice:
            self.noticed = {
                name: each for name, each in {**self.noticed, lease.id: lease}.items() if each.live
            }
        added: dict[str, dict[_MemberKey, Allocation]] = defaultdict(dict)
        for member in lease.members:
            added[member.node][lease.id, member.id] = Allocation(lease, member)
        for each in lease.returned:
            ended = released(lease, each.ended_at, each.stopped or lease.stopped)
            added[each.member.node][lease.id, each.member.id] = Allocation(ended, each.member)
        for node, entries in added.items():
            self._on_node[node] = (self._on_node.get(node) or {}) | entries

    def remove(self, ids: Set[str]) -> None:
        """Removes leases. It takes many at once, since each call copies all the others."""
        for node in {member.node for lease_id in ids for member in self.leases[lease_id].members_ever}:
            self._on_node[node] = {
                key: held for key, held in self._on_node[node].items() if key[0] not in ids
            }
        self.leases = self.leases.without(ids)

    def on(self, spec: NodeSpec) -> list[Allocation]:
        """Returns a node's allocations. They are also found by GPU, so renaming a machine frees nothing."""
        found = list((self._on_node.get(spec.name) or {}).values())
        names: set[str] = set()
        own = (spec.name,)
        for gpu in spec.gpus:
            if self._names_of_gpu.get(gpu.uuid, own) != own:
                names.update(self._names_of_gpu[gpu.uuid])
        for name in sorted(names.difference(own)) if names else ():
            uuids = {gpu.uuid for gpu in spec.gpus}
            for held in (self._on_node.get(name) or {}).values():
                if any((gpu.parent or gpu.uuid) in uuids for gpu in held.member.gpus):
                    found.append(held)
        return found

    def _note_names(self, lease: Lease) -> None:
        for member in lease.members_ever:
            name = (member.node,)  # one tuple for all of its GPUs
            for gpu in member.gpus:
                names = self._names_of_gpu.setdefault(gpu.parent or gpu.uuid, name)
                if member.node not in names:
                    self._names_of_gpu[gpu.parent or gpu.uuid] = names + name
