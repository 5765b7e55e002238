"""What a node has. This is the stored inventory, so field names are part of the database's format."""

from collections.abc import Container

from msgspec import Struct
from msgspec.structs import replace

from promalloc.model.units import GIB


class Fault(Struct, frozen=True, order=True):
    """A fault that the allocator remembers for an exporter which does not."""

    reason: str
    seen_at: float  # on the node's own clock


class GpuSpec(Struct, frozen=True, omit_defaults=True):
    """A GPU, or a MIG slice of the GPU `parent`."""

    uuid: str
    index: int
    model: str
    memory: int | None = None
    usable: int | None = None  # `memory` less the driver's reserve
    compute_capability: float | None = None
    parent: str | None = None
    split: bool = False  # in MIG mode: only its slices can be granted
    unified: bool = False  # has no memory of its own
    numa: int | None = None
    links: tuple[int, ...] = ()  # the indices of its NVLink peers
    # MIG slices with the same value are parts of one GPU instance, and each reports all of its memory.
    memory_pool: str | None = None
    faults: tuple[Fault, ...] = ()
    size_in_doubt: bool = False  # with other exporters: the next reading of it idle may correct its size


class NodeSpec(Struct, frozen=True, omit_defaults=True):
    name: str
    instance: str = ""  # its scrape target, by which it is recognised while it is down
    address: str = ""
    arch: str = ""
    labels: dict[str, str] = {}
    cpus: int = 0  # thousandths
    cpu_model: str | None = None
    memory: int = 0
    disk: int | None = None
    gpus: tuple[GpuSpec, ...] = ()
    # With other exporters: when its GPUs were first listed after the last boot, on the node's own clock.
    gpus_listed_at: float | None = None
    withdrawn: bool = False  # at its last scrape; stored, since such a machine is often switched off


def updated_spec(
    known: NodeSpec | None, seen: NodeSpec, all_gpus_listed: bool, misnumbered: Container[str]
) -> NodeSpec:
    """Return the inventory after a scrape.

    A failing driver hides GPUs and their sizes; it does not remove them. Readings that contradict each other
    change nothing.
    """
    if known is None:
        return seen
    if known == seen:
        return known
    before = {gpu.uuid: gpu for gpu in known.gpus}
    gpus = {} if all_gpus_listed else dict(before)
    for gpu in seen.gpus:
        old = before.get(gpu.uuid)
        if gpu.uuid in misnumbered or gpu.parent in misnumbered:
            gpus |= {gpu.uuid: old} if old else {}
            continue
        if old and gpu.usable is None and not gpu.unified:
            gpu = replace(gpu, memory=old.memory, usable=old.usable, numa=old.numa, links=old.links)
            gpu = replace(gpu, compute_capability=gpu.compute_capability or old.compute_capability)
        gpus[gpu.uuid] = gpu
    merged = replace(seen, gpus=tuple(sorted(gpus.values(), key=gpu_order)))
    return known if merged == known else merged


def largest_reserve(memory: int) -> float:
    """Return the most that a driver may keep for itself. On a virtual GPU it keeps far more than usual."""
    return GIB + memory / 10


def gpu_order(gpu: GpuSpec) -> tuple[int, bool, str]:
    return gpu.index, gpu.parent is not None, gpu.uuid
