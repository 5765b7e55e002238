"""Receiving one GPU's Xid errors. The driver queues them from the moment of registration."""

import contextlib
import threading
from collections import deque
from typing import Any

import pynvml

from promalloc_exporter.gpu.calls import Code, call, optional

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
