"""Runs one Nomad server with Raft on disk, and registers simulated nodes with it.

A job counts as placed when the event stream shows its allocations, which is after Raft has the plan on disk.
"""

import json
import socket
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPException

import msgpack

from benchmarks.rig import TIMEOUT, Caller, Program, WrongReply, scratch
from benchmarks.speed.peers import BIN
from benchmarks.speed.timing import CLIENTS, Job, Placements, System
from tests.support.ports import free_port

_MHZ = 2000
_CONFIG = """
data_dir = "{directory}/data"
bind_addr = "127.0.0.1"
log_level = "warn"
disable_update_check = true
ports {{ http = {http}, rpc = {rpc}, serf = {serf} }}
advertise {{ http = "127.0.0.1:{http}", rpc = "127.0.0.1:{rpc}", serf = "127.0.0.1:{serf}" }}
limits {{ http_max_conns_per_client = 0, rpc_max_conns_per_client = 0 }}
client {{ enabled = false }}
vault {{ enabled = false, address = "unix://{directory}/no-vault.sock" }}
# It probes Consul even with everything off, so the address is a socket that does not exist.
consul {{
  address = "unix://{directory}/no-consul.sock"
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}}
# The nodes send no heartbeats.
server {{ enabled = true, bootstrap_expect = 1, heartbeat_grace = "1h", event_buffer_size = 1000 }}
"""


@contextmanager
def nomad(nodes: int) -> Iterator[System]:
    with scratch() as directory:
        ports = {name: free_port() for name in ("http", "rpc", "serf")}
        (directory / "nomad.hcl").write_text(_CONFIG.format(directory=directory, **ports))
        caller, placements = Caller(f"127.0.0.1:{ports['http']}"), Placements()
        with Program(directory, BIN / "nomad", "agent", "-config=nomad.hcl") as server:
            # It can place jobs once it has a leader, and the key that signs workload identities.
            server.wait_for(
                lambda: caller.get("/v1/status/leader") and caller.get("/.well-known/jwks.json")["keys"]
            )
            with ThreadPoolExecutor(CLIENTS) as clients:
                list(clients.map(partial(_add_node, ports["rpc"]), range(nodes)))
            events = caller.stream("/v1/event/stream?topic=Allocation&index=999999999")  # from now on
            threading.Thread(target=_watch, args=(events, placements), daemon=True).start()
            version = caller.get("/v1/agent/self")["member"]["Tags"]["build"]
            yield System(version, partial(_submit, caller), placements, [server.pid])


def _add_node(port: int, number: int) -> None:
    """Registers a node by the RPC that a Nomad client sends, since the HTTP API has no such call."""
    gpus = [{"ID": f"n{number}-gpu{index}", "Healthy": True} for index in range(8)]
    network = [{"Mode": "host", "Device": "lo"}]
    node = {
        "ID": str(uuid.uuid4()),
        "SecretID": str(uuid.uuid4()),
        "Name": f"n{number}",
        "Datacenter": "dc1",
        "NodePool": "default",
        "Status": "ready",
        "Drivers": {"exec": {"Detected": True, "Healthy": True}},
        "Attributes": {"kernel.name": "linux", "nomad.version": "1.11.0", "driver.exec": "1"},
        "NodeResources": {
            "Cpu": {"CpuShares": 96 * _MHZ, "TotalCpuCores": 96, "ReservableCpuCores": list(range(96))},
            "Memory": {"MemoryMB": 768 * 1024},
            "Disk": {"DiskMB": 1024 * 1024},
            "NodeNetworks": network,
            "Networks": network,
            "Devices": [{"Vendor": "nvidia", "Type": "gpu", "Name": "H100", "Instances": gpus}],
        },
    }
    call = msgpack.packb({"ServiceMethod": "Node.Register", "Seq": 1})
    with socket.create_connection(("127.0.0.1", port), TIMEOUT) as rpc, rpc.makefile("rb", 0) as replies:
        rpc.sendall(b"\x01" + call + msgpack.packb({"Node": node, "Region": "global"}))
        parts = msgpack.Unpacker(replies, raw=True)
        header, _ = next(parts), next(parts)
    if header[b"Error"]:
        raise WrongReply(header[b"Error"].decode())


def _submit(caller: Caller, job: Job) -> None:
    gpus = [{"Name": "nvidia/gpu", "Count": job.gpus}]
    size = {"CPU": job.cpus * _MHZ, "MemoryMB": job.memory_gib * 1024, "Devices": gpus}
    task = {"Name": "job", "Driver": "exec", "Config": {"command": "none"}, "Resources": size}
    groups = [{"Name": "workers", "Count": job.workers, "Tasks": [task]}]
    # Nomad's batch scheduler is faster than its service scheduler.
    described = {"ID": job.name, "Type": "batch", "AllAtOnce": job.workers > 1, "TaskGroups": groups}
    caller.call("POST", "/v1/jobs", {"Job": described})


def _watch(events: Iterable[bytes], placements: Placements) -> None:
    with suppress(OSError, ValueError, HTTPException):  # the server was stopped
        for line in events:
            seen_at = time.perf_counter()
            for event in json.loads(line).get("Events", []):
                allocation = event["Payload"]["Allocation"]
                placements.note(allocation["JobID"], [allocation["ID"]], seen_at)
