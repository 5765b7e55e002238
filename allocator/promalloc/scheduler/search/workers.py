"""Places a job's workers, either each on a node of its own or packed together."""

from collections.abc import Iterator, Sequence

import numpy as np

from promalloc.model.resources import NO_RESOURCES, Resources
from promalloc.model.units import MILLI
from promalloc.scheduler.capacity import Assignment
from promalloc.scheduler.scoring import best_rows
from promalloc.scheduler.search.budget import Attempt
from promalloc.scheduler.search.candidates import ModelCandidates, gpu_kind, hardest_first

_DEAD_END = 100  # the work of undoing one step
_ROWS_RANKED_AT_ONCE = 64


def assign_apart(attempt: Attempt, per_group: Sequence[ModelCandidates]) -> list[Assignment] | None:
    """Gives each worker a node, or a `spread` value, of its own. Returns None if that is impossible.

    This is a bipartite matching, solved exactly with augmenting paths.
    """
    if len(per_group) == 1:
        (only,) = per_group
        rows = _row_by_domain(attempt, only, only.group.members).values()
        return (
            [only.assign(attempt.capacity, row) for row in rows] if len(rows) == only.group.members else None
        )
    per_group, workers = hardest_first(per_group), sum(candidates.group.members for candidates in per_group)
    choices = [_row_by_domain(attempt, candidates, workers) for candidates in per_group]
    unseen = [iter(domains) for domains in choices]
    held: list[set[int]] = [set() for _ in per_group]
    taken: set[int] = set()

    def claim(index: int, asked: set[int]) -> bool:
        """Takes the best free domain for a group, or one from a group that can find itself another."""
        for domain in unseen[index]:
            if domain not in taken:
                taken.add(domain)
                held[index].add(domain)
                return True
        asked.add(index)
        for other, domains in enumerate(held):
            shared = set() if other in asked else domains & choices[index].keys()
            attempt.budget.spend(len(domains) // 50)
            if shared and claim(other, asked):
                domains.remove(min(shared))
                held[index].add(min(shared))
                return True
        return False

    if not all(
        claim(index, set())
        for index, candidates in enumerate(per_group)
        for _ in range(candidates.group.members)
    ):
        return None
    return [
        candidates.assign(attempt.capacity, row)
        for candidates, domains, mine in zip(per_group, choices, held, strict=True)
        for domain, row in domains.items()
        if domain in mine
    ]


def _row_by_domain(attempt: Attempt, candidates: ModelCandidates, workers: int) -> dict[int, int]:
    """Returns the best row of each domain, best first. No group needs more than the job has workers."""
    rows = candidates.rows_with_room(attempt.capacity, attempt.within)
    if not len(rows):
        return {}
    keys = candidates.leading_keys + candidates.packing_keys
    if attempt.spread is None:
        return {row: row for row in best_rows(keys, rows, workers).tolist()}
    rows = best_rows(keys, rows, len(rows))
    rows = rows[np.sort(np.unique(attempt.spread[rows], return_index=True)[1])[:workers]]
    return dict(zip(attempt.spread[rows].tolist(), rows.tolist(), strict=True))


def assign_colocated(attempt: Attempt, per_group: Sequence[ModelCandidates]) -> list[Assignment] | None:
    """Packs workers onto nodes that they may share. Returns None if they do not fit."""
    packing = _BinPacking(attempt, hardest_first(per_group))
    return packing.solve() if packing.has_enough_in_total() else None


class _BinPacking:
    """A depth-first search that places one worker at a time, largest first, and backtracks."""

    def __init__(self, attempt: Attempt, per_group: list[ModelCandidates]) -> None:
        self._per_group = per_group
        self._budget = attempt.budget
        self._room = np.array(
            [candidates.room(attempt.capacity) * attempt.within for candidates in per_group]
        )
        self._capacity = attempt.capacity.less(())
        self._total_room = self._room.sum(axis=1)  # kept in step, so that no worker has to read every node
        self._most_room = self._room.max(axis=1, initial=0)
        self._unassigned = np.array([candidates.group.members for candidates in per_group])
        self._next_rows: list[int] = []  # the rest of the last ranking, best last
        self._assigned_on = np.zeros(len(attempt.within), dtype=np.int64)
        self._assignments: list[Assignment] = []

    def has_enough_in_total(self) -> bool:
        """Tells whether the nodes have enough in total, however it is spread among them."""
        capacity, nodes = self._capacity, self._room.sum(axis=0) > 0
        gpus = (
            np.logical_or.reduce([each.gpus for each in self._per_group]) & nodes[capacity.table.row_of_slot]
        )
        groups = [each.group for each in self._per_group]
        if sum(group.request.gpu_count * group.members for group in groups) > gpus.sum():
            return False
        shares = np.where(capacity.is_free, MILLI, capacity.share)
        cpus, memory = (sum(column[nodes].tolist()) for column in (capacity.cpus, capacity.memory))
        needed = sum((group.request.resources * group.members for group in groups), NO_RESOURCES)
        return Resources(int(shares[gpus].sum()), cpus, memory, needed.vram).covers(needed)

    def solve(self) -> list[Assignment] | None:
        """Runs the search on a stack of its own, since recursion would overflow for a large job."""
        indices = np.repeat(np.arange(len(self._per_group)), self._unassigned).tolist()
        stack = [self._tries(indices[0])]
        while stack:
            if not next(stack[-1], False):
                stack.pop()
            elif len(stack) == len(indices):
                return self._assignments
            else:
                stack.append(self._tries(indices[len(stack)]))
        return None

    def _tries(self, index: int) -> Iterator[bool]:
        """Places one worker of a group in each way that could matter, and undoes each before the next."""
        room, candidates = self._room[index], self._per_group[index]
        closed: dict[int, int] = {}
        failed: set[tuple[object, ...]] = set()
        while (self._total_room >= self._unassigned).all():
            row = self._next_row(index)
            if not failed or self._node_kind(row) not in failed:
                for assignment in candidates.alternatives(
                    self._capacity, row, self._per_group[index:], self._budget
                ):
                    yield from self._while_assigned(index, assignment)
                failed.add(self._node_kind(row))
            # A group's workers are alike, so if this one cannot go there, no later one can.
            closed[row], room[row] = room[row], 0
            self._total_room[index] -= closed[row]
            self._next_rows.clear()
            self._budget.spend(_DEAD_END + self._room.size // 100)
        room[list(closed)] = list(closed.values())
        self._total_room[index] += sum(closed.values())

    def _while_assigned(self, index: int, assignment: Assignment) -> Iterator[bool]:
        """Applies an assignment, yields once, and undoes it when the search comes back."""
        row = assignment.row
        state, room = self._capacity.state_of(row), self._room[:, row].copy()
        self._capacity.take(assignment)
        self._capacity.close(assignment.slots)  # NCCL refuses two ranks on one GPU
        for later, candidates in enumerate(self._per_group[index:], start=index):
            if room[later]:
                self._room[later, row] = min(
                    room[later], self._capacity.room(candidates.group, candidates.gpus, row)[0]
                )
        lost_room = room - self._room[:, row]
        self._total_room -= lost_room
        self._assignments.append(assignment)
        self._unassigned[index] -= 1
        self._assigned_on[row] += 1
        yield True
        self._assigned_on[row] -= 1
        self._unassigned[index] += 1
        self._assignments.pop()
        self._room[:, row] = room
        self._total_room += lost_room
        self._next_rows.clear()
        self._capacity.restore(row, state)
        self._budget.spend(_DEAD_END)

    def _next_row(self, index: int) -> int:
        """Returns the node to try next: the last one until it is full, then the one with most room."""
        room, candidates = self._room[index], self._per_group[index]
        if self._assignments and self._assignments[-1].group is candidates.group:
            row = self._assignments[-1].row
            if room[row] and candidates.has_undisturbed_gpu(self._capacity, row):
                return row
            # The ranking of the nodes that are still untouched stands until the group's last few workers.
            if self._next_rows and self._unassigned[index] >= self._most_room[index]:
                row = self._next_rows.pop()
                if candidates.has_undisturbed_gpu(self._capacity, row):
                    return row
        takes = np.minimum(self._room, self._unassigned[:, None])
        keys = [*candidates.last_resort_keys(self._capacity), *candidates.preferences, self._assigned_on == 0]
        keys += [-takes[index], -takes.sum(axis=0), *candidates.packing_keys]
        count = min(_ROWS_RANKED_AT_ONCE, self._unassigned[index] // self._most_room[index] + 1)
        self._next_rows[:] = best_rows(keys, np.flatnonzero(room), count)[::-1].tolist()
        return self._next_rows.pop()

    def _node_kind(self, row: int) -> tuple[object, ...]:
        """Returns a key that is equal for nodes that are interchangeable to this job."""
        capacity, slots = self._capacity, self._capacity.table.slots(row)
        gpus = sorted(gpu_kind(capacity, slot, self._per_group) for slot in range(slots.start, slots.stop))
        return capacity.cpus[row], capacity.memory[row], capacity.ports[row], *self._room[:, row], *gpus
