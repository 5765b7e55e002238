"""The ray launcher: a Ray cluster limited to the granted resources, with its own ports and directories."""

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
SERVICE_PORT_COUNT = 2 + len(_SERVICE_PORTS)  # the leader also runs the GCS and the client server
_MIN_MEMORY = 256 * MIB  # Ray refuses an object store below 75 MiB
_MAX_OBJECT_STORE = 200 * 10**9
# With grpc installed, Ray runs a client server, on a fixed port by default. Without it, Ray refuses the flag.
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
        notes.append(f'Ray picks some ports itself. To use only leased ports, ask for "ports": {wanted}.')
    if any(gpu["share"] < 1 for member in lease.workers for gpu in member.gpus):
        notes.append("Ray counts a share of a GPU as one GPU: keep tasks within the share.")
    return LaunchPlan(members=members, notes=notes)


def variables(lease: GrantedLease, member: GrantedMember) -> dict[str, str]:
    return env.member_variables(lease, member) | {"RAY_ADDRESS": _head_address(lease)}


def start_command(lease: GrantedLease, member: GrantedMember) -> list[str]:
    """Returns the `ray start` command for a member."""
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
    """Returns a command that exits once every member has joined the cluster."""
    return ["python3", "-c", _WAIT_FOR_NODES, str(len(lease.members))]


def _head_address(lease: GrantedLease) -> str:
    return lease.leader.endpoint(lease.leader.ports[0])


def _cpus(member: GrantedMember) -> int:
    """Returns the CPUs that Ray may schedule on a member.

    Ray takes whole numbers, and runs no task without a CPU. A head's cores are left for the driver.
    """
    if member.rank is None:
        return 0
    return max(1, int(member.cpus or len(member.gpus)))


def _memory_flags(member: GrantedMember) -> dict[str, int]:
    if not member.memory:
        return {}
    if member.memory < _MIN_MEMORY:
        raise LaunchError("Ray needs more memory: ask for at least 256MiB for each member.")
    store = min(member.memory * 3 // 10, _MAX_OBJECT_STORE)  # Ray's default proportion
    return {"object-store-memory": store, "memory": 0 if member.rank is None else member.memory - store}


def _port_flags(lease: GrantedLease, member: GrantedMember) -> dict[str, object]:
    """Returns the port flags. Without a leased port, 0 picks a free one: Ray's defaults would collide."""
    flags: dict[str, object] = {"dashboard-agent-listen-port": 0}
    flags |= zip(_SERVICE_PORTS, _spare_ports(lease, member), strict=False)
    if ports := _worker_ports(lease, member):
        return flags | {"worker-port-list": ",".join(map(str, ports))}
    return flags | {"min-worker-port": 0, "max-worker-port": 0}


def _spare_ports(lease: GrantedLease, member: GrantedMember) -> tuple[int, ...]:
    return member.ports[2:] if member is lease.leader else member.ports


def _worker_ports(lease: GrantedLease, member: GrantedMember) -> tuple[int, ...]:
    """Returns the ports for Ray's worker processes, or none if there are too few for all to start."""
    ports = _spare_ports(lease, member)[len(_SERVICE_PORTS) :]
    return ports if len(ports) >= _max_processes(member) else ()


def _max_processes(member: GrantedMember) -> int:
    """Estimates Ray's processes on a member: one per core, plus drivers, actors and blocked tasks."""
    return 2 * _cpus(member) + 8
