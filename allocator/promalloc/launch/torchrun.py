"""One torchrun for each worker, with a process for each of its GPUs."""

from promalloc.launch import env
from promalloc.launch.plan import Plan, Step, member_plan
from promalloc.launch.roster import CannotLaunch, Member, Roster


def plan(roster: Roster) -> Plan:
    if not env.meeting_point(roster.workers[0]):
        raise CannotLaunch(env.NO_MEETING_PORT)
    members = []
    for member in roster.members:
        flags = [f"--{name}={value}" for name, value in _settings(roster, member).items()]
        steps = [Step("job", ["torchrun", *flags], "your script and its arguments")] if flags else []
        members.append(member_plan(member, env.identity(roster, member), *steps))
    return Plan(members=members, notes=[])


def variables(roster: Roster, member: Member) -> dict[str, str]:
    """Serves any command: torchrun reads PET_NAME as the default of its flag --name."""
    settings = _settings(roster, member).items()
    defaults = {f"PET_{name.upper().replace('-', '_')}": value for name, value in settings}
    return env.variables(roster, member) | defaults


def _settings(roster: Roster, member: Member) -> dict[str, str]:
    meeting = env.meeting_point(roster.workers[0])
    if member.rank is None or not meeting:
        return {}
    return {
        "nnodes": str(len(roster.workers)),
        "node-rank": str(member.rank),
        "nproc-per-node": str(len(member.gpus) or 1),
        "rdzv-backend": "static",  # c10d ignores --node-rank
        "rdzv-id": roster.lease,
        "master-addr": meeting["MASTER_ADDR"],
        "master-port": meeting["MASTER_PORT"],
        "local-addr": member.address,  # its default is a host name, which peers may not resolve
    }
