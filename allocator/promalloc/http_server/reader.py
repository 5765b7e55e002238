"""From a socket's bytes to whole requests, within the limits on their size."""

import socket
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from io import BytesIO
from urllib.parse import unquote
from wsgiref.types import WSGIEnvironment

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, parse_url

from promalloc.web.failures import too_large
from promalloc.web.parsing import MAX_BODY_BYTES
from promalloc.web.problems import Problem

MAX_HEAD_BYTES = 32 * 1024


@dataclass(slots=True)
class Request:
    method: str = ""  # empty until the head is whole
    target: bytes = b""
    version: str = ""
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    keep_alive: bool = False

    def environ(self) -> WSGIEnvironment:
        try:
            url = parse_url(self.target)
        except HttpParserError:
            raise _broken("its target is not a path") from None
        return {
            **{key: value.decode("latin-1") for name, value in self.headers.items() if (key := _key(name))},
            "REQUEST_METHOD": self.method,
            "SCRIPT_NAME": "",
            "PATH_INFO": unquote(url.path or b"/", "latin-1"),
            "QUERY_STRING": (url.query or b"").decode("latin-1"),
            "SERVER_PROTOCOL": f"HTTP/{self.version}",
            "CONTENT_TYPE": self.headers.get(b"content-type", b"").decode("latin-1"),
            "CONTENT_LENGTH": str(len(self.body)),
            "wsgi.version": (1, 0),
            "wsgi.input": BytesIO(self.body),
            "wsgi.errors": sys.stderr,
            "wsgi.multithread": True,
            "wsgi.multiprocess": False,
            "wsgi.run_once": False,
        }

    def head_without_upgrade(self) -> bytes:
        lines = [name + b": " + value for name, value in self.headers.items() if name != b"upgrade"]
        first = b"%s %s HTTP/%s" % (self.method.encode(), self.target, self.version.encode())
        return b"\r\n".join([first, *lines, b"", b""])


class RequestReader:
    """Yields requests until the client closes, or raises a Problem. The parser calls the `on_` methods."""

    def __init__(self, client: socket.socket) -> None:
        self._socket = client
        self._parser = HttpRequestParser(self)
        self._request = Request()
        self._whole: deque[Request] = deque()
        self._head_room = MAX_HEAD_BYTES

    def __iter__(self) -> Iterator[Request]:
        while data := self._socket.recv(self._head_room):
            self._head_room -= len(data)
            problem = self._feed(data)
            while self._whole:
                yield self._whole.popleft()
            if problem:
                raise problem
            if self._head_room <= 0:
                raise _broken(f"its address and headers may have at most {MAX_HEAD_BYTES // 1024}KiB")
            if self._request.method and self._request.headers.pop(b"expect", b"").lower() == b"100-continue":
                self._socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _feed(self, data: bytes) -> Problem | None:
        while True:
            try:
                self._parser.feed_data(data)
                return None
            except HttpParserError as error:
                return error.__context__ if isinstance(error.__context__, Problem) else _broken(str(error))
            except HttpParserUpgrade as upgrade:
                if b"upgrade" not in self._request.headers:
                    return _broken("this is not a proxy")
                # Java and `curl --http2` offer HTTP/2 in this way, and the parser stops short of the body.
                data = self._request.head_without_upgrade() + data[upgrade.args[0] :]
                self._parser, self._request = HttpRequestParser(self), Request()

    def on_url(self, part: bytes) -> None:
        self._request.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._request.method:  # else it is a trailer
            headers, name, value = self._request.headers, name.lower(), value.strip()
            headers[name] = headers[name] + b", " + value if name in headers else value

    def on_headers_complete(self) -> None:
        request, parser = self._request, self._parser
        if int(request.headers.get(b"content-length", b"").lstrip(b"0") or 0) > MAX_BODY_BYTES:
            raise too_large()
        request.method, request.version = parser.get_method().decode(), parser.get_http_version()
        request.keep_alive = request.version == "1.1" and parser.should_keep_alive()
        self._head_room = MAX_HEAD_BYTES  # now for chunk sizes and trailers

    def on_body(self, part: bytes) -> None:
        self._head_room += len(part)
        self._request.body += part
        if len(self._request.body) > MAX_BODY_BYTES:
            raise too_large()

    def on_message_complete(self) -> None:
        if not self._parser.should_upgrade():
            self._whole.append(self._request)
            self._request, self._head_room = Request(), MAX_HEAD_BYTES


@lru_cache(maxsize=64)
def _key(header: bytes) -> str | None:
    if b"_" in header or header == b"transfer-encoding":  # X_A must not pass for X-A
        return None
    return "HTTP_" + header.decode().upper().replace("-", "_")


def _broken(reason: str) -> Problem:
    return Problem("invalid_request", f"The HTTP request was refused: {reason}.")
