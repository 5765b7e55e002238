"""A Ray cluster that offers what was granted, and shares no port or directory with another."""

from promalloc.launch import env
from promalloc.launch.granted_lease import GrantedLease, GrantedMember, LaunchError
from promalloc.launch.plan import LaunchPlan, LaunchStep, member_plan
from promalloc.model.units import MIB

_SERVICE_PORTS = (
    "node-manager-port",
    "object-manager-port",
    "runtime-env-agent-port",
    "dashboard-agent-grpc-port",
    "dashboard-agent-listen-port",
    "metrics-export-port",
)
SERVICE_PORT_COUNT = 2 + len(_SERVICE_PORTS)  # the leader also serves the cluster's state, and clients
_MIN_MEMORY = 256 * MIB  # Ray refuses an object store below 75 MiB
_MAX_OBJECT_STORE = 200 * 10**9
# A Ray that has grpc always serves clients, by default on a fixed port. One without it refuses the flag.
_ADD_FLAG_IF_GRPC = 'python3 -c "import grpc" >/dev/null 2>&1 && exec "$@" "$0"; exec "$@"'
_WAIT_FOR_NODES = """\
import sys, time, ray
ray.init(logging_level="ERROR", log_to_driver=False)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(0.2)
"""


def plan(lease: GrantedLease) -> LaunchPlan:
    members = []
    for member in lease.members:
        steps = [LaunchStep("start", start_command(lease, member))]
        if member is lease.leader:
            steps += [LaunchStep("wait", wait_command(lease)), LaunchStep("job", [], "your driver's command")]
        members.append(member_plan(member, variables(lease, member), *steps))
    notes = [
        "End each start command with SIGTERM: `ray stop` would end every Ray cluster on the node.",
        "Give every command RAY_AUTH_MODE=token and one secret as RAY_AUTH_TOKEN.",
    ]
    if not all(_worker_ports(lease, member) for member in lease.members):
        wanted = SERVICE_PORT_COUNT + max(map(_max_processes, lease.members))
        notes.append(f'Ray picks some ports itself. To keep it to leased ones, ask for "ports": {wanted}.')
    if any(gpu["share"] < 1 for member in lease.workers for gpu in member.gpus):
        notes.append("Ray counts a share of a GPU as one GPU: keep tasks within the share.")
    return LaunchPlan(members=members, notes=notes)


def variables(lease: GrantedLease, member: GrantedMember) -> dict[str, str]:
    return env.member_variables(lease, member) | {"RAY_ADDRESS": _head_address(lease)}


def start_command(lease: GrantedLease, member: GrantedMember) -> list[str]:
    flags: dict[str, object] = {"address": _head_address(lease)}
    if member is lease.leader:
        flags = {"port": member.ports[0], "include-dashboard": "false"}
    flags |= {
        "node-ip-address": member.address,
        "temp-dir": f"/tmp/ray-{lease.id}-{member.position}",
        "num-cpus": _cpus(member),
        "num-gpus": 0 if member.rank is None else len(member.gpus),
        **_memory_flags(member),
        **_port_flags(lease, member),
    }
    role = ["--head", "--disable-usage-stats"] if member is lease.leader else []
    argv = ["ray", "start", "--block", *role, *(f"--{name}={value}" for name, value in flags.items())]
    if member is lease.leader and member.ports[1:]:
        return ["sh", "-c", _ADD_FLAG_IF_GRPC, f"--ray-client-server-port={member.ports[1]}", *argv]
    return argv


def wait_command(lease: GrantedLease) -> list[str]:
    """Ends once every member has joined."""
    return ["python3", "-c", _WAIT_FOR_NODES, str(len(lease.members))]


def _head_address(lease: GrantedLease) -> str:
    return lease.leader.endpoint(lease.leader.ports[0])


def _cpus(member: GrantedMember) -> int:
    """Ray takes whole numbers, and runs no task without a CPU. A head's cores are for the driver."""
    if member.rank is None:
        return 0
    return max(1, int(member.cpus or len(member.gpus)))


def _memory_flags(member: GrantedMember) -> dict[str, int]:
    if not member.memory:
        return {}
    if member.memory < _MIN_MEMORY:
        raise LaunchError("Ray needs more memory: ask for at least 256MiB for each member.")
    store = min(member.memory * 3 // 10, _MAX_OBJECT_STORE)  # Ray's own split
    return {"object-store-memory": store, "memory": 0 if member.rank is None else member.memory - store}


def _port_flags(lease: GrantedLease, member: GrantedMember) -> dict[str, object]:
    """0 asks for any free port, where Ray's default is one that every cluster would want."""
    flags: dict[str, object] = {"dashboard-agent-listen-port": 0}
    flags |= zip(_SERVICE_PORTS, _spare_ports(lease, member), strict=False)
    if ports := _worker_ports(lease, member):
        return flags | {"worker-port-list": ",".join(map(str, ports))}
    return flags | {"min-worker-port": 0, "max-worker-port": 0}


def _spare_ports(lease: GrantedLease, member: GrantedMember) -> tuple[int, ...]:
    return member.ports[2:] if member is lease.leader else member.ports


def _worker_ports(lease: GrantedLease, member: GrantedMember) -> tuple[int, ...]:
    """None unless they are enough: a Ray process that finds no port in the list cannot start."""
    ports = _spare_ports(lease, member)[len(_SERVICE_PORTS) :]
    return ports if len(ports) >= _max_processes(member) else ()


def _max_processes(member: GrantedMember) -> int:
    """One for each core, and room for drivers, actors and tasks that wait."""
    return 2 * _cpus(member) + 8
