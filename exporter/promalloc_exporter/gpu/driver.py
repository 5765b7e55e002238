"""Polls the NVIDIA driver under a deadline.

An NVML call can hang, and cannot be cancelled. So the driver and each GPU are read in separate threads, and a
hung GPU loses only its own readings.
"""

import contextlib
import threading
from collections import deque
from concurrent.futures import Future
from typing import Any

import pynvml

from promalloc_exporter.background import TaskRunner, wait_for_result
from promalloc_exporter.gpu.device import read_gpu
from promalloc_exporter.gpu.model import (
    UNKNOWN_MODEL,
    DriverFault,
    DriverPoll,
    DriverVersions,
    GpuIdentity,
    GpuReading,
    PolledGpu,
    PollStatus,
)
from promalloc_exporter.gpu.nvml import GPU_LOST, UNSUPPORTED, NvmlReturn, RequiredReadings, call, try_call
from promalloc_exporter.text import describe_error

_NO_DRIVER = frozenset({NvmlReturn.LIBRARY_NOT_FOUND, NvmlReturn.DRIVER_NOT_LOADED})
# OPERATING_SYSTEM is what NVML returns for a GPU that a cgroup blocks.
_FORBIDDEN = frozenset({NvmlReturn.NO_PERMISSION, NvmlReturn.OPERATING_SYSTEM})
_FAULT_BY_ERROR: dict[int | None, DriverFault] = {
    NvmlReturn.RESET_REQUIRED: DriverFault.NEEDS_RESET,
    NvmlReturn.INSUFFICIENT_POWER: DriverFault.INSUFFICIENT_POWER,
    NvmlReturn.IRQ_ISSUE: DriverFault.IRQ_ISSUE,
}

MAX_XIDS_PER_POLL = 1000  # a broken GPU can raise them endlessly
_XID_EVENTS = 0x8


class XidWatcher:
    """Receives one GPU's Xid errors, which the driver queues from the moment that the GPU is registered.

    It is thread-safe, because `NvmlDriver.pending_xids` drains it between and during polls.
    """

    def __init__(self, received: deque[tuple[str, int]]) -> None:
        self._received = received
        self._uuid = ""
        self._events: Any = None
        self._lock = threading.RLock()

    def watch(self, handle: Any, uuid: str) -> bool:
        """Registers the GPU unless it already is. Returns False if the driver will not report its Xids."""
        with self._lock:
            if uuid != self._uuid:
                self.close()
            if self._events is None and (events := try_call("nvmlEventSetCreate")) is not None:
                self._uuid, self._events = uuid, events
                try:
                    call("nvmlDeviceRegisterEvents", handle, _XID_EVENTS, events)
                except pynvml.NVMLError:
                    self.close()
            return self._events is not None

    def drain(self) -> int | None:
        """Moves the driver's queued errors to `received`. Returns NVML's error code if that fails.

        The GPU stays registered after a failure, because the driver's queue may still hold errors.
        """
        with self._lock:
            try:
                for _ in range(0 if self._events is None else MAX_XIDS_PER_POLL):
                    self._received.append((self._uuid, call("nvmlEventSetWait", self._events, 0).eventData))
            except pynvml.NVMLError as error:
                return None if error.value == NvmlReturn.TIMEOUT else int(error.value)
            return None

    def close(self) -> None:
        with self._lock:
            self.drain()
            events, self._events = self._events, None
            if events is not None:
                with contextlib.suppress(pynvml.NVMLError):
                    call("nvmlEventSetFree", events)


class _GpuReader:
    """Reads the GPU at one of the driver's indices."""

    def __init__(self, index: int, xids: deque[tuple[str, int]]) -> None:
        self.index = index
        self.runner = TaskRunner(f"gpu-{index}")
        self.xids = XidWatcher(xids)
        self.identity: GpuIdentity | None = None
        """Set early in each read, so that a GPU which hangs later in that read is still identified."""

    def read(self) -> GpuReading:
        self.identity = None
        required = RequiredReadings()
        xid_error = self.xids.drain()  # first, as a GPU that falls off the bus leaves an Xid behind
        # Draining can fail because some other GPU is lost, which says nothing about this one.
        if xid_error and xid_error not in UNSUPPORTED | GPU_LOST:
            required.failed.add("Xids")
        handle = call("nvmlDeviceGetHandleByIndex", self.index)
        uuid = call("nvmlDeviceGetUUID", handle)
        self.identity = GpuIdentity(uuid, UNKNOWN_MODEL)
        watched = self.xids.watch(handle, uuid)
        self.identity = GpuIdentity(uuid, try_call("nvmlDeviceGetName", handle) or UNKNOWN_MODEL)
        return read_gpu(handle, self.identity, required, xids_watched=watched and not xid_error)


