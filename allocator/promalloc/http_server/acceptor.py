"""Accepts connections, and ends those that keep the server waiting."""

import logging
import math
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from wsgiref.types import WSGIApplication

from promalloc.http_server.connection import Connection
from promalloc.http_server.huddle import Huddle

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 900  # under the usual limit of 1,024 open files
SWEEP_SECONDS = 1.0
STOP_SECONDS = 1.0


@contextmanager
def serving(
    app: WSGIApplication, listener: socket.socket, tls: ssl.SSLContext | None = None
) -> Iterator[None]:
    """Serves until the block ends, then closes `listener`."""
    listener.listen(MAX_CONNECTIONS)
    listener.setblocking(False)
    stop, stopped = socket.socketpair()
    acceptor = _Acceptor(app, listener, tls, stopped)
    acceptor.start()
    try:
        yield
    finally:
        stop.close()
        acceptor.join()


class _Acceptor(threading.Thread):
    def __init__(
        self,
        app: WSGIApplication,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        stopped: socket.socket,
    ) -> None:
        super().__init__(name="http", daemon=True)
        self._app, self._listener, self._tls, self._stopped = app, listener, tls, stopped
        self._connections: list[Connection] = []
        self._huddle = Huddle()
        self._swept_at = time.monotonic()

    def run(self) -> None:
        with self._listener, self._stopped, selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._stopped, selectors.EVENT_READ)
            while all(key.fileobj is self._listener for key, _ in selector.select(SWEEP_SECONDS)):
                try:
                    self._admit(*self._listener.accept())
                except (BlockingIOError, ConnectionError):
                    pass
                except (OSError, RuntimeError) as error:  # out of files or of threads
                    log.warning("A connection could not be accepted: %s", error)
                    time.sleep(SWEEP_SECONDS)
                if time.monotonic() >= self._swept_at + SWEEP_SECONDS:
                    self._sweep()
        self._finish()

    def _admit(self, client: socket.socket, peer: Any) -> None:
        if not self._make_room():
            client.close()
            return
        connection = Connection(self._app, client, peer, self._tls, self._huddle)
        connection.start()
        self._connections.append(connection)

    def _make_room(self) -> bool:
        """At the limit, the client that has kept the server waiting longest gives way."""
        if len(self._connections) >= MAX_CONNECTIONS:
            self._sweep()
        if len(self._connections) < MAX_CONNECTIONS:
            return True
        slowest = min(self._connections, key=lambda each: each.deadline)
        if slowest.deadline == math.inf:
            return False
        slowest.hang_up()
        self._connections.remove(slowest)
        return True

    def _sweep(self) -> None:
        self._swept_at = time.monotonic()
        self._connections = [each for each in self._connections if each.is_alive()]
        for connection in self._connections:
            if connection.deadline < self._swept_at:
                connection.hang_up()

    def _finish(self) -> None:
        """Requests in hand get a moment to be answered."""
        for connection in self._connections:
            connection.take_no_more()
        end = time.monotonic() + STOP_SECONDS
        for connection in self._connections:
            connection.join(end - time.monotonic())
            connection.hang_up()
