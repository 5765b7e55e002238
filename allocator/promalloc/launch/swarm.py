"""A Docker Swarm of the lease's nodes, managed by the leading one."""

from collections.abc import Callable

from promalloc.launch.plan import Plan, Step, member_plan
from promalloc.launch.roster import CannotLaunch, Json, Member, Roster
from promalloc.model.addresses import as_ip
from promalloc.model.units import quoted

_MANAGER_PORT = 2377
_SWARM = ("docker", "swarm")


def plan(roster: Roster, node_named: Callable[[str], Json]) -> Plan:
    by_node: dict[str, list[Member]] = {}
    for member in roster.members:
        by_node.setdefault(member.node, []).append(member)
    for name, members in by_node.items():
        _check_whole(node_named(name), members)
    return Plan(
        members=[
            member_plan(member, {}, *(_steps(roster, member) if member is by_node[member.node][0] else ()))
            for member in roster.members
        ],
        notes=["Run leave on every node, the manager last, before you release the lease."],
    )


def _steps(roster: Roster, member: Member) -> list[Step]:
    # The flag takes no host name. Without it, the engine picks an address.
    advertise = [f"--advertise-addr={member.address}"] if as_ip(member.address) else []
    if member is not roster.leader:
        join = [*_SWARM, "join", *advertise, roster.leader.endpoint(_MANAGER_PORT), "--token"]
        return [
            Step("join", join, "what the manager's token command prints"),
            Step("leave", [*_SWARM, "leave"]),
        ]
    is_head_alone = all(worker.node != member.node for worker in roster.workers)
    return [
        Step("init", [*_SWARM, "init", *advertise, *(["--availability=drain"] if is_head_alone else [])]),
        Step("token", [*_SWARM, "join-token", "--quiet", "worker"]),
        Step("leave", [*_SWARM, "leave", "--force"]),
    ]


def _check_whole(node: Json, members: list[Member]) -> None:
    """An engine joins one swarm, so no two leases may pass this on one node."""
    split = {gpu["parent"] for gpu in node["gpus"]}
    cards = [gpu["uuid"] for gpu in node["gpus"] if gpu["uuid"] not in split and gpu["state"] != "faulty"]
    held = {gpu["uuid"] for member in members for gpu in member.gpus if gpu["share"] == 1}
    if not held.issuperset(cards):
        wanted = f"all {len(cards)} GPUs"
    elif not cards and round(sum(member.cpus for member in members), 3) < node["cpus"]:
        wanted = f"all {node['cpus']:g} cpus"
    else:
        return
    raise CannotLaunch(f"A swarm needs whole nodes: ask for {wanted} of node {quoted(node['name'])}.")
