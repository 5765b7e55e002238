"""Takes all the readings of one GPU, using only its own handle so that another GPU's hang cannot block it."""

from typing import Any

import pynvml

from promalloc_exporter.gpu.model import (
    DriverFault,
    GpuIdentity,
    GpuProcess,
    GpuReading,
    MemoryInfo,
    MigSlice,
    NvLinks,
    ProcessLists,
)
from promalloc_exporter.gpu.nvml import NvmlReturn, RequiredReadings, call, try_call

# A driver with no reading may return a value such as 2**32 - 1, so anything above these limits is dropped.
MAX_MEMORY_BYTES = 1 << 44
MAX_CELSIUS = 150
MAX_MILLIWATTS = 10_000_000
MAX_MEGAHERTZ = 100_000
MAX_ECC_ERRORS = 1 << 62

# The names of the required readings whose failure `health` handles specially.
MIG_SLICES = "MIG slices"
RECOVERY_ACTION = "the recovery action"

_CLOCKS = {"sm": 1, "memory": 2}
_DIE_SENSOR = 0
_MEMORY_INFO_V2 = 0x02000028
_MIG_ENABLED = 1
_UNCORRECTED_ERRORS, _SINCE_DRIVER_LOAD = 1, 0
_THROTTLE_BITS = {"power": 0x04 | 0x80, "thermal": 0x20 | 0x40, "hardware": 0x08}

_RECOVERY_ACTION_FIELD = 230
_NO_ACTION = 0
_MAX_ACTION = 255  # a larger number means that the driver has no value
_FAULT_BY_ACTION = {
    1: DriverFault.NEEDS_RESET,
    2: DriverFault.NEEDS_REBOOT,
    4: DriverFault.NEEDS_RESET,  # once its jobs have ended
    6: DriverFault.NEEDS_RESET,  # of its PCIe bus
    7: DriverFault.NEEDS_REBOOT,
}

_MASK_WORDS = 4
_AFFINITY_SCOPE_NODE = 0
_MAX_LINKS = 36
_REMOTE_IS_A_SWITCH = 2


def read_gpu(
    handle: Any, identity: GpuIdentity, required: RequiredReadings, *, xids_watched: bool
) -> GpuReading:
    """Reads one GPU. Raises NVMLError if it or the driver is gone, or if its MIG mode is unknown."""
    slices = _slices(handle, required)
    memory = _memory(handle)
    rates = try_call("nvmlDeviceGetUtilizationRates", handle)
    remapped_rows = required.read("row remaps", "nvmlDeviceGetRemappedRows", handle)
    ecc_errors = _uncorrected_ecc_errors(handle, required)
    recovery_action = _recovery_action(handle, required)
    processes = _processes(handle, identity.uuid, memory, required)
    return GpuReading(
        uuid=identity.uuid,
        memory=memory,
        unified_memory=memory is None and slices is None and _has_no_memory(handle),
        coherent_memory=_memory_is_numa_node(handle),
        compute_mode=_compute_mode(handle, required),
        utilization=_scaled(rates and rates.gpu, maximum=100, per_unit=100),
        processes=processes,
        celsius=_celsius(handle),
        watts=_watts(try_call("nvmlDeviceGetPowerUsage", handle)),
        limit_watts=_watts(try_call("nvmlDeviceGetEnforcedPowerLimit", handle)),
        clock_hertz={name: _clock_hertz(handle, clock) for name, clock in _CLOCKS.items()},
        throttled=_throttled(handle),
        compute_capability=_compute_capability(handle),
        numa_node=_numa_node(handle),
        links=_nvlinks(handle),
        slices=slices,
        uncorrected_ecc_errors=ecc_errors,
        remap_failed=bool(remapped_rows and remapped_rows[3]),
        recovery_action=recovery_action,
        xids_watched=xids_watched,
        failed=frozenset(required.failed),
    )


def _scaled(value: int | None, *, maximum: int, per_unit: int = 1) -> float | None:
    """Returns `value / per_unit`, or None if the value is missing or out of range."""
    return value / per_unit if value is not None and 0 <= value <= maximum else None


def _celsius(handle: Any) -> float | None:
    celsius = try_call("nvmlDeviceGetTemperatureV", handle, _DIE_SENSOR)
    if celsius is None:  # older drivers have only this call, which NVIDIA plans to remove
        celsius = try_call("nvmlDeviceGetTemperature", handle, _DIE_SENSOR)
    return _scaled(celsius, maximum=MAX_CELSIUS)


