"""Takes every reading of one GPU. Only that GPU's handle is used, so another's hang cannot stop it."""

from typing import Any

import pynvml

from promalloc_exporter.gpu.model import (
    Card,
    Condition,
    GpuProcess,
    Identity,
    Links,
    Memory,
    ProcessLists,
    Slice,
)
from promalloc_exporter.gpu.nvml import Code, Vitals, call, optional

# Drivers answer with such things as 2**32 - 1 where they have no reading.
LARGEST_MEMORY = 1 << 44
HOTTEST_CELSIUS = 150
MAX_MILLIWATTS = 10_000_000
FASTEST_MEGAHERTZ = 100_000
MAX_ECC_ERRORS = 1 << 62

MIG_SLICES = "MIG slices"

_CLOCKS = {"sm": 1, "memory": 2}
_DIE_SENSOR = 0
_MEMORY_INFO_V2 = 0x02000028
_MIG_ENABLED = 1
_UNCORRECTED_ERRORS, _SINCE_DRIVER_LOAD = 1, 0
_THROTTLE_BITS = {"power": 0x04 | 0x80, "thermal": 0x20 | 0x40, "hardware": 0x08}

RECOVERY_ACTION = "the recovery action"

_RECOVERY_ACTION_FIELD = 230
_NO_ACTION = 0
_MAX_ACTION = 255  # anything larger is a driver's way to say "no value"
_CONDITIONS = {
    1: Condition.NEEDS_RESET,
    2: Condition.NEEDS_REBOOT,
    4: Condition.NEEDS_RESET,  # once its jobs have ended
    6: Condition.NEEDS_RESET,  # of its PCIe bus
    7: Condition.NEEDS_REBOOT,
}

_MASK_WORDS = 4
_AFFINITY_SCOPE_NODE = 0
_MAX_LINKS = 36
_REMOTE_IS_A_SWITCH = 2


def read_gpu(handle: Any, identity: Identity, vitals: Vitals, *, xids_watched: bool) -> Card:
    slices = _slices(handle, vitals)
    memory = _memory(handle)
    rates = optional("nvmlDeviceGetUtilizationRates", handle)
    remapped_rows = vitals.read("row remaps", "nvmlDeviceGetRemappedRows", handle)
    ecc_errors = _uncorrected_ecc_errors(handle, vitals)
    recovery_action = read_recovery_action(handle, vitals)
    processes = _processes(handle, identity.uuid, memory, vitals)
    return Card(
        uuid=identity.uuid,
        memory=memory,
        unified_memory=memory is None and slices is None and _has_no_memory(handle),
        coherent_memory=is_numa_node(handle),
        compute_mode=_compute_mode(handle, vitals),
        utilization=_scaled(rates and rates.gpu, most=100, per_unit=100),
        processes=processes,
        celsius=_celsius(handle),
        watts=_watts(optional("nvmlDeviceGetPowerUsage", handle)),
        limit_watts=_watts(optional("nvmlDeviceGetEnforcedPowerLimit", handle)),
        clock_hertz={name: _clock_hertz(handle, clock) for name, clock in _CLOCKS.items()},
        throttled=_throttled(handle),
        compute_capability=_compute_capability(handle),
        numa_node=read_numa_node(handle),
        links=read_links(handle),
        slices=slices,
        uncorrected_ecc_errors=ecc_errors,
        remap_failed=bool(remapped_rows and remapped_rows[3]),
        recovery_action=recovery_action,
        xids_watched=xids_watched,
        missed=frozenset(vitals.missed),
    )


def _scaled(value: int | None, *, most: int, per_unit: int = 1) -> float | None:
    return value / per_unit if value is not None and 0 <= value <= most else None


def _celsius(handle: Any) -> float | None:
    celsius = optional("nvmlDeviceGetTemperatureV", handle, _DIE_SENSOR)
    if celsius is None:  # older drivers have only this call, which NVIDIA plans to remove
        celsius = optional("nvmlDeviceGetTemperature", handle, _DIE_SENSOR)
    return _scaled(celsius, most=HOTTEST_CELSIUS)


