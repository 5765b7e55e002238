"""Serves a WSGI app with granian, in this process: one thread for network I/O, and one for each request.

granian's public servers either fork a worker process or cannot run WSGI, and the app must share a process
with the service. So this module starts granian's WSGI worker directly, which ties it to one minor version.
"""

import asyncio
import logging
import os
import socket
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple, Self
from wsgiref.types import WSGIApplication, WSGIEnvironment

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from granian import _granian
from granian.http import HTTP1Settings, HTTP2Settings

from promalloc.web import connections
from promalloc.web.errors import HttpProblem, error_response
from promalloc.web.schemas.parsing import MAX_BODY_BYTES, body_limit, body_too_large
from promalloc_exporter.tls import CertificateError, server_context

MAX_HEAD_BYTES = 32 * 1024
STOP_SECONDS = 1.0
_BACKLOG = 4096
_WSGI_CONSTANTS = {
    "SCRIPT_NAME": "",
    "wsgi.version": (1, 0),
    "wsgi.errors": sys.stderr,
    "wsgi.multithread": True,
    "wsgi.multiprocess": False,
    "wsgi.run_once": False,
}


class TlsFiles(NamedTuple):
    """The PEM files of the server's certificate chain and private key."""

    certificate: Path
    key: Path

    @classmethod
    def checked(cls, certificate: Path | None, key: Path | None) -> Self | None:
        """Checks --tls-cert and --tls-key, because granian aborts the process on files that it cannot use."""
        server_context(certificate, key)
        if certificate is None or key is None:
            return None
        if not _is_supported(certificate.read_bytes()):
            raise CertificateError(
                f"{certificate} is of a kind that the allocator cannot serve: use an X.509 v3 certificate "
                "whose key is RSA of 2048, 3072 or 4096 bits, ECDSA on P-256 or P-384, or Ed25519"
            )
        return cls(certificate, key)


def _is_supported(chain: bytes) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(chain)
        key = certificate.public_key()
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        return False
    if certificate.version is not x509.Version.v3:
        return False
    if isinstance(key, rsa.RSAPublicKey):
        is_plain_rsa = certificate.public_key_algorithm_oid == x509.PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5
        return is_plain_rsa and key.key_size in (2048, 3072, 4096) and key.public_numbers().e >= 65537
    if isinstance(key, ec.EllipticCurvePublicKey):
        return isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1)
    return isinstance(key, ed25519.Ed25519PublicKey)


@contextmanager
def serving(app: WSGIApplication, listener: socket.socket, tls: TlsFiles | None = None) -> Iterator[None]:
    """Serves `app` until the block ends, then closes `listener`. Running requests may finish first."""
    limit, stopping, stopped = connections.connection_limit(), threading.Event(), threading.Event()
    reaper = connections.ConnectionReaper(listener.getsockname()[1], limit)
    stop_signal = _granian.WorkerSignal()
    stop_signal.add_cb(stopped.set)
    _start_worker(app, listener, tls, limit, stop_signal)
    try:
        threading.Thread(target=reaper.run, args=[stopping], name="connection-reaper", daemon=True).start()
        yield
    finally:
        stopping.set()
        listener.close()
        stop_signal.set()
        if not stopped.wait(STOP_SECONDS):
            reaper.close_all()
            stopped.wait(STOP_SECONDS)


def _start_worker(
    app: WSGIApplication, listener: socket.socket, tls: TlsFiles | None, limit: int, stop_signal: object
) -> None:
    native: Any = _granian  # its type stubs do not match these constructors
    logging.getLogger("_granian").setLevel(logging.WARNING)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
    worker = native.WSGIWorker(
        worker_id=1,
        sock=(None, native.SocketHolder(os.dup(listener.fileno()), False, _BACKLOG)),
        ipc=None,
        backpressure=limit,
        py_threads=limit,  # so that long polls and stalled bodies never use up the threads
        http_mode="1",
        http1_opts=HTTP1Settings(
            header_read_timeout=round(connections.KEEP_ALIVE_SECONDS * 1000),
            max_buffer_size=2 * MAX_HEAD_BYTES,
        ),
        http2_opts=HTTP2Settings(),
        ssl_enabled=tls is not None,
        ssl_cert=tls and str(tls.certificate),
        ssl_key=tls and str(tls.key),
        ssl_protocol_min="tls1.2",
    )
    with closing(asyncio.new_event_loop()) as loop:  # granian needs one, but never runs it for WSGI
        scheduler = native.CallbackScheduler(loop, partial(_handle_request, app), None, None, None)
        worker.serve_mtr(scheduler, loop, stop_signal)


def _handle_request(app: WSGIApplication, connection: Any, environ: WSGIEnvironment) -> None:
    """Reads one request within the size limits, and sends the app's reply."""
    body_stream = environ["wsgi.input"]
    try:
        _check_head_size(environ)
        body = _read_body(environ)
        environ.update(_WSGI_CONSTANTS, CONTENT_LENGTH=str(len(body)))
        environ["wsgi.input"] = BytesIO(body)
        _send_reply(app, connection, environ)
    except Exception as error:
        response = error_response(error, environ)
        response.headers["Connection"] = "close"
        _send_reply(response, connection, environ)
        # Closing with input unread would reset the connection before the client has seen the reply.
        while "HTTP_EXPECT" not in environ and body_stream.read(MAX_BODY_BYTES):
            pass


def _check_head_size(environ: WSGIEnvironment) -> None:
    size = len(environ["PATH_INFO"]) + len(environ["QUERY_STRING"])
    size += sum(len(name) + len(value) for name, value in environ.items() if name.startswith("HTTP_"))
    if size > MAX_HEAD_BYTES:
        raise HttpProblem(
            "invalid_request", f"The URL and headers may have at most {MAX_HEAD_BYTES // 1024}KiB."
        )


def _read_body(environ: WSGIEnvironment) -> bytes:
    length, chunked = int(environ.get("CONTENT_LENGTH") or 0), "HTTP_TRANSFER_ENCODING" in environ
    if length > (limit := body_limit(environ)):
        raise body_too_large(environ)
    body: bytes = environ["wsgi.input"].read(limit + 1 if chunked else length)
    if len(body) > limit:
        raise body_too_large(environ)
    if not chunked and len(body) < length:
        raise HttpProblem("invalid_request", "The body is shorter than its Content-Length.")
    environ.pop("HTTP_TRANSFER_ENCODING", None)
    return body


def _send_reply(app: WSGIApplication, connection: Any, environ: WSGIEnvironment) -> None:
    """Hands granian the whole reply at once, so that a client that reads slowly holds no thread."""
    head: list[Any] = []

    def start_response(status: str, headers: list[tuple[str, str]], exc_info: object = None) -> Any:
        head[:] = int(status[:3]), [("Server", "promalloc"), *headers]

    chunks: Iterable[bytes] = app(environ, start_response)
    try:
        body = b"".join(chunks)
        connection.response_bytes(*head, body)
    finally:
        if hasattr(chunks, "close"):
            chunks.close()
