"""Which command runs where, for each launcher that `run` knows."""

import secrets
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from promalloc.launch import env, mpi, ray, torchrun
from promalloc.launch.roster import CannotLaunch, Member, Roster

_IDLE = ("sleep", "2000000000")


def _new_tag() -> int:
    """Ten digits, and small enough to be a resource limit."""
    return 10**9 + secrets.randbelow(10**9)


class Job(NamedTuple):
    command: Sequence[str]
    head_command: str | None
    env: Mapping[str, str]


@dataclass(frozen=True)
class Task:
    label: str
    member: Member
    argv: Sequence[str]
    env: Mapping[str, str]
    serves: bool = False  # the job does not wait for it
    tag: int = field(default_factory=_new_tag)  # marks its processes


def _on_each_worker(roster: Roster, job: Job) -> list[Task]:
    if not env.meeting_point(roster.workers[0]):
        raise CannotLaunch(env.NO_MEETING_PORT)
    tasks = [
        Task(str(member.rank), member, job.command, {**torchrun.variables(roster, member), **job.env})
        for member in roster.workers
    ]
    if job.head_command:
        variables = {**env.variables(roster, roster.leader), **job.env}
        tasks.append(Task("head", roster.leader, ["sh", "-c", job.head_command], variables, serves=True))
    return tasks


def _ray(roster: Roster, job: Job) -> list[Task]:
    # Without a token Ray runs anyone's code, or, in later versions, does not start.
    secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    no_draining = {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0"}  # the nodes are ended after the driver

    def variables(member: Member) -> dict[str, str]:
        return {**ray.variables(roster, member), **secret, **no_draining, **job.env}

    driver = ["sh", "-c", f'{shlex.join(ray.wait(roster))} && exec "$@"', "promalloc", *job.command]
    return [
        Task("driver", roster.leader, driver, variables(roster.leader)),
        *(
            Task(_label(member), member, ray.start(roster, member), variables(member), serves=True)
            for member in roster.members
        ),
    ]


def _mpi(roster: Roster, job: Job) -> list[Task]:
    """mpirun starts the ranks. An idle task on each other node shares their tag, and so ends them."""
    tag = _new_tag()
    variables = {
        **mpi.variables(roster),
        "OMPI_MCA_orte_launch_agent": f"env PROMALLOC_RUN={tag} orted",
        "PRTE_MCA_prte_launch_agent": f"env PROMALLOC_RUN={tag} prted",
        **job.env,
    }
    argv = mpi.mpirun(roster, job.command, ["PROMALLOC_RUN", *job.env])
    others = {member.address: member for member in roster.workers if member.address != roster.leader.address}
    return [
        Task("mpirun", roster.leader, argv, variables, tag=tag),
        *(Task(_label(each), each, _IDLE, each.env, serves=True, tag=tag) for each in others.values()),
    ]


def _label(member: Member) -> str:
    return "head" if member.rank is None else str(member.rank)


LAUNCHERS: dict[str, Callable[[Roster, Job], list[Task]]] = {"env": _on_each_worker, "ray": _ray, "mpi": _mpi}
