"""From the series of one scrape to a node's hardware and sample."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

from msgspec.structs import replace

from promalloc.core.hardware import GpuSpec, NodeSpec, gpu_order
from promalloc.core.snapshot import GpuSample, NodeSample, Use
from promalloc.core.units import MAX_SIZE, WHOLE
from promalloc_exporter import names

Labels = Mapping[str, str]
MAX_TEXT = 253
_MAX_CORES = 1e6

METRICS = frozenset(
    {
        *(names.NODE_INFO, names.NODE_LABEL, names.COLLECTOR_SUCCESS, names.BOOT_TIME, names.NODE_WITHDRAWN),
        *(names.CPU_CORES, names.CPU_USED, names.CPU_INFO, names.CPU_LOAD),
        *(names.MEMORY_TOTAL, names.MEMORY_AVAILABLE, names.DISK_TOTAL, names.DISK_FREE),
        *(names.GPU_INFO, names.GPU_HEALTHY, names.GPU_FAULT, names.GPU_COMPUTE_CAPABILITY),
        *(names.GPU_MEMORY_TOTAL, names.GPU_MEMORY_USED, names.GPU_MEMORY_FREE, names.GPU_UNIFIED_MEMORY),
        *(names.GPU_UTILIZATION, names.GPU_TEMPERATURE, names.GPU_COMPUTE_PROCESSES, names.GPU_MIG_ENABLED),
        *(names.MIG_INFO, names.MIG_MEMORY_TOTAL, names.MIG_MEMORY_USED, names.MIG_MEMORY_FREE),
        *(names.MIG_COMPUTE_PROCESSES, names.USAGE_PROCESSES, names.USAGE_CPU, names.USAGE_MEMORY),
        *(names.USAGE_GPU_PROCESSES, names.USAGE_GPU_MEMORY, names.USAGE_GPU_AGE),
        *(names.GPU_NUMA_NODE, names.GPU_NVLINK_INFO, names.RESIDENT_INFO, names.LISTENING_PORTS_INFO),
    }
)
_CARD_MEMORY = (names.GPU_MEMORY_TOTAL, names.GPU_MEMORY_USED, names.GPU_MEMORY_FREE)
_SLICE_MEMORY = (names.MIG_MEMORY_TOTAL, names.MIG_MEMORY_USED, names.MIG_MEMORY_FREE)
# A card may lack these, but if one is garbled nobody can say that the card is free.
_SIGNS_OF_USE = (names.GPU_COMPUTE_PROCESSES, names.GPU_MIG_ENABLED)

_COMES_AND_GOES = re.compile("_usage_|_resident_|_listening_|_withdrawn")


class IncompleteScrape(Exception):
    pass


class Scrape:
    """The series of one target at one timestamp. A value that no reading can have is left out.

    A series' `subject` is the UUID or collector that it is about, and is empty for the host.
    Other exporters' series are kept as they came, in `others`.
    """

    def __init__(self) -> None:
        self._series: dict[str, list[tuple[Labels, float]]] = defaultdict(list)
        self._values: dict[tuple[str, str], float] = {}
        self._garbled: set[tuple[str, str]] = set()
        self.others: dict[str, list[tuple[Labels, float]]] = {}
        self.earlier_idle: dict[float, list[float]] = {}  # node_exporter's counters, by their scrape's stamp

    def add(self, name: str, labels: Labels, value: float) -> None:
        if name not in METRICS:
            self.others.setdefault(name, []).append((labels, value))
            return
        key = name, labels.get("collector" if name == names.COLLECTOR_SUCCESS else "uuid", "")
        possible = 0 <= value <= MAX_SIZE
        if possible:
            self._series[name].append((labels, value))
        if not possible or self._values.setdefault(key, value) != value:
            self._garbled.add(key)

    def value(self, name: str, subject: str = "") -> float | None:
        return None if (name, subject) in self._garbled else self._values.get((name, subject))

    def whole(self, name: str, subject: str = "") -> int | None:
        value = self.value(name, subject)
        return None if value is None else int(value)

    def series(self, name: str) -> list[tuple[Labels, float]]:
        return self._series.get(name, [])

    def is_garbled(self, name: str, subject: str) -> bool:
        """It is there, but with an impossible value or with two values."""
        return (name, subject) in self._garbled

    def collector_fails(self, collector: str) -> bool:
        key = names.COLLECTOR_SUCCESS, collector
        return self.is_garbled(*key) or self.value(*key) == 0

    @property
    def is_ours(self) -> bool:
        return bool(self._series)

    @property
    def hardware_series(self) -> int:
        listed = self._series or self.others
        return sum(len(series) for name, series in listed.items() if not _COMES_AND_GOES.search(name))


def assemble(scrape: Scrape, target: Labels, taken_at: float) -> tuple[NodeSpec, NodeSample]:
    """Raises IncompleteScrape if the series that make a node usable are not all there."""
    info = _node_info(scrape)
    for collector in ("cpu", "memory"):
        if scrape.collector_fails(collector):
            raise IncompleteScrape(f"its {collector} collector fails: see the exporter's log")
    cores, cores_used, memory, available = (
        _required(scrape, name)
        for name in (names.CPU_CORES, names.CPU_USED, names.MEMORY_TOTAL, names.MEMORY_AVAILABLE)
    )
    uses = _uses(scrape)
    gpus = _gpus(scrape, uses, int(memory))
    driver_answers = not scrape.collector_fails("gpu")
    instance = target.get("instance", "")
    own_labels = {each.get("key", ""): each.get("value", "") for each, _ in scrape.series(names.NODE_LABEL)}
    spec = NodeSpec(
        name=info["node"],
        instance=instance,
        address=(info.get("address") or host_of(instance))[:MAX_TEXT],
        arch=info.get("arch", "")[:MAX_TEXT],
        labels={key.casefold(): value for key, value in (*target.items(), *own_labels.items()) if value},
        cpus=round(min(cores, _MAX_CORES) * WHOLE),
        cpu_model=next((labels.get("model") for labels, _ in scrape.series(names.CPU_INFO)), None),
        memory=int(memory),
        disk=scrape.whole(names.DISK_TOTAL),
        gpus=tuple(sorted((gpu for gpu, _ in gpus.values()), key=gpu_order)),
    )
    sample = NodeSample(
        taken_at,
        cpus_used=round(min(cores_used, _MAX_CORES) * WHOLE),
        memory_used=max(0, int(memory - available)),
        # A job on a driver that hangs for one card is likely to hang too, so no card of it is trusted.
        gpus={uuid: reading for uuid, (_, reading) in gpus.items()} if driver_answers else {},
        all_gpus_listed=driver_answers,
        load=scrape.value(names.CPU_LOAD),
        disk_free=scrape.whole(names.DISK_FREE),
        uses=uses.get("", ()),
        resident=frozenset(
            each.get("model", "").casefold() for each, _ in scrape.series(names.RESIDENT_INFO)
        ),
        listening=_listening(scrape),
        booted_at=scrape.value(names.BOOT_TIME),
        withdrawn=next(
            (each.get("reason", "")[:MAX_TEXT] for each, on in scrape.series(names.NODE_WITHDRAWN) if on),
            None,
        ),
    )
    return spec, sample


def host_of(instance: str) -> str:
    host, colon, port = instance.rpartition(":")
    return (host if colon and port.isdigit() else instance).strip("[]")


def _node_info(scrape: Scrape) -> Labels:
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


def _listening(scrape: Scrape) -> frozenset[int]:
    ports: set[int] = set()
    for labels, _ in scrape.series(names.LISTENING_PORTS_INFO)[:1]:
        for first, last in re.findall(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", labels.get("ports", "")[:4096]):
            ports.update(
                range(
                    max(int(first), names.JOB_PORTS.start), min(int(last or first) + 1, names.JOB_PORTS.stop)
                )
            )
    return frozenset(ports)


@lru_cache(maxsize=256)  # so that equal nodes share one tuple
def _indices(peers: str) -> tuple[int, ...]:
    return tuple(sorted({int(index) for index in re.findall(r"[0-9]{1,4}", peers)}))


def _uses(scrape: Scrape) -> dict[str, tuple[Use, ...]]:
    """By GPU UUID, with the host's under the empty one."""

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
            cores = round(cpus[owner] * WHOLE) if owner in cpus else None
            uses[uuid] = (*uses.get(uuid, ()), Use(user, lease, int(processes), held, cores, ages.get(owner)))
    return uses


