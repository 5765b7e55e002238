"""Implements --announce, which registers this exporter with an allocator and repeats that every minute."""

import http.client
import json
import logging
import os
import random
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from http import HTTPStatus
from pathlib import Path
from urllib.parse import SplitResult

from promalloc_exporter.access import TokenError, read_token, validate_token
from promalloc_exporter.host.address import WILDCARD_HOSTS
from promalloc_exporter.text import describe_error, printable
from promalloc_exporter.tls import CertificateError, client_context

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 1.0
REPEAT_SECONDS = 60.0
TIMEOUT_SECONDS = 10.0
MAX_REPLY_BYTES = 65536

_STATE_DESCRIPTIONS = {
    "pending": "pending, until an operator accepts it",
    "accepted": "accepted",
    "rejected": "rejected by an operator",
}


class AnnounceError(Exception):
    """An announcement failed. The message says why, in one line for the log."""


class Announcer:
    """Posts this node's name and port to an allocator from a background thread, with backoff on failure."""

    def __init__(
        self,
        url: SplitResult,
        node: str,
        listen_host: str,
        port: int,
        token_file: Path | None = None,
        ca_file: Path | None = None,
    ) -> None:
        self._url = url
        self._token_file = token_file
        self._ca_file = ca_file
        self._body = json.dumps({"node": node, "port": port}).encode()
        # The allocator will scrape the address that the call comes from, so call from the listening address.
        # "::" listens on IPv4 as well, and binding to it would rule out an IPv4 allocator.
        self._source = None if listen_host == "::" else (listen_host, 0)
        is_wildcard = listen_host in WILDCARD_HOSTS
        self._source_hint = "" if is_wildcard else f" (calling from {listen_host}, the address of --listen)"
        self._last_message = ""

    def start(self) -> None:
        threading.Thread(target=self._run, name="announce", daemon=True).start()

    def _run(self) -> None:
        for delay in self.rounds():
            time.sleep(delay * random.uniform(0.8, 1.2))  # jitter spreads out nodes that boot together

    def rounds(self) -> Iterator[float]:
        """Sends one announcement per iteration, and yields the seconds to wait before the next."""
        retry = FIRST_RETRY_SECONDS
        while True:
            try:
                status = self._announce()
            except AnnounceError as error:
                self._log_change(
                    logging.WARNING, f"cannot announce to {self._url.geturl()}, and will retry: {error}"
                )
                yield retry
                retry = min(2 * retry, REPEAT_SECONDS)
            else:
                self._log_change(logging.INFO, f"announced to {self._url.geturl()} as {status}")
                retry = FIRST_RETRY_SECONDS
                yield REPEAT_SECONDS

    def _announce(self) -> str:
        """Sends one announcement, and returns the node's address and state as text for the log."""
        status, body = self._post()
        try:
            reply = json.loads(body)
        except (ValueError, RecursionError):
            reply = None
        match status, reply:
            case HTTPStatus.OK, {"address": str(address), "state": str(state)}:
                return _one_line(f"{address}: {_STATE_DESCRIPTIONS.get(state, state)}")
            case HTTPStatus.TOO_MANY_REQUESTS, {"code": "rate_limited"}:
                raise AnnounceError(
                    "either its list is full of pending nodes that an operator must accept or reject, "
                    "or this host is over its rate limit"
                )
            case HTTPStatus.UNAUTHORIZED, {"code": "unauthenticated"}:
                raise AnnounceError(
                    "it needs a valid token of the role node; give one in --token-file or PROMALLOC_TOKEN"
                )
            case _, {"code": str(code), "detail": str(detail)}:
                raise AnnounceError(_one_line(f"HTTP {status} {code}: {detail}"))
        hint = (
            "redirects are not followed"
            if status // 100 == 3
            else "the reply is not from a promalloc allocator"
        )
        raise AnnounceError(f"HTTP {status}; {hint}, so check --announce")

    def _post(self) -> tuple[int, bytes]:
        path = f"{self._url.path.rstrip('/')}/announce"
        headers = {"Content-Type": "application/json"}
        try:
            if token := self._token():
                headers["Authorization"] = f"Bearer {token}"
            with closing(self._connection()) as connection:
                connection.request("POST", path, self._body, headers)
                response = connection.getresponse()
                return response.status, response.read(MAX_REPLY_BYTES)
        except (TokenError, CertificateError) as error:
            raise AnnounceError(str(error)) from None
        except ssl.SSLCertVerificationError as error:
            raise AnnounceError(
                f"its certificate is not trusted ({_one_line(describe_error(error))}); give the CA that "
                "signed it with --ca-file, and use a name or address that the certificate lists in --announce"
            ) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise AnnounceError(_one_line(describe_error(error)) + self._source_hint) from None

    def _connection(self) -> http.client.HTTPConnection:
        # urllib is avoided because it would pass the token on to a proxy or to the target of a redirect.
        host, source = self._url.netloc, self._source
        if self._url.scheme == "http":
            return http.client.HTTPConnection(host, timeout=TIMEOUT_SECONDS, source_address=source)
        context = client_context(self._ca_file)
        return http.client.HTTPSConnection(
            host, timeout=TIMEOUT_SECONDS, source_address=source, context=context
        )

    def _token(self) -> str:
        if self._token_file:
            return read_token(self._token_file)
        return validate_token(os.environ.get("PROMALLOC_TOKEN", ""), source="PROMALLOC_TOKEN")

    def _log_change(self, level: int, message: str) -> None:
        if message != self._last_message:
            self._last_message = message
            log.log(level, "%s", message)


def _one_line(text: str) -> str:
    """Shortens text from the network and removes its control characters, so that it is safe to log."""
    return printable(text[:300])