def _compute_mode(handle: Any, required: RequiredReadings) -> int | None:
    mode: int | None = required.read("the compute mode", "nvmlDeviceGetComputeMode", handle)
    return mode if mode in range(4) else None


def _watts(milliwatts: int | None) -> float | None:
    return _scaled(milliwatts, maximum=MAX_MILLIWATTS, per_unit=1000)


def _clock_hertz(handle: Any, clock: int) -> float | None:
    megahertz = _scaled(try_call("nvmlDeviceGetClockInfo", handle, clock), maximum=MAX_MEGAHERTZ)
    return None if megahertz is None else megahertz * 1e6


def _memory(handle: Any) -> MemoryInfo | None:
    try:
        # Version 1 counts the driver's reserve as used.
        info = call("nvmlDeviceGetMemoryInfo", handle, _MEMORY_INFO_V2)
    except pynvml.NVMLError:
        info = try_call("nvmlDeviceGetMemoryInfo", handle)
    if info is None or not 0 < info.total <= MAX_MEMORY_BYTES or max(info.used, info.free) > info.total:
        return None
    return MemoryInfo(info.total, info.used, info.free)


def _has_no_memory(handle: Any) -> bool:
    """Returns whether the GPU has no memory of its own, as on an integrated GPU that uses the host's RAM."""
    try:
        call("nvmlDeviceGetMemoryInfo", handle)
    except pynvml.NVMLError as error:
        return bool(error.value == NvmlReturn.NOT_SUPPORTED)
    return False


def _processes(handle: Any, uuid: str, memory: MemoryInfo | None, required: RequiredReadings) -> ProcessLists:
    list_readings = RequiredReadings()
    direct = list_readings.read("processes", "nvmlDeviceGetComputeRunningProcesses", handle)
    mps_clients = list_readings.read("MPS clients", "nvmlDeviceGetMPSComputeRunningProcesses", handle)
    graphics = try_call("nvmlDeviceGetGraphicsRunningProcesses", handle)
    required.failed |= list_readings.failed
    unknown = not direct and not mps_clients and (direct is None or list_readings.failed)
    return ProcessLists(
        compute=None if unknown else _unique_processes((direct or []) + (mps_clients or []), uuid, memory),
        graphics=None if graphics is None else _unique_processes(graphics, uuid, memory),
        mps_clients=None if mps_clients is None else len(mps_clients),
    )


def _unique_processes(listed: list[Any], uuid: str, memory: MemoryInfo | None) -> list[GpuProcess]:
    max_size = memory.total if memory else MAX_MEMORY_BYTES
    sizes: dict[int, int | None] = {}
    for process in listed:  # an MPS client may be listed twice
        size = process.usedGpuMemory
        if sizes.get(process.pid) is None:
            sizes[process.pid] = size if size is not None and size <= max_size else None
    return [GpuProcess(uuid, pid, size) for pid, size in sizes.items()]


def _throttled(handle: Any) -> dict[str, bool]:
    bits = try_call("nvmlDeviceGetCurrentClocksEventReasons", handle)
    if bits is None:  # drivers before 535 have the call under this name
        bits = try_call("nvmlDeviceGetCurrentClocksThrottleReasons", handle)
    if bits is None or bits >> 31:
        return {}
    return {reason: bool(bits & mask) for reason, mask in _THROTTLE_BITS.items()}


def _compute_capability(handle: Any) -> float | None:
    major, minor = try_call("nvmlDeviceGetCudaComputeCapability", handle) or (0, 0)
    return float(f"{major}.{minor}") if 0 < major < 100 and 0 <= minor < 100 else None


def _uncorrected_ecc_errors(handle: Any, required: RequiredReadings) -> int | None:
    count: int | None = required.read(
        "ECC errors", "nvmlDeviceGetTotalEccErrors", handle, _UNCORRECTED_ERRORS, _SINCE_DRIVER_LOAD
    )
    return count if count is not None and count <= MAX_ECC_ERRORS else None


