"""The torchrun launcher: one torchrun for each worker, with one process for each of its GPUs."""

from promalloc.launch import env
from promalloc.launch.granted_lease import GrantedLease, GrantedMember, LaunchError
from promalloc.launch.plan import LaunchPlan, LaunchStep, member_plan


def plan(lease: GrantedLease) -> LaunchPlan:
    if not env.rendezvous_variables(lease.workers[0]):
        raise LaunchError(env.NO_RENDEZVOUS_PORT)
    members = []
    for member in lease.members:
        flags = [f"--{name}={value}" for name, value in _settings(lease, member).items()]
        steps = [LaunchStep("job", ["torchrun", *flags], "your script and its arguments")] if flags else []
        members.append(member_plan(member, env.member_variables(lease, member), *steps))
    return LaunchPlan(members=members, notes=[])


def variables(lease: GrantedLease, member: GrantedMember) -> dict[str, str]:
    """Returns the env launcher's variables, plus the PET_* variables that set torchrun's defaults."""
    settings = _settings(lease, member).items()
    defaults = {f"PET_{name.upper().replace('-', '_')}": value for name, value in settings}
    return env.variables(lease, member) | defaults


def _settings(lease: GrantedLease, member: GrantedMember) -> dict[str, str]:
    rendezvous = env.rendezvous_variables(lease.workers[0])
    if member.rank is None or not rendezvous:
        return {}
    return {
        "nnodes": str(len(lease.workers)),
        "node-rank": str(member.rank),
        "nproc-per-node": str(len(member.gpus) or 1),
        "rdzv-backend": "static",  # c10d ignores --node-rank
        "rdzv-id": lease.id,
        "master-addr": rendezvous["MASTER_ADDR"],
        "master-port": rendezvous["MASTER_PORT"],
        "local-addr": member.address,  # its default is a host name, which peers may not resolve
    }
