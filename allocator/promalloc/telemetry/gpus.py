"""Turns one scrape of promalloc-exporter into the specs and samples of its GPUs and MIG slices."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from promalloc.model.hardware import GpuSpec, gpu_order
from promalloc.model.snapshot import GpuSample, Use, unknown_gpu
from promalloc.telemetry import plausibility
from promalloc.telemetry.plausibility import MEMORY_TOLERANCE, NVML_COMPUTE_MODES, usable_memory
from promalloc.telemetry.scrape import GPU_READINGS, MAX_TEXT, LabelSet, Scrape, integer, process_count
from promalloc_exporter import names

_GPU_MEMORY = (names.GPU_MEMORY_TOTAL, names.GPU_MEMORY_USED, names.GPU_MEMORY_FREE)
_SLICE_MEMORY = (names.MIG_MEMORY_TOTAL, names.MIG_MEMORY_USED, names.MIG_MEMORY_FREE)
# These are optional, but an invalid value makes the GPU unknown, because it may hide a job.
_SIGNS_OF_USE = (names.GPU_COMPUTE_PROCESSES, names.GPU_MIG_ENABLED, names.MIG_COMPUTE_PROCESSES)
_COMPUTE_INSTANCE = re.compile(r"[0-9]+c\.(.+)")  # 1c.3g.71gb is a part of a 3g.71gb


def gpu_specs(scrape: Scrape, host_memory: int) -> tuple[GpuSpec, ...]:
    """Returns the GPUs in order of index, each followed by its MIG slices."""
    slices = scrape.series(names.MIG_INFO)
    split = {labels.get("parent") for labels, _ in slices}
    peers = {
        labels.get("uuid"): labels.get("peers", "") for labels, _ in scrape.series(names.GPU_NVLINK_INFO)
    }
    physical: dict[str, GpuSpec] = {}
    for labels, _ in scrape.series(names.GPU_INFO):
        uuid, index = labels.get("uuid", ""), labels.get("index", "")
        if not (0 < len(uuid) <= MAX_TEXT and index.isascii() and index.isdigit() and len(index) < 5):
            continue
        unified = bool(scrape.value(names.GPU_UNIFIED_MEMORY, uuid))
        memory, usable = (host_memory, None) if unified else _sizes(scrape, uuid, _GPU_MEMORY)
        spec = GpuSpec(
            "",
            int(index),
            labels.get("model", "")[:MAX_TEXT],
            memory,
            usable,
            scrape.value(names.GPU_COMPUTE_CAPABILITY, uuid),
            split=uuid in split or bool(scrape.value(names.GPU_MIG_ENABLED, uuid)),
            unified=unified,
            numa=scrape.integer(names.GPU_NUMA_NODE, uuid),
            links=_indices(peers.get(uuid, "")[:1024]),
        )
        physical[uuid] = replace(_shared(spec), uuid=uuid)
    gpus = dict(physical)
    instances = Counter(map(_gpu_instance, {each.get("uuid"): each for each, _ in slices}.values()))
    for labels, _ in slices:
        uuid, parent = labels.get("uuid", "")[:MAX_TEXT], physical.get(labels.get("parent", ""))
        if uuid and parent and uuid not in gpus:
            model, profile = labels.get("model") or parent.model, labels.get("profile", "")
            model = (model if profile in model else f"{model} MIG {profile}")[:MAX_TEXT]
            memory, usable = _sizes(scrape, uuid, _SLICE_MEMORY)
            if memory and parent.memory and memory > parent.memory:
                memory = usable = None
            instance = _gpu_instance(labels)
            can_share = instances[instance] > 1 or _COMPUTE_INSTANCE.match(profile)
            gpus[uuid] = GpuSpec(
                uuid,
                parent.index,
                model,
                memory,
                usable,
                parent.compute_capability,
                parent.uuid,
                memory_pool=instance if can_share else None,
            )
    return tuple(sorted(gpus.values(), key=gpu_order))


def _gpu_instance(labels: LabelSet) -> str | None:
    """Returns a key for the GPU instance that a MIG slice is part of, or None if the slice is all of it.

    An older exporter does not number the instances, so all instances of one size get the same key.
    """
    part = _COMPUTE_INSTANCE.match(labels.get("profile", ""))
    instance = labels.get("gpu_instance") or (part and part[1])
    return f"{labels.get('parent')}/{instance[:MAX_TEXT]}" if instance else None


def matches_inventory(gpus: Collection[GpuSpec], scrape: Scrape) -> bool:
    """Returns whether a scrape without GPU_INVENTORY shows exactly these GPUs, at their known sizes."""
    physical = scrape.by_uuid(names.GPU_MEMORY_USED), scrape.by_uuid(names.GPU_MEMORY_FREE)
    slices = scrape.by_uuid(names.MIG_MEMORY_USED), scrape.by_uuid(names.MIG_MEMORY_FREE)
    in_mig_mode = scrape.by_uuid(names.GPU_MIG_ENABLED)
    for gpu in gpus:
        all_used, all_free = slices if gpu.parent else physical
        used, free = all_used.get(gpu.uuid), all_free.get(gpu.uuid)
        if used is None or free is None or gpu.split != bool(in_mig_mode.get(gpu.uuid)):
            return False
        if used + free != gpu.usable and usable_memory(gpu.memory, used, free) != gpu.usable:
            return False
    return len(physical[0]) + len(slices[0]) == len(gpus)


def gpu_samples(
    gpus: Collection[GpuSpec],
    scrape: Scrape,
    uses: Mapping[str, tuple[Use, ...]],
    misnumbered: Collection[str],
) -> tuple[dict[str, GpuSample], list[str]]:
    """Returns each GPU's sample, and a note on each contradiction. A GPU must come before its slices."""
    faults = defaultdict(list)
    for labels, value in scrape.series(names.GPU_FAULT):
        if value:
            faults[labels.get("uuid")].append(labels.get("reason", "unknown"))
    invalid = {
        uuid for name in _SIGNS_OF_USE for uuid, value in scrape.by_uuid(name).items() if value is None
    }
    healthy, used = scrape.by_uuid(names.GPU_HEALTHY), scrape.by_uuid(names.GPU_MEMORY_USED)
    processes = scrape.by_uuid(names.GPU_COMPUTE_PROCESSES)
    utilization = scrape.by_uuid(names.GPU_UTILIZATION)
    plain, modes = list(map(scrape.by_uuid, GPU_READINGS.values())), scrape.by_uuid(names.GPU_COMPUTE_MODE)
    helpers, coherent = scrape.by_uuid(names.GPU_HELPER_MEMORY), scrape.by_uuid(names.GPU_COHERENT_MEMORY)
    samples: dict[str, GpuSample] = {}
    notes = []
    for gpu in gpus:
        uuid = gpu.uuid
        if gpu.parent:
            sample = replace(
                samples[gpu.parent],
                used=None if gpu.usable is None else scrape.integer(names.MIG_MEMORY_USED, uuid),
                processes=process_count(scrape.value(names.MIG_COMPUTE_PROCESSES, uuid)),
                utilization=None,
                uses=(),
                helper_memory=0,
            )
        else:
            sample = _sample(
                False if uuid in faults else healthy.get(uuid),
                None if gpu.usable is None and not gpu.unified else used.get(uuid),
                processes.get(uuid),
                utilization.get(uuid),
                *[values.get(uuid) for values in plain],
            )
            sample = replace(sample, faults=tuple(faults[uuid])) if uuid in faults else sample
        if uuid in modes:
            sample = _with_compute_mode(sample, modes[uuid], bool(scrape.value(names.GPU_MPS_ENABLED, uuid)))
        if uuid in uses or uuid in helpers:
            sample = replace(sample, uses=uses.get(uuid, ()), helper_memory=int(helpers.get(uuid) or 0))
        contradiction = None
        if uuid in misnumbered:
            contradiction = plausibility.MISNUMBERED
        elif sample.uses or sample.helper_memory or gpu.usable is None:
            contradiction = _memory_contradiction(scrape, gpu, sample)
        if contradiction:
            notes.append(unknown_gpu(gpu.index, contradiction))
        if (contradiction or uuid in invalid) and sample.healthy:
            sample = replace(sample, healthy=None)
        elif sample.used and coherent.get(uuid):  # served only while the exporter sees every process
            sample = _without_file_cache(sample)
        samples[uuid] = sample
    return samples, notes


