"""An index of the leases that still matter to placement: live ones, and ended ones that may be settling."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import astuple

from promalloc.core.hardware import NodeSpec
from promalloc.core.lease import Lease, Member, released


class Holding(NamedTuple):
    lease: Lease  # shown as ended if this member was given back
    member: Member


class Holdings:
    def __init__(self) -> None:
        self.leases: dict[str, Lease] = {}
        # The inner dicts are replaced, never changed, so that a copy can share them.
        self._at: dict[tuple[str, str], dict[tuple[str, str], Holding]] = {}

    def copy(self) -> "Holdings":
        twin = Holdings()
        twin.leases, twin._at = dict(self.leases), dict(self._at)
        return twin

    def put(self, lease: Lease) -> None:
        self.remove(lease.id)
        self.leases[lease.id] = lease
        held = [Holding(lease, member) for member in lease.members]
        for member, ended_at, stopped in map(astuple, lease.returned):
            held.append(Holding(released(lease, ended_at, stopped or lease.stopped), member))
        added: dict[tuple[str, str], dict[tuple[str, str], Holding]] = defaultdict(dict)
        for holding in held:
            for place in _places(holding.member):
                added[place][lease.id, holding.member.id] = holding
        for place, entries in added.items():
            self._at[place] = self._at.get(place, {}) | entries

    def remove(self, lease_id: str) -> None:
        lease = self.leases.pop(lease_id, None)
        for place in {place for member in lease.members_ever for place in _places(member)} if lease else ():
            if rest := {key: held for key, held in self._at[place].items() if key[0] != lease_id}:
                self._at[place] = rest
            else:
                del self._at[place]

    def on(self, spec: NodeSpec) -> list[Holding]:
        """Found by card as well as by name, so that renaming a machine frees nothing."""
        found = dict(self._at.get(("node", spec.name), {}))
        for gpu in spec.gpus:
            found.update(self._at.get(("gpu", gpu.uuid), {}))
        return list(found.values())


def _places(member: Member) -> Iterator[tuple[str, str]]:
    yield "node", member.node
    for gpu in member.gpus:
        yield "gpu", gpu.parent or gpu.uuid
