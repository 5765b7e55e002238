"""Simulates nodes and their exporters, for `promalloc up --demo` and for the tests."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from promalloc.model.units import GIB, MIB
from promalloc_exporter import __version__, names

_DemoSample = tuple[str, dict[str, str], float | None]


@dataclass
class Process:
    """A simulated process, either on the host or on a GPU."""

    user: str
    memory: int
    lease: str = ""
    age: float = 3600
    cpus: float = 0
    gpu_job: bool = False  # a host process that has a GPU open, or whose ancestor does
    idle_login: bool = False


@dataclass
class SimulatedGpu:
    """A simulated GPU, or a MIG slice of one."""

    uuid: str
    model: str = "NVIDIA H100 80GB HBM3"
    memory: int = 81559 * MIB
    reserved: int = 480 * MIB
    compute_capability: float = 9.0
    utilization: float = 0
    temperature: float = 35
    fault: str | None = None
    numa: int | None = None
    links: tuple[int, ...] = ()
    unlisted_use: int = 0  # memory that belongs to no listed process
    processes: list[Process] = field(default_factory=list)
    slices: list["SimulatedGpu"] = field(default_factory=list)  # a slice's `model` is its MIG profile
    gpu_instance: int | None = None  # slices in the same GPU instance share its memory
    compute_mode: int = 0  # NVML's numeric compute mode
    mps: bool = False
    helper_memory: int = 0
    coherent_memory: bool = False

    @property
    def used(self) -> int:
        own = self.unlisted_use + self.helper_memory + sum(process.memory for process in self.processes)
        return own + sum(each.used for each in self.slices)


@dataclass
class SimulatedNode:
    """A simulated machine. Its fields may be changed between scrapes."""

    name: str
    gpus: list[SimulatedGpu] = field(default_factory=list)
    cpus: int = 64
    memory: int = 512 * GIB
    disk_free: int = 1024 * GIB
    labels: dict[str, str] = field(default_factory=dict)
    address: str = "127.0.0.1"
    processes: list[Process] = field(default_factory=list)
    resident: list[str] = field(default_factory=list)
    listening: str = ""  # ports in use, such as "29500,29510-29519"
    booted_at: float = 1.7e9
    withdrawn: str | None = None
    up: bool = True
    unreadable_gpus: dict[str, int] = field(default_factory=dict)  # by vendor

    def exposition(self) -> str:
        """Returns the metrics that the node's exporter would serve, in the Prometheus text format."""
        return "".join(
            f"{name}{{{','.join(map(_label, labels.items()))}}} {value}\n"
            for name, labels, value in self._series()
            if value is not None
        )

    def _series(self) -> Iterator[_DemoSample]:
        busy = sum(process.cpus for process in self.processes)
        info = {"node": self.name, "address": self.address, "arch": "x86_64", "version": __version__}
        yield names.NODE_INFO, info, 1
        yield from ((names.NODE_LABEL, {"key": key, "value": value}, 1) for key, value in self.labels.items())
        yield from ((names.COLLECTOR_SUCCESS, {"collector": each}, 1) for each in ("cpu", "memory", "gpu"))
        yield names.BOOT_TIME, {}, self.booted_at
        yield names.NODE_WITHDRAWN, {"reason": self.withdrawn or ""}, None if self.withdrawn is None else 1
        yield names.CPU_CORES, {}, self.cpus
        yield names.CPU_USED, {}, busy
        yield names.CPU_LOAD, {}, busy
        yield names.MEMORY_TOTAL, {}, self.memory
        yield names.MEMORY_AVAILABLE, {}, self.memory - sum(process.memory for process in self.processes)
        yield names.DISK_TOTAL, {}, 4096 * GIB
        yield names.DISK_FREE, {}, self.disk_free
        yield from ((names.RESIDENT_INFO, {"model": model}, 1) for model in self.resident)
        yield names.LISTENING_PORTS_INFO, {"ports": self.listening}, 1 if self.listening else None
        for owner, owned in _by_owner(self.processes):
            yield names.USAGE_PROCESSES, owner, len(owned)
            yield names.USAGE_CPU, owner, sum(process.cpus for process in owned)
            yield names.USAGE_MEMORY, owner, sum(process.memory for process in owned)
            if not owner["lease"]:
                ages = [process.age for process in owned if not (process.gpu_job or process.idle_login)]
                yield names.USAGE_WORK_AGE, owner, min(ages, default=None)
                yield names.USAGE_GPU_JOB_CPU, owner, sum(p.cpus for p in owned if p.gpu_job) or None
        for vendor, count in self.unreadable_gpus.items():
            yield names.UNREADABLE_GPUS, {"vendor": vendor}, count
        for index, gpu in enumerate(self.gpus):
            yield from _gpu_series(index, gpu)


