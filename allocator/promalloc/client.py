"""A small client for the HTTP API. Requests and replies are the API's own JSON."""

import getpass
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, urlsplit

import requests

log = logging.getLogger(__name__)
DEFAULT_URL = "http://127.0.0.1:10836"
_RETRY_PAUSES = (0.2, 0.8)
_REPLY_KEYS = (
    {"lease", "state"},
    {"name", "drained"},
    {"address", "since"},
    {"forgotten"},
    {"telemetry", "warnings"},
    *({kind, "next"} for kind in ("leases", "nodes", "events", "newcomers")),
)

Json = dict[str, Any]


class PromallocError(Exception):
    pass


class Unreachable(PromallocError):
    """No allocator answered."""


class Refused(PromallocError):
    """The allocator answered with a problem. `code` is stable, and `problem` is the whole reply."""

    def __init__(self, problem: Json, retry_after: float | None = None) -> None:
        super().__init__(problem, retry_after)
        self.problem = problem
        self.code: str = problem["code"]
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.code}: {self.problem.get('detail')}"


class HeldLease:
    """A lease that is being renewed. `lost` is set once it can no longer be: stop the job then."""

    def __init__(self, reply: Json) -> None:
        self.id: str = reply["lease"]
        self.head: Json = reply["head"]
        self.members: list[Json] = reply["members"]
        self.lost = threading.Event()


