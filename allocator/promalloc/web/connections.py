"""Limits how many connections the HTTP server keeps open, and for how long.

granian has no timeout for a request's body or for sending a reply, and at its connection limit it only
stops accepting. It does not expose its sockets either, so they are found among this process's open files.
"""

import ctypes
import os
import resource
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

MAX_CONNECTIONS = 900
KEEP_ALIVE_SECONDS = 75.0  # from one reply until the next request's headers have arrived
REPLY_TIMEOUT_SECONDS = 150.0  # between two replies: longer than the above plus the longest long poll
MIN_EVICTION_SECONDS = 1.0  # at the limit, a connection still gets this long for its next reply
SWEEP_SECONDS = 0.5

_WANTED_OPEN_FILES = 8192
_THREAD_STACK_BYTES = 2 * 1024 * 1024  # Rust's default
_M_ARENA_MAX = -8  # from glibc's malloc.h
_TCP_INFO = struct.Struct("44xI4xI")  # tcpi_last_data_sent and tcpi_last_data_recv, in milliseconds


def prepare_process_limits() -> None:
    """Makes room for the connections within this process's resource limits. Call it before threads start."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_OPEN_FILES)), hard))
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        # glibc reserves 64 MiB of address space for each malloc arena, and makes eight for each core.
        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


def connection_limit() -> int:
    """Returns how many connections fit in half of the open files and a quarter of the address space."""
    limits = [MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space // 4 // _THREAD_STACK_BYTES)  # each may need a thread
    return min(limits)


class _OpenConnection(NamedTuple):
    descriptor: int
    peer: object
    seconds_since_sent: float
    seconds_since_received: float

    @property
    def silent_seconds(self) -> float:
        return min(self.seconds_since_sent, self.seconds_since_received)


class ConnectionReaper:
    """Closes stalled connections to one port, and makes room for new ones at the limit."""

    def __init__(self, port: int, limit: int) -> None:
        self._port, self._limit = port, limit

    def run(self, stop: threading.Event) -> None:
        at_limit = False
        while not stop.wait(SWEEP_SECONDS / 10 if at_limit else SWEEP_SECONDS):
            with suppress(OSError):  # out of open files: the next sweep tries again
                at_limit = self._sweep()

    def close_all(self) -> None:
        for connection in self._connections():
            _close(connection)

    def _sweep(self) -> bool:
        """Closes stalled connections. At the limit, it also closes the quarter that is silent longest.

        Returns whether the limit had been reached, in which case more clients may be waiting.
        """
        connections = sorted(self._connections(), key=lambda each: each.silent_seconds, reverse=True)
        at_limit = len(connections) >= self._limit
        excess = len(connections) - self._limit * 3 // 4 if at_limit else 0
        for connection in connections:
            timeout = MIN_EVICTION_SECONDS if excess > 0 else REPLY_TIMEOUT_SECONDS
            if connection.seconds_since_sent > timeout:
                _close(connection)
                excess -= 1
        return at_limit

    def _connections(self) -> Iterator[_OpenConnection]:
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            # OSError: it is no connected TCP socket, or it has just been closed.
            with suppress(OSError), _borrowed(descriptor) as candidate:
                info = candidate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                if candidate.getsockname()[1] == self._port:
                    sent, received = _TCP_INFO.unpack(info)
                    yield _OpenConnection(descriptor, candidate.getpeername(), sent / 1000, received / 1000)


def _close(connection: _OpenConnection) -> None:
    """Shuts the socket down, which makes granian close it and frees a thread that reads from it."""
    with suppress(OSError), _borrowed(connection.descriptor) as client:
        if client.getpeername() == connection.peer:  # else the descriptor has been reused
            client.shutdown(socket.SHUT_RDWR)


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Yields a socket object for a descriptor that stays open afterwards."""
    # Not a duplicate: closing a duplicate of SQLite's file would release this process's locks on it.
    borrowed = socket.socket(fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()
