"""Makes and cancels reservations and maintenance, and acts when their time comes."""

import logging
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from promalloc.model.booking import Booking, Maintenance, Reservation, reservations_in
from promalloc.model.lease import Lease, Member, expired, noticed
from promalloc.model.node import DrainTarget
from promalloc.model.request import Request
from promalloc.model.units import format_duration, quoted
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.queue.preemption import notices_for_timeline
from promalloc.scheduler.queue.reservations import (
    UNUSED_FOR,
    confirm_reservation,
    last_use,
    over_limit,
    place_reservation,
    problem_of,
    too_far_ahead,
)
from promalloc.service.errors import ApiError, no_such_node
from promalloc.service.ids import new_id
from promalloc.service.ledger import Ledger
from promalloc.service.queue.hold_keeper import give_notice
from promalloc.service.searches import Lane, SearchLimiter, lane_for
from promalloc.service.state import State
from promalloc.service.writer import Write

log = logging.getLogger(__name__)
MAX_BOOKINGS, MAX_PER_USER = 20_000, 1000
_MAX_LATENESS = 300.0  # a start this far in the past means now, since clocks differ and people type slowly
_MAX_SEARCHES = 3
_MOVES_PER_CHECK, _MOVE_PAUSE = 5, 30.0
_USE_STORED_EVERY = 60.0
_KEPT_CHANGING = Refusal(
    "busy", "Each time that room was found for it, a job took some of it first. Ask again."
)


