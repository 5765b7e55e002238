"""Says from when each node and GPU is spoken for: by a reservation, by maintenance, or by its hours.

One test decides whether a job may use something that is spoken for, here and for the queue's holds: it
must be sure to have left by then. `leaves_after` gives that time.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from math import inf

import numpy as np

from promalloc.cluster.free import MIN_FREE_MEMORY
from promalloc.cluster.memo import memoized
from promalloc.cluster.node_table import Counts, NodeTable
from promalloc.model.booking import Booking, Maintenance, Reservation
from promalloc.model.lease import Member
from promalloc.model.policy import QueueSettings
from promalloc.model.request import MAX_GRACE, Request
from promalloc.model.resources import NO_RESOURCES, Resources
from promalloc.model.selectors import Numbers

Bookings = Mapping[str, Booking]
NO_BOOKINGS: Bookings = {}
Span = tuple[float, float, Resources]  # a start, an end, and what is taken in between
_MAX_RESULTS_KEPT = 64


def leaves_after(request: Request, settings: QueueSettings, yields: bool) -> float:
    """Returns the seconds from a job's start until it is sure to have gone, or infinity.

    `yields` says that it can be preempted for whatever needs its room.
    """
    runtime = request.max_runtime or inf
    return (min(runtime, settings.min_runtime) if yields else runtime) + (request.grace or 0)


def rises(spans: Iterable[Span]) -> list[tuple[float, Resources]]:
    """Returns the times at which the most that the spans have yet taken at once goes up, and by how much."""
    steps = []
    for start, end, amount in spans:
        steps += [(start, 1, amount), (end, -1, amount)]
    taken, peak, found = NO_RESOURCES, NO_RESOURCES, []
    for moment, sign, amount in sorted(steps, key=lambda step: step[:2]):
        taken += amount * sign
        if not peak.covers(taken):
            found.append((moment, peak.at_least(taken) - peak))
            peak = peak.at_least(taken)
    return found


def host_amounts(members: Iterable[Member]) -> Resources:
    """Returns the cores and RAM that these members need on their nodes."""
    needs = (Resources(cpus=each.cpus, memory=max(each.memory, MIN_FREE_MEMORY)) for each in members)
    return sum(needs, NO_RESOURCES)


class Timeline:
    """The bookings and the nodes' hours, by the rows and slots of a NodeTable. It is immutable.

    A booking counts until the service ends it, so only the hours depend on the present time.
    """

    def __init__(self, table: NodeTable, bookings: Bookings = NO_BOOKINGS) -> None:
        self.table, self.bookings = table, bookings
        self.is_empty = not (
            bookings or table.rows_by_hours or table.rows_by_owner or table.rows_by_kept_gpus
        )
        self.window: tuple[float, float] | None = None  # set if this is a view for placing a reservation
        self.delay = 0.0  # in a view for placing a hold: how long from now the job will start
        self.promised: Sequence[Member] = ()  # in a view for starting a job: the room that is due to it now
        self.maintenance_at = np.full(len(table), inf)
        self.maintenance: dict[str, list[Maintenance]] = defaultdict(list)  # by node, earliest first
        self.reservations: dict[int, list[Reservation]] = defaultdict(list)  # by row, earliest first
        self.slots_of: dict[str, list[int]] = {}  # by reservation
        on_row: dict[int, list[Span]] = defaultdict(list)
        for booking in sorted(bookings.values(), key=lambda each: each.start, reverse=True):
            if isinstance(booking, Maintenance):
                self._add_maintenance(booking)
            else:
                self._add_reservation(booking, on_row)
        self.reserved_at = np.full(len(table.gpus), inf)
        for name, slots in self.slots_of.items():
            self.reserved_at[slots] = bookings[name].start
        steps = [(row, at, by.cpus, by.memory) for row, spans in on_row.items() for at, by in rises(spans)]
        self._steps = np.array(steps, dtype=np.float64).reshape(-1, 4).T
        self._step_times = np.unique(self._steps[1])

    def delayed(self, seconds: float) -> "Timeline":
        """Returns the timeline as it is for a job that will start this much later."""
        other = copy(self)
        other.delay = seconds
        return other

    def promising(self, members: Sequence[Member]) -> "Timeline":
        """Returns the timeline as it is for a job whose promised start on these members has come."""
        other = copy(self)
        other.promised = members
        return other

    def reservation_ends(self) -> list[float]:
        """Returns the times by which the reservations' jobs will have left, in order."""
        return sorted({self.bookings[name].end + MAX_GRACE for name in self.slots_of})

    def after(self, moment: float) -> "Timeline":
        """Returns the timeline without the reservations whose jobs will have left by then."""
        over = {name for name in self.slots_of if self.bookings[name].end + MAX_GRACE <= moment}
        rest = {name: each for name, each in self.bookings.items() if name not in over}
        return Timeline(self.table, rest) if over else self

    def during(self, start: float, end: float, without: str = "") -> "Timeline":
        """Returns the timeline as it is for placing the reservation `without`, from `start` to `end`."""
        others = (each for each in self.bookings.values() if each.id != without)
        other = Timeline(self.table, {each.id: each for each in others if each.overlaps(start, end)})
        other.window = start, end
        return other

    def must_last_until(self, request: Request, now: float, handover: float) -> float:
        """Returns the time before which nothing may be due on what the job gets."""
        if self.window:
            return self.window[1]
        settings = self.table.policy.queue
        return now + self.delay + leaves_after(request, settings, request.preemptible) + handover

    def hours_end_at(self, now: float) -> Numbers:
        """Returns when each node's available hours end. It is minus infinity for a node outside them."""
        moment, ends = self.window[0] if self.window else now, np.full(len(self.table), inf)
        for hours, rows in self.table.rows_by_hours.items():
            opens_at, closes_at = hours.window(moment)
            ends[rows] = closes_at if opens_at <= moment else -inf
        return ends

    def next_opening(self, now: float) -> float:
        """Returns the next time at which some node's hours begin."""
        windows = (hours.window(now) for hours in self.table.rows_by_hours)
        return min(
            (opens_at if now < opens_at else closes_at for opens_at, closes_at in windows), default=inf
        )

    def reserved_on_hosts(self, before: float) -> tuple[Counts, Counts]:
        """Returns the most cores and RAM that reservations take at once on each node, up to a time."""
        return self._reserved_by_step(int(self._step_times.searchsorted(before)))

    def needed_at(self, member: Member, now: float, own: str | None = None) -> tuple[float, Booking | None]:
        """Returns when a member's node or GPUs are next spoken for, and by what. None stands for the hours.

        The reservation `own` is left out.
        """
        if (row := self.table.row_of.get(member.node)) is None:
            return inf, None
        due: list[tuple[float, Booking | None]] = [(inf, None)]
        if hours := self.table.configs[row].hours:
            opens_at, closes_at = hours.window(now)
            due.append((closes_at if opens_at <= now else -inf, None))
        due += [(each.start, each) for each in self.maintenance.get(member.node, ())]
        slots = set(self.table.slots_of(member))
        for each in self.reservations.get(row, ()):
            if each.id != own and not slots.isdisjoint(self.slots_of[each.id]):
                due.append((each.start, each))
        return min(due, key=lambda each: each[0])

    def _add_maintenance(self, booking: Maintenance) -> None:
        self.maintenance[booking.node].insert(0, booking)
        if (row := self.table.row_of.get(booking.node)) is not None:
            self.maintenance_at[row] = booking.start

    def _add_reservation(self, booking: Reservation, on_row: dict[int, list[Span]]) -> None:
        self.slots_of[booking.id] = [slot for each in booking.members for slot in self.table.slots_of(each)]
        for row, members in members_by_row(self.table, booking.members).items():
            self.reservations[row].insert(0, booking)
            on_row[row].append((booking.start, booking.end, host_amounts(members)))

    @memoized(_MAX_RESULTS_KEPT)
    def _reserved_by_step(self, step: int) -> tuple[Counts, Counts]:
        rows, times, *amounts = self._steps
        begun = times < (self._step_times[step] if step < len(self._step_times) else inf)
        cpus, memory = (
            np.bincount(rows[begun].astype(np.intp), each[begun], len(self.table)).astype(np.int64)
            for each in amounts
        )
        return cpus, memory


def members_by_row(table: NodeTable, members: Sequence[Member]) -> dict[int, list[Member]]:
    by_row = defaultdict(list)
    for member in members:
        for row in table.rows_holding(member):
            by_row[row].append(member)
    return by_row