def misnumbered_gpus(scrape: Scrape) -> frozenset[str]:
    """Returns the GPUs that share an index, and the UUIDs that are listed as two different devices."""
    misnumbered: set[str] = set()
    devices: dict[str, object] = {}
    at_index: dict[str, str] = {}
    healthy, used = scrape.by_uuid(names.GPU_HEALTHY), scrape.by_uuid(names.GPU_MEMORY_USED)
    for labels, _ in scrape.series(names.GPU_INFO):
        uuid, index = labels.get("uuid", ""), labels.get("index", "").lstrip("0")
        if devices.setdefault(uuid, device := (index, labels.get("model"))) != device:
            misnumbered.add(uuid)
        # The exporter lists a GPU that has gone under its last index, which another GPU may have by now.
        is_there = uuid in used or healthy.get(uuid) == 1
        if is_there and labels.get("index") and at_index.setdefault(index, uuid) != uuid:
            misnumbered.update((uuid, at_index[index]))
    for labels, _ in scrape.series(names.MIG_INFO):
        uuid, place = labels.get("uuid", ""), (labels.get("parent"), labels.get("profile"))
        if devices.setdefault(uuid, place) != place:
            misnumbered.add(uuid)
    return frozenset(misnumbered)


def _with_compute_mode(sample: GpuSample, number: float | None, has_mps: bool) -> GpuSample:
    mode = NVML_COMPUTE_MODES.get(number)
    if mode is None:
        return replace(sample, healthy=None) if sample.healthy else sample
    return replace(sample, compute_mode=plausibility.effective_mode(mode, has_mps))


