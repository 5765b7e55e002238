"""Sends HTTP requests to the allocators, with retries and failover. Every request is safe to repeat."""

import os
import re
import ssl
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
from urllib3.exceptions import ProtocolError

from promalloc.client.errors import Json, PromallocError, Refused, Unreachable
from promalloc.client.settings import setting

DEFAULT_URL = "http://127.0.0.1:10836"
_ROUND_DELAYS = (0, 0.2, 0.8)
_CONNECT_TIMEOUT = 5.0
_RATE_LIMIT_TIMEOUT = 5.0
# How proxies such as nginx, Go's server and Apache answer plain HTTP on a TLS port.
_NEEDS_TLS = re.compile(r"to HTTPS port|to an HTTPS server|SSL-enabled server port")
# Every successful reply has one of these sets of keys. Anything else came from another kind of server.
_REPLY_KEYS = (
    {"lease", "state"},
    {"reservation", "start"},
    {"name", "drained"},
    {"address", "since"},
    {"forgotten"},
    {"warnings"},
    {"waste"},
    {"trouble"},
    {"sections", "requests"},
    {"id", "role"},
    {"needs_token"},
    {"usage", "as_of"},
    *({kind, "next"} for kind in ("leases", "nodes", "events", "newcomers", "reservations", "tokens")),
)


class ApiReply(NamedTuple):
    body: Json
    retry_after: float | None


class _FailedAttempt(NamedTuple):
    """A failed request to one allocator, which another allocator may still answer."""

    cause: str | Refused | None  # None if there was no response
    retryable: bool = False


class _CaFile(NamedTuple):
    """A file of trusted CA certificates, and the argument or variable that named it."""

    setting: str
    path: str


class Transport:
    """Sends each request to one of several allocators, starting with the last that worked."""

    def __init__(
        self,
        urls: str | Sequence[str] | None,
        token: str | None,
        timeout: float,
        ca_file: str | os.PathLike[str] | None = None,
        use_settings: bool = True,
    ) -> None:
        default = setting if use_settings else lambda _: None
        self._ca_file = _find_ca_file(ca_file, use_settings)
        # A caller who gives the allocator's CA expects TLS, so the token must not be sent unencrypted.
        scheme = "https" if self._ca_file and self._ca_file.setting != "SSL_CERT_FILE" else "http"
        self.urls = (
            _split_urls(urls or "", scheme) or _split_urls(default("url") or "", scheme) or (DEFAULT_URL,)
        )
        self.current = self.urls[0]
        self.timeout = timeout
        self._all_valid = all(map(_is_valid_url, self.urls))
        self.token = token = (token or default("token") or "").strip()
        self.ca_file = self._ca_file.path if self._ca_file else None
        self._authorization = {"Authorization": f"Bearer {token}"} if token else {}

    def call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: Mapping[str, str | None] | None = None,
        headers: dict[str, str] | None = None,
        timeout: float | None = None,
    ) -> ApiReply:
        """Returns the first reply, trying each allocator in turn for up to three rounds.

        Raises Refused if an allocator refuses the request, and Unreachable if none answers.
        """
        headers = (headers or {}) | self._authorization
        self._validate(headers)
        timeout = timeout or self.timeout
        options = {
            "json": body,
            "params": query,
            "headers": headers,
            "timeout": (min(timeout, _CONNECT_TIMEOUT), timeout),
        }
        first = self.urls.index(self.current)
        failures = dict.fromkeys(self.urls[first:] + self.urls[:first], _FailedAttempt(None))
        for delay in _ROUND_DELAYS:
            time.sleep(delay)
            for url in failures:
                outcome = _attempt(method, url, path, options, self._ca_file)
                if isinstance(outcome, _FailedAttempt):
                    failures[url] = outcome
                    continue
                self.current = url
                if isinstance(outcome, Refused):
                    raise outcome
                return outcome
            if not any(failure.retryable for failure in failures.values()):
                break
        raise _as_error(failures)

    def _validate(self, headers: dict[str, str]) -> None:
        if not self._all_valid:
            raise PromallocError(
                f"an allocator's URL is not valid: write one like {DEFAULT_URL}, with commas between several"
            )
        if not all(map(_is_valid_header, headers.values())):
            raise PromallocError(
                "a token or idempotency key must be printable ASCII, with no space at its ends"
            )


def _attempt(
    method: str, url: str, path: str, options: dict[str, Any], ca_file: _CaFile | None
) -> ApiReply | Refused | _FailedAttempt:
    """Sends a request to one allocator, and waits briefly if it is rate limited."""
    budget = _RATE_LIMIT_TIMEOUT
    try:
        while (reply := _send(method, url + path, options, ca_file)).status_code == 429:
            delay = _retry_after(reply) or 1
            if delay > budget or _body(reply).get("code") == "queue_full":
                break
            time.sleep(delay)
            budget -= delay
    except requests.exceptions.InvalidJSONError:
        raise PromallocError("a request cannot contain NaN or infinity") from None
    except requests.exceptions.SSLError as error:
        return _FailedAttempt(_describe_tls_error(url, error, ca_file), retryable=True)
    except requests.RequestException as error:
        if not _is_https(url) and error.args and isinstance(error.args[0], ProtocolError):
            cause = f"{_redacted(url)} closed the connection with no answer"
            return _FailedAttempt(f"{cause}. If it serves TLS, {_https_advice(url)}", retryable=True)
        return _FailedAttempt(None, retryable=True)
    return _parse_response(url, reply)


