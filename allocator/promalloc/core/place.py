"""The decision. A grant, a dry run and a refusal all come from `place`."""

from msgspec.structs import replace

from promalloc.core.explanation import explain
from promalloc.core.fleet import Fleet
from promalloc.core.free import PORTS, FreeCard
from promalloc.core.hardware import GpuSpec
from promalloc.core.lease import GpuGrant, Member
from promalloc.core.outcome import Placement, Refusal
from promalloc.core.ranking import Ranking
from promalloc.core.request import Request
from promalloc.core.sieve import sift, steps_for
from promalloc.core.suggestion import suggest
from promalloc.core.terms import terms_for
from promalloc.core.units import WHOLE


def place(fleet: Fleet, asked: Request, now: float) -> Placement | Refusal:
    """Places every worker or none, under the rules that the fleet was built with."""
    policy = fleet.catalog.policy
    terms = terms_for(policy, asked)
    if isinstance(terms, Refusal):
        return terms
    if now > fleet.informed_until:
        return Refusal("telemetry_stale", "No node has a fresh reading, so nothing is known to be free.")
    request = terms.request
    steps = steps_for(fleet, terms, now)
    sifted = sift(fleet, steps, request.cards)
    candidates = int(sifted.nodes.sum())
    if candidates < request.workers:
        return replace(explain(fleet, request, steps, now), suggestion=suggest(fleet, policy, asked, now))
    ranking = Ranking(fleet, terms, sifted)
    rows = ranking.best_rows(request.workers)
    rows.sort(key=lambda row: not fleet.catalog.machines[row].head_eligible)
    members = tuple(
        _worker(fleet, request, rank, row, ranking.best_slots(row) if request.cards else [])
        for rank, row in enumerate(rows)
    )
    return Placement(request, members, tuple(rule.name for rule in terms.rules), candidates)


def _worker(fleet: Fleet, request: Request, rank: int, row: int, slots: list[int]) -> Member:
    spec, node, first = fleet.catalog.specs[row], fleet.nodes[row], fleet.catalog.slots(row).start
    return Member(
        id=f"worker-{rank}",
        role="worker",
        rank=rank,
        node=spec.name,
        address=spec.address,
        cpus=request.cpus or 0,
        memory=request.memory or 0,
        gpus=tuple(_grant(request, spec.gpus[slot - first], node.cards[slot - first]) for slot in slots),
        ports=(next(port for port in PORTS if port not in node.ports_taken),) if rank == 0 else (),
        foreign_cpus_at_grant=node.cpu_account.surely_foreign,
        foreign_memory_at_grant=node.memory_account.surely_foreign,
    )


def _grant(request: Request, gpu: GpuSpec, card: FreeCard) -> GpuGrant:
    usable = gpu.usable or 0
    if request.vram:
        share, vram = -(-request.vram * WHOLE // usable), request.vram
    else:
        share = min(request.gpus or 0, WHOLE)
        vram = usable * share // WHOLE
    return GpuGrant(gpu.uuid, gpu.index, gpu.model, share, vram, gpu.parent, card.memory.surely_foreign)
