"""A made-up node, and the metrics that an exporter on it would serve."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from promalloc.model.units import GIB, MIB
from promalloc_exporter import __version__, names

_Series = tuple[str, dict[str, str], float | None]


@dataclass
class Process:
    user: str
    memory: int
    lease: str = ""
    age: float = 3600
    cpus: float = 0
    gpu_job: bool = False  # on the host: it holds a GPU, or its ancestor does
    idle_login: bool = False


@dataclass
class SimulatedGpu:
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
    slices: list["SimulatedGpu"] = field(default_factory=list)  # each with its profile as `model`
    gpu_instance: int | None = None  # of a slice; those with the same one share its memory
    compute_mode: int = 0  # NVML's number
    mps: bool = False
    helper_memory: int = 0
    coherent_memory: bool = False

    @property
    def used(self) -> int:
        own = self.unlisted_use + self.helper_memory + sum(process.memory for process in self.processes)
        return own + sum(each.used for each in self.slices)


@dataclass
class SimulatedNode:
    name: str
    gpus: list[SimulatedGpu] = field(default_factory=list)
    cpus: int = 64
    memory: int = 512 * GIB
    disk_free: int = 1024 * GIB
    labels: dict[str, str] = field(default_factory=dict)
    address: str = "127.0.0.1"
    processes: list[Process] = field(default_factory=list)
    resident: list[str] = field(default_factory=list)
    listening: str = ""  # as "29500,29510-29519"
    booted_at: float = 1.7e9
    withdrawn: str | None = None
    up: bool = True
    unreadable_gpus: dict[str, int] = field(default_factory=dict)  # by vendor

    def exposition(self) -> str:
        return "".join(
            f"{name}{{{','.join(map(_label, labels.items()))}}} {value}\n"
            for name, labels, value in self._series()
            if value is not None
        )

    def _series(self) -> Iterator[_Series]:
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


def _gpu_series(index: int, gpu: SimulatedGpu) -> Iterator[_Series]:
    card = {"uuid": gpu.uuid}
    yield names.GPU_INFO, card | {"index": str(index), "model": gpu.model}, 1
    yield names.GPU_HEALTHY, card, int(gpu.fault is None)
    yield names.GPU_FAULT, card | {"reason": gpu.fault or ""}, 1 if gpu.fault else None
    yield names.GPU_MEMORY_TOTAL, card, gpu.memory
    yield names.GPU_MEMORY_USED, card, gpu.used
    yield names.GPU_MEMORY_FREE, card, gpu.memory - gpu.reserved - gpu.used
    yield names.GPU_UTILIZATION, card, gpu.utilization
    yield names.GPU_TEMPERATURE, card, gpu.temperature
    yield names.GPU_COMPUTE_CAPABILITY, card, gpu.compute_capability
    yield names.GPU_COMPUTE_PROCESSES, card, len(gpu.processes)
    yield names.GPU_NUMA_NODE, card, gpu.numa
    yield names.GPU_NVLINK_INFO, card | {"peers": ",".join(map(str, gpu.links))}, 1 if gpu.links else None
    yield names.GPU_MIG_ENABLED, card, 1 if gpu.slices else None
    yield names.GPU_COMPUTE_MODE, card, gpu.compute_mode or None
    yield names.GPU_COHERENT_MEMORY, card, 1 if gpu.coherent_memory else None
    yield names.GPU_MPS_ENABLED, card, 1 if gpu.mps else None
    yield names.GPU_HELPER_MEMORY, card, gpu.helper_memory or None
    yield from _usage_series(gpu)
    for each in gpu.slices:
        piece = {"uuid": each.uuid}
        model = f"{gpu.model} MIG {each.model}"
        info, used = {"parent": gpu.uuid, "profile": each.model, "model": model}, each.used
        if each.gpu_instance is not None:
            info["gpu_instance"] = str(each.gpu_instance)
            used = sum(other.used for other in gpu.slices if other.gpu_instance == each.gpu_instance)
        yield names.MIG_INFO, piece | info, 1
        yield names.MIG_MEMORY_TOTAL, piece, each.memory
        yield names.MIG_MEMORY_USED, piece, used
        yield names.MIG_MEMORY_FREE, piece, each.memory - each.reserved - used
        yield names.MIG_COMPUTE_PROCESSES, piece, len(each.processes)
        yield from _usage_series(each)


def _usage_series(gpu: SimulatedGpu) -> Iterator[_Series]:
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
