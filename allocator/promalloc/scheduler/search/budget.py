"""A search holds the write lock, so its work is bounded. Work is counted, since the core has no clock."""

from promalloc.scheduler.job import Job

FULL = 200_000  # in units of roughly a microsecond


def effort(job: Job) -> int:
    """The work of seating the job once, with no dead end."""
    per_worker = 100 * len(job.workers) if job.request.colocate else 20
    return per_worker * sum(part.members for part in job.workers)


class OutOfBudget(Exception):
    pass


class Budget:
    """Only dead ends are paid for, so a job that fits at the first try is placed whatever its size."""

    def __init__(self) -> None:
        self._left = FULL

    @property
    def exhausted(self) -> bool:
        return self._left < 0

    def spend(self, work: int) -> None:
        self._left -= work
        if self.exhausted:
            raise OutOfBudget
