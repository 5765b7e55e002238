"""Describes a node's hardware. The inventory is stored as JSON, so field names are part of the format."""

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
    size_in_doubt: bool = False  # with third-party exporters: its next idle reading may correct its size


class NodeSpec(Struct, frozen=True, omit_defaults=True):
    """A node's identity and hardware, as its exporter reports them."""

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
    # With third-party exporters: when its GPUs were first listed since it booted, on the node's own clock.
    gpus_listed_at: float | None = None
    withdrawn: bool = False  # at its last scrape; stored, since such a machine is often switched off


def updated_spec(
    known: NodeSpec | None, seen: NodeSpec, all_gpus_listed: bool, misnumbered: Container[str]
) -> NodeSpec:
    """Returns a node's inventory record after a scrape.

    A failing driver hides GPUs and their sizes, so those are kept from the known record. So are GPUs whose
    readings contradict each other.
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
    """Returns the most memory that a driver may keep for itself, which on a virtual GPU is a lot."""
    return GIB + memory / 10


def gpu_order(gpu: GpuSpec) -> tuple[int, bool, str]:
    """Returns the sort key that orders GPUs by index, each before its MIG slices."""
    return gpu.index, gpu.parent is not None, gpu.uuid
