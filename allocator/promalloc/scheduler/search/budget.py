"""Bounds the work of a search. Work is counted and not timed, since the scheduler has no clock."""

from typing import NamedTuple

from promalloc.cluster.node_table import Positions
from promalloc.model.selectors import Mask
from promalloc.scheduler.capacity import Capacity
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.scheduler.job import ResolvedJob

SEARCH_BUDGET = 200_000  # in units of roughly a microsecond


def effort(job: ResolvedJob) -> int:
    """Estimates the work of placing the job once, with no dead ends."""
    per_worker = 100 * len(job.workers) if job.request.colocate else 20
    return per_worker * sum(group.members for group in job.workers)


class OutOfBudget(Exception):
    pass


class Budget:
    """Counts the work spent on dead ends. A job that fits at the first try is placed whatever its size."""

    def __init__(self) -> None:
        self.spent = 0

    @property
    def exhausted(self) -> bool:
        return self.spent > SEARCH_BUDGET

    def spend(self, work: int) -> None:
        """Adds to the work done, and raises OutOfBudget if it is now too much."""
        checkpoint()
        self.spent += work
        if self.exhausted:
            raise OutOfBudget


class Attempt(NamedTuple):
    """The resources and limits of one attempt to place a job's workers."""

    capacity: Capacity
    within: Mask  # the nodes that it may use
    spread: Positions | None  # per node: workers must differ in this
    budget: Budget