def _compute_mode(handle: Any, vitals: Vitals) -> int | None:
    mode: int | None = vitals.read("the compute mode", "nvmlDeviceGetComputeMode", handle)
    return mode if mode in range(4) else None


def _watts(milliwatts: int | None) -> float | None:
    return _scaled(milliwatts, most=MAX_MILLIWATTS, per_unit=1000)


def _clock_hertz(handle: Any, clock: int) -> float | None:
    megahertz = _scaled(optional("nvmlDeviceGetClockInfo", handle, clock), most=FASTEST_MEGAHERTZ)
    return None if megahertz is None else megahertz * 1e6


def _memory(handle: Any) -> Memory | None:
    try:
        # Version 1 counts the driver's reserve as used.
        info = call("nvmlDeviceGetMemoryInfo", handle, _MEMORY_INFO_V2)
    except pynvml.NVMLError:
        info = optional("nvmlDeviceGetMemoryInfo", handle)
    if info is None or not 0 < info.total <= LARGEST_MEMORY or max(info.used, info.free) > info.total:
        return None
    return Memory(info.total, info.used, info.free)


def _has_no_memory(handle: Any) -> bool:
    try:
        call("nvmlDeviceGetMemoryInfo", handle)
    except pynvml.NVMLError as error:
        return bool(error.value == Code.NOT_SUPPORTED)
    return False


def _processes(handle: Any, uuid: str, memory: Memory | None, vitals: Vitals) -> ProcessLists:
    lists = Vitals()
    direct = lists.read("processes", "nvmlDeviceGetComputeRunningProcesses", handle)
    through_mps = lists.read("MPS clients", "nvmlDeviceGetMPSComputeRunningProcesses", handle)
    graphics = optional("nvmlDeviceGetGraphicsRunningProcesses", handle)
    vitals.missed |= lists.missed
    unknown = not direct and not through_mps and (direct is None or lists.missed)
    return ProcessLists(
        compute=None if unknown else _each_once((direct or []) + (through_mps or []), uuid, memory),
        graphics=None if graphics is None else _each_once(graphics, uuid, memory),
        mps_clients=None if through_mps is None else len(through_mps),
    )


def _each_once(listed: list[Any], uuid: str, memory: Memory | None) -> list[GpuProcess]:
    largest = memory.total if memory else LARGEST_MEMORY
    sizes: dict[int, int | None] = {}
    for process in listed:  # an MPS client may be listed twice
        size = process.usedGpuMemory
        if sizes.get(process.pid) is None:
            sizes[process.pid] = size if size is not None and size <= largest else None
    return [GpuProcess(uuid, pid, size) for pid, size in sizes.items()]


def _throttled(handle: Any) -> dict[str, bool]:
    bits = optional("nvmlDeviceGetCurrentClocksEventReasons", handle)
    if bits is None:  # its name before driver 535
        bits = optional("nvmlDeviceGetCurrentClocksThrottleReasons", handle)
    if bits is None or bits >> 31:
        return {}
    return {reason: bool(bits & mask) for reason, mask in _THROTTLE_BITS.items()}


def _compute_capability(handle: Any) -> float | None:
    major, minor = optional("nvmlDeviceGetCudaComputeCapability", handle) or (0, 0)
    return float(f"{major}.{minor}") if 0 < major < 100 and 0 <= minor < 100 else None


def _uncorrected_ecc_errors(handle: Any, vitals: Vitals) -> int | None:
    count: int | None = vitals.read(
        "ECC errors",
        "nvmlDeviceGetTotalEccErrors",
        handle,
        _UNCORRECTED_ERRORS,
        _SINCE_DRIVER_LOAD,
    )
    return count if count is not None and count <= MAX_ECC_ERRORS else None


