"""Defines what the job database stores. Field names are part of its format."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from promalloc.client.errors import Json
from promalloc.launch.run.spec import JobSpec


class TaskState(StrEnum):
    WAITING = "waiting"  # for another job
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"


class AllocatorAccess(NamedTuple):
    """How to reach the allocator: the arguments of a `Client`."""

    url: Sequence[str]
    token: str | None = None
    ca_file: str | None = None


class Submission(NamedTuple):
    """All that the runner needs to run any task of a job."""

    spec: JobSpec
    request: Json
    access: AllocatorAccess
    is_sweep: bool = False
    retries: int = 0
    max_running: int | None = None
    notify: Sequence[str] = ()

    def as_json(self) -> Json:
        return self._asdict() | {"spec": self.spec._asdict(), "access": self.access._asdict()}

    @classmethod
    def from_json(cls, fields: Json) -> "Submission":
        nested: Json = {"spec": JobSpec(**fields["spec"]), "access": AllocatorAccess(**fields["access"])}
        return cls(**fields | nested)


class Verdict(NamedTuple):
    """How an attempt ended. The state `queued` means that nothing ran, or that it was preempted."""

    state: TaskState
    reason: str | None = None
    exit_code: int | None = None
    cause: str | None = None  # for the lease's record
    is_cleaned_up: bool = True  # none of its processes is left, so it may be run again
    result: str | None = None
    was_preempted: bool = False


class AttemptRecord(NamedTuple):
    """One try at running a task, under one lease. Each step is stored before it is acted on."""

    key: str  # the lease's Idempotency-Key
    secret: str  # from which the parts get their tags
    job: int
    task: int
    params: Mapping[str, str]
    restarts: int
    lease: Json | None = None  # as it was granted; once it is stored, the parts may have started
    boots: Sequence[str] = ()  # the boot id of each part's node
    verdict: Verdict | None = None
    resumes: str | None = None  # the lease from which the task was last preempted
