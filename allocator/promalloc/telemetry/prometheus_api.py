"""Queries the Prometheus HTTP API. Every failure becomes a TelemetryError that names its cause."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec
import requests
from urllib3 import make_headers

from promalloc.model.addresses import is_loopback
from promalloc.telemetry.limited_http import (
    CONNECT_TIMEOUT,
    BadReply,
    LimitedSession,
    bearer,
    check_ca_file,
    describe_failure,
    read_body,
    read_secret,
)
from promalloc.telemetry.source import TelemetryError

TIMEOUT = 30.0
MAX_BYTES = 64 * 1024 * 1024
_MAX_ERROR_BYTES = 256 * 1024
_MAX_QUOTED = 20_000  # characters of a server's own message that are searched for secrets
# PromQL annotations are advice about the query, and do not mean that data is missing. Prometheus 2 lists
# all of them under `warnings`, and Prometheus 3 some.
_ANNOTATION = re.compile(r"(^|: )PromQL (info|warning): |^\d+ more (info |warning )?annotations omitted$")


class QueryRejected(TelemetryError):
    """Means that the server is reachable but refuses this query."""


class TimeSeries(msgspec.Struct, gc=False):
    """Holds one series of a result: `value` for an instant query, `values` for a range selector.

    Values stay text, because "+Inf" and "NaN" are not JSON numbers.
    """

    metric: dict[str, str]
    value: tuple[float, str] | None = None
    values: list[tuple[float, str]] = []


class _QueryData(msgspec.Struct):
    resultType: str = ""
    result: list[msgspec.Raw] = []


class _QueryResponse(msgspec.Struct):
    status: str
    data: _QueryData | None = None
    error: str = ""
    warnings: list[str] | None = None
    isPartial: bool = False


_decode_series = msgspec.json.Decoder(TimeSeries).decode
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


@dataclass(frozen=True)
class PrometheusAccess:
    """Says how to reach a Prometheus. The files are read for every query, so that secrets can rotate."""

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
        if is_loopback(parts.hostname or ""):  # compression would only cost both sides CPU time
            self._http.headers["Accept-Encoding"] = "identity"

    def query(
        self, expression: str, at: float | None = None, timeout: float | None = None
    ) -> Iterator[TimeSeries]:
        """Runs a query and returns its series. `at` is the evaluation time, on the server's clock.

        The series are decoded lazily, so a malformed one raises TelemetryError during the iteration.
        """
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
            raise TelemetryError(f"Prometheus at {self.url} {describe_failure(error)}") from None
        try:
            return read_reply(reply.status_code, body, f"Prometheus at {self.url}")
        except TelemetryError as error:
            message = _without_secrets(str(error)[:_MAX_QUOTED], [password, token, *headers.values()])
            raise type(error)(f"Prometheus at {self.url} {message[:400]}") from None


def _body_of(reply: requests.Response) -> bytes | bytearray:
    """Returns a reply's body. If an error's body cannot be read, it is dropped and the status remains."""
    if reply.status_code == 200:
        return read_body(reply, MAX_BYTES)
    try:
        return read_body(reply, _MAX_ERROR_BYTES)
    except BadReply:
        return b""


def _without_secrets(message: str, values: list[str]) -> str:
    """Masks secrets in a message. A gateway's error may quote a header, with or without its scheme."""
    secrets = {secret for value in values for secret in (value, value.partition(" ")[2]) if secret}
    for secret in sorted(secrets, key=len, reverse=True):
        # A short value, such as a tenant's number, is hidden only where it stands alone.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        message = re.sub(pattern, "***", message)
    return " ".join(message.split())


def read_reply(status: int, body: bytes | bytearray, server: str = "Prometheus") -> Iterator[TimeSeries]:
    """Checks a query's reply and returns its series.

    They are decoded one at a time, because one long call would hold the GIL and delay API requests.
    """
    if status in (401, 403):
        raise TelemetryError(f"answered {status}, unauthorised: check the token, password and headers")
    if status == 404 or 300 <= status < 400:
        raise TelemetryError(f"answered {status}: check the URL's scheme and path prefix")
    failure = QueryRejected if status in (400, 422) else TelemetryError
    try:
        reply = msgspec.json.decode(body, type=_QueryResponse)
        if status != 200 or reply.status != "success" or reply.data is None:
            raise failure(f"answered {status}: {reply.error or 'no result'}")
        warnings = [each for each in reply.warnings or () if not _ANNOTATION.search(each)]
        if warnings or reply.isPartial:
            raise TelemetryError(f"gave a partial answer: {'; '.join(warnings or ['isPartial'])}")
        if reply.data.resultType not in ("vector", "matrix"):
            raise QueryRejected(f"gave a {reply.data.resultType[:20]} where series were needed")
        return _each_series(reply.data.result, server)
    except _UNDECODABLE:
        hints = {503: "it is starting or overloaded", 400: "is it an https URL?"}
        raise failure(
            f"answered {status}, but not with a query result: {hints.get(status, 'check the URL')}"
        ) from None


def _each_series(result: list[msgspec.Raw], server: str) -> Iterator[TimeSeries]:
    try:
        yield from map(_decode_series, result)
    except _UNDECODABLE:
        raise TelemetryError(f"{server} answered 200, but not with a query result: check the URL") from None
