"""Turns the GPUs that a user took by hand into a lease."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.state import ClusterState
from promalloc.model.node import NodeState
from promalloc.model.request import Request
from promalloc.model.units import MILLI, quoted
from promalloc.scheduler.capacity import Assignment
from promalloc.scheduler.filters import filters_for
from promalloc.scheduler.job import WorkerGroup, with_caps
from promalloc.scheduler.members import members_for
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.place import STALE
from promalloc.scheduler.resolve import resolve_request


class Adoption(Struct, frozen=True):
    """A request to make a lease for the GPUs that a user's processes already run on."""

    request: Request  # who, and for how long
    nodes: tuple[str, ...] = ()  # all, if none is named
    # With none, all that only the user has processes on. Stored idempotency digests have the encoded name.
    gpu_indices: tuple[int, ...] = field(default=(), name="cards")


def adopt(cluster: ClusterState, asked: Adoption, now: float) -> Placement | Refusal:
    """Returns the members for an adoption, or why there are none.

    Only whole GPUs are adopted, since untagged use of a shared one cannot be credited to a lease.
    """
    if now > cluster.informed_until:
        return STALE
    table, user, states = cluster.table, asked.request.user, cluster.states(now)
    in_use = np.isin(cluster.gpu_state, (GpuState.FOREIGN, GpuState.SETTLING))
    rows = (
        sorted({table.row_of[name] for name in asked.nodes}) or np.flatnonzero(table.count(in_use)).tolist()
    )
    places, obstacles = [], []
    for row in rows:
        by_slot = dict(_obstacles(cluster, row, NodeState(states[row]), asked))
        own = [slot for slot, obstacle in by_slot.items() if obstacle is None]
        name, gpus = table.specs[row].name, table.gpus
        found = [f"GPU {gpus[slot].index} of {name} {why}" for slot, why in by_slot.items() if why]
        adopted = {gpus[slot].index for slot in own}
        if asked.gpu_indices and (lacking := [index for index in asked.gpu_indices if index not in adopted]):
            return _nothing(user, found or [f"{name} has no GPU {lacking[0]}"])
        obstacles += found
        # A worker can use only one slice.
        sets = [
            tuple(slot for slot in own if not gpus[slot].parent),
            *((slot,) for slot in own if gpus[slot].parent),
        ]
        places += [(row, slots) for slots in sets if slots]
    return _placed(cluster, asked.request, places, now) if places else _nothing(user, obstacles)


def _obstacles(
    cluster: ClusterState, row: int, state: NodeState, asked: Adoption
) -> Iterator[tuple[int, str | None]]:
    """Yields the slot of each GPU in question, with why it cannot be adopted, or None if it can."""
    first, user = cluster.table.slots(row).start, asked.request.user
    for at, (gpu, free_gpu) in enumerate(
        zip(cluster.table.specs[row].gpus, cluster.nodes[row].gpus, strict=True)
    ):
        reading = cluster.reading(row, gpu.uuid)
        own = sum(use.processes for use in reading.uses if use.user == user)
        if gpu.split or not (gpu.index in asked.gpu_indices if asked.gpu_indices else own):
            continue
        if state is not NodeState.READY:
            yield first + at, f"is on a node that is {state}"
        elif free_gpu.allocations or free_gpu.state not in (GpuState.FOREIGN, GpuState.SETTLING):
            yield first + at, f"is {free_gpu.state}"
        elif own < max(reading.processes or 0, sum(use.processes for use in reading.uses), 1):
            yield first + at, "has use that is not known to be theirs"
        else:
            yield first + at, None


def _nothing(user: str, obstacles: list[str]) -> Refusal:
    why = "; ".join(obstacles[:8]) or "the last scrapes show no process of that user on an unleased GPU"
    return Refusal("nothing_to_adopt", f"Nothing was adopted for {quoted(user)}: {why}.")


def _placed(
    cluster: ClusterState, asked: Request, places: list[tuple[int, tuple[int, ...]]], now: float
) -> Placement | Refusal:
    """Applies the rules to the adopted GPUs, so that starting a job by hand is no way around them.

    Only requirements on readings are waived, since the job itself causes those readings.
    """
    assignments, total_gpus = [], sum(len(slots) for _, slots in places)
    for row, slots in places:
        request = replace(asked, gpus=len(slots) * MILLI, workers=len(places), adopted=True)
        resolved = resolve_request(cluster.table.policy, request, total_gpus)
        if isinstance(resolved, Refusal):
            return resolved
        group = WorkerGroup(resolved, 1)
        for filter_ in filters_for(cluster, group, now):
            if (
                filter_.rule
                and not filter_.waiting_helps
                and not filter_.keeps[list(slots) if filter_.on_gpus else row].all()
            ):
                why = filter_.why(row, np.isin(np.arange(len(cluster.table.gpus)), slots))
                return Refusal("denied", f"On {cluster.table.specs[row].name}, {why}.", rule=filter_.rule)
        assignments.append(Assignment(group, request, row, slots))
    largest = max(assignments, key=lambda assignment: len(assignment.slots)).request
    rules = dict.fromkeys(rule.name for assignment in assignments for rule in assignment.group.resolved.rules)
    stored = with_caps(largest, [assignment.group.request for assignment in assignments])
    return Placement(stored, members_for(cluster, assignments), tuple(rules), len(places))