class Client:
    """`url` and `token` default to PROMALLOC_URL and PROMALLOC_TOKEN. Threads may share one client."""

    def __init__(self, url: str | None = None, token: str | None = None, timeout: float = 30) -> None:
        url = (url or os.environ.get("PROMALLOC_URL") or DEFAULT_URL).strip().rstrip("/")
        self._url = url if "://" in url else f"http://{url}"
        self._token = (token or os.environ.get("PROMALLOC_TOKEN") or "").strip()
        self._timeout = timeout

    def allocate(self, /, *, idempotency_key: str | None = None, **request: Any) -> Json:
        """Takes the fields of POST /allocate. `user` defaults to the login name."""
        return self._new_lease("/allocate", request, idempotency_key)

    def adopt(self, /, *, idempotency_key: str | None = None, **request: Any) -> Json:
        """Takes the fields of POST /adopt. `user` defaults to the login name."""
        return self._new_lease("/adopt", request, idempotency_key)

    def renew(self, lease: str, ttl: str | None = None) -> Json:
        return self._call("POST", f"/leases/{_segment(lease)}/renew", {"ttl": ttl})

    def release(self, lease: str, stopped: bool = False) -> Json:
        """`stopped` says that the job's processes have gone, so that its cards need not settle."""
        return self._call("DELETE", f"/leases/{_segment(lease)}", query={"stopped": str(stopped).lower()})

    def release_member(self, lease: str, member: str, stopped: bool = False) -> Json:
        path = f"/leases/{_segment(lease)}/members/{_segment(member)}"
        return self._call("DELETE", path, query={"stopped": str(stopped).lower()})

    def leases(self, **filters: str | None) -> list[Json]:
        return self._all_pages("leases", filters)

    def nodes(self, **filters: str | None) -> list[Json]:
        return self._all_pages("nodes", filters)

    def get_lease(self, lease: str) -> Json:
        return self._call("GET", f"/leases/{_segment(lease)}")

    def get_node(self, name: str) -> Json:
        return self._call("GET", f"/nodes/{_segment(name)}")

    def drain(self, node: str, reason: str | None = None, gpu: int | str | None = None) -> Json:
        return self._call("POST", f"/nodes/{_segment(node)}/drain", {"reason": reason, "gpu": gpu})

    def undrain(self, node: str, gpu: int | str | None = None) -> Json:
        return self._call(
            "DELETE", f"/nodes/{_segment(node)}/drain", query={"gpu": None if gpu is None else str(gpu)}
        )

    def forget(self, node: str) -> Json:
        return self._call("DELETE", f"/nodes/{_segment(node)}")

    def events(self, **filters: str | None) -> list[Json]:
        return self._all_pages("events", filters)

    def newcomers(self) -> list[Json]:
        return self._all_pages("newcomers", {})

    def accept(self, newcomer: str) -> Json:
        return self._call("POST", f"/newcomers/{_segment(newcomer)}/accept")

    def reject(self, newcomer: str) -> Json:
        return self._call("POST", f"/newcomers/{_segment(newcomer)}/reject")

    def ready(self) -> Json:
        return self._call("GET", "/-/ready")

    @contextmanager
    def lease(self, /, *, stopped: bool = False, **request: Any) -> Iterator[HeldLease]:
        """Allocates, renews in the background, and releases when the block ends, with `stopped`."""
        # A short ttl frees the cards soon if this process is killed.
        reply = self.allocate(**{"ttl": "2m", **request})
        if reply["state"] != "active":
            raise PromallocError(f"there is no active lease to hold: its state is {reply['state']}")
        held, done = HeldLease(reply), threading.Event()
        threading.Thread(target=self._keep, args=(held, reply["ttl_seconds"], done), daemon=True).start()
        try:
            yield held
        finally:
            done.set()
            try:
                self.release(held.id, stopped)
            except PromallocError as error:
                log.warning("Lease %s was not released, and will expire: %s", held.id, error)

    def _new_lease(self, path: str, request: Json, key: str | None) -> Json:
        if request.get("user") is None:
            with suppress(OSError, KeyError):
                request["user"] = getpass.getuser()
        # With a key, trying again after a lost reply cannot make a second grant.
        return self._call("POST", path, request, headers={"Idempotency-Key": key or str(uuid.uuid4())})

    def _keep(self, held: HeldLease, ttl: float, done: threading.Event) -> None:
        pause = ttl / 3
        while not done.wait(pause):
            try:
                self.renew(held.id)
                pause = ttl / 3
            except PromallocError as error:
                if isinstance(error, Refused) and error.code in ("lease_ended", "not_found", "denied"):
                    if not done.is_set():
                        log.warning("Lease %s is lost: %s", held.id, error)
                        held.lost.set()
                    return
                pause = min(ttl / 10, 5)

    def _all_pages(self, kind: str, filters: dict[str, str | None]) -> list[Json]:
        page = self._call("GET", f"/{kind}", query=filters)
        items: list[Json] = page[kind]
        while page.get("next"):
            page = self._call("GET", page["next"])
            items += page[kind]
        return items

    def _call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: dict[str, str | None] | None = None,
        headers: dict[str, str] | None = None,
    ) -> Json:
        headers = (headers or {}) | ({"Authorization": f"Bearer {self._token}"} if self._token else {})
        if not all(map(_fits_a_header, headers.values())):
            raise PromallocError(
                "a token or idempotency key must be printable ASCII, with no space at its ends"
            )
        for pause in (*_RETRY_PAUSES, 0):
            try:
                with requests.Session() as http:
                    http.trust_env = False  # no proxy or .netrc that the user did not name
                    reply = http.request(
                        method,
                        self._url + path,
                        json=body,
                        params=query,
                        headers=headers,
                        timeout=self._timeout,
                        allow_redirects=False,
                    )
                return self._read(reply)
            except requests.exceptions.InvalidJSONError:
                raise PromallocError("a request cannot hold NaN or infinity") from None
            except ValueError:
                raise PromallocError(
                    f"the allocator's URL is not valid: write one like {DEFAULT_URL}"
                ) from None
            except requests.RequestException:
                time.sleep(pause)  # every call of this client is safe to repeat
        raise Unreachable(
            f"no allocator answers at {self._address}: start one with `promalloc up`, or set PROMALLOC_URL"
        )

    def _read(self, reply: requests.Response) -> Json:
        try:
            body = reply.json()
        except ValueError:
            body = None
        if isinstance(body, dict) and reply.status_code in (200, 201, 202) and _is_ours(body):
            return body
        if isinstance(body, dict) and reply.status_code >= 400 and isinstance(body.get("code"), str):
            wait = reply.headers.get("Retry-After", "")
            raise Refused(body, float(wait) if wait.isdecimal() else None)
        raise Unreachable(
            f"{self._address} answered {reply.status_code}, but not as an allocator: check the URL"
        )

    @property
    def _address(self) -> str:
        parts = urlsplit(self._url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _is_ours(body: Json) -> bool:
    """Tells a reply from that of another program on the port."""
    return any(keys <= body.keys() for keys in _REPLY_KEYS)


def _fits_a_header(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isprintable() and value.strip() == value


def _segment(name: str) -> str:
    return quote(name, safe="", errors="replace")
