"""HTTP for telemetry, with a limit on the time and the size of every reply."""

import http.client
import io
import socket
import time
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import DecodeError, HTTPError, ReadTimeoutError

from promalloc.model.units import format_size

CONNECT_TIMEOUT = 5.0
_READ_BYTES = 256 * 1024


class BadReply(Exception):
    """A reply's body could not be read. The message continues a sentence that names the server."""


class LimitedSession(requests.Session):
    """A session in which the read timeout limits the whole reply, from its first header to its last byte.

    It follows no redirect, proxy variable or `.netrc`. Give each reply to `read_body`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.trust_env = False
        self.stream = True
        self.headers["Accept-Encoding"] = "gzip"
        adapter = HTTPAdapter()
        adapter.poolmanager.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}
        self.mount("http://", adapter)
        self.mount("https://", adapter)

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Hides redirects, since `requests` reads the whole body of one even if it does not follow it."""


def read_body(reply: requests.Response, max_bytes: int) -> bytearray:
    """Returns the decompressed body. Raises BadReply if it is too large, too slow or broken."""
    body = bytearray()
    try:
        while chunk := reply.raw.read(_READ_BYTES, decode_content=True):
            body += chunk
            if len(body) > max_bytes:
                body.clear()  # the traceback would keep it in memory
                raise BadReply(f"sends more than {format_size(max_bytes)} in one answer")
    except ReadTimeoutError:
        raise BadReply("does not answer in time: its answer began, but did not end") from None
    except DecodeError:
        raise BadReply("sends an answer that cannot be decompressed") from None
    except HTTPError:
        raise BadReply("broke off its answer") from None
    return body


class _DeadlineReader(io.RawIOBase):
    """Reads a socket until a deadline. The socket's own timeout would start again at every byte."""

    def __init__(self, sock: socket.socket, seconds: float) -> None:
        self._socket = sock
        self._file = sock.makefile("rb", buffering=0)
        self._deadline = time.monotonic() + seconds

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._socket.settimeout(left)
        return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp.close()
        # urllib3 has just given the socket the request's read timeout.
        self.fp = io.BufferedReader(_DeadlineReader(sock, sock.gettimeout() or CONNECT_TIMEOUT))


class _Connection(HTTPConnection):
    response_class = _Response


class _TlsConnection(HTTPSConnection):
    response_class = _Response


class _Pool(HTTPConnectionPool):
    ConnectionCls = _Connection


class _TlsPool(HTTPSConnectionPool):
    ConnectionCls = _TlsConnection