def _gpu_series(index: int, gpu: SimulatedGpu) -> Iterator[_DemoSample]:
    labels = {"uuid": gpu.uuid}
    yield names.GPU_INFO, labels | {"index": str(index), "model": gpu.model}, 1
    yield names.GPU_HEALTHY, labels, int(gpu.fault is None)
    yield names.GPU_FAULT, labels | {"reason": gpu.fault or ""}, 1 if gpu.fault else None
    yield names.GPU_MEMORY_TOTAL, labels, gpu.memory
    yield names.GPU_MEMORY_USED, labels, gpu.used
    yield names.GPU_MEMORY_FREE, labels, gpu.memory - gpu.reserved - gpu.used
    yield names.GPU_UTILIZATION, labels, gpu.utilization
    yield names.GPU_TEMPERATURE, labels, gpu.temperature
    yield names.GPU_COMPUTE_CAPABILITY, labels, gpu.compute_capability
    yield names.GPU_COMPUTE_PROCESSES, labels, len(gpu.processes)
    yield names.GPU_NUMA_NODE, labels, gpu.numa
    yield names.GPU_NVLINK_INFO, labels | {"peers": ",".join(map(str, gpu.links))}, 1 if gpu.links else None
    yield names.GPU_MIG_ENABLED, labels, 1 if gpu.slices else None
    yield names.GPU_COMPUTE_MODE, labels, gpu.compute_mode or None
    yield names.GPU_COHERENT_MEMORY, labels, 1 if gpu.coherent_memory else None
    yield names.GPU_MPS_ENABLED, labels, 1 if gpu.mps else None
    yield names.GPU_HELPER_MEMORY, labels, gpu.helper_memory or None
    yield from _usage_series(gpu)
    for each in gpu.slices:
        slice_labels = {"uuid": each.uuid}
        model = f"{gpu.model} MIG {each.model}"
        info, used = {"parent": gpu.uuid, "profile": each.model, "model": model}, each.used
        if each.gpu_instance is not None:
            info["gpu_instance"] = str(each.gpu_instance)
            used = sum(other.used for other in gpu.slices if other.gpu_instance == each.gpu_instance)
        yield names.MIG_INFO, slice_labels | info, 1
        yield names.MIG_MEMORY_TOTAL, slice_labels, each.memory
        yield names.MIG_MEMORY_USED, slice_labels, used
        yield names.MIG_MEMORY_FREE, slice_labels, each.memory - each.reserved - used
        yield names.MIG_COMPUTE_PROCESSES, slice_labels, len(each.processes)
        yield from _usage_series(each)


def _usage_series(gpu: SimulatedGpu) -> Iterator[_DemoSample]:
    for owner, owned in _by_owner(gpu.processes):
        labels = {"uuid": gpu.uuid, **owner}
        yield names.USAGE_GPU_PROCESSES, labels, len(owned)
        yield names.USAGE_GPU_MEMORY, labels, sum(process.memory for process in owned)
        yield names.USAGE_GPU_AGE, labels, max(process.age for process in owned)


def _by_owner(processes: list[Process]) -> Iterator[tuple[dict[str, str], list[Process]]]:
    for user, lease in dict.fromkeys((process.user, process.lease) for process in processes):
        yield {"user": user, "lease": lease}, [p for p in processes if (p.user, p.lease) == (user, lease)]


def _label(pair: tuple[str, str]) -> str:
    escaped = pair[1].replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{pair[0]}="{escaped}"'


class _NodeTemplate(NamedTuple):
    name: str
    pool: str
    cpus: int
    memory_gib: int
    gpus: int = 0
    model: str = ""
    gpu_mib: int = 0
    compute_capability: float = 0