def _gpus(
    scrape: Scrape, uses: Mapping[str, tuple[Use, ...]], host_memory: int
) -> dict[str, tuple[GpuSpec, GpuSample]]:
    faults = defaultdict(list)
    for labels, value in scrape.series(names.GPU_FAULT):
        if value:
            faults[labels.get("uuid")].append(labels.get("reason", "unknown"))
    split = {labels.get("parent") for labels, _ in scrape.series(names.MIG_INFO)}
    peers = {
        labels.get("uuid"): labels.get("peers", "") for labels, _ in scrape.series(names.GPU_NVLINK_INFO)
    }
    gpus: dict[str, tuple[GpuSpec, GpuSample]] = {}
    for labels, _ in scrape.series(names.GPU_INFO):
        uuid, index = labels.get("uuid", ""), labels.get("index", "")
        if not (0 < len(uuid) <= MAX_TEXT and index.isascii() and index.isdigit() and len(index) < 5):
            continue
        memory, usable, used = _memory(scrape, uuid, _CARD_MEMORY)
        unified = bool(scrape.value(names.GPU_UNIFIED_MEMORY, uuid))
        healthy = scrape.value(names.GPU_HEALTHY, uuid)
        listed_twice = uuid in gpus and (gpus[uuid][0].index != int(index) or gpus[uuid][1].healthy is None)
        if healthy and (listed_twice or any(scrape.is_garbled(name, uuid) for name in _SIGNS_OF_USE)):
            healthy = None
        spec = GpuSpec(
            uuid,
            int(index),
            labels.get("model", "")[:MAX_TEXT],
            host_memory if unified else memory,
            None if unified else usable,
            scrape.value(names.GPU_COMPUTE_CAPABILITY, uuid),
            split=uuid in split or bool(scrape.value(names.GPU_MIG_ENABLED, uuid)),
            unified=unified,
            numa=scrape.whole(names.GPU_NUMA_NODE, uuid),
            links=_indices(peers.get(uuid, "")[:1024]),
        )
        reading = GpuSample(
            None if healthy is None else healthy == 1,
            used,
            scrape.whole(names.GPU_COMPUTE_PROCESSES, uuid),
            scrape.value(names.GPU_UTILIZATION, uuid),
            scrape.value(names.GPU_TEMPERATURE, uuid),
            tuple(faults.get(uuid, ())),
            uses.get(uuid, ()),
        )
        gpus[uuid] = spec, reading
    cards = dict(gpus)
    for labels, _ in scrape.series(names.MIG_INFO):
        if (uuid := labels.get("uuid", "")[:MAX_TEXT]) and (parent := cards.get(labels.get("parent", ""))):
            gpus.setdefault(uuid, _slice(scrape, uuid, labels, *parent, uses.get(uuid, ())))
    return gpus