class BookingKeeper:
    def __init__(self, ledger: Ledger, searches: SearchLimiter) -> None:
        self._ledger, self._searches = ledger, searches
        self._moved_at: dict[str, float] = {}  # when a move of each reservation was last tried

    def get(self, name: str) -> Reservation:
        """Returns a reservation, even one that has ended."""
        ledger = self._ledger
        found = ledger.latest_state().bookings.get(name) or ledger.read(partial(ledger.store.booking, name))
        if not isinstance(found, Reservation):
            raise ApiError(
                "not_found", f"There is no reservation {quoted(name)}: `promalloc reservations` lists them."
            )
        return found

    def reservations(self) -> list[Reservation]:
        """Returns those that have not ended, earliest first."""
        return sorted(
            reservations_in(self._ledger.latest_state().bookings), key=lambda each: (each.start, each.id)
        )

    def reserve(
        self,
        request: Request,
        start: float,
        duration: float,
        by_admin: bool,
        key: str | None,
        dry_run: bool,
        actor: str,
    ) -> Reservation | Refusal:
        """Confirms a reservation or refuses it. A repeated `key` returns the reservation that it made."""
        wanted = Reservation(
            id=new_id(),
            start=start,
            duration=duration,
            request=request,
            members=(),
            by_admin=by_admin,
            key=key,
        )
        if earlier := _with_same_key(self._ledger.latest_state(), wanted):
            return earlier
        self._check_start(start, duration)
        if refusal := too_far_ahead(self._ledger.admission(self._ledger.state), wanted):
            return refusal
        for _ in range(_MAX_SEARCHES):
            with self._searches.search(request.user, partial(self._place, wanted), _lane(request)) as (
                outcome,
                _,
            ):
                if isinstance(outcome, Refusal):
                    return _with_same_key(self._ledger.latest_state(), wanted) or outcome
                if result := self._ledger.write(
                    partial(self._confirm, wanted, outcome, dry_run, actor), request.user
                ):
                    return result
        return _KEPT_CHANGING

    def cancel(self, name: str, actor: str) -> Reservation:
        """Ends a reservation. Its running jobs go on as ordinary ones."""

        def command(write: Write) -> None:
            if isinstance(found := write.state.bookings.get(name), Reservation):
                _end(write, found, self._ledger.clock(), "it was cancelled", actor)

        self._ledger.write(command, urgent=True)
        return self.get(name)

    def plan_maintenance(
        self, node: str, start: float | None, duration: float | None, reason: str, actor: str
    ) -> None:
        """Drains a node at a later time, or for a limited time."""

        def command(write: Write) -> None:
            state, now = write.state, self._ledger.clock()
            if node not in state.cluster.table.row_of:
                raise no_such_node(node)
            _check_count(state, None)
            at = now if start is None else start
            # A call that is repeated replaces its first result.
            same = (
                each.id for each in state.cluster.timeline.maintenance.get(node, ()) if each.start == start
            )
            name = next(same, None) or new_id()
            write.book(
                Maintenance(
                    id=name, start=at, duration=duration, has_begun=at <= now, node=node, reason=reason
                ),
                actor=actor,
            )

        if start is not None:
            self._check_start(start, duration)
        self._ledger.write(command)
        log.info("Maintenance is planned for %r", node)

    def end_maintenance(self, node: str, actor: str) -> None:
        """Ends a node's maintenance. Only if it is not drained now does this cancel what is planned."""

        def command(write: Write) -> None:
            is_drained = DrainTarget("node", node) in write.state.drains
            for each in write.state.cluster.timeline.maintenance.get(node, ()):
                if each.has_begun or not is_drained:
                    _end(write, each, self._ledger.clock(), "the node was undrained", actor)

        self._ledger.write(command)

    def keep_time(self) -> None:
        """Begins and ends the bookings whose time has come, and tells the leases that are in their way."""
        ledger, now = self._ledger, self._ledger.clock()
        if ledger.clock_in_doubt or ledger.store_problem:
            return
        state = ledger.state
        if any(_is_due(each, now) for each in state.bookings.values()):
            ledger.write(self._begin_and_end)
        if state.quota_usage.may_preempt(Request()) and (
            told := notices_for_timeline(ledger.state.cluster, now)[0]
        ):
            ledger.write(partial(_give_notices, told), urgent=True)

    def check_reservations(self) -> None:
        """Gives up the reservations that are unused, and moves those whose GPUs have failed."""
        ledger, now = self._ledger, self._ledger.clock()
        state, cluster = ledger.state, ledger.state.cluster
        if ledger.clock_in_doubt or ledger.store_problem or now > cluster.informed_until:
            return
        states, moves = cluster.states(now), 0
        self._moved_at = {name: at for name, at in self._moved_at.items() if now < at + _MOVE_PAUSE}
        for each in reservations_in(state.bookings):
            used_until = last_use(each, cluster, now) if each.has_begun else each.start
            if (
                now >= used_until + UNUSED_FOR
                or used_until > max(each.start, each.used_until) + _USE_STORED_EVERY
            ):
                ledger.write(partial(self._note_use, each.id))
            elif (problem := problem_of(each, cluster, states, now)) is None:
                if each.problem:
                    ledger.write(partial(self._move, each.id, None, None))
            elif each.id not in self._moved_at and moves < _MOVES_PER_CHECK:
                self._moved_at[each.id], moves = now, moves + 1
                ledger.write(partial(self._move, each.id, self._place(each), problem))

    def _check_start(self, start: float, duration: float | None) -> None:
        now = self._ledger.clock()
        if start < now - _MAX_LATENESS or (duration and start + duration <= now):
            raise ApiError(
                "invalid_request",
                f"That time was {format_duration(round(now - start))} ago: give a later one.",
            )

    def _place(self, wanted: Reservation) -> Placement | Refusal:
        return place_reservation(self._ledger.admission(self._ledger.state), wanted)

    def _confirm(
        self, wanted: Reservation, placement: Placement, dry_run: bool, actor: str, write: Write
    ) -> Reservation | Refusal | None:
        state, admission = write.state, self._ledger.admission(write.state)
        if earlier := _with_same_key(state, wanted):
            return earlier
        _check_count(state, wanted.request.user)
        if (placed := confirm_reservation(admission, wanted, placement)) is None:
            return None
        if (refusal := over_limit(admission, state.allocations, placed)) or dry_run:
            return refusal or placed
        write.book(placed := replace(placed, has_begun=placed.start <= admission.now), actor=actor)
        write.after_commit.append(partial(log.info, "Reserved %s for %r", placed.id, placed.request.user))
        return placed

    def _begin_and_end(self, write: Write) -> None:
        now = self._ledger.clock()
        due = [each for each in write.state.bookings.values() if _is_due(each, now)]
        write.book(*(replace(each, has_begun=True) for each in due if now < each.end))
        for each in due:
            if now >= each.end:
                _end(write, each, now, "its time is over")

    def _note_use(self, name: str, write: Write) -> None:
        if isinstance(found := write.state.bookings.get(name), Reservation):
            now = self._ledger.clock()
            is_awaited = any(each.request.reservation == name for each in write.state.queue.leases.values())
            if (
                now
                >= (used_until := now if is_awaited else last_use(found, write.state.cluster, now))
                + UNUSED_FOR
            ):
                _end(write, found, now, f"it was unused for {format_duration(UNUSED_FOR)}")
            else:
                write.book(replace(found, used_until=used_until))

    def _move(
        self, name: str, outcome: Placement | Refusal | None, problem: str | None, write: Write
    ) -> None:
        """Moves a reservation to this placement or, failing that, stores its problem."""
        if not isinstance(found := write.state.bookings.get(name), Reservation):
            return
        admission = self._ledger.admission(write.state)
        moved = confirm_reservation(admission, found, outcome) if isinstance(outcome, Placement) else None
        if (new := moved or replace(found, problem=problem)) != found:
            write.book(new)
            write.change(*map(_without_reservation, _left_behind(write.state, new)))
            what = "has moved" if moved else "cannot move" if problem else "is sound again"
            write.after_commit.append(
                partial(log.info, "Reservation %s %s: %s", name, what, problem or found.problem)
            )


