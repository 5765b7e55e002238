"""The docker launcher: one container for each member, with its GPUs and its CPU and memory limits."""

from promalloc.launch import env, torchrun
from promalloc.launch.granted_lease import GrantedLease, GrantedMember
from promalloc.launch.plan import LaunchPlan, LaunchStep, assignments, member_plan
from promalloc.model.units import MIB

# The smallest limits that Docker accepts.
_MIN_CPUS = 0.01
_MIN_MEMORY = 6 * MIB


def plan(lease: GrantedLease) -> LaunchPlan:
    members = []
    for member in lease.members:
        name = f"promalloc-{lease.id}-{member.position}"
        job = LaunchStep("job", _run(lease, member, name), "your image and its command")
        members.append(member_plan(member, {}, job, LaunchStep("stop", ["docker", "stop", name])))
    notes = [] if env.rendezvous_variables(lease.workers[0]) else [env.NO_RENDEZVOUS_PORT]
    return LaunchPlan(members=members, notes=notes)


def _run(lease: GrantedLease, member: GrantedMember, name: str) -> list[str]:
    argv = ["docker", "run", "--rm", "--init", f"--name={name}", f"--label=promalloc.lease={lease.id}"]
    argv += ["--network=host", "--ipc=host"]  # to use the leased ports, and a /dev/shm above 64 MB
    if member.cpus:
        argv.append(f"--cpus={max(member.cpus, _MIN_CPUS)}")
    if member.memory:
        argv.append(f"--memory={max(member.memory, _MIN_MEMORY)}")
    variables = torchrun.variables(lease, member)
    if member.gpus:
        # Docker reads the value as CSV, hence the inner quotes. It renumbers the GPUs from 0.
        argv += ["--gpus", '"device={}"'.format(",".join(gpu["uuid"] for gpu in member.gpus))]
        del variables["CUDA_VISIBLE_DEVICES"]
    else:
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"  # CUDA images set it to all
    return argv + [f"--env={each}" for each in assignments(variables)]
