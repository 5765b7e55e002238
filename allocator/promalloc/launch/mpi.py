"""One Open MPI mpirun on the leading member, with a rank for each GPU."""

import shlex
from collections.abc import Iterable, Sequence

from promalloc.core.units import quoted
from promalloc.launch import env
from promalloc.launch.plan import Plan, Step, assignments, member_plan
from promalloc.launch.roster import CannotLaunch, Member, Roster
from promalloc_exporter.names import LEASE_ARGUMENT_PREFIX

# Open MPI 4 and 5 would cut host names at their first dot.
_SETTINGS = {"OMPI_MCA_orte_keep_fqdn_hostnames": "1", "PRTE_MCA_prte_keep_fqdn_hostnames": "1"}


def plan(roster: Roster) -> Plan:
    step = Step("job", mpirun(roster), "your program and its arguments")
    hostfile = "".join(f"{address} slots={slots}\n" for address, slots in _slots_by_host(roster).items())
    leader = member_plan(roster.leader, variables(roster), step, files={"hostfile": hostfile})
    return Plan(
        members=[
            leader,
            *(member_plan(member, env.identity(roster, member)) for member in roster.members[1:]),
        ],
        notes=[
            "mpirun reaches the other nodes by ssh from the leading one.",
            "A hostfile picks no cards: with your own mpirun line, give each rank its member's env.",
        ],
    )


def variables(roster: Roster) -> dict[str, str]:
    return env.identity(roster, roster.leader) | _SETTINGS


def mpirun(roster: Roster, command: Sequence[str] = (), exported: Iterable[str] = ()) -> list[str]:
    """`command` goes inside the ranks' script, where mpirun cannot take `:` or `--mca` for its own."""
    slots = _slots_by_host(roster)
    return [
        "mpirun",
        *("-np", str(sum(slots.values()))),
        *("--host", ",".join(f"{address}:{count}" for address, count in slots.items())),
        *("--map-by", "slot"),
        *("--bind-to", "none"),  # or every job on a node would be bound to its first cores
        *(word for name in dict.fromkeys(["PATH", *exported]) for word in ("-x", name)),
        *("sh", "-c", _rank_script(roster, command), "promalloc", LEASE_ARGUMENT_PREFIX + roster.lease),
    ]


def _rank_script(roster: Roster, command: Sequence[str]) -> str:
    """Gives each rank its member's environment, then stays as its parent to carry the lease's tag."""
    workers = [member for members in _workers_by_host(roster).values() for member in members]
    branches, first = [], 0
    for member in workers:
        slots = _slots(member)
        settings = shlex.join(assignments(env.identity(roster, member) | {"LOCAL_WORLD_SIZE": str(slots)}))
        branches.append(
            f'[ "$RANK" -lt {first + slots} ]; then export {settings} LOCAL_RANK=$((RANK - {first}));'
        )
        first += slots
    shared = shlex.join(assignments({"WORLD_SIZE": str(first), **env.meeting_point(workers[0])}))
    return (
        f'shift; export RANK="$OMPI_COMM_WORLD_RANK" {shared}; if {" elif ".join(branches)} else exit 1; fi; '
        f'trap : HUP INT TERM USR1 USR2; (exec {shlex.join(command)} "$@"); exit'
    )


def _workers_by_host(roster: Roster) -> dict[str, list[Member]]:
    """In the order of ranks. mpirun fills one host at a time, and may put its own first."""
    hosts: dict[str, list[Member]] = {roster.leader.address: []}
    for member in roster.workers:
        if ":" in member.address:
            raise CannotLaunch(
                f"Open MPI cannot take the IPv6 address of node {quoted(member.node)}: "
                "give its exporter a host name as --address, or select other nodes."
            )
        hosts.setdefault(member.address, []).append(member)
    return {address: members for address, members in hosts.items() if members}


def _slots_by_host(roster: Roster) -> dict[str, int]:
    return {address: sum(map(_slots, members)) for address, members in _workers_by_host(roster).items()}


def _slots(member: Member) -> int:
    return len(member.gpus) or max(1, int(member.cpus))
