"""The mpi launcher: Open MPI's mpirun on the leader, with one rank for each GPU."""

import shlex
from collections.abc import Iterable, Sequence

from promalloc.launch import env
from promalloc.launch.granted_lease import GrantedLease, GrantedMember, LaunchError
from promalloc.launch.plan import LaunchPlan, LaunchStep, assignments, member_plan
from promalloc.model.addresses import is_loopback
from promalloc.model.units import quoted
from promalloc_exporter.names import LEASE_ARGUMENT_PREFIX

# Open MPI 4 and 5 would cut host names at their first dot.
_SETTINGS = {"OMPI_MCA_orte_keep_fqdn_hostnames": "1", "PRTE_MCA_prte_keep_fqdn_hostnames": "1"}
# mpirun runs this script in place of ssh. If a login by address fails, it logs in by the node's name, after
# checking that the machine with that name has the address.
_SSH_AGENT = """\
ssh="ssh -x -T -o BatchMode=yes -o RemoteCommand=none"; \
if [ -n "$name" ] && ! $ssh -n -o ConnectTimeout=10 -- "$host" true 2>/dev/null \
&& $ssh -n -- "$name" 'cat /proc/net/fib_trie' | grep -B1 -e '32 host LOCAL' | grep -q -w -F -e "$host"; \
then host=$name; fi; exec $ssh -- "$host" "$@"\
"""


def plan(lease: GrantedLease) -> LaunchPlan:
    step = LaunchStep("job", mpirun(lease), "your program and its arguments")
    hostfile = "".join(f"{address} slots={slots}\n" for address, slots in _slots_by_host(lease).items())
    leader = member_plan(
        lease.leader, variables(lease, _ssh_agent(lease)), step, files={"hostfile": hostfile}
    )
    return LaunchPlan(
        members=[
            leader,
            *(member_plan(member, env.member_variables(lease, member)) for member in lease.members[1:]),
        ],
        notes=[
            "mpirun reaches the other nodes by ssh from the leader's node, by address or else by name.",
            "A hostfile does not select GPUs. With your own mpirun line, give each rank its member's env.",
        ],
    )


def variables(lease: GrantedLease, agent: str) -> dict[str, str]:
    """Returns the environment for mpirun.

    `agent` is a shell script that mpirun runs in place of ssh, with `$host` and the command's words.
    """
    # mpirun splits its agent's command at spaces, so the script is reached through two variables. It also
    # repeats the command among the daemon's arguments, where the other node's shell would expand it.
    command = "sh -c $PROMALLOC_MPI_START promalloc"
    prelude = (
        "host=$1; shift; for word; do shift; case $word in *PROMALLOC_MPI_START*) word=ssh ;; esac; "
        'set -- "$@" "$word"; done; '
    )
    return {
        **env.member_variables(lease, lease.leader),
        **_SETTINGS,
        "OMPI_MCA_plm_rsh_agent": command,
        "PRTE_MCA_plm_ssh_agent": command,
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",  # only the leader's node has the script
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        "PROMALLOC_MPI_START": 'eval eval "$PROMALLOC_MPI_AGENT"',
        "PROMALLOC_MPI_AGENT": prelude + agent,
    }


def _ssh_agent(lease: GrantedLease) -> str:
    names = {each.address: each.host_name for each in lease.workers if not is_loopback(each.address)}
    cases = "".join(f"{address}) name={name} ;; " for address, name in names.items() if name)
    return f"name=; case $host in {cases}esac; {_SSH_AGENT}"


def mpirun(lease: GrantedLease, command: Sequence[str] = (), exported: Iterable[str] = ()) -> list[str]:
    """Returns the mpirun command line.

    `command` is embedded in the ranks' script, so that mpirun cannot mistake its `:` or `--mca` for its own
    arguments.
    """
    slots = _slots_by_host(lease)
    return [
        "mpirun",
        *("-np", str(sum(slots.values()))),
        *("--host", ",".join(f"{address}:{count}" for address, count in slots.items())),
        *("--map-by", "slot"),
        *("--bind-to", "none"),  # otherwise all jobs would be bound to a node's first cores
        *(word for name in dict.fromkeys(["PATH", *exported]) for word in ("-x", name)),
        *("sh", "-c", _rank_script(lease, command), "promalloc", LEASE_ARGUMENT_PREFIX + lease.id),
    ]


def _rank_script(lease: GrantedLease, command: Sequence[str]) -> str:
    """Returns the shell script that sets each rank's environment and starts `command`.

    The shell stays alive as the parent, because the exporter finds the lease id among its arguments.
    """
    workers = [member for members in _workers_by_host(lease).values() for member in members]
    branches, first = [], 0
    for member in workers:
        slots = _slots(member)
        settings = shlex.join(
            assignments(env.member_variables(lease, member) | {"LOCAL_WORLD_SIZE": str(slots)})
        )
        branches.append(
            f'[ "$RANK" -lt {first + slots} ]; then export {settings} LOCAL_RANK=$((RANK - {first}));'
        )
        first += slots
    shared = shlex.join(assignments({"WORLD_SIZE": str(first), **env.rendezvous_variables(workers[0])}))
    return (
        f'shift; export RANK="$OMPI_COMM_WORLD_RANK" {shared}; if {" elif ".join(branches)} else exit 1; fi; '
        f'trap : HUP INT QUIT TERM USR1 USR2; (exec {shlex.join(command)} "$@"); exit'
    )


def _workers_by_host(lease: GrantedLease) -> dict[str, list[GrantedMember]]:
    """Groups the workers by address, in rank order. mpirun fills host by host, and may start with its own."""
    hosts: dict[str, list[GrantedMember]] = {lease.leader.address: []}
    for member in lease.workers:
        if ":" in member.address:
            raise LaunchError(
                f"Open MPI cannot take the IPv6 address of node {quoted(member.node)}: "
                "give its exporter a host name as --address, or select other nodes."
            )
        hosts.setdefault(member.address, []).append(member)
    return {address: members for address, members in hosts.items() if members}


def _slots_by_host(lease: GrantedLease) -> dict[str, int]:
    return {address: sum(map(_slots, members)) for address, members in _workers_by_host(lease).items()}


def _slots(member: GrantedMember) -> int:
    """Returns the number of ranks for a member: one for each GPU, or without GPUs one for each core."""
    return len(member.gpus) or max(1, int(member.cpus))
