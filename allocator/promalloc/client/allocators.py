"""One call to whichever allocator answers. Every call of the client is safe to repeat."""

import os
import re
import ssl
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests

from promalloc.client.errors import Json, PromallocError, Refused, Unreachable

DEFAULT_URL = "http://127.0.0.1:10836"
_ROUND_PAUSES = (0, 0.2, 0.8)
_CONNECT_TIMEOUT = 5.0
_RATE_LIMIT_PATIENCE = 5.0
_REPLY_KEYS = (
    {"lease", "state"},
    {"name", "drained"},
    {"address", "since"},
    {"forgotten"},
    {"telemetry", "warnings"},
    {"usage", "as_of"},
    *({kind, "next"} for kind in ("leases", "nodes", "events", "newcomers")),
)


class Reply(NamedTuple):
    body: Json
    retry_after: float | None


class _Failure(NamedTuple):
    """Of one allocator. Another may do better."""

    cause: str | Refused | None  # None if it was silent
    may_pass: bool = False


class Allocators:
    """Allocators that share a database. Calls go to the one that answered last."""

    def __init__(self, urls: str | Sequence[str] | None, token: str | None, timeout: float) -> None:
        self.urls = _split(urls or "") or _split(os.environ.get("PROMALLOC_URL", "")) or (DEFAULT_URL,)
        self.current = self.urls[0]
        self.timeout = timeout
        self._all_valid = all(map(_is_valid, self.urls))
        token = (token or os.environ.get("PROMALLOC_TOKEN") or "").strip()
        self.has_token = bool(token)
        self._authorization = {"Authorization": f"Bearer {token}"} if token else {}

    def call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: Mapping[str, str | None] | None = None,
        headers: dict[str, str] | None = None,
        timeout: float | None = None,
    ) -> Reply:
        headers = (headers or {}) | self._authorization
        self._check(headers)
        timeout = timeout or self.timeout
        options = {
            "json": body,
            "params": query,
            "headers": headers,
            "timeout": (min(timeout, _CONNECT_TIMEOUT), timeout),
        }
        first = self.urls.index(self.current)
        failures = dict.fromkeys(self.urls[first:] + self.urls[:first], _Failure(None))
        for pause in _ROUND_PAUSES:
            time.sleep(pause)
            for url in failures:
                outcome = _try(method, url, path, options)
                if isinstance(outcome, _Failure):
                    failures[url] = outcome
                    continue
                self.current = url
                if isinstance(outcome, Refused):
                    raise outcome
                return outcome
            if not any(failure.may_pass for failure in failures.values()):
                break
        raise _as_error(failures)

    def _check(self, headers: dict[str, str]) -> None:
        if not self._all_valid:
            raise PromallocError(
                f"an allocator's URL is not valid: write one like {DEFAULT_URL}, with commas between several"
            )
        if not all(map(_fits_a_header, headers.values())):
            raise PromallocError(
                "a token or idempotency key must be printable ASCII, with no space at its ends"
            )


def _try(method: str, url: str, path: str, options: dict[str, Any]) -> Reply | Refused | _Failure:
    patience = _RATE_LIMIT_PATIENCE
    try:
        while (reply := _send(method, url + path, options)).status_code == 429:
            pause = _retry_after(reply) or 1
            if pause > patience or _body(reply).get("code") == "queue_full":
                break
            time.sleep(pause)
            patience -= pause
    except requests.exceptions.InvalidJSONError:
        raise PromallocError("a request cannot hold NaN or infinity") from None
    except requests.exceptions.SSLError as error:
        return _Failure(_tls_trouble(url, error), may_pass=True)
    except requests.RequestException:
        return _Failure(None, may_pass=True)
    return _read(url, reply)


def _send(method: str, url: str, options: dict[str, Any]) -> requests.Response:
    with requests.Session() as http:
        http.trust_env = False  # no proxy or .netrc that the user did not name
        if url.lower().startswith("https:") and (authority := os.environ.get("SSL_CERT_FILE")):
            _check_authority(authority)
            http.verify = authority
        return http.request(method, url, allow_redirects=False, **options)


def _check_authority(path: str) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        cause = "holds no certificate in PEM form" if isinstance(error, ssl.SSLError) else "cannot be read"
        raise PromallocError(f"SSL_CERT_FILE names {path}, which {cause}") from None


def _read(url: str, reply: requests.Response) -> Reply | Refused | _Failure:
    body, status = _body(reply), reply.status_code
    if status in (200, 201, 202) and any(keys <= body.keys() for keys in _REPLY_KEYS):
        return Reply(body, _retry_after(reply))
    if status >= 400 and isinstance(body.get("code"), str):
        refusal = Refused(body, _retry_after(reply))
        return _Failure(refusal) if status == 503 else refusal
    cut_short = not body and "json" in reply.headers.get("Content-Type", "")
    cause = f"{_address(url)} answered {status}, but not as an allocator: check the URL"
    return _Failure(cause, may_pass=status >= 500 or cut_short)


def _as_error(failures: dict[str, _Failure]) -> PromallocError:
    causes = [failure.cause for failure in failures.values() if failure.cause]
    for cause in causes:
        if isinstance(cause, Refused):
            return cause
    if silent := [_address(url) for url, failure in failures.items() if not failure.cause]:
        mend = "start one with `promalloc up`, or set PROMALLOC_URL"
        causes.append(f"no allocator answers at {' or '.join(silent)}: {mend}")
    return Unreachable("; ".join(map(str, causes)))


def _tls_trouble(url: str, error: Exception) -> str:
    if found := re.search(r"certificate verify failed: ([^(]*)", str(error)):
        why = found[1].replace("\\", "").rstrip(". ")
        return (
            f"the certificate of {_address(url)} is not trusted ({why}): "
            "set SSL_CERT_FILE to the file of its CA, and use a host name that the certificate has"
        )
    return f"TLS with {_address(url)} failed: check that it serves https, and not http"


def _body(reply: requests.Response) -> Json:
    try:
        body = reply.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}


def _retry_after(reply: requests.Response) -> float | None:
    seconds = reply.headers.get("Retry-After", "")
    return float(seconds) if seconds.isdecimal() else None


def _split(urls: str | Sequence[str]) -> tuple[str, ...]:
    words = (word.strip().rstrip("/") for word in (urls.split(",") if isinstance(urls, str) else urls))
    return tuple(dict.fromkeys(word if "://" in word else f"http://{word}" for word in words if word))


def _is_valid(url: str) -> bool:
    try:
        requests.Request("GET", url).prepare()
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool((parts.hostname or "").encode("idna"))
    except ValueError:
        return False


def _address(url: str) -> str:
    """Without a password."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _fits_a_header(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isprintable() and value.strip() == value
