"""Splits a job into parts, which are commands on members, for each launcher that `run` supports."""

import re
import secrets
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from promalloc.launch import env, mpi, ray, torchrun
from promalloc.launch.granted_lease import GrantedLease, GrantedMember, LaunchError

# Runs the daemon command from mpirun, which is written for the login shell, and then keeps the part alive.
_MPI_DAEMON_SCRIPT = """\
read -r command || exit
case $SHELL in *csh) "$SHELL" -c "$command" ;; *) sh -c "$command" ;; esac </dev/null || exit
exec sleep 2000000000
"""
_MPI_RANK_FILTER = "OMPI_COMM_WORLD_RANK="

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES")
_LEASE_PATTERN = r"PROMALLOC_(LEASE|RUN|MEMBER|GROUP|PORTS|HEAD_ADDR|HEAD_PORT)"
_RANK_PATTERN = "|".join([*env.RANK_VARIABLES, "MASTER_ADDR", "MASTER_PORT"])
_TORCHRUN_PATTERN = (
    "PET_(NNODES|NODE_RANK|NPROC_PER_NODE|RDZV_BACKEND|RDZV_ID|MASTER_ADDR|MASTER_PORT|LOCAL_ADDR)"
)
_MPI_PATTERN = "(OMPI|PRTE)_MCA_(plm_[rs]sh_agent|plm_[rs]sh_no_tree_spawn|[op]rte_keep_fqdn_hostnames)"
_LAUNCHER_PATTERNS = {
    "env": f"{_RANK_PATTERN}|{_TORCHRUN_PATTERN}",
    "ray": "RAY_ADDRESS",
    "mpi": f"{_RANK_PATTERN}|{_MPI_PATTERN}|PROMALLOC_MPI_(START|AGENT)",
}


def _new_tag() -> int:
    """Returns a random ten-digit number, small enough to be stored in a resource limit."""
    return 10**9 + secrets.randbelow(10**9)


def _new_marker() -> str:
    return f"promalloc-{secrets.token_hex(8)}"


def reserved_reason(name: str, launcher: str) -> str | None:
    """Returns why --env may not set this variable, or None if it may."""
    if name in _GPU_VARIABLES:
        return (
            "the lease decides which GPUs the job sees, and any other may be someone else's. "
            "Choose with --gpus, --gpu-model and --node"
        )
    if re.fullmatch(_LEASE_PATTERN, name):
        return "run sets it from the lease. Leave it out"
    if re.fullmatch(_LAUNCHER_PATTERNS[launcher], name):
        advice = "Give torchrun the flag of that name" if name.startswith("PET_") else "Leave it out"
        return f"the {launcher} launcher sets it, so that the job's processes find each other. {advice}"
    return None


class JobSpec(NamedTuple):
    """What the user asked to run: the command, the head's command, and the --env variables."""

    command: Sequence[str]
    head_command: str | None
    env: Mapping[str, str]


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
    tag: int = field(default_factory=_new_tag)  # identifies its processes on the node
    marker: str = field(default_factory=_new_marker)  # prefixes its wrapper's reports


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


def _ray_parts(lease: GrantedLease, job: JobSpec) -> list[JobPart]:
    """Returns the driver's part, and a part that runs Ray on each member."""
    # Without a token, older versions of Ray run anyone's code, and newer ones refuse to start.
    secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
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
    agent = f'printf \'\\001%s launch %s %s\\n\' {marker} "$host" "$*" >&2'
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


LAUNCHERS: dict[str, Callable[[GrantedLease, JobSpec], list[JobPart]]] = {
    "env": _env_parts,
    "ray": _ray_parts,
    "mpi": _mpi_parts,
}