def _is_in_mig_mode(handle: Any) -> bool:
    """Returns whether MIG is enabled.

    Raises if that is unknown, because a GPU with MIG slices must never be granted as a whole GPU.
    """
    try:
        return bool(call("nvmlDeviceGetMigMode", handle)[0] == _MIG_ENABLED)
    except pynvml.NVMLError as error:
        if error.value == NvmlReturn.NOT_SUPPORTED:
            return False
        # A GPU in MIG mode never reports its utilization.
        if error.value == NvmlReturn.FUNCTION_NOT_FOUND and try_call("nvmlDeviceGetUtilizationRates", handle):
            return False
        raise


def _slices(handle: Any, required: RequiredReadings) -> list[MigSlice] | None:
    """Returns the GPU's MIG slices, or None if it is not in MIG mode."""
    if not _is_in_mig_mode(handle):
        return None
    slices = []
    for index in range(required.read(MIG_SLICES, "nvmlDeviceGetMaxMigDeviceCount", handle) or 0):
        slice_handle = required.read(MIG_SLICES, "nvmlDeviceGetMigDeviceHandleByIndex", handle, index)
        uuid = required.read(MIG_SLICES, "nvmlDeviceGetUUID", slice_handle) if slice_handle else None
        if uuid:
            gpu_instance = required.read(MIG_SLICES, "nvmlDeviceGetGpuInstanceId", slice_handle)
            memory = _memory(slice_handle)
            processes = _processes(slice_handle, uuid, memory, required)
            slices.append(MigSlice(uuid, gpu_instance, _profile(slice_handle), memory, processes))
    return slices


def _profile(slice_handle: Any) -> str:
    """Returns a slice's MIG profile, such as "3g.40gb". Older drivers leave it out of the slice's name."""
    name: str = try_call("nvmlDeviceGetName", slice_handle) or ""
    if profile := name.partition("MIG ")[2]:
        return profile
    attributes = try_call("nvmlDeviceGetAttributes", slice_handle)
    if attributes is None:
        return "unknown"
    slices, compute_slices = attributes.gpuInstanceSliceCount, attributes.computeInstanceSliceCount
    prefix = f"{compute_slices}c." if 0 < compute_slices < slices else ""
    return f"{prefix}{slices}g.{-(-attributes.memorySizeMB // 1024)}gb"


def _recovery_action(handle: Any, required: RequiredReadings) -> DriverFault | None:
    """Returns what the driver says the GPU needs, or None if it needs nothing or the driver cannot say."""
    action: int | None = required.read(RECOVERY_ACTION, _recovery_action_field, handle)
    if action is None or not _NO_ACTION < action <= _MAX_ACTION:
        return None
    return _FAULT_BY_ACTION.get(action, DriverFault.NEEDS_RECOVERY)


def _recovery_action_field(handle: Any) -> int:
    (field,) = call("nvmlDeviceGetFieldValues", handle, [_RECOVERY_ACTION_FIELD])
    if field.nvmlReturn:  # each field has a return code of its own
        raise pynvml.NVMLError(field.nvmlReturn)
    return int(field.value.uiVal)


def _numa_node(handle: Any) -> int | None:
    """Returns the lowest NUMA node that is close to the GPU, or None if that is unknown."""
    words = try_call("nvmlDeviceGetMemoryAffinity", handle, _MASK_WORDS, _AFFINITY_SCOPE_NODE)
    mask = sum(word << 64 * index for index, word in enumerate(words or ()))
    return (mask & -mask).bit_length() - 1 if mask else None


def _memory_is_numa_node(handle: Any) -> bool:
    """Returns whether Linux manages the GPU's memory as a NUMA node, as on GH200 and GB200."""
    node = try_call("nvmlDeviceGetNumaNodeId", handle)
    return node is not None and node >= 0


def _nvlinks(handle: Any) -> NvLinks:
    remote_bus_ids = set()
    for link in range(_MAX_LINKS):
        if not try_call("nvmlDeviceGetNvLinkState", handle, link):
            continue
        kind = try_call("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link)
        if kind == _REMOTE_IS_A_SWITCH:
            return NvLinks(None, frozenset(), switched=True)
        if remote := try_call("nvmlDeviceGetNvLinkRemotePciInfo", handle, link):
            remote_bus_ids.add(remote.busId)
    own = try_call("nvmlDeviceGetPciInfo", handle) if remote_bus_ids else None
    return NvLinks(own and own.busId, frozenset(remote_bus_ids), switched=False)
