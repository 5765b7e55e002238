"""The swarm launcher: a Docker Swarm of the lease's nodes, with the leader as its manager."""

from collections.abc import Callable, Mapping
from typing import Any

from promalloc.launch.granted_lease import GrantedLease, GrantedMember, LaunchError
from promalloc.launch.plan import LaunchPlan, LaunchStep, member_plan
from promalloc.model.addresses import as_ip
from promalloc.model.units import quoted

_MANAGER_PORT = 2377
_SWARM = ("docker", "swarm")


def plan(lease: GrantedLease, node_named: Callable[[str], Mapping[str, Any]]) -> LaunchPlan:
    by_node: dict[str, list[GrantedMember]] = {}
    for member in lease.members:
        by_node.setdefault(member.node, []).append(member)
    for name, members in by_node.items():
        _check_whole_node(node_named(name), members)
    return LaunchPlan(
        members=[
            member_plan(member, {}, *(_steps(lease, member) if member is by_node[member.node][0] else ()))
            for member in lease.members
        ],
        notes=["Run leave on every node, the manager last, before you release the lease."],
    )


def _steps(lease: GrantedLease, member: GrantedMember) -> list[LaunchStep]:
    # The flag does not accept a host name. Without it, the engine picks an address.
    advertise = [f"--advertise-addr={member.address}"] if as_ip(member.address) else []
    if member is not lease.leader:
        join = [*_SWARM, "join", *advertise, lease.leader.endpoint(_MANAGER_PORT), "--token"]
        return [
            LaunchStep("join", join, "what the manager's token command prints"),
            LaunchStep("leave", [*_SWARM, "leave"]),
        ]
    is_head_alone = all(worker.node != member.node for worker in lease.workers)
    return [
        LaunchStep(
            "init", [*_SWARM, "init", *advertise, *(["--availability=drain"] if is_head_alone else [])]
        ),
        LaunchStep("token", [*_SWARM, "join-token", "--quiet", "worker"]),
        LaunchStep("leave", [*_SWARM, "leave", "--force"]),
    ]


def _check_whole_node(node: Mapping[str, Any], members: list[GrantedMember]) -> None:
    """Refuses a lease that holds only part of a node, because a Docker engine can join only one swarm."""
    split = {gpu["parent"] for gpu in node["gpus"]}
    usable = [gpu["uuid"] for gpu in node["gpus"] if gpu["uuid"] not in split and gpu["state"] != "faulty"]
    held = {gpu["uuid"] for member in members for gpu in member.gpus if gpu["share"] == 1}
    if not held.issuperset(usable):
        wanted = f"all {len(usable)} GPUs"
    elif not usable and round(sum(member.cpus for member in members), 3) < node["cpus"]:
        wanted = f"all {node['cpus']:g} cpus"
    else:
        return
    raise LaunchError(f"A swarm needs whole nodes: ask for {wanted} of node {quoted(node['name'])}.")