def _process_memory(sample: GpuSample) -> int:
    return sample.helper_memory + sum(use.memory or 0 for use in sample.uses)


def _without_file_cache(sample: GpuSample) -> GpuSample:
    """Returns the sample with only process memory counted as used, if all of that memory is known."""
    listed = sum(use.processes for use in sample.uses if use.memory is not None)
    if sample.processes is None or listed < max(sample.processes, sum(use.processes for use in sample.uses)):
        return sample
    return replace(sample, used=min(sample.used or 0, _process_memory(sample)))


def _memory_contradiction(scrape: Scrape, gpu: GpuSpec, sample: GpuSample) -> str | None:
    """Describes how the memory readings disagree, or returns None. A missing reading is not a conflict."""
    if gpu.unified:
        return None
    if sample.used is not None:
        held = _process_memory(sample)
        is_wrong = held > sample.used + MEMORY_TOLERANCE
        return plausibility.describe_excess_process_memory(held, sample.used) if is_wrong else None
    metrics = _SLICE_MEMORY if gpu.parent else _GPU_MEMORY
    total, used, free = (scrape.value(name, gpu.uuid) for name in metrics)
    if total is None or used is None or free is None:
        return None
    if gpu.parent and usable_memory(int(total), used, free):
        return "it reports a MIG slice with more memory than it has itself"
    return plausibility.describe_wrong_sum(total, used, free)


def _sizes(scrape: Scrape, uuid: str, metrics: tuple[str, str, str]) -> tuple[int | None, int | None]:
    """Returns the size and the usable size. Both are unknown unless all three metrics are read and agree."""
    total, used, free = scrape.integer(metrics[0], uuid), *(scrape.value(name, uuid) for name in metrics[1:])
    usable = None if used is None or free is None else usable_memory(total, used, free)
    return (total, usable) if usable else (None, None)


# A fleet has few kinds of GPU, and idle ones give equal readings. These caches share the equal objects.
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
    *plain: Any,
) -> GpuSample:
    is_healthy = None if healthy is None else healthy == 1
    utilization = None if utilization and utilization > 1 else utilization
    readings = dict(zip(GPU_READINGS, plain, strict=True))
    return GpuSample(is_healthy, integer(used), process_count(processes), utilization, **readings)