class NvmlDriver:
    """Holds the NVML session, polls all GPUs in parallel, and reconnects after the driver fails."""

    def __init__(self) -> None:
        self._runner = TaskRunner("gpu-driver")
        self._readers: list[_GpuReader] = []
        self._xids: deque[tuple[str, int]] = deque()
        self._initialised = False
        self._needs_reconnect = False

    def poll(self, deadline: float) -> DriverPoll:
        """Reads every GPU that answers by the deadline. Failures are reported in the result."""
        poll = DriverPoll()
        try:
            count, poll.versions = wait_for_result(self._runner.start(self._connect), deadline)
        except (pynvml.NVMLError, TimeoutError) as error:
            poll.no_driver = _nvml_code(error) in _NO_DRIVER
            if not poll.no_driver:
                poll.problems.append(f"NVIDIA driver: {describe_error(error)}")
        else:
            self._read_gpus(count, deadline, poll)
        poll.xids = self._take_xids()
        return poll

    @property
    def is_open(self) -> bool:
        return self._initialised

    def release(self, deadline: float) -> DriverPoll:
        """Shuts NVML down, so that the GPUs can be reset or partitioned. The next poll starts it again."""
        poll = DriverPoll(released=True)
        with contextlib.suppress(TimeoutError):
            wait_for_result(self._runner.start(self._disconnect), deadline)
        if self._initialised:
            poll.problems.append("NVIDIA driver: a call hangs, so the exporter cannot close the GPUs")
        poll.xids = self._take_xids()
        return poll

    def pending_xids(self) -> set[int]:
        """Returns the Xid codes that the next poll will report. Blocks if the driver hangs."""
        for reader in self._readers:
            reader.xids.drain()
        return {code for _, code in self._xids.copy()}

    def _take_xids(self) -> list[tuple[str, int]]:
        return [self._xids.popleft() for _ in range(len(self._xids))]

    def _connect(self) -> tuple[int, DriverVersions | None]:
        if self._needs_reconnect:  # the driver may have been reloaded, which ends the session
            self._disconnect()
        self._needs_reconnect = True
        if not self._initialised:
            call("nvmlInit")
            self._initialised = True
        count, versions = call("nvmlDeviceGetCount"), _versions()
        self._needs_reconnect = False
        return count, versions

    def _disconnect(self) -> None:
        # NVML must not be shut down while another thread is inside a call.
        if not self._initialised or any(reader.runner.busy for reader in self._readers):
            return
        for reader in self._readers:
            reader.xids.close()
        with contextlib.suppress(pynvml.NVMLError):
            call("nvmlShutdown")
        self._initialised = False

    def _read_gpus(self, count: int, deadline: float, poll: DriverPoll) -> None:
        self._readers += [_GpuReader(index, self._xids) for index in range(len(self._readers), count)]
        futures = [(reader, reader.runner.start(reader.read)) for reader in self._readers[:count]]
        results = [(reader, _reading_or_error(future, deadline)) for reader, future in futures]
        driver_works = any(isinstance(result, GpuReading) for _, result in results)
        for reader, result in results:
            identity = reader.identity
            if isinstance(result, GpuReading):
                poll.gpus.append(PolledGpu(reader.index, PollStatus.OK, identity, result))
                continue
            status = _classify_error(result, identified=identity is not None, driver_works=driver_works)
            fault, error = _FAULT_BY_ERROR.get(_nvml_code(result)), describe_error(result)
            poll.gpus.append(PolledGpu(reader.index, status, identity, fault=fault, error=error))
            # While another GPU answers, the driver works, and the failure is this GPU's alone.
            if status is PollStatus.FAILED and not driver_works:
                poll.problems.append(f"GPU {reader.index}: {error}")
                self._needs_reconnect |= not isinstance(result, TimeoutError)


def _reading_or_error(future: Future[GpuReading], deadline: float) -> GpuReading | Exception:
    try:
        return wait_for_result(future, deadline)
    except Exception as error:
        return error


def _nvml_code(error: Exception) -> int | None:
    return int(error.value) if isinstance(error, pynvml.NVMLError) else None


def _classify_error(error: Exception, *, identified: bool, driver_works: bool) -> PollStatus:
    """Returns what an error says about a GPU. `identified` is whether its UUID was read before the error."""
    code = _nvml_code(error)
    if code in GPU_LOST:
        return PollStatus.LOST
    if code in _FAULT_BY_ERROR:
        return PollStatus.UNUSABLE
    if code in _FORBIDDEN and not identified:
        return PollStatus.FORBIDDEN
    # A lost GPU often gives only UNKNOWN. But if no GPU answers at all, the driver is the likelier cause.
    if code == NvmlReturn.UNKNOWN and not identified and driver_works:
        return PollStatus.LOST
    return PollStatus.FAILED


def _versions() -> DriverVersions | None:
    driver = try_call("nvmlSystemGetDriverVersion")
    cuda = try_call("nvmlSystemGetCudaDriverVersion")
    return DriverVersions(driver, f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "") if driver else None
