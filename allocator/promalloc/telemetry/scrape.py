"""Holds the series of one scrape, and lists the metrics that are read from promalloc-exporter."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import ceil

from promalloc.model.units import MAX_SIZE
from promalloc_exporter import names

LabelSet = Mapping[str, str]
MAX_TEXT = 253  # the longest label value that is kept

# These describe a GPU's hardware, and so rarely change.
GPU_INVENTORY = frozenset(
    {
        *(names.GPU_INFO, names.GPU_MEMORY_TOTAL, names.GPU_COMPUTE_CAPABILITY),
        *(names.GPU_NUMA_NODE, names.GPU_NVLINK_INFO, names.MIG_INFO, names.MIG_MEMORY_TOTAL),
    }
)
# The series of these come and go in normal operation.
_TRANSIENT = frozenset(
    {
        *(names.USAGE_PROCESSES, names.USAGE_CPU, names.USAGE_MEMORY),
        *(names.USAGE_GPU_JOB_CPU, names.USAGE_WORK_AGE),
        *(names.USAGE_GPU_PROCESSES, names.USAGE_GPU_MEMORY, names.USAGE_GPU_AGE),
        *(names.RESIDENT_INFO, names.LISTENING_PORTS_INFO, names.NODE_WITHDRAWN),
    }
)
# These carry information in labels other than `uuid`.
_LABELLED = _TRANSIENT | {
    *(names.NODE_INFO, names.NODE_LABEL, names.COLLECTOR_SUCCESS, names.CPU_INFO, names.UNREADABLE_GPUS),
    *(names.GPU_INFO, names.GPU_FAULT, names.GPU_NVLINK_INFO, names.MIG_INFO),
}
# The fields of NodeSample and GpuSample that are copied from a metric as they are.
NODE_READINGS = {"load": names.CPU_LOAD, "booted_at": names.BOOT_TIME}
GPU_READINGS = {"temperature": names.GPU_TEMPERATURE}
# These have one value for the host, or one for each GPU.
_GAUGES = (GPU_INVENTORY - _LABELLED) | {
    *(*NODE_READINGS.values(), *GPU_READINGS.values(), names.CPU_CORES, names.CPU_USED),
    *(names.MEMORY_TOTAL, names.MEMORY_AVAILABLE, names.DISK_TOTAL, names.DISK_FREE),
    *(names.GPU_HEALTHY, names.GPU_MEMORY_USED, names.GPU_MEMORY_FREE, names.GPU_UNIFIED_MEMORY),
    *(names.GPU_UTILIZATION, names.GPU_COMPUTE_PROCESSES, names.GPU_MIG_ENABLED),
    *(names.GPU_COMPUTE_MODE, names.GPU_MPS_ENABLED, names.GPU_HELPER_MEMORY, names.GPU_COHERENT_MEMORY),
    *(names.MIG_MEMORY_USED, names.MIG_MEMORY_FREE, names.MIG_COMPUTE_PROCESSES),
}
METRICS = _GAUGES | _LABELLED
_MAX_VALUE = float(MAX_SIZE)  # comparing a float with so large an int is slow
_NO_VALUES: Mapping[str, float | None] = {}


class IncompleteScrape(Exception):
    """Means that a scrape lacks what a node needs to be usable. The message says what."""


class Scrape:
    """Holds the series of one target at one timestamp.

    A value is invalid if it is negative, too large or NaN, or if a duplicate series has another value.
    The series of third-party exporters are kept unchecked in `third_party`.
    """

    def __init__(self) -> None:
        self._values: dict[str, dict[str, float | None]] = defaultdict(dict)
        self._series: dict[str, list[tuple[LabelSet, float]]] = defaultdict(list)
        self._failing: set[str] = set()
        self.third_party: dict[str, list[tuple[LabelSet, float]]] = {}
        self.earlier_idle: dict[float, list[float]] = {}  # node_exporter's older counters, by timestamp

    def add(self, name: str, labels: LabelSet, value: float) -> None:
        if name in _GAUGES:
            values, uuid = self._values[name], labels.get("uuid", "")
            if values.setdefault(uuid, value) != value or not 0.0 <= value <= _MAX_VALUE:
                values[uuid] = None
        elif name in _LABELLED:
            if 0.0 <= value <= _MAX_VALUE:
                self._series[name].append((labels, value))
            if name == names.COLLECTOR_SUCCESS and value != 1:
                self._failing.add(labels.get("collector", ""))
        else:
            self.third_party.setdefault(name, []).append((labels, value))

    def by_uuid(self, name: str) -> Mapping[str, float | None]:
        """Returns a gauge's values by GPU UUID, with None if invalid. The host's UUID is the empty string."""
        return self._values.get(name, _NO_VALUES)

    def value(self, name: str, uuid: str = "") -> float | None:
        return self._values.get(name, _NO_VALUES).get(uuid)

    def integer(self, name: str, uuid: str = "") -> int | None:
        return integer(self.value(name, uuid))

    def series(self, name: str) -> list[tuple[LabelSet, float]]:
        """Returns the labels and value of each valid series of a labelled metric."""
        return self._series.get(name, [])

    def has_any(self, labelled_metrics: Iterable[str]) -> bool:
        return not self._series.keys().isdisjoint(labelled_metrics)

    def collector_fails(self, collector: str) -> bool:
        return collector in self._failing

    @property
    def is_promalloc(self) -> bool:
        """Tells whether the scrape has any series of promalloc-exporter."""
        return bool(self._series or self._values)

    def count(self) -> tuple[int, int]:
        """Returns the numbers of GPU_INVENTORY series and of other series, leaving out transient ones."""
        if not self.is_promalloc:
            return 0, sum(map(len, self.third_party.values()))
        inventory = rest = 0
        for found in (self._values, self._series):
            for name, series in found.items():
                if name in GPU_INVENTORY:
                    inventory += len(series)
                elif name not in _TRANSIENT:
                    rest += len(series)
        return inventory, rest


def integer(value: float | None) -> int | None:
    return None if value is None else int(value)


def process_count(value: float | None) -> int | None:
    """Returns a number of processes, rounded up so that a fraction does not read as none."""
    return None if value is None else ceil(value)


def number(text: str) -> float:
    """Parses a sample's value. Text that is not a number gives NaN."""
    try:
        return float(text)
    except ValueError:
        return float("nan")


def host_of(instance: str) -> str:
    """Returns the host of an `instance` label, without its port or brackets."""
    host, colon, port = instance.rpartition(":")
    return (host if colon and port.isdigit() else instance).strip("[]")
