"""Polls the driver under a deadline, with one worker for the driver itself and one for each GPU."""

import contextlib
import threading
from collections import deque
from concurrent.futures import Future
from typing import Any

import pynvml

from promalloc_exporter.background import Worker, describe, result_by
from promalloc_exporter.gpu.device import read_gpu
from promalloc_exporter.gpu.model import (
    UNKNOWN_MODEL,
    Card,
    Condition,
    Identity,
    Outcome,
    Poll,
    Slot,
    Versions,
)
from promalloc_exporter.gpu.nvml import GPU_LOST, NEVER_GIVEN, Code, Vitals, call, optional

_NO_DRIVER = frozenset({Code.LIBRARY_NOT_FOUND, Code.DRIVER_NOT_LOADED})
_FORBIDDEN = frozenset({Code.NO_PERMISSION, Code.OPERATING_SYSTEM})  # the second comes from a cgroup
_CONDITIONS: dict[int | None, Condition] = {
    Code.RESET_REQUIRED: Condition.NEEDS_RESET,
    Code.INSUFFICIENT_POWER: Condition.INSUFFICIENT_POWER,
    Code.IRQ_ISSUE: Condition.IRQ_ISSUE,
}

MAX_PER_POLL = 1000  # a broken GPU can raise them without end
_XID_EVENTS = 0x8


class XidWatch:
    """Collects one GPU's Xid errors from the driver. A second thread may drain it during a reading."""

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
            if self._events is None and (events := optional("nvmlEventSetCreate")) is not None:
                self._uuid, self._events = uuid, events
                try:
                    call("nvmlDeviceRegisterEvents", handle, _XID_EVENTS, events)
                except pynvml.NVMLError:
                    self.close()
            return self._events is not None

    def drain(self) -> int | None:
        """Returns NVML's error if the queue could not be read. The queue is kept, as it may hold events."""
        with self._lock:
            try:
                for _ in range(0 if self._events is None else MAX_PER_POLL):
                    self._received.append((self._uuid, call("nvmlEventSetWait", self._events, 0).eventData))
            except pynvml.NVMLError as error:
                return None if error.value == Code.TIMEOUT else int(error.value)
            return None

    def close(self) -> None:
        with self._lock:
            self.drain()
            events, self._events = self._events, None
            if events is not None:
                with contextlib.suppress(pynvml.NVMLError):
                    call("nvmlEventSetFree", events)


class _GpuReader:
    def __init__(self, index: int, xids: deque[tuple[str, int]]) -> None:
        self.index = index
        self.worker = Worker(f"gpu-{index}")
        self.xids = XidWatch(xids)
        self.identity: Identity | None = None
        """Set as soon as the latest read knows it, so that a GPU which then hangs still has a name."""

    def read(self) -> Card:
        self.identity = None
        vitals = Vitals()
        xid_error = self.xids.drain()  # first, as a GPU that falls off the bus leaves an Xid behind
        # The wait may fail because any GPU of the machine is lost, which says nothing about this one.
        if xid_error and xid_error not in NEVER_GIVEN | GPU_LOST:
            vitals.missed.add("Xids")
        handle = call("nvmlDeviceGetHandleByIndex", self.index)
        uuid = call("nvmlDeviceGetUUID", handle)
        self.identity = Identity(uuid, UNKNOWN_MODEL)
        watched = self.xids.watch(handle, uuid)
        self.identity = Identity(uuid, optional("nvmlDeviceGetName", handle) or UNKNOWN_MODEL)
        return read_gpu(handle, self.identity, vitals, xids_watched=watched and not xid_error)


