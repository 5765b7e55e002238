"""Tracks what is still free while the members of one job are being placed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promalloc.cluster.node_table import Counts, NodeTable, Positions
from promalloc.cluster.state import MAX_PORTS_PER_USER, ClusterState
from promalloc.model.hardware import GpuSpec
from promalloc.model.request import Request
from promalloc.model.selectors import Mask
from promalloc.model.units import MILLI
from promalloc.scheduler.job import WorkerGroup

_EVERYWHERE = slice(None)


class Assignment(NamedTuple):
    """The node and the GPUs that were chosen for one member."""

    group: WorkerGroup
    request: Request  # its own amounts, which differ from the group's only in a total
    row: int
    slots: tuple[int, ...]


def by_group(assignments: Iterable[Assignment]) -> Iterator[tuple[WorkerGroup, Positions, Positions]]:
    """Yields each group with the rows and the slots of its members, which must be listed together."""
    for _, run in groupby(assignments, key=lambda each: id(each.group)):
        members = list(run)
        slots = np.array([slot for each in members for slot in each.slots], dtype=np.intp)
        yield members[0].group, np.array([each.row for each in members]), slots


def granted_amounts(request: Request, gpu: GpuSpec) -> tuple[int, int]:
    """Returns the share and the memory that the request takes of one GPU."""
    usable = gpu.usable or 0
    if request.vram:
        return -(-request.vram * MILLI // usable), request.vram
    share = request.gpus or 0
    return (MILLI, usable) if share >= MILLI else (share, usable * share // MILLI)


class Capacity(NamedTuple):
    """What is free on every node and GPU.

    It may share its arrays with a ClusterState, so call the methods that change it only on a result of
    `less`.
    """

    table: NodeTable
    cpus: Counts
    memory: Counts
    ports: Counts
    is_free: Mask  # can be granted whole; this and the rest are per GPU
    share: NDArray[np.int16]
    vram: Counts
    unleased: NDArray[np.int16]
    exclusive: Mask

    @classmethod
    def free_in(cls, cluster: ClusterState, request: Request) -> "Capacity":
        """Returns what is free now for this request's user."""
        of_gpus = cluster.is_free, cluster.share, cluster.vram, cluster.unleased, cluster.exclusive
        return cls(cluster.table, cluster.cpus, cluster.memory, cluster.ports_open_to(request), *of_gpus)

    @classmethod
    def installed_in(cls, table: NodeTable) -> "Capacity":
        """Returns what would be free if nothing at all were running."""
        ports, whole = np.full(len(table), MAX_PORTS_PER_USER), np.full(len(table.gpus), MILLI, np.int16)
        usable = np.fmax(table.usable, 0).astype(np.int64)
        return cls(table, table.cpus, table.memory, ports, whole > 0, whole, usable, whole, whole < 0)

    def less(self, assignments: Iterable[Assignment]) -> "Capacity":
        """Returns a copy with these assignments taken out."""
        copy = Capacity(self.table, *(column.copy() for column in self[1:]))  # type: ignore[arg-type]
        for assignment in assignments:
            copy.take(assignment)
        return copy

    def take(self, assignment: Assignment) -> None:
        """Takes one assignment out, in place."""
        request, row = assignment.request, assignment.row
        self.cpus[row] -= request.cpus or 0
        self.memory[row] -= request.memory or 0
        self.ports[row] -= max(1, request.ports)
        for slot in assignment.slots:
            share, vram = granted_amounts(request, self.table.gpus[slot])
            for each in self.table.pools.get(slot, (slot,)):
                self.is_free[each] = False
                self.share[each] = max(0, self.share[each] - share)
                self.vram[each] = max(0, self.vram[each] - vram)
                self.unleased[each] = max(0, self.unleased[each] - share)
                if self.exclusive[each]:
                    self.close([each])

    def has_room_for(self, assignments: Sequence[Assignment]) -> bool:
        """Checks that all these members fit at once, on the nodes and GPUs that they name."""
        rows = np.array([each.row for each in assignments])
        for free, needs in (
            (self.cpus, [each.request.cpus or 0 for each in assignments]),
            (self.memory, [each.request.memory or 0 for each in assignments]),
            (self.ports, [max(1, each.request.ports) for each in assignments]),
        ):
            left = free.copy()
            np.subtract.at(left, rows, needs)
            if (left[rows] < 0).any():
                return False
        for group, _, slots in by_group(assignments):
            if not self.can_serve(group.request, slots).all():
                return False
        shared = list(self._sharing_a_gpu(assignments))
        return not shared or all(map(self.less(())._can_share, shared))

    def _sharing_a_gpu(self, assignments: Sequence[Assignment]) -> Iterator[list[Assignment]]:
        """Yields the members of each GPU or pool of MIG slices that has several, with only that slot."""
        slots, pools = [slot for each in assignments for slot in each.slots], self.table.pools
        if not pools and len(set(slots)) == len(slots):
            return
        on_gpu = defaultdict(list)
        for each in assignments:
            for slot in each.slots:
                on_gpu[pools.get(slot, (slot,))[0]].append(each._replace(slots=(slot,)))
        yield from (members for members in on_gpu.values() if len(members) > 1)

    def _can_share(self, members: list[Assignment]) -> bool:
        """Checks that one of the members of a GPU still fits after all the others."""
        row = members[0].row
        before = self.state_of(row)
        for last in members:
            for other in members:
                if other is not last:
                    self.take(other)
            fits = self.can_serve(last.request, np.array(last.slots)).all()
            self.restore(row, before)
            if fits:
                return True
        return False

    def close(self, slots: Iterable[int]) -> None:
        """Keeps every further member off these GPUs, however much of them is left."""
        for slot in slots:
            self.share[slot] = self.vram[slot] = self.unleased[slot] = 0

    def state_of(self, row: int) -> list[NDArray[Any]]:
        """Returns a copy of one node's values, for `restore`."""
        return [view.copy() for view in self._views(row)]

    def restore(self, row: int, state: list[NDArray[Any]]) -> None:
        for view, saved in zip(self._views(row), state, strict=True):
            view[:] = saved

    def can_serve(self, request: Request, slots: slice | Positions = _EVERYWHERE) -> Mask:
        """Tells for each GPU whether it has room for one such worker."""
        if request.whole_gpus:
            return self.is_free[slots]
        if not request.vram:
            return self.share[slots] >= (request.gpus or 1)
        share = np.ceil(request.vram / np.fmax(self.table.usable[slots], 1) * MILLI - 1e-9).clip(min=1)
        fits: Mask = (self.vram[slots] >= request.vram) & (self.unleased[slots] >= share)
        return fits

    def room(self, group: WorkerGroup, gpus: Mask, row: int | None = None) -> Counts:
        """Returns how many of the group's members each node can take, using only these GPUs.

        With `row`, the result is an array with only that node's count.
        """
        request = group.request
        rows = _EVERYWHERE if row is None else slice(row, row + 1)
        room = self.ports[rows] // max(1, request.ports)
        for have, need in ((self.cpus, request.cpus), (self.memory, request.memory)):
            if need:
                room = np.minimum(room, have[rows] // need)
        if group.least_gpus:
            slots = _EVERYWHERE if row is None else self.table.slots(row)
            fitting = self.can_serve(request, slots) & gpus[slots]
            per_node = self.table.count(fitting) if row is None else fitting.sum()
            room = np.minimum(room, per_node // request.gpu_count)
        return room

    def _views(self, row: int) -> list[NDArray[Any]]:
        slots = self.table.slots(row)
        of_node = [column[row : row + 1] for column in (self.cpus, self.memory, self.ports)]
        return [*of_node, self.is_free[slots], self.share[slots], self.vram[slots], self.unleased[slots]]