def _slice(
    scrape: Scrape, uuid: str, labels: Labels, card: GpuSpec, of_card: GpuSample, uses: tuple[Use, ...]
) -> tuple[GpuSpec, GpuSample]:
    memory, usable, used = _memory(scrape, uuid, _SLICE_MEMORY)
    model, profile = labels.get("model") or card.model, labels.get("profile", "")
    model = model if profile in model else f"{model} MIG {profile}"
    spec = GpuSpec(uuid, card.index, model[:MAX_TEXT], memory, usable, card.compute_capability, card.uuid)
    processes = scrape.whole(names.MIG_COMPUTE_PROCESSES, uuid)
    garbled = scrape.is_garbled(names.MIG_COMPUTE_PROCESSES, uuid)
    healthy = None if of_card.healthy and garbled else of_card.healthy
    return spec, replace(
        of_card, healthy=healthy, used=used, processes=processes, utilization=None, uses=uses
    )


def _memory(
    scrape: Scrape, uuid: str, metrics: tuple[str, str, str]
) -> tuple[int | None, int | None, int | None]:
    """Size, usable size and use; all unknown unless all three were read."""
    total, used, free = (scrape.whole(name, uuid) for name in metrics)
    if not total or used is None or free is None:
        return None, None, None
    return total, min(total, used + free), used
