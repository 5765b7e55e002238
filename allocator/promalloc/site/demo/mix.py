"""The demo's fleet: several kinds of node, some busy with hand-started jobs, and one with a faulty GPU."""

from typing import NamedTuple

from promalloc.model.units import GIB, MIB
from promalloc.site.demo.simulated import Process, SimulatedGpu, SimulatedNode


class _Kind(NamedTuple):
    name: str
    pool: str
    cpus: int
    memory_gib: int
    cards: int = 0
    model: str = ""
    gpu_mib: int = 0
    compute_capability: float = 0


_H100 = _Kind("h100", "training", 112, 2048, 8, "NVIDIA H100 80GB HBM3", 81559, 9.0)
_A100 = _Kind("a100", "training", 128, 1024, 8, "NVIDIA A100-SXM4-80GB", 81920, 8.0)
_L40S = _Kind("l40s", "inference", 64, 512, 4, "NVIDIA L40S", 46068, 8.9)
_MIG = _Kind("mig", "inference", 64, 512, 2, "NVIDIA A100-SXM4-40GB", 40960, 8.0)
_DESK = _Kind("desk", "desks", 16, 64, 1, "NVIDIA GeForce RTX 4090", 24564, 8.9)
_CPU = _Kind("cpu", "cpu", 96, 384)
_ROTA = (_H100, _A100, _L40S, _DESK, _CPU, _H100, _MIG, _A100, _DESK, _H100)
_SITES = (("52.37", "4.90"), ("40.71", "-74.01"))
_SLICES = (("3g.20gb", 19968), ("2g.10gb", 9856), ("1g.5gb", 4864), ("1g.5gb", 4864))


def mixed_fleet(count: int) -> list[SimulatedNode]:
    return [
        _node(number, _ROTA[(number - 1) % len(_ROTA)], len(str(count))) for number in range(1, count + 1)
    ]


def _node(number: int, kind: _Kind, digits: int) -> SimulatedNode:
    labels = {"simulated": "true", "pool": kind.pool, "rack": f"r{(number - 1) // 5 + 1}"}
    labels["latitude"], labels["longitude"] = _SITES[(number - 1) // 10 % len(_SITES)]
    if kind.pool == "training":
        labels["fabric"] = "infiniband"
    gpus = [
        SimulatedGpu(
            f"GPU-simulated-{number}-{index}",
            kind.model,
            kind.gpu_mib * MIB,
            compute_capability=kind.compute_capability,
        )
        for index in range(kind.cards)
    ]
    for index, gpu in enumerate(gpus):
        gpu.numa = index * 2 // len(gpus)
        gpu.links = tuple(peer for peer in range(len(gpus)) if peer != index and kind.pool == "training")
    if kind is _MIG:
        for gpu in gpus:
            gpu.slices = [
                SimulatedGpu(f"{gpu.uuid.replace('GPU', 'MIG')}-{slot}", profile, size * MIB, reserved=0)
                for slot, (profile, size) in enumerate(_SLICES)
            ]
    name = f"demo-{number:0{digits}}-{kind.name}"
    node = SimulatedNode(name, gpus, kind.cpus, kind.memory_gib * GIB, labels=labels)
    node.processes.append(Process("root", 4 * GIB, cpus=0.2))
    if number % 7 == 2 and kind is not _MIG:
        node.processes.append(Process("demo-user", node.memory // 4, cpus=node.cpus / 4))
        for gpu in gpus[: max(1, len(gpus) // 2)]:
            gpu.processes.append(Process("demo-user", gpu.memory * 3 // 4))
            gpu.utilization, gpu.temperature = 0.9, 68
    if kind is _L40S and number % 20 == 13:
        node.resident.append("demo-model")
    if number == 8:
        gpus[3].fault = "xid_79"
    return node
