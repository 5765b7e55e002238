"""Says how long a hold lasts, and plans the holds that keep only a quota.

A hold is bounded if every lease in its way has a known end. It then never lapses, and if it is on nodes its
start is a promise. Any other hold lapses once it has waited in vain for `hold_for`. The leases that outlasted
it are not waited on again, and the job's next hold waits twice as long.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import inf

from msgspec.structs import replace

from promalloc.cluster.allocations import AllocationIndex
from promalloc.cluster.memo import Memo
from promalloc.cluster.state import ClusterState
from promalloc.model.lease import Hold, Lease, Waiting
from promalloc.model.policy import QueueSettings
from promalloc.model.request import MAX_GRACE, Request
from promalloc.model.resources import Resources
from promalloc.scheduler.queue.preemption import leaves_by, victim_cost, yields_to
from promalloc.scheduler.quota.costs import (
    QuotaOwner,
    cost_by_model,
    of_models,
    owners_of,
)
from promalloc.scheduler.quota.limits import QuotaExcess

_MAX_QUOTA_BLOCKERS = 256
_by_owner = Memo[dict[QuotaOwner, list[Lease]]]()


def lapses_at(lease: Lease, settings: QueueSettings) -> float:
    """Returns when a waiting lease's hold lapses, if nothing in its way ends before then."""
    if not (lease.waiting and lease.hold):
        return -inf
    return inf if lease.hold.is_bounded else lease.hold.since + settings.hold_for + lease.waiting.held_for


def after_lapse(
    holder: Lease, leases: Mapping[str, Lease], cluster: ClusterState, now: float
) -> Iterator[Lease]:
    """Yields the waiting lease without its hold, and the leases that have outlasted that."""
    assert holder.waiting and holder.hold
    held_for = 2 * holder.waiting.held_for + cluster.table.policy.queue.hold_for
    yield replace(holder, waiting=Waiting(holder.waiting.since, held_for=held_for))
    for lease in filter(None, map(leases.get, holder.hold.blockers)):
        if lease.live and leaves_by(lease, cluster, now, yields_to(lease.request, holder.request)) == inf:
            yield replace(lease, outlasted_hold=True)


def has_progressed(hold: Hold, leases: Mapping[str, Lease]) -> bool:
    """Tells whether a lease that was in the hold's way has ended."""
    return not all((lease := leases.get(each)) and lease.live for each in hold.blockers)


def continuing(new: Hold, old: Hold | None, leases: Mapping[str, Lease], now: float, is_own: bool) -> Hold:
    """Returns the new hold with its clock set. That runs on from the old hold's if it waits for the same.

    So a lease that never ends is waited on only once, even if the first place in the queue changes hands.
    """
    goes_on = old and not old.is_bounded and not has_progressed(old, leases)
    if old and goes_on and (is_own or not set(old.blockers).isdisjoint(new.blockers)):
        return replace(new, since=old.since)
    return replace(new, since=now)


def is_same_hold(old: Hold | None, new: Hold | None) -> bool:
    """Compares members only by their nodes and GPUs. They also record measured use, which always moves."""

    def terms(hold: Hold) -> Hold:
        return replace(hold, members=(), since=0 if hold.is_bounded else hold.since)

    def places(hold: Hold) -> object:
        return [(each.node, [gpu.uuid for gpu in each.gpus]) for each in hold.members]

    if not (old and new):
        return old is new
    return terms(old) == terms(new) and (old.members is new.members or places(old) == places(new))


def is_near(moment: float | None, settings: QueueSettings, now: float) -> bool:
    """Tells whether a time is no further away than preempting a lease can take."""
    return moment is not None and moment <= now + settings.min_runtime + MAX_GRACE


def quota_blockers(
    excesses: Sequence[QuotaExcess],
    waiting: Request | None,
    allocations: AllocationIndex,
    cluster: ClusterState,
    now: float,
) -> tuple[list[Lease], float] | None:
    """Returns the leases that must end before one owner's quota has room, and by when they will have.

    With `waiting`, those that yield to it are taken as preempted. None means that no lease can be waited on.
    """

    def end_of(lease: Lease) -> float:
        return leaves_by(lease, cluster, now, bool(waiting and yields_to(lease.request, waiting)))

    def preference(lease: Lease) -> tuple[float, ...]:
        is_victim = (end := end_of(lease)) < lease.gone_by
        order = now if end <= now + (lease.request.grace or 0) else end
        return (
            order,
            lease.request.shared_priority if is_victim else -inf,
            victim_cost(lease),
            -lease.granted_at,
        )

    leases = leases_of(allocations, excesses[0].owner)
    own = sorted((each for each in leases if not each.outlasted_hold or end_of(each) < inf), key=preference)
    if (needed := _enough(excesses, own)) is None:
        return None
    if end_of(needed[-1]) == inf:
        return own[:_MAX_QUOTA_BLOCKERS], inf  # any of the owner's leases may be the one that ends
    if any(end_of(each) < each.gone_by for each in needed):
        # One larger victim may do the work of several, and so may the largest few.
        as_good = [each for each in own if preference(each)[:2] <= preference(needed[-1])[:2]]
        singles = ([each] for each in as_good if frees_enough(excesses, [each]))
        largest = _enough(excesses, as_good[::-1]) or needed
        needed = min(needed, *singles, largest, key=lambda some: sum(map(victim_cost, some)))
    return needed, max(map(end_of, needed))


def frees_enough(excesses: Sequence[QuotaExcess], leases: Sequence[Lease]) -> bool:
    """Tells whether every one of these quotas has room once the leases have ended."""
    return all(sum(excess.freed_by(each) for each in leases) >= excess.shortfall for excess in excesses)


def _enough(excesses: Sequence[QuotaExcess], ordered: Sequence[Lease]) -> list[Lease] | None:
    """Returns the first leases that together free enough, less those that the rest can do without."""
    short, needed = {each: each.shortfall for each in excesses}, []
    for lease in ordered:
        if any(each.freed_by(lease) for each, amount in short.items() if amount > 0):
            needed.append(lease)
            short = {each: amount - each.freed_by(lease) for each, amount in short.items()}
            if max(short.values()) <= 0:
                break
    else:
        return None
    for lease in needed[::-1]:
        without = {each: amount + each.freed_by(lease) for each, amount in short.items()}
        if max(without.values()) <= 0:
            needed.remove(lease)
            short = without
    return needed


def quota_hold(
    owner: QuotaOwner, least: Resources, model: str | None, blockers: Sequence[Lease], ends_at: float
) -> Hold:
    ids = tuple(each.id for each in blockers)
    return Hold((), 0, ends_at if ends_at < inf else None, ends_at < inf, ids, least, owner, model)


def held_quota(hold: Hold, gpu_model: str | None) -> Resources:
    """Returns what a hold keeps of a quota on `gpu_model`, or else of one on all GPUs."""
    if gpu_model is None:
        return hold.quota
    models = {hold.quota_model: hold.quota.gpus} if hold.quota_model else cost_by_model(hold.members)
    return Resources(of_models(models, gpu_model))


def leases_of(allocations: AllocationIndex, owner: QuotaOwner) -> list[Lease]:
    """Returns a team's or a user's running leases."""
    known = _by_owner.results_of(allocations, 1)
    if (index := known.get(None)) is None:
        index = defaultdict(list)
        for lease in allocations.leases.values():
            for each in owners_of(lease.request) if lease.live else ():
                index[each].append(lease)
        known[None] = index
    return index.get(owner, [])
