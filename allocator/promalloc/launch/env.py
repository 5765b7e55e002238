"""The env launcher: one process for each member, with its rank and the rendezvous in its environment."""

from promalloc.launch.granted_lease import GrantedLease, GrantedMember
from promalloc.launch.plan import LaunchPlan, LaunchStep, member_plan

NO_RENDEZVOUS_PORT = "Rank 0 has no port for the other workers to connect to: ask for a new lease."
RANK_VARIABLES = ("RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def plan(lease: GrantedLease) -> LaunchPlan:
    step = LaunchStep("job", [], "your command")
    members = [member_plan(member, variables(lease, member), step) for member in lease.members]
    return LaunchPlan(
        members=members, notes=[] if rendezvous_variables(lease.workers[0]) else [NO_RENDEZVOUS_PORT]
    )


def variables(lease: GrantedLease, member: GrantedMember) -> dict[str, str]:
    """Returns a member's environment, with the rank variables that PyTorch and similar frameworks read."""
    found = member_variables(lease, member) | rendezvous_variables(lease.workers[0])
    world = {"WORLD_SIZE": str(len(lease.workers))}
    if member.rank is None:
        return found | world
    found["NODE_RANK"] = str(member.rank)
    # Lightning and others take LOCAL_RANK, and some take RANK, to mean that a process has been started for
    # each GPU. They would then start none of their own, and use only one GPU of several.
    is_one_process = len(member.gpus) <= 1
    if is_one_process or len(lease.workers) > 1:
        found |= {"RANK": str(member.rank), **world}
    if is_one_process:
        # The process sees only its own GPU, even on a shared node.
        found |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return found


def member_variables(lease: GrantedLease, member: GrantedMember) -> dict[str, str]:
    """Returns the variables that every launcher sets: the granted GPUs, the ports and the head address."""
    return {
        **member.env,
        "PROMALLOC_MEMBER": member.id,
        "PROMALLOC_GROUP": member.group or "",
        "PROMALLOC_PORTS": ",".join(map(str, member.ports)),
        "PROMALLOC_HEAD_ADDR": lease.leader.address,
        "PROMALLOC_HEAD_PORT": str(lease.leader.ports[0]),
    }


def rendezvous_variables(first: GrantedMember) -> dict[str, str]:
    """Returns MASTER_ADDR and MASTER_PORT for the first worker, or nothing if it has no port.

    They never name a head member, because rank 0 is what serves PyTorch's store.
    """
    return {"MASTER_ADDR": first.address, "MASTER_PORT": str(first.ports[0])} if first.ports else {}
