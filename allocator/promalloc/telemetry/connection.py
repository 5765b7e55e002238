"""The Prometheus HTTP API. Every way in which a query can fail becomes a TelemetryError with its cause."""

import re
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec
import requests
from urllib3 import make_headers

from promalloc.telemetry.limited_http import CONNECT_TIMEOUT, BadReply, LimitedSession, read_body
from promalloc.telemetry.source import TelemetryError

TIMEOUT = 30.0
MAX_BYTES = 64 * 1024 * 1024
_MAX_ERROR_BYTES = 256 * 1024
_MAX_QUOTED = 20_000  # characters of a server's own message that are searched for secrets
# The query engine's remarks on a query, and its count of those that it left out. Prometheus 2 lists them
# all under `warnings`, and Prometheus 3 some. Neither means that a store's data is missing.
_HINT = re.compile(r"(^|: )PromQL (info|warning): |^\d+ more (info |warning )?annotations omitted$")


class QueryRejected(TelemetryError):
    """The server is there, but will not run this query."""


class Series(msgspec.Struct, gc=False):
    """Values stay text, since "+Inf" and "NaN" are no JSON numbers."""

    metric: dict[str, str]
    value: tuple[float, str] | None = None
    values: list[tuple[float, str]] = []


class _Data(msgspec.Struct):
    resultType: str = ""
    result: list[msgspec.Raw] = []


class _Reply(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None
    isPartial: bool = False


_decode_series = msgspec.json.Decoder(Series).decode
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


@dataclass(frozen=True)
class PrometheusAccess:
    """How to reach a Prometheus. Files are read for every query, since secrets rotate."""

    url: str = field(repr=False)
    user: str | None = None
    password_file: Path | None = None
    token_file: Path | None = None
    ca_file: Path | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


class PrometheusClient:
    def __init__(self, access: PrometheusAccess) -> None:
        parts = urlsplit(access.url)
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
        self._access = access
        self._user = access.user or unquote(parts.username or "")
        self._password = unquote(parts.password or "")
        self._http = LimitedSession()
        self._http.verify = str(access.ca_file) if access.ca_file else True

    def query(
        self, expression: str, at: float | None = None, timeout: float | None = None
    ) -> Iterator[Series]:
        """`at` must come from the server's own clock. A malformed series raises only when it is reached."""
        # nocache stops VictoriaMetrics from hiding the last 30 s; partial_response is for Thanos.
        form = {"query": expression, "nocache": "1", "partial_response": "false"}
        if at is not None:
            form["time"] = f"{at:.3f}"
        access, headers = self._access, dict(self._access.headers)
        token = read_secret(access.token_file) if access.token_file else ""
        password = read_secret(access.password_file) if access.password_file else self._password
        if self._user:
            headers.update(make_headers(basic_auth=f"{self._user}:{password}".encode().decode("latin-1")))
        if token:
            headers["authorization"] = bearer(token)
        try:
            timeouts = CONNECT_TIMEOUT, timeout or TIMEOUT
            with self._http.post(
                f"{self.url}/api/v1/query", form, headers=headers, timeout=timeouts
            ) as reply:
                body = _body_of(reply)
        except BadReply as error:
            raise TelemetryError(f"Prometheus at {self.url} {error}") from None
        except (OSError, ValueError) as error:
            if access.ca_file:
                check_ca_file(access.ca_file)
            raise TelemetryError(f"Prometheus at {self.url} {failure_of(error)}") from None
        try:
            return read_reply(reply.status_code, body, f"Prometheus at {self.url}")
        except TelemetryError as error:
            message = _without_secrets(str(error)[:_MAX_QUOTED], [password, token, *headers.values()])
            raise type(error)(f"Prometheus at {self.url} {message[:400]}") from None


def _body_of(reply: requests.Response) -> bytes | bytearray:
    """Returns the body. That of an error is left out if it cannot be read, since the status says more."""
    if reply.status_code == 200:
        return read_body(reply, MAX_BYTES)
    try:
        return read_body(reply, _MAX_ERROR_BYTES)
    except BadReply:
        return b""


def _without_secrets(message: str, values: list[str]) -> str:
    """A gateway's error may repeat a header, with or without the scheme before its credentials."""
    secrets = {secret for value in values for secret in (value, value.partition(" ")[2]) if secret}
    for secret in sorted(secrets, key=len, reverse=True):
        # A short value, such as a tenant's number, is hidden only where it stands alone.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        message = re.sub(pattern, "***", message)
    return " ".join(message.split())


def read_reply(status: int, body: bytes | bytearray, server: str = "Prometheus") -> Iterator[Series]:
    """Decodes one series at a time, since a whole reply in one call would hold up every request."""
    if status in (401, 403):
        raise TelemetryError(f"answered {status}, unauthorised: check the token, password and headers")
    if status == 404 or 300 <= status < 400:
        raise TelemetryError(f"answered {status}: check the URL's scheme and path prefix")
    failure = QueryRejected if status in (400, 422) else TelemetryError
    try:
        reply = msgspec.json.decode(body, type=_Reply)
        if status != 200 or reply.status != "success" or reply.data is None:
            raise failure(f"answered {status}: {reply.error or 'no result'}")
        warnings = [each for each in reply.warnings or () if not _HINT.search(each)]
        if warnings or reply.isPartial:
            raise TelemetryError(f"gave a partial answer: {'; '.join(warnings or ['isPartial'])}")
        if reply.data.resultType not in ("vector", "matrix"):
            raise QueryRejected(f"gave a {reply.data.resultType[:20]} where series were needed")
        return _each_series(reply.data.result, server)
    except _UNDECODABLE:
        what = {503: "it is starting or overloaded", 400: "is it an https URL?"}
        raise failure(
            f"answered {status}, and not with a query's result: {what.get(status, 'check it')}"
        ) from None


def _each_series(result: list[msgspec.Raw], server: str) -> Iterator[Series]:
    try:
        yield from map(_decode_series, result)
    except _UNDECODABLE:
        raise TelemetryError(f"{server} answered 200, and not with a query's result: check it") from None


def failure_of(error: Exception, ca_option: str = "--prometheus-ca-file") -> str:
    """Our own words, because the library's can quote a header."""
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


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return float("nan")
