"""Makes HTTP requests with a limit on the time and size of each reply, and reads their credentials."""

import http.client
import io
import socket
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import requests
from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import DecodeError, HTTPError, ReadTimeoutError

from promalloc.model.units import format_size
from promalloc.telemetry.source import TelemetryError

T = TypeVar("T")

CONNECT_TIMEOUT = 5.0
_READ_BYTES = 256 * 1024


class BadReply(Exception):
    """Means that a reply's body could not be read. The message completes "The server ..."."""


class LimitedSession(requests.Session):
    """Makes requests whose read timeout covers the whole reply, from its first header to its last byte.

    It ignores redirects, proxy variables and `.netrc`. Read each reply with `read_body`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.trust_env = False
        self.stream = True
        self.headers["Accept-Encoding"] = "gzip"
        adapter = HTTPAdapter()
        adapter.poolmanager.pool_classes_by_scheme = {"http": _DeadlinePool, "https": _DeadlineTlsPool}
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


def in_background(request: Callable[[], T]) -> Future[T]:
    """Runs a call in a daemon thread. An executor's threads would delay the exit if the call hung."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(request())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="background-call", daemon=True).start()
    return result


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


class _DeadlineResponse(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp.close()
        # urllib3 has just given the socket the request's read timeout.
        self.fp = io.BufferedReader(_DeadlineReader(sock, sock.gettimeout() or CONNECT_TIMEOUT))


class _DeadlineConnection(HTTPConnection):
    response_class = _DeadlineResponse


class _DeadlineTlsConnection(HTTPSConnection):
    response_class = _DeadlineResponse


class _DeadlinePool(HTTPConnectionPool):
    ConnectionCls = _DeadlineConnection


class _DeadlineTlsPool(HTTPSConnectionPool):
    ConnectionCls = _DeadlineTlsConnection


def describe_failure(error: Exception, ca_option: str = "--prometheus-ca-file") -> str:
    """Describes a failed request, in words that complete "The server ...".

    The library's own message is not used, because it can quote a header that holds a secret.
    """
    if isinstance(error, requests.exceptions.SSLError):
        if "CERTIFICATE_VERIFY_FAILED" not in str(error):
            return "fails the TLS handshake: is it an http URL?"
        return f"has a TLS certificate that is not trusted for that name: give its CA with {ca_option}"
    if isinstance(error, requests.Timeout):
        return "does not answer in time"
    if isinstance(error, requests.ConnectionError):
        if "NameResolutionError" in str(error):
            return "has a host name that does not resolve"
        return "cannot be reached: connection " + ("refused" if "refused" in str(error) else "failed")
    return f"cannot be queried ({type(error).__name__}): check its address and files"


def check_ca_file(path: Path) -> None:
    """Raises TelemetryError unless the file holds a certificate."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise TelemetryError(f"{path} holds no certificate in PEM format") from None
    except OSError as error:
        raise TelemetryError(f"{path} cannot be read: {error.strerror}") from None


def bearer(token: str) -> str:
    """Returns the value of an Authorization header, in which the token is sent as UTF-8."""
    return f"Bearer {token}".encode().decode("latin-1")


def read_secret(path: Path) -> str:
    """Returns the password or token in a file. Raises TelemetryError if the file holds none."""
    try:
        secret = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise TelemetryError(f"{path} cannot be read: {error.strerror}") from None
    if not secret or not secret.isprintable() or "\ufffd" in secret:
        raise TelemetryError(f"{path} must hold the secret alone, on one line of UTF-8 text")
    return secret