_H100 = _NodeTemplate("h100", "training", 112, 2048, 8, "NVIDIA H100 80GB HBM3", 81559, 9.0)
_A100 = _NodeTemplate("a100", "training", 128, 1024, 8, "NVIDIA A100-SXM4-80GB", 81920, 8.0)
_L40S = _NodeTemplate("l40s", "inference", 64, 512, 4, "NVIDIA L40S", 46068, 8.9)
_MIG = _NodeTemplate("mig", "inference", 64, 512, 2, "NVIDIA A100-SXM4-40GB", 40960, 8.0)
_DESK = _NodeTemplate("desk", "desks", 16, 64, 1, "NVIDIA GeForce RTX 4090", 24564, 8.9)
_CPU = _NodeTemplate("cpu", "cpu", 96, 384)
_TEMPLATE_CYCLE = (_H100, _A100, _L40S, _DESK, _CPU, _H100, _MIG, _A100, _DESK, _H100)
_LOCATIONS = (("52.37", "4.90"), ("40.71", "-74.01"))
_SLICES = (("3g.20gb", 19968), ("2g.10gb", 9856), ("1g.5gb", 4864), ("1g.5gb", 4864))


def mixed_fleet(count: int) -> list[SimulatedNode]:
    """Returns the demo cluster: nodes of several kinds, some of them busy and one with a faulty GPU."""
    return [
        _node(number, _TEMPLATE_CYCLE[(number - 1) % len(_TEMPLATE_CYCLE)], len(str(count)))
        for number in range(1, count + 1)
    ]


def _node(number: int, template: _NodeTemplate, digits: int) -> SimulatedNode:
    labels = {"simulated": "true", "pool": template.pool, "rack": f"r{(number - 1) // 5 + 1}"}
    labels["latitude"], labels["longitude"] = _LOCATIONS[(number - 1) // 10 % len(_LOCATIONS)]
    if template.pool == "training":
        labels["fabric"] = "infiniband"
    gpus = [
        SimulatedGpu(
            f"GPU-simulated-{number}-{index}",
            template.model,
            template.gpu_mib * MIB,
            compute_capability=template.compute_capability,
        )
        for index in range(template.gpus)
    ]
    for index, gpu in enumerate(gpus):
        gpu.numa = index * 2 // len(gpus)
        gpu.links = tuple(peer for peer in range(len(gpus)) if peer != index and template.pool == "training")
    if template is _MIG:
        for gpu in gpus:
            gpu.slices = [
                SimulatedGpu(f"{gpu.uuid.replace('GPU', 'MIG')}-{slot}", profile, size * MIB, reserved=0)
                for slot, (profile, size) in enumerate(_SLICES)
            ]
    name = f"demo-{number:0{digits}}-{template.name}"
    node = SimulatedNode(name, gpus, template.cpus, template.memory_gib * GIB, labels=labels)
    node.processes.append(Process("root", 4 * GIB, cpus=0.2))
    if number % 7 == 2 and template is not _MIG:
        node.processes.append(Process("demo-user", node.memory // 4, cpus=node.cpus / 4))
        for gpu in gpus[: max(1, len(gpus) // 2)]:
            gpu.processes.append(Process("demo-user", gpu.memory * 3 // 4))
            gpu.utilization, gpu.temperature = 0.9, 68
    if template is _L40S and number % 20 == 13:
        node.resident.append("demo-model")
    if number == 8:
        gpus[3].fault = "xid_79"
    return node


class _DemoServer(ThreadingHTTPServer):
    request_queue_size = 1024
    nodes: dict[str, SimulatedNode]

    def handle_error(self, request: object, client_address: object) -> None:
        """Ignores errors, since a scraper may disconnect at any time."""


class _DemoHandler(BaseHTTPRequestHandler):
    server: _DemoServer

    def do_GET(self) -> None:
        node = self.server.nodes.get(self.path)
        if node is None or not node.up:
            self.send_error(503 if node else 404)
            return
        body = node.exposition().encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Logs nothing, since every request is a routine scrape."""


@contextmanager
def simulated_exporters(nodes: Sequence[SimulatedNode]) -> Iterator[list[str]]:
    """Serves the nodes' metrics from one local server, and yields their HOST:PORT/PATH addresses."""
    with _DemoServer(("127.0.0.1", 0), _DemoHandler) as server:
        server.nodes = {f"/{number}/metrics": node for number, node in enumerate(nodes)}
        threading.Thread(target=server.serve_forever, args=(0.1,), name="demo", daemon=True).start()
        try:
            yield [f"127.0.0.1:{server.server_port}/{number}" for number in range(len(nodes))]
        finally:
            server.shutdown()