def _send(method: str, url: str, options: dict[str, Any], ca_file: _CaFile | None) -> requests.Response:
    with requests.Session() as http:
        http.trust_env = False  # or a proxy would see the token, and ~/.netrc would replace it
        if ca_file and _is_https(url):
            _check_ca_file(ca_file)
            http.verify = ca_file.path
        return http.request(method, url, allow_redirects=False, **options)


def _find_ca_file(argument: str | os.PathLike[str] | None, use_settings: bool) -> _CaFile | None:
    settings = {"ca_file": os.fspath(argument or "")}
    if use_settings:
        settings["PROMALLOC_CA_FILE"] = os.environ.get("PROMALLOC_CA_FILE", "").strip()
        settings["ca_file in the settings"] = setting("ca_file") or ""
        settings["SSL_CERT_FILE"] = os.environ.get("SSL_CERT_FILE", "")
    for name, path in settings.items():
        if path:
            # The path is made absolute, so that renewals still work after a chdir.
            return _CaFile(name, str(Path(os.path.expanduser(path)).absolute()))  # noqa: PTH111
    return None


def _check_ca_file(ca_file: _CaFile) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca_file.path)
    except OSError as error:
        cause = "holds no certificate in PEM form" if isinstance(error, ssl.SSLError) else "cannot be read"
        raise PromallocError(
            f"{ca_file.setting} names {ca_file.path}, which {cause}: "
            "give it the certificate of the allocator's CA, which its operator has"
        ) from None


def _parse_response(url: str, reply: requests.Response) -> ApiReply | Refused | _FailedAttempt:
    body, status = _body(reply), reply.status_code
    if status in (200, 201, 202) and any(keys <= body.keys() for keys in _REPLY_KEYS):
        return ApiReply(body, _retry_after(reply))
    if status == 400 and not _is_https(url) and _NEEDS_TLS.search(reply.text):
        return _FailedAttempt(f"{_redacted(url)} takes only TLS: {_https_advice(url)}")
    if status >= 400 and isinstance(body.get("code"), str):
        refusal = Refused(body, _retry_after(reply))
        return _FailedAttempt(refusal) if status == 503 else refusal
    is_truncated = not body and "json" in reply.headers.get("Content-Type", "")
    cause = f"{_redacted(url)} answered {status}, but not as an allocator: check the URL"
    return _FailedAttempt(cause, retryable=status >= 500 or is_truncated)


def _as_error(failures: dict[str, _FailedAttempt]) -> PromallocError:
    """Returns the most informative error: an allocator's own refusal, or else every connection failure."""
    causes = [failure.cause for failure in failures.values() if failure.cause]
    for cause in causes:
        if isinstance(cause, Refused):
            return cause
    if silent := [_redacted(url) for url, failure in failures.items() if not failure.cause]:
        advice = "start one with `promalloc up`, or set PROMALLOC_URL"
        causes.append(f"no allocator answers at {' or '.join(silent)}: {advice}")
    return Unreachable("; ".join(map(str, causes)))


def _describe_tls_error(url: str, error: Exception, ca_file: _CaFile | None) -> str:
    """Explains why the TLS handshake failed, and how to fix it."""
    address = _redacted(url)
    found = re.search(r"certificate verify failed: ([^(]*)", str(error))
    if not found:
        plain = "http://" + address.partition("://")[2]
        return f"TLS with {address} failed. If that port serves plain HTTP, use {plain} as the URL"
    why = found[1].replace("\\", "").rstrip(". ")
    if "mismatch" in why:
        advice = (
            "put a name or address that the certificate has in the URL, or ask its operator to add this one"
        )
    elif "expired" in why or "not yet valid" in why:
        advice = "check this machine's clock, or ask the allocator's operator for a new certificate"
    elif ca_file:
        advice = (
            f"it was not signed by a CA in {ca_file.path}, which {ca_file.setting} names. "
            "Set PROMALLOC_CA_FILE to the certificate of the allocator's CA, which its operator has"
        )
    else:
        advice = "set PROMALLOC_CA_FILE to the certificate of the allocator's CA, which its operator has"
    return f"the certificate of {address} is not trusted ({why}): {advice}"


def _https_advice(url: str) -> str:
    return f"use https://{_redacted(url).partition('://')[2]} as the URL"


def _is_https(url: str) -> bool:
    return url.lower().startswith("https:")


def _body(reply: requests.Response) -> Json:
    try:
        body = reply.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}


def _retry_after(reply: requests.Response) -> float | None:
    seconds = reply.headers.get("Retry-After", "")
    return float(seconds) if seconds.isdecimal() else None


def _split_urls(urls: str | Sequence[str], scheme: str) -> tuple[str, ...]:
    words = (word.strip().rstrip("/") for word in (urls.split(",") if isinstance(urls, str) else urls))
    return tuple(dict.fromkeys(word if "://" in word else f"{scheme}://{word}" for word in words if word))


def _is_valid_url(url: str) -> bool:
    try:
        requests.Request("GET", url).prepare()
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool((parts.hostname or "").encode("idna"))
    except ValueError:
        return False


def _redacted(url: str) -> str:
    """Returns the URL without its user name and password."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _is_valid_header(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isprintable() and value.strip() == value