class Driver:
    def __init__(self) -> None:
        self._worker = Worker("gpu-driver")
        self._readers: list[_GpuReader] = []
        self._xids: deque[tuple[str, int]] = deque()
        self._initialised = False
        self._suspect = False

    def poll(self, deadline: float) -> Poll:
        poll = Poll()
        try:
            count, poll.versions = result_by(self._worker.start(self._connect), deadline)
        except (pynvml.NVMLError, TimeoutError) as error:
            poll.no_driver = _code(error) in _NO_DRIVER
            if not poll.no_driver:
                poll.problems.append(f"NVIDIA driver: {describe(error)}")
        else:
            self._read_gpus(count, deadline, poll)
        poll.xids = self._take_xids()
        return poll

    @property
    def is_open(self) -> bool:
        return self._initialised

    def release(self, deadline: float) -> Poll:
        """Shuts NVML down, so that the GPUs can be reset or split. The next poll starts it again."""
        poll = Poll(released=True)
        with contextlib.suppress(TimeoutError):
            result_by(self._worker.start(self._disconnect), deadline)
        if self._initialised:
            poll.problems.append("NVIDIA driver: a call hangs, so the exporter cannot let go of the GPUs")
        poll.xids = self._take_xids()
        return poll

    def waiting_xids(self) -> set[int]:
        """Returns the codes that the next poll will report. Blocks for as long as the driver does."""
        for reader in self._readers:
            reader.xids.drain()
        return {code for _, code in self._xids.copy()}

    def _take_xids(self) -> list[tuple[str, int]]:
        return [self._xids.popleft() for _ in range(len(self._xids))]

    def _connect(self) -> tuple[int, Versions | None]:
        if self._suspect:  # a session does not outlive a reload of the driver
            self._disconnect()
        self._suspect = True
        if not self._initialised:
            call("nvmlInit")
            self._initialised = True
        count, versions = call("nvmlDeviceGetCount"), _versions()
        self._suspect = False
        return count, versions

    def _disconnect(self) -> None:
        # A session must not end under a call in flight.
        if not self._initialised or any(reader.worker.busy for reader in self._readers):
            return
        for reader in self._readers:
            reader.xids.close()
        with contextlib.suppress(pynvml.NVMLError):
            call("nvmlShutdown")
        self._initialised = False

    def _read_gpus(self, count: int, deadline: float, poll: Poll) -> None:
        self._readers += [_GpuReader(index, self._xids) for index in range(len(self._readers), count)]
        jobs = [(reader, reader.worker.start(reader.read)) for reader in self._readers[:count]]
        results = [(reader, _gpu_or_error(job, deadline)) for reader, job in jobs]
        driver_works = any(isinstance(result, Card) for _, result in results)
        for reader, result in results:
            identity = reader.identity
            if isinstance(result, Card):
                poll.slots.append(Slot(reader.index, Outcome.ANSWERED, identity, result))
                continue
            outcome = _judge(result, identified=identity is not None, driver_works=driver_works)
            condition, error = _CONDITIONS.get(_code(result)), describe(result)
            poll.slots.append(Slot(reader.index, outcome, identity, condition=condition, error=error))
            # While another GPU answers, the driver works, and the failure is this GPU's alone.
            if outcome is Outcome.FAILED and not driver_works:
                poll.problems.append(f"GPU {reader.index}: {error}")
                self._suspect |= not isinstance(result, TimeoutError)


def _gpu_or_error(job: Future[Card], deadline: float) -> Card | Exception:
    try:
        return result_by(job, deadline)
    except Exception as error:
        return error


def _code(error: Exception) -> int | None:
    return int(error.value) if isinstance(error, pynvml.NVMLError) else None


def _judge(error: Exception, *, identified: bool, driver_works: bool) -> Outcome:
    code = _code(error)
    if code in GPU_LOST:
        return Outcome.LOST
    if code in _CONDITIONS:
        return Outcome.UNUSABLE
    if code in _FORBIDDEN and not identified:
        return Outcome.FORBIDDEN
    # A lost GPU often gives only this. If no GPU answers, the driver is the likelier cause.
    if code == Code.UNKNOWN and not identified and driver_works:
        return Outcome.LOST
    return Outcome.FAILED


def _versions() -> Versions | None:
    driver = optional("nvmlSystemGetDriverVersion")
    cuda = optional("nvmlSystemGetCudaDriverVersion")
    return Versions(driver, f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "") if driver else None
