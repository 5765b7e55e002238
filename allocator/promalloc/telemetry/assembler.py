"""Turns one scrape of promalloc-exporter into a node's hardware and sample."""

import re
from collections.abc import Mapping
from math import ceil
from sys import intern
from typing import Any

from promalloc.model.hardware import GpuSpec, NodeSpec
from promalloc.model.snapshot import NodeSample, UntaggedUse, Use
from promalloc.model.units import MILLI, counted
from promalloc.telemetry.gpus import gpu_samples, gpu_specs, misnumbered_gpus
from promalloc.telemetry.plausibility import check_host_memory, free_disk
from promalloc.telemetry.scrape import MAX_TEXT, NODE_READINGS, IncompleteScrape, LabelSet, Scrape, host_of
from promalloc_exporter import names

_MAX_CORES = 1e6
_UNTAGGED_USE = (names.USAGE_MEMORY, names.USAGE_CPU, names.USAGE_GPU_JOB_CPU, names.USAGE_WORK_AGE)
_NONE: frozenset[Any] = frozenset()  # shared, because an empty set takes as much memory as a sample
_NOTHING: Mapping[str, Any] = {}


def assemble(
    scrape: Scrape, target: LabelSet, taken_at: float, known_gpus: tuple[GpuSpec, ...] = ()
) -> tuple[NodeSpec, NodeSample]:
    """Returns a node's hardware and sample. Raises IncompleteScrape if a required series is missing.

    Pass `known_gpus` if the scrape was read without the GPU_INVENTORY metrics.
    """
    info = _node_info(scrape)
    for collector in ("cpu", "memory"):
        if scrape.collector_fails(collector):
            raise IncompleteScrape(f"its {collector} collector fails: see the exporter's log")
    cores, cores_used = _required(scrape, names.CPU_CORES), _required(scrape, names.CPU_USED)
    memory, available = _required(scrape, names.MEMORY_TOTAL), _required(scrape, names.MEMORY_AVAILABLE)
    check_host_memory(memory, available)
    uses = _uses(scrape)
    gpus = known_gpus or gpu_specs(scrape, int(memory))
    driver_answers = not scrape.collector_fails("gpu")
    misnumbered = _NONE if known_gpus else misnumbered_gpus(scrape)
    # The collector fails only when the driver as a whole does, and then none of its GPUs is trusted.
    readings, notes = gpu_samples(gpus, scrape, uses, misnumbered) if driver_answers else ({}, [])
    unreadable = {
        labels.get("vendor", "")[:MAX_TEXT]: ceil(count)
        for labels, count in scrape.series(names.UNREADABLE_GPUS)
        if count
    }
    for vendor, count in sorted(unreadable.items()):
        notes.append(_unreadable_note(vendor, count))
    instance = target.get("instance", "")
    own_labels = {each.get("key", ""): each.get("value", "") for each, _ in scrape.series(names.NODE_LABEL)}
    resident = [each.get("model", "").casefold() for each, _ in scrape.series(names.RESIDENT_INFO)]
    withdrawn = [each.get("reason", "")[:MAX_TEXT] for each, on in scrape.series(names.NODE_WITHDRAWN) if on]
    cpu_infos = scrape.series(names.CPU_INFO)
    spec = NodeSpec(
        name=info["node"],
        instance=instance,
        address=(info.get("address") or host_of(instance))[:MAX_TEXT],
        arch=info.get("arch", "")[:MAX_TEXT],
        labels={
            intern(key.casefold()): value for key, value in (*target.items(), *own_labels.items()) if value
        },
        cpus=round(min(cores, _MAX_CORES) * MILLI),
        cpu_model=cpu_infos[0][0].get("model") if cpu_infos else None,
        memory=int(memory),
        disk=scrape.integer(names.DISK_TOTAL),
        gpus=gpus,
        withdrawn=bool(withdrawn),
    )
    plain: dict[str, Any] = {field: scrape.value(metric) for field, metric in NODE_READINGS.items()}
    sample = NodeSample(
        taken_at,
        cpus_used=round(min(cores_used, _MAX_CORES) * MILLI),
        memory_used=int(memory - available),
        gpus=readings,
        all_gpus_listed=driver_answers,
        disk_free=free_disk(spec.disk, scrape.integer(names.DISK_FREE)),
        uses=uses.get("", ()),
        resident=frozenset(resident) or _NONE,
        listening=_listening(scrape),
        withdrawn=withdrawn[0] if withdrawn else None,
        untagged=_untagged(scrape) or _NOTHING,
        unreadable_gpus=unreadable or _NOTHING,
        misnumbered_gpus=misnumbered or _NONE,
        notes=tuple(notes),
        all_uses_listed=not scrape.collector_fails("usage"),
        **plain,
    )
    return spec, sample


