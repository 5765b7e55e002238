"""The series of one scrape, as they came."""

from collections import defaultdict
from collections.abc import Mapping
from math import ceil

from promalloc.model.units import MAX_SIZE
from promalloc_exporter import names

Labels = Mapping[str, str]
MAX_TEXT = 253

# What a GPU is, as against how it is doing.
GPU_INVENTORY = frozenset(
    {
        *(names.GPU_INFO, names.GPU_MEMORY_TOTAL, names.GPU_COMPUTE_CAPABILITY),
        *(names.GPU_NUMA_NODE, names.GPU_NVLINK_INFO, names.MIG_INFO, names.MIG_MEMORY_TOTAL),
    }
)
_COME_AND_GO = frozenset(
    {
        *(names.USAGE_PROCESSES, names.USAGE_CPU, names.USAGE_MEMORY),
        *(names.USAGE_GPU_JOB_CPU, names.USAGE_WORK_AGE),
        *(names.USAGE_GPU_PROCESSES, names.USAGE_GPU_MEMORY, names.USAGE_GPU_AGE),
        *(names.RESIDENT_INFO, names.LISTENING_PORTS_INFO, names.NODE_WITHDRAWN),
    }
)
# Those whose labels say more than which GPU they are about.
_LABELLED = _COME_AND_GO | {
    *(names.NODE_INFO, names.NODE_LABEL, names.COLLECTOR_SUCCESS, names.CPU_INFO, names.UNREADABLE_GPUS),
    *(names.GPU_INFO, names.GPU_FAULT, names.GPU_NVLINK_INFO, names.MIG_INFO),
}
_PLAIN = (GPU_INVENTORY - _LABELLED) | {
    *(names.BOOT_TIME, names.CPU_CORES, names.CPU_USED, names.CPU_LOAD),
    *(names.MEMORY_TOTAL, names.MEMORY_AVAILABLE, names.DISK_TOTAL, names.DISK_FREE),
    *(names.GPU_HEALTHY, names.GPU_MEMORY_USED, names.GPU_MEMORY_FREE, names.GPU_UNIFIED_MEMORY),
    *(names.GPU_UTILIZATION, names.GPU_TEMPERATURE, names.GPU_COMPUTE_PROCESSES, names.GPU_MIG_ENABLED),
    *(names.GPU_COMPUTE_MODE, names.GPU_MPS_ENABLED, names.GPU_HELPER_MEMORY, names.GPU_COHERENT_MEMORY),
    *(names.MIG_MEMORY_USED, names.MIG_MEMORY_FREE, names.MIG_COMPUTE_PROCESSES),
}
METRICS = _PLAIN | _LABELLED
_NO_VALUES: Mapping[str, float | None] = {}


class IncompleteScrape(Exception):
    pass


class Scrape:
    """The series of one target at one timestamp.

    A value is garbled if no reading can have it, or if another series contradicts it.
    Other exporters' series are in `others`.
    """

    def __init__(self) -> None:
        self._values: dict[str, dict[str, float | None]] = defaultdict(dict)
        self._series: dict[str, list[tuple[Labels, float]]] = defaultdict(list)
        self._failing: set[str] = set()
        self.others: dict[str, list[tuple[Labels, float]]] = {}
        self.earlier_idle: dict[float, list[float]] = {}  # node_exporter's counters, by their scrape's stamp

    def add(self, name: str, labels: Labels, value: float) -> None:
        if name in _PLAIN:
            values, uuid = self._values[name], labels.get("uuid", "")
            if values.setdefault(uuid, value) != value or not 0.0 <= value <= MAX_SIZE:
                values[uuid] = None
        elif name in _LABELLED:
            if 0.0 <= value <= MAX_SIZE:
                self._series[name].append((labels, value))
            if name == names.COLLECTOR_SUCCESS and value != 1:
                self._failing.add(labels.get("collector", ""))
        else:
            self.others.setdefault(name, []).append((labels, value))

    def by_uuid(self, name: str) -> Mapping[str, float | None]:
        """None where it is garbled. The host's value is under the empty UUID."""
        return self._values.get(name, _NO_VALUES)

    def value(self, name: str, uuid: str = "") -> float | None:
        return self._values.get(name, _NO_VALUES).get(uuid)

    def whole(self, name: str, uuid: str = "") -> int | None:
        return whole(self.value(name, uuid))

    def series(self, name: str) -> list[tuple[Labels, float]]:
        """Of a metric whose labels matter. Garbled ones are left out."""
        return self._series.get(name, [])

    def collector_fails(self, collector: str) -> bool:
        return collector in self._failing

    @property
    def is_ours(self) -> bool:
        return bool(self._series or self._values)

    def count(self) -> tuple[int, int]:
        """How many series are always there: of CARD_INVENTORY, and of the rest."""
        if not self.is_ours:
            return 0, sum(map(len, self.others.values()))
        inventory = rest = 0
        for found in (self._values, self._series):
            for name, series in found.items():
                if name in GPU_INVENTORY:
                    inventory += len(series)
                elif name not in _COME_AND_GO:
                    rest += len(series)
        return inventory, rest


def whole(value: float | None) -> int | None:
    return None if value is None else int(value)


def process_count(value: float | None) -> int | None:
    """Rounded up, since a fraction is no proof that there is none."""
    return None if value is None else ceil(value)
