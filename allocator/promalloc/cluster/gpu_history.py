"""Remembers, until a machine reboots, the GPU faults that third-party exporters forget.

DCGM shows only the last Xid, and neither exporter lists a GPU that has fallen off the bus. So faults and
vanished GPUs are kept in the stored inventory. Their times are on the node's own clock, which makes them mean
the same to every allocator.
"""

from itertools import count
from math import inf

from msgspec.structs import replace

from promalloc.model.hardware import Fault, GpuSpec, NodeSpec, gpu_order, largest_reserve, updated_spec
from promalloc.model.snapshot import GpuSample, NodeSample, unknown_gpu
from promalloc.model.units import GIB, MIB, format_size

# The driver keeps this flag itself, and clears it once the GPU has recovered.
NEEDS_RESET = "needs_reset"
_ROUNDING = 4 * MIB
_NO_READINGS = GpuSample()


def with_history(known: NodeSpec | None, seen: NodeSpec, sample: NodeSample) -> tuple[NodeSpec, NodeSample]:
    """Returns the inventory record after a scrape, and the sample with the remembered faults added."""
    read_at, booted_at = sample.gpus_read_at, sample.booted_at or -inf
    if read_at is None:
        return updated_spec(known, seen, sample.all_gpus_listed, sample.misnumbered_gpus), sample
    before = {gpu.uuid: gpu for gpu in known.gpus} if known else {}
    listed_at = known.gpus_listed_at if known else None
    same_boot = listed_at is not None and listed_at >= booted_at
    if known and read_at < booted_at:  # the GPU exporter has not been read since the reboot
        seen = replace(seen, gpus=known.gpus)
    else:
        seen, sample = _with_steady_sizes(before, seen, sample)
        if same_boot:
            seen = replace(seen, gpus=(*seen.gpus, *_vanished(before, seen, sample)))
        elif sample.all_gpus_listed:
            listed_at = read_at
    spec = updated_spec(known, seen, sample.all_gpus_listed, sample.misnumbered_gpus)
    gpus, readings = [], {}
    for gpu in sorted(spec.gpus, key=gpu_order):
        reading = sample.gpus.get(gpu.uuid, _NO_READINGS)
        faults = [each for each in before.get(gpu.uuid, gpu).faults if each.seen_at >= booted_at]
        remembered = {each.reason for each in faults}
        if read_at >= booted_at:
            faults += (Fault(reason, read_at) for reason in {*reading.faults} - {*remembered, NEEDS_RESET})
        if reasons := remembered.union(reading.faults):
            reading = replace(reading, healthy=False, faults=tuple(sorted(reasons)))
        gpus.append(replace(gpu, faults=tuple(sorted(faults))) if faults or gpu.faults else gpu)
        readings[gpu.uuid] = reading
    spec = replace(spec, gpus=tuple(gpus), gpus_listed_at=listed_at)
    if sample.all_gpus_listed and readings != sample.gpus:
        sample = replace(sample, gpus=readings)
    return known if known and known == spec else spec, sample


def with_faults_of(spec: NodeSpec, other: NodeSpec) -> NodeSpec:
    """Returns the record with the faults that another record has for the same GPUs."""
    faults = {gpu.uuid: gpu.faults for gpu in other.gpus if gpu.faults}
    gpus = tuple(
        replace(gpu, faults=tuple(sorted({*gpu.faults, *faults[gpu.uuid]}))) if gpu.uuid in faults else gpu
        for gpu in spec.gpus
    )
    return spec if gpus == spec.gpus else replace(spec, gpus=gpus)


def _vanished(before: dict[str, GpuSpec], seen: NodeSpec, sample: NodeSample) -> list[GpuSpec]:
    """Returns the GPUs that are no longer listed. One whose index has been reused gets a spare index."""
    uuids = {gpu.uuid for gpu in seen.gpus}
    taken = {gpu.index for gpu in seen.gpus if gpu.uuid not in sample.misnumbered_gpus}
    gone = [gpu for gpu in before.values() if gpu.uuid not in uuids]
    spare = count(1 + max((gpu.index for gpu in (*seen.gpus, *gone)), default=0))
    return [replace(gpu, index=next(spare)) if gpu.index in taken else gpu for gpu in gone]


def _with_steady_sizes(
    before: dict[str, GpuSpec], seen: NodeSpec, sample: NodeSample
) -> tuple[NodeSpec, NodeSample]:
    """Keeps each GPU's known size unless the new reading is more reliable.

    Older DCGM gives only used and free memory. The two are read a moment apart, so their sum is exact only on
    an idle GPU.
    """
    gpus = []
    for gpu in seen.gpus:
        old, reading = before.get(gpu.uuid), sample.gpus.get(gpu.uuid, _NO_READINGS)
        is_idle = (reading.used or 0) < GIB
        if not (old and old.usable and old.memory and gpu.usable and gpu.memory):
            gpus.append(gpu if is_idle else replace(gpu, size_in_doubt=True))
            continue
        growth = gpu.usable - old.usable
        is_far = abs(growth) > largest_reserve(old.memory)
        # Used and free memory are each at most the true size, so their sum is at most twice that.
        corrects = is_idle and (growth > 0 or (old.size_in_doubt and 2 * gpu.usable >= old.usable))
        if is_far and not corrects:
            why = f"it now reports {format_size(gpu.usable)} of memory, and had {format_size(old.usable)}"
            sample = replace(
                sample,
                gpus={**sample.gpus, gpu.uuid: replace(reading, healthy=None, used=None)},
                notes=(*sample.notes, unknown_gpu(gpu.index, why)),
            )
        is_same = max(abs(growth), abs(gpu.memory - old.memory)) <= _ROUNDING
        if is_idle and not is_same and (corrects or not is_far):
            gpus.append(replace(gpu, size_in_doubt=is_far and growth > 0))
        else:
            in_doubt = old.size_in_doubt and not (is_idle and is_same)
            gpus.append(replace(gpu, memory=old.memory, usable=old.usable, size_in_doubt=in_doubt))
    return replace(seen, gpus=tuple(gpus)), sample