def _lane(request: Request) -> Lane:
    """A search that empties nodes first is never quick."""
    return Lane.SMALL if (lane := lane_for(request)) is Lane.QUICK else lane


def _is_due(booking: Booking, now: float) -> bool:
    return now >= (booking.end if booking.has_begun else booking.start)


def _with_same_key(state: State, wanted: Reservation) -> Reservation | None:
    for each in reservations_in(state.bookings) if wanted.key else ():
        if (each.key, each.request.user) == (wanted.key, wanted.request.user):
            if (each.request, each.start, each.duration) != (wanted.request, wanted.start, wanted.duration):
                detail = "This Idempotency-Key was used for a different request: use a new key."
                raise ApiError("idempotency_mismatch", detail)
            return each
    return None


def _check_count(state: State, user: str | None) -> None:
    if len(state.bookings) >= MAX_BOOKINGS:
        raise ApiError(
            "queue_full", f"There are {MAX_BOOKINGS} reservations and planned drains, which is the limit."
        )
    if user and sum(each.request.user == user for each in reservations_in(state.bookings)) >= MAX_PER_USER:
        raise ApiError("queue_full", f"One user may have at most {MAX_PER_USER} reservations: cancel some.")


def _end(write: Write, booking: Booking, now: float, reason: str, actor: str | None = None) -> None:
    """Ends a booking. Its waiting jobs can never start now, and its running ones become ordinary."""
    if isinstance(booking, Reservation):
        own = [each for each in write.state.leases() if each.live and each.request.reservation == booking.id]
        why = f"its reservation has ended, as {reason}"
        write.change(
            *(expired(each, now, why) if each.queued else _without_reservation(each) for each in own),
            actor=actor,
        )
    write.book(replace(booking, ended_at=now, end_reason=reason), actor=actor)


def _left_behind(state: State, reservation: Reservation) -> list[Lease]:
    """Returns the running jobs of a reservation that are on nodes or GPUs which it no longer has."""

    def places(members: Sequence[Member]) -> set[str]:
        return {*(each.node for each in members), *(gpu.uuid for each in members for gpu in each.gpus)}

    own = (each for each in state.allocations.leases.values() if each.request.reservation == reservation.id)
    return [each for each in own if each.live and not places(each.members) <= places(reservation.members)]


def _without_reservation(lease: Lease) -> Lease:
    return replace(lease, request=replace(lease.request, reservation=None))


def _give_notices(told: list[Lease], write: Write) -> None:
    """Stores the notices that were worked out on an earlier state."""
    current = ((write.state.lease(each.id), each.notice) for each in told)
    now_told = [
        (lease, notice) for lease, notice in current if lease and notice and lease.live and not lease.notice
    ]
    give_notice(write, [noticed(lease, write.clock(), notice.reason) for lease, notice in now_told])
