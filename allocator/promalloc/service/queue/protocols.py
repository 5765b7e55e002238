"""What a pass over the queue needs. The allocator and the simulation each provide it in their own way."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from promalloc.model.lease import Hold, Lease
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.hold_planner import HoldInputs
from promalloc.scheduler.queue.summary import RequestSummary
from promalloc.service.searches import PendingSearch
from promalloc.service.state import State


class Retry(NamedTuple):
    """A background search has ended with a result that is out of date, so the caller should ask again."""


class QueueWrite(Protocol):
    state: State
    after_commit: list[Callable[[], object]]

    def change(self, *leases: Lease) -> None:
        """Stores the leases, and brings `state` up to date."""


class Searches(Protocol):
    def follow(self, state: State) -> None:
        """Forgets what no longer holds in this state."""

    def has_summary(self, lease: Lease) -> bool: ...

    def summary(self, state: State, lease: Lease) -> RequestSummary | Refusal: ...

    def placement(
        self, state: State, admission: Admission, lease: Lease
    ) -> Placement | Refusal | PendingSearch | Retry:
        """Decides whether a waiting job can start in this state. Call `summary` for it first."""

    def hold(
        self, state: State, now: float, lease: Lease, inputs: HoldInputs, case: Hashable
    ) -> Hold | PendingSearch | None:
        """Returns what `plan_hold` does. Where one job of a `case` can hold nothing, none can."""