def _node_info(scrape: Scrape) -> LabelSet:
    infos = [labels for labels, _ in scrape.series(names.NODE_INFO)]
    node_names = {labels.get("node", "") for labels in infos}
    if not infos:
        raise IncompleteScrape(
            f"its scrape has no usable {names.NODE_INFO}: is it a promalloc exporter? "
            "If not, name its kind in telemetry.sources, or leave it out of the targets"
        )
    if len(node_names) > 1 or not 0 < len(infos[0].get("node", "")) <= MAX_TEXT:
        raise IncompleteScrape(f"{names.NODE_INFO} must give one node name, of at most {MAX_TEXT} characters")
    return infos[0]


def _required(scrape: Scrape, name: str) -> float:
    value = scrape.value(name)
    if value is None:
        raise IncompleteScrape(f"its scrape has no usable {name}")
    return value


def _unreadable_note(vendor: str, count: int) -> str:
    name = {"amd": "AMD", "nvidia": "NVIDIA"}.get(vendor.casefold(), vendor.title())
    return f"it has {counted(count, f'{name} GPU'.strip())} which promalloc cannot read, and so never grants"


def _untagged(scrape: Scrape) -> dict[str, UntaggedUse]:
    """Returns each user's use of the host by processes that name no lease."""
    if not scrape.has_any(_UNTAGGED_USE):
        return {}
    memory, cpus, gpu_job_cpus, ages = (
        {labels.get("user", ""): value for labels, value in scrape.series(name) if not labels.get("lease")}
        for name in _UNTAGGED_USE
    )
    return {
        intern(user): UntaggedUse(  # interned, because the same users are on many nodes
            int(memory[user]) if user in memory else None,
            round(cpus[user] * MILLI) if user in cpus else None,
            round(gpu_job_cpus.get(user, 0) * MILLI),
            ages.get(user),
        )
        for user in memory | cpus | gpu_job_cpus | ages
    }


def _listening(scrape: Scrape) -> frozenset[int]:
    """Returns the job ports that are in use, from a label such as "29500-29502,29510"."""
    ports: set[int] = set()
    for labels, _ in scrape.series(names.LISTENING_PORTS_INFO)[:1]:
        for first, last in re.findall(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", labels.get("ports", "")[:4096]):
            ports.update(
                range(
                    max(int(first), names.JOB_PORTS.start), min(int(last or first) + 1, names.JOB_PORTS.stop)
                )
            )
    return frozenset(ports) or _NONE


def _uses(scrape: Scrape) -> dict[str, tuple[Use, ...]]:
    """Returns the use by each user and lease, keyed by GPU UUID. The host's is under the empty string."""
    if not scrape.has_any((names.USAGE_PROCESSES, names.USAGE_GPU_PROCESSES)):
        return {}

    def by_owner(*metrics: str) -> dict[tuple[str, str, str], float]:
        return {
            (labels.get("uuid", ""), labels.get("user", ""), labels.get("lease", "")): value
            for name in metrics
            for labels, value in scrape.series(name)
        }

    memory = by_owner(names.USAGE_MEMORY, names.USAGE_GPU_MEMORY)
    cpus, ages = by_owner(names.USAGE_CPU), by_owner(names.USAGE_GPU_AGE)
    uses: dict[str, tuple[Use, ...]] = {}
    for owner, processes in by_owner(names.USAGE_PROCESSES, names.USAGE_GPU_PROCESSES).items():
        uuid, user, lease = owner
        if processes and (uuid or lease):
            held = int(memory[owner]) if owner in memory else None
            cores = round(cpus[owner] * MILLI) if owner in cpus else None
            uses[uuid] = (
                *uses.get(uuid, ()),
                Use(user, lease, ceil(processes), held, cores, ages.get(owner)),
            )
    return uses
