"""One container for each member, with its GPUs and limits."""

from promalloc.launch import env, torchrun
from promalloc.launch.plan import Plan, Step, assignments, member_plan
from promalloc.launch.roster import Member, Roster
from promalloc.model.units import MIB

# The least limits that an engine accepts.
_MIN_CPUS = 0.01
_MIN_MEMORY = 6 * MIB


def plan(roster: Roster) -> Plan:
    members = []
    for member in roster.members:
        name = f"promalloc-{roster.lease}-{member.position}"
        job = Step("job", _run(roster, member, name), "your image and its command")
        members.append(member_plan(member, {}, job, Step("stop", ["docker", "stop", name])))
    notes = [] if env.meeting_point(roster.workers[0]) else [env.NO_MEETING_PORT]
    return Plan(members=members, notes=notes)


def _run(roster: Roster, member: Member, name: str) -> list[str]:
    argv = ["docker", "run", "--rm", "--init", f"--name={name}", f"--label=promalloc.lease={roster.lease}"]
    argv += ["--network=host", "--ipc=host"]  # for the leased ports, and more than 64 MB of /dev/shm
    if member.cpus:
        argv.append(f"--cpus={max(member.cpus, _MIN_CPUS)}")
    if member.memory:
        argv.append(f"--memory={max(member.memory, _MIN_MEMORY)}")
    variables = torchrun.variables(roster, member)
    if member.gpus:
        # Docker reads the value as CSV, hence the inner quotes. It numbers the GPUs anew from 0.
        argv += ["--gpus", '"device={}"'.format(",".join(gpu["uuid"] for gpu in member.gpus))]
        del variables["CUDA_VISIBLE_DEVICES"]
    else:
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"  # CUDA images set it to all
    return argv + [f"--env={each}" for each in assignments(variables)]
