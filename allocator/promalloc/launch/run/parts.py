"""Splits a job into parts, which are commands on members, for each launcher."""

import hashlib
import secrets
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from promalloc.launch import env, mpi, ray, torchrun
from promalloc.launch.granted_lease import GrantedLease, GrantedMember, LaunchError
from promalloc.launch.run.spec import JobSpec

# Runs the daemon command from mpirun, which is written for the login shell, and then keeps the part alive.
_MPI_DAEMON_SCRIPT = """\
read -r command || exit
case $SHELL in *csh) "$SHELL" -c "$command" ;; *) sh -c "$command" ;; esac </dev/null || exit
exec sleep 2000000000
"""
_MPI_RANK_FILTER = "OMPI_COMM_WORLD_RANK="


def _new_marker() -> str:
    return f"promalloc-{secrets.token_hex(8)}"


@dataclass(frozen=True)
class JobPart:
    """One command on one member, run under its own wrapper."""

    label: str
    member: GrantedMember
    argv: Sequence[str]
    env: Mapping[str, str]
    is_service: bool = False  # it runs until the job ends, and the job does not wait for it
    reads_input: bool = False  # it gets our standard input
    starts_mpi_daemon: bool = False  # it reads mpirun's daemon command from its standard input
    signal_filter: str = ""  # if set, signals go to the processes that have this text in their environment
    has_terminal: bool = False
    tag: int = 0  # identifies its processes on the node
    marker: str = field(default_factory=_new_marker)  # prefixes its wrapper's reports

    @property
    def gets_signals(self) -> bool:
        """Whether signals for the job go to it. A service keeps running, so that the job can checkpoint."""
        return bool(self.signal_filter) or not self.is_service


def _env_parts(lease: GrantedLease, job: JobSpec) -> list[JobPart]:
    """Returns a part for each worker, and one for the head's command if there is one."""
    if not env.rendezvous_variables(lease.workers[0]):
        raise LaunchError(env.NO_RENDEZVOUS_PORT)
    parts = [
        JobPart(
            str(member.rank),
            member,
            job.command,
            {**torchrun.variables(lease, member), **job.env},
            reads_input=member.rank == 0,
        )
        for member in lease.workers
    ]
    if job.head_command:
        variables = {**env.variables(lease, lease.leader), **job.env}
        parts.append(
            JobPart("head", lease.leader, ["sh", "-c", job.head_command], variables, is_service=True)
        )
    return parts


def _ray_parts(lease: GrantedLease, job: JobSpec, token: str) -> list[JobPart]:
    """Returns the driver's part, and a part that runs Ray on each member."""
    # Without a token, older versions of Ray run anyone's code, and newer ones refuse to start.
    secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    no_draining = {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0"}  # the nodes are ended after the driver

    def variables(member: GrantedMember) -> dict[str, str]:
        return {**ray.variables(lease, member), **secret, **no_draining, **job.env}

    driver = ["sh", "-c", f'{shlex.join(ray.wait_command(lease))} && exec "$@"', "promalloc", *job.command]
    return [
        JobPart("driver", lease.leader, driver, variables(lease.leader), reads_input=True),
        *(
            JobPart(
                _label(member), member, ray.start_command(lease, member), variables(member), is_service=True
            )
            for member in lease.members
        ),
    ]


def _mpi_parts(lease: GrantedLease, job: JobSpec) -> list[JobPart]:
    """Returns a part that runs mpirun, and a part on each other node that starts mpirun's daemon there.

    The daemons start through our links, so no ssh is needed between nodes. Signals go to the ranks
    themselves, because mpirun would kill them a second after it got one.
    """
    marker = _new_marker()
    # A detached wrapper has no link to report on, so it names a file.
    agent = '[ -z "$PROMALLOC_REPORTS" ] || exec 2>>"$PROMALLOC_REPORTS"; '
    agent += f'printf \'\\001%s launch %s %s\\n\' {marker} "$host" "$*" >&2'
    variables = {**mpi.variables(lease, agent), **job.env}
    argv = mpi.mpirun(lease, job.command, job.env)
    others = {member.address: member for member in lease.workers if member.address != lease.leader.address}
    host = ["sh", "-c", _MPI_DAEMON_SCRIPT]
    return [
        JobPart(
            "mpirun",
            lease.leader,
            argv,
            variables,
            reads_input=True,
            signal_filter=_MPI_RANK_FILTER,
            marker=marker,
        ),
        *(
            JobPart(
                _label(each),
                each,
                host,
                each.env,
                is_service=True,
                starts_mpi_daemon=True,
                signal_filter=_MPI_RANK_FILTER,
            )
            for each in others.values()
        ),
    ]


def _label(member: GrantedMember) -> str:
    return "head" if member.rank is None else str(member.rank)


def job_parts(lease: GrantedLease, job: JobSpec, secret: str) -> list[JobPart]:
    """Returns the job's parts. The same `secret`, from `new_secret`, gives them the same tags again."""
    if job.launcher == "ray":
        parts = _ray_parts(lease, job, secret)
    else:
        parts = (_mpi_parts if job.launcher == "mpi" else _env_parts)(lease, job)
    return [replace(part, tag=_tag(f"{secret} {number}")) for number, part in enumerate(parts)]


def new_secret() -> str:
    return secrets.token_hex(32)


def _tag(seed: str) -> int:
    """Returns a ten-digit number, which is small enough to be stored in a resource limit."""
    return 10**9 + int(hashlib.sha256(seed.encode()).hexdigest(), 16) % 10**9