def _is_in_mig_mode(handle: Any) -> bool:
    """Raises if that is unknown, because a split GPU that passed for a whole one would be granted whole."""
    try:
        return bool(call("nvmlDeviceGetMigMode", handle)[0] == _MIG_ENABLED)
    except pynvml.NVMLError as error:
        if error.value == Code.NOT_SUPPORTED:
            return False
        # A GPU in MIG mode never reports its utilization.
        if error.value == Code.FUNCTION_NOT_FOUND and optional("nvmlDeviceGetUtilizationRates", handle):
            return False
        raise


def _slices(handle: Any, vitals: Vitals) -> list[Slice] | None:
    if not _is_in_mig_mode(handle):
        return None
    slices = []
    for position in range(vitals.read(MIG_SLICES, "nvmlDeviceGetMaxMigDeviceCount", handle) or 0):
        part = vitals.read(MIG_SLICES, "nvmlDeviceGetMigDeviceHandleByIndex", handle, position)
        uuid = vitals.read(MIG_SLICES, "nvmlDeviceGetUUID", part) if part else None
        if uuid:
            gpu_instance = vitals.read(MIG_SLICES, "nvmlDeviceGetGpuInstanceId", part)
            memory = _memory(part)
            slices.append(
                Slice(uuid, gpu_instance, _profile(part), memory, _processes(part, uuid, memory, vitals))
            )
    return slices


def _profile(part: Any) -> str:
    name: str = optional("nvmlDeviceGetName", part) or ""
    if profile := name.partition("MIG ")[2]:
        return profile
    attributes = optional("nvmlDeviceGetAttributes", part)
    if attributes is None:
        return "unknown"
    slices, compute_slices = attributes.gpuInstanceSliceCount, attributes.computeInstanceSliceCount
    prefix = f"{compute_slices}c." if 0 < compute_slices < slices else ""
    return f"{prefix}{slices}g.{-(-attributes.memorySizeMB // 1024)}gb"


def read_recovery_action(handle: Any, vitals: Vitals) -> Condition | None:
    """Returns None if the driver asks for nothing, or is too old to say."""
    action: int | None = vitals.read(RECOVERY_ACTION, _field_value, handle)
    if action is None or not _NO_ACTION < action <= _MAX_ACTION:
        return None
    return _CONDITIONS.get(action, Condition.NEEDS_RECOVERY)


def _field_value(handle: Any) -> int:
    (field,) = call("nvmlDeviceGetFieldValues", handle, [_RECOVERY_ACTION_FIELD])
    if field.nvmlReturn:  # the call succeeds even where its field does not
        raise pynvml.NVMLError(field.nvmlReturn)
    return int(field.value.uiVal)


def read_numa_node(handle: Any) -> int | None:
    words = optional("nvmlDeviceGetMemoryAffinity", handle, _MASK_WORDS, _AFFINITY_SCOPE_NODE)
    mask = sum(word << 64 * position for position, word in enumerate(words or ()))
    return (mask & -mask).bit_length() - 1 if mask else None


def is_numa_node(handle: Any) -> bool:
    """Returns whether Linux manages the GPU's memory as a NUMA node, as on GH200 and GB200."""
    node = optional("nvmlDeviceGetNumaNodeId", handle)
    return node is not None and node >= 0


def read_links(handle: Any) -> Links:
    remote_bus_ids = set()
    for link in range(_MAX_LINKS):
        if not optional("nvmlDeviceGetNvLinkState", handle, link):
            continue
        kind = optional("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link)
        if kind == _REMOTE_IS_A_SWITCH:
            return Links(None, frozenset(), switched=True)
        if remote := optional("nvmlDeviceGetNvLinkRemotePciInfo", handle, link):
            remote_bus_ids.add(remote.busId)
    own = optional("nvmlDeviceGetPciInfo", handle) if remote_bus_ids else None
    return Links(own and own.busId, frozenset(remote_bus_ids), switched=False)
