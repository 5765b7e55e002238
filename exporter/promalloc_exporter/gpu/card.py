"""Takes every reading of one card. Only that card's handle is used, so another's hang cannot stop it."""

from typing import Any

import pynvml

from promalloc_exporter.gpu.calls import Vitals, if_supported, optional
from promalloc_exporter.gpu.model import Card, GpuProcess, Identity, Memory, Slice
from promalloc_exporter.gpu.topology import read_links, read_numa_node

# Drivers answer with such things as 2**32 - 1 where they have no reading.
LARGEST_MEMORY = 1 << 44
HOTTEST_CELSIUS = 150
MOST_MILLIWATTS = 10_000_000
FASTEST_MEGAHERTZ = 100_000
MOST_ECC_ERRORS = 1 << 62

_CLOCKS = {"sm": pynvml.NVML_CLOCK_SM, "memory": pynvml.NVML_CLOCK_MEM}
_THROTTLE_BITS = {"power": 0x04 | 0x80, "thermal": 0x20 | 0x40, "hardware": 0x08}


def read_card(handle: Any, identity: Identity, vitals: Vitals, *, xids_watched: bool) -> Card:
    slices = _slices(handle, identity.model, vitals)
    memory = _memory(handle)
    rates = optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    celsius = optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU)
    remapped_rows = vitals.read("row remaps", pynvml.nvmlDeviceGetRemappedRows, handle)
    ecc_errors = _uncorrected_ecc_errors(handle, vitals)
    processes = _processes(handle, identity.uuid, memory, vitals)
    return Card(
        uuid=identity.uuid,
        memory=memory,
        unified_memory=memory is None and slices is None and _has_no_memory(handle),
        utilization=_scaled(rates and rates.gpu, most=100, per_unit=100),
        processes=processes,
        celsius=_scaled(celsius, most=HOTTEST_CELSIUS),
        watts=_watts(optional(pynvml.nvmlDeviceGetPowerUsage, handle)),
        limit_watts=_watts(optional(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)),
        clock_hertz={name: _clock_hertz(handle, clock) for name, clock in _CLOCKS.items()},
        throttled=_throttled(handle),
        compute_capability=_compute_capability(handle),
        numa_node=read_numa_node(handle),
        links=read_links(handle),
        slices=slices,
        uncorrected_ecc_errors=ecc_errors,
        remap_failed=bool(remapped_rows and remapped_rows[3]),
        xids_watched=xids_watched,
        missed=frozenset(vitals.missed),
    )


def _scaled(value: int | None, *, most: int, per_unit: int = 1) -> float | None:
    return value / per_unit if value is not None and 0 <= value <= most else None


def _watts(milliwatts: int | None) -> float | None:
    return _scaled(milliwatts, most=MOST_MILLIWATTS, per_unit=1000)


def _clock_hertz(handle: Any, clock: int) -> float | None:
    megahertz = _scaled(optional(pynvml.nvmlDeviceGetClockInfo, handle, clock), most=FASTEST_MEGAHERTZ)
    return None if megahertz is None else megahertz * 1e6


def _memory(handle: Any) -> Memory | None:
    try:
        # Version 1 counts the driver's reserve as used.
        info = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        info = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    if info is None or not 0 < info.total <= LARGEST_MEMORY or max(info.used, info.free) > info.total:
        return None
    return Memory(info.total, info.used, info.free)


def _has_no_memory(handle: Any) -> bool:
    try:
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        return bool(error.value == pynvml.NVML_ERROR_NOT_SUPPORTED)
    return False


def _processes(handle: Any, uuid: str, memory: Memory | None, vitals: Vitals) -> list[GpuProcess] | None:
    lists = Vitals()
    direct = lists.read("processes", pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    through_mps = lists.read("MPS clients", pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle)
    vitals.missed |= lists.missed
    if not direct and not through_mps and (direct is None or lists.missed):
        return None
    largest = memory.total if memory else LARGEST_MEMORY
    sizes: dict[int, int | None] = {}
    for process in (direct or []) + (through_mps or []):  # a client may be in both lists
        size = process.usedGpuMemory
        if sizes.get(process.pid) is None:
            sizes[process.pid] = size if size is not None and size <= largest else None
    return [GpuProcess(uuid, pid, size) for pid, size in sizes.items()]


def _throttled(handle: Any) -> dict[str, bool]:
    bits = optional(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if bits is None:  # its name before driver 535
        bits = optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    if bits is None or bits >> 31:
        return {}
    return {reason: bool(bits & mask) for reason, mask in _THROTTLE_BITS.items()}


def _compute_capability(handle: Any) -> float | None:
    major, minor = optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle) or (0, 0)
    return float(f"{major}.{minor}") if 0 < major < 100 and 0 <= minor < 100 else None


def _uncorrected_ecc_errors(handle: Any, vitals: Vitals) -> int | None:
    count: int | None = vitals.read(
        "ECC errors",
        pynvml.nvmlDeviceGetTotalEccErrors,
        handle,
        pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
        pynvml.NVML_VOLATILE_ECC,
    )
    return count if count is not None and count <= MOST_ECC_ERRORS else None


def _slices(handle: Any, parent_model: str, vitals: Vitals) -> list[Slice] | None:
    # Not optional: a split card that passed for a whole one would be granted whole.
    mode = if_supported(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    slices = []
    for position in range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        part = optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, position)
        uuid = optional(pynvml.nvmlDeviceGetUUID, part) if part else None
        if uuid:
            memory = _memory(part)
            profile = _profile(part)
            model = f"{parent_model} MIG {profile}"
            slices.append(Slice(uuid, profile, model, memory, _processes(part, uuid, memory, vitals)))
    return slices


def _profile(part: Any) -> str:
    name: str = optional(pynvml.nvmlDeviceGetName, part) or ""
    if profile := name.partition("MIG ")[2]:
        return profile
    attributes = optional(pynvml.nvmlDeviceGetAttributes, part)
    if attributes is None:
        return "unknown"
    return f"{attributes.gpuInstanceSliceCount}g.{-(-attributes.memorySizeMB // 1024)}gb"
