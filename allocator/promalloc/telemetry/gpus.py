"""From the series of one scrape to its cards and MIG slices: what each is, and how it is doing."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from msgspec.structs import replace

from promalloc.core.hardware import GpuSpec, gpu_order
from promalloc.core.snapshot import GpuSample, Use
from promalloc.telemetry.scrape import MAX_TEXT, Scrape, process_count, whole
from promalloc_exporter import names

_CARD_MEMORY = (names.GPU_MEMORY_TOTAL, names.GPU_MEMORY_USED, names.GPU_MEMORY_FREE)
_SLICE_MEMORY = (names.MIG_MEMORY_TOTAL, names.MIG_MEMORY_USED, names.MIG_MEMORY_FREE)
# A card may lack these, but if one is garbled nobody can say that the card is free.
_SIGNS_OF_USE = (names.GPU_COMPUTE_PROCESSES, names.GPU_MIG_ENABLED, names.MIG_COMPUTE_PROCESSES)


def gpu_specs(scrape: Scrape, host_memory: int) -> tuple[GpuSpec, ...]:
    split = {labels.get("parent") for labels, _ in scrape.series(names.MIG_INFO)}
    peers = {
        labels.get("uuid"): labels.get("peers", "") for labels, _ in scrape.series(names.GPU_NVLINK_INFO)
    }
    cards: dict[str, GpuSpec] = {}
    for labels, _ in scrape.series(names.GPU_INFO):
        uuid, index = labels.get("uuid", ""), labels.get("index", "")
        if not (0 < len(uuid) <= MAX_TEXT and index.isascii() and index.isdigit() and len(index) < 5):
            continue
        unified = bool(scrape.value(names.GPU_UNIFIED_MEMORY, uuid))
        memory, usable = (host_memory, None) if unified else _sizes(scrape, uuid, _CARD_MEMORY)
        spec = GpuSpec(
            "",
            int(index),
            labels.get("model", "")[:MAX_TEXT],
            memory,
            usable,
            scrape.value(names.GPU_COMPUTE_CAPABILITY, uuid),
            split=uuid in split or bool(scrape.value(names.GPU_MIG_ENABLED, uuid)),
            unified=unified,
            numa=scrape.whole(names.GPU_NUMA_NODE, uuid),
            links=_indices(peers.get(uuid, "")[:1024]),
        )
        cards[uuid] = replace(_shared(spec), uuid=uuid)
    gpus = dict(cards)
    for labels, _ in scrape.series(names.MIG_INFO):
        uuid, card = labels.get("uuid", "")[:MAX_TEXT], cards.get(labels.get("parent", ""))
        if uuid and card and uuid not in gpus:
            model, profile = labels.get("model") or card.model, labels.get("profile", "")
            model = (model if profile in model else f"{model} MIG {profile}")[:MAX_TEXT]
            memory, usable = _sizes(scrape, uuid, _SLICE_MEMORY)
            gpus[uuid] = GpuSpec(uuid, card.index, model, memory, usable, card.compute_capability, card.uuid)
    return tuple(sorted(gpus.values(), key=gpu_order))


def still_fit(gpus: Collection[GpuSpec], scrape: Scrape) -> bool:
    """Whether a scrape that was read without CARD_INVENTORY shows just these, at their known sizes."""
    cards = scrape.by_uuid(names.GPU_MEMORY_USED), scrape.by_uuid(names.GPU_MEMORY_FREE)
    slices = scrape.by_uuid(names.MIG_MEMORY_USED), scrape.by_uuid(names.MIG_MEMORY_FREE)
    in_mig_mode = scrape.by_uuid(names.GPU_MIG_ENABLED)
    for gpu in gpus:
        all_used, all_free = slices if gpu.parent else cards
        used, free = all_used.get(gpu.uuid), all_free.get(gpu.uuid)
        if used is None or free is None or gpu.split != bool(in_mig_mode.get(gpu.uuid)):
            return False
        if used + free != gpu.usable and _usable(gpu.memory, used, free) != gpu.usable:
            return False
    return len(cards[0]) + len(slices[0]) == len(gpus)


def gpu_samples(
    gpus: Iterable[GpuSpec], scrape: Scrape, uses: Mapping[str, tuple[Use, ...]]
) -> dict[str, GpuSample]:
    """`gpus` has each card before its slices."""
    faults = defaultdict(list)
    for labels, value in scrape.series(names.GPU_FAULT):
        if value:
            faults[labels.get("uuid")].append(labels.get("reason", "unknown"))
    doubted = _doubted(scrape)
    healthy, used = scrape.by_uuid(names.GPU_HEALTHY), scrape.by_uuid(names.GPU_MEMORY_USED)
    processes, utilization = (
        scrape.by_uuid(names.GPU_COMPUTE_PROCESSES),
        scrape.by_uuid(names.GPU_UTILIZATION),
    )
    temperature = scrape.by_uuid(names.GPU_TEMPERATURE)
    samples: dict[str, GpuSample] = {}
    for gpu in gpus:
        uuid = gpu.uuid
        if gpu.parent:
            sample = replace(
                samples[gpu.parent],
                used=None if gpu.usable is None else scrape.whole(names.MIG_MEMORY_USED, uuid),
                processes=process_count(scrape.value(names.MIG_COMPUTE_PROCESSES, uuid)),
                utilization=None,
                uses=uses.get(uuid, ()),
            )
        else:
            sample = _sample(
                healthy.get(uuid),
                None if gpu.usable is None and not gpu.unified else used.get(uuid),
                processes.get(uuid),
                utilization.get(uuid),
                temperature.get(uuid),
            )
            if uuid in faults or uuid in uses:
                sample = replace(sample, faults=tuple(faults.get(uuid, ())), uses=uses.get(uuid, ()))
        samples[uuid] = replace(sample, healthy=None) if uuid in doubted and sample.healthy else sample
    return samples


def _doubted(scrape: Scrape) -> set[str]:
    """Cards that are listed at two indices, and those with a garbled sign of use."""
    doubted = {
        uuid for name in _SIGNS_OF_USE for uuid, value in scrape.by_uuid(name).items() if value is None
    }
    indices: dict[str, str | None] = {}
    for labels, _ in scrape.series(names.GPU_INFO):
        uuid, index = labels.get("uuid", ""), labels.get("index")
        if indices.setdefault(uuid, index) != index:
            doubted.add(uuid)
    return doubted


def _sizes(scrape: Scrape, uuid: str, metrics: tuple[str, str, str]) -> tuple[int | None, int | None]:
    """Size and usable size; both unknown unless all three metrics were read."""
    total, used, free = scrape.whole(metrics[0], uuid), *(scrape.value(name, uuid) for name in metrics[1:])
    if not total or used is None or free is None:
        return None, None
    return total, _usable(total, used, free)


def _usable(total: int | None, used: float, free: float) -> int:
    return min(total or 0, int(used) + int(free))


# A fleet has few kinds of card, and its idle ones read alike. These caches make equal values one object.
@lru_cache(maxsize=1024)
def _shared(spec: GpuSpec) -> GpuSpec:
    return spec


@lru_cache(maxsize=256)
def _indices(peers: str) -> tuple[int, ...]:
    return tuple(sorted({int(index) for index in re.findall(r"[0-9]{1,4}", peers)}))


@lru_cache(maxsize=2048)
def _sample(
    healthy: float | None,
    used: float | None,
    processes: float | None,
    utilization: float | None,
    temperature: float | None,
) -> GpuSample:
    is_healthy = None if healthy is None else healthy == 1
    return GpuSample(is_healthy, whole(used), process_count(processes), utilization, temperature)
