"""The Python client, with one method for each API route."""

import getpass
import os
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from math import inf
from typing import Any
from urllib.parse import quote

from promalloc.client.errors import Json, PromallocError
from promalloc.client.held_lease import HeldLease, LeaseCallback, end_query
from promalloc.client.transport import Transport
from promalloc.client.waiting import SHORT_TTL, QueueWaiter
from promalloc.token_secrets import digest, id_in, new_secret

_REVIEW_TIMEOUT = 330.0  # a diff of many requests takes minutes


class Client:
    """A client for the allocator's HTTP API. It is thread-safe, and its methods return the API's JSON.

    `url` and `token` default to PROMALLOC_URL and PROMALLOC_TOKEN. `url` may name several allocators that
    share a database, as a list or a comma-separated string. `ca_file` is the certificate of a private CA for
    HTTPS, and defaults to PROMALLOC_CA_FILE. The user's settings file gives whatever is still missing.
    With `use_settings` off, only the arguments count.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        token: str | None = None,
        timeout: float = 30,
        ca_file: str | os.PathLike[str] | None = None,
        use_settings: bool = True,
    ) -> None:
        self._transport = Transport(url, token, timeout, ca_file, use_settings)

    @property
    def urls(self) -> tuple[str, ...]:
        """The allocators' URLs, starting with the one that answered most recently."""
        current = self._transport.current
        return (current, *(url for url in self._transport.urls if url != current))

    def allocate(
        self,
        /,
        *,
        idempotency_key: str | None = None,
        timeout: float | None = None,
        progress: LeaseCallback | None = None,
        **request: Any,
    ) -> Json:
        """Requests a lease. The keyword arguments are the fields of POST /allocate.

        Without a token, `user` defaults to the login name.

        With `wait=True` it blocks until the lease is active, and calls `progress` with the queued lease
        meanwhile. After `timeout` seconds it cancels the lease and raises Refused with the code
        `wait_timeout`.
        """
        deadline = inf if timeout is None else time.monotonic() + timeout
        lease = self._new_lease("/allocate", request, idempotency_key)
        if not request.get("wait") or lease["lease"] is None:
            return lease
        # A caller who gives a ttl or a key may plan to come back later, so the ttl must stay as it is.
        may_shorten = request.get("ttl") is None and not idempotency_key
        return QueueWaiter(self._transport, lease, may_shorten).wait_until_active(deadline, progress)

    def adopt(self, /, *, idempotency_key: str | None = None, **request: Any) -> Json:
        """Creates a lease for the GPUs that a user's processes already use.

        The keyword arguments are the fields of POST /adopt. `user` defaults to the login name.
        """
        return self._new_lease("/adopt", request, idempotency_key)

    def renew(self, lease: str, ttl: str | None = None, max_runtime: str | None = None) -> Json:
        """Renews a lease. `ttl`, such as "30m", replaces its ttl, and `max_runtime` raises its time limit."""
        return self._call(
            "POST", f"/leases/{_segment(lease)}/renew", {"ttl": ttl, "max_runtime": max_runtime}
        )

    def release(
        self,
        lease: str,
        stopped: bool = False,
        exit_code: int | None = None,
        cause: str | None = None,
        reason: str | None = None,
    ) -> Json:
        """Ends a lease. Pass `stopped` if the job has exited, so that its GPUs can be reused at once.

        `exit_code` and `cause` say how the job ended, and the lease keeps them. `reason` says why you
        end it, for its holder and for the events.
        """
        return self._call(
            "DELETE",
            f"/leases/{_segment(lease)}",
            query=end_query(stopped, exit_code, cause) | {"reason": reason},
        )

    def release_member(self, lease: str, member: str, stopped: bool = False) -> Json:
        """Releases one member of a lease, and returns the rest of the lease."""
        path = f"/leases/{_segment(lease)}/members/{_segment(member)}"
        return self._call("DELETE", path, query={"stopped": str(stopped).lower()})

    def leases(self, **filters: str | None) -> list[Json]:
        return self._all_pages("leases", filters)

    def own_leases(self, **filters: str | None) -> list[Json]:
        """Lists the leases of the token's user or, where the allocator has no tokens, of the login name."""
        return self.leases(user=_login_name(), mine="true", **filters)

    def nodes(self, **filters: str | None) -> list[Json]:
        return self._all_pages("nodes", filters)

    def get_lease(self, lease: str) -> Json:
        return self._call("GET", f"/leases/{_segment(lease)}")

    def get_node(self, name: str) -> Json:
        return self._call("GET", f"/nodes/{_segment(name)}")

    def queue(self, limit: int = 1000) -> list[Json]:
        """Returns the first waiting leases, in the order of the queue."""
        return list(self._call("GET", "/queue", query={"limit": str(limit)})["leases"])

    def reserve(
        self, start: datetime | str, duration: str, *, idempotency_key: str | None = None, **request: Any
    ) -> Json:
        """Books resources from `start` on, for a `duration` such as "2d". The rest are request fields."""
        return self._new_lease(
            "/reservations", request | {"start": _time(start), "duration": duration}, idempotency_key
        )

    def reservations(self, **filters: str | None) -> list[Json]:
        return self._all_pages("reservations", filters)

    def get_reservation(self, reservation: str) -> Json:
        return self._call("GET", f"/reservations/{_segment(reservation)}")

    def cancel_reservation(self, reservation: str) -> Json:
        return self._call("DELETE", f"/reservations/{_segment(reservation)}")

    def drain(
        self,
        node: str,
        reason: str | None = None,
        gpu: int | str | None = None,
        at: datetime | str | None = None,
        duration: str | None = None,
    ) -> Json:
        """Stops new placements on a node, or on one GPU given by index or UUID, now or `at` a time."""
        body = {"reason": reason, "gpu": gpu, "at": at and _time(at), "duration": duration}
        return self._call("POST", f"/nodes/{_segment(node)}/drain", body)

    def undrain(self, node: str, gpu: int | str | None = None) -> Json:
        return self._call(
            "DELETE", f"/nodes/{_segment(node)}/drain", query={"gpu": None if gpu is None else str(gpu)}
        )

    def forget(self, node: str) -> Json:
        """Removes a lost node from the list of nodes."""
        return self._call("DELETE", f"/nodes/{_segment(node)}")

    def events(
        self,
        last: int | None = None,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        **filters: str | None,
    ) -> list[Json]:
        """Returns all events that match the query of GET /events, or the `last` few, oldest first."""
        filters |= {"since": _time(since) if since else None, "until": _time(until) if until else None}
        if last is None:
            return self._all_pages("events", filters)
        page = self._call("GET", "/events", query=filters | {"newest": "true", "limit": str(min(last, 1000))})
        found: list[Json] = page["events"]
        while page["next"] and len(found) < last:
            page = self._call("GET", page["next"])
            found[:0] = page["events"]
        return found[-last:]

    def newcomers(self) -> list[Json]:
        """Returns the exporters that have announced themselves."""
        return self._all_pages("newcomers", {})

    def accept(self, newcomer: str) -> Json:
        return self._call("POST", f"/newcomers/{_segment(newcomer)}/accept")

    def reject(self, newcomer: str) -> Json:
        return self._call("POST", f"/newcomers/{_segment(newcomer)}/reject")

    def usage(self, **query: str | None) -> Json:
        """Returns the GPU-hours report. The keyword arguments are the query of GET /usage."""
        return self._call("GET", "/usage", query=query)

    def waste(self, **query: str | None) -> Json:
        """Returns the GPU time that is being lost. The keyword arguments are the query of GET /waste."""
        return self._call("GET", "/waste", query=query)

    def trouble(self) -> list[Json]:
        """Returns the nodes, GPUs, leases, reservations and newcomers that need attention, with remedies."""
        return list(self._call("GET", "/trouble")["trouble"])

    def check_rules(self, rules: str) -> list[Json]:
        """Returns the warnings about the text of a rules file. Raises Refused if it is not valid."""
        reply = self._transport.call("POST", "/rules/check", {"rules": rules}, timeout=_REVIEW_TIMEOUT)
        return list(reply.body["warnings"])

    def diff_rules(self, rules: str, since: str | None = None) -> Json:
        """Returns what the text of a rules file would change, for the nodes and for past requests."""
        return self._transport.call(
            "POST", "/rules/diff", {"rules": rules, "since": since}, timeout=_REVIEW_TIMEOUT
        ).body

    def whoami(self) -> Json:
        return self._call("GET", "/whoami")

    def tokens(self, **filters: str | None) -> list[Json]:
        return self._all_pages("tokens", filters)

    def create_token(
        self,
        user: str,
        role: str = "user",
        teams: Sequence[str] = (),
        expires_at: datetime | str | None = None,
        secret: str | None = None,
    ) -> Json:
        """Creates a token, and returns it with its `secret`. That is made here, and only its hash is sent."""
        secret = secret or new_secret()[1]
        body = {"id": id_in(secret), "sha256": digest(secret), "user": user, "role": role}
        terms = {
            "teams": [teams] if isinstance(teams, str) else list(teams),
            "expires_at": expires_at and _time(expires_at),
        }
        return self._call("POST", "/tokens", body | terms) | {"secret": secret}

    def revoke_tokens(self, name: str) -> list[Json]:
        """Revokes a token by its id or its secret, or all tokens of a user, and returns them."""
        return list(self._call("DELETE", f"/tokens/{_segment(id_in(name) or name)}")["tokens"])

    def ready(self) -> Json:
        """Returns the allocator's readiness and warnings, or raises Refused if it is not ready."""
        return self._call("GET", "/-/ready")

    def lease(
        self, /, *, stopped: bool = False, renewed: LeaseCallback | None = None, **request: Any
    ) -> HeldLease:
        """Allocates a lease, and renews it in the background until it is released or Python exits.

        Used as a context manager, it releases the lease at the end of the block, passing on `stopped`.
        Another thread calls `renewed` with the lease's JSON after each renewal.
        """
        reply = self.allocate(**{"ttl": f"{SHORT_TTL}s", **request})
        if reply["state"] != "active":
            raise PromallocError(f"there is no active lease to hold: its state is {reply['state']}")

        def again(**changes: Any) -> HeldLease:
            resumed = {"wait": True, "resumes": reply["lease"], "idempotency_key": None, "timeout": None}
            return self.lease(stopped=stopped, renewed=renewed, **request | resumed | changes)

        return HeldLease(self._transport, reply, stopped, renewed, ask_again=again)

    def use_lease(self, lease: str, renewed: LeaseCallback | None = None) -> HeldLease:
        """Renews an existing lease in the background, as `lease` does, but never ends it."""
        reply = self.renew(lease)
        if reply["state"] != "active":
            raise PromallocError(f"Lease {lease} is still {reply['state']}: wait until it is active.")
        return HeldLease(self._transport, reply, renewed=renewed, keep=True)

    def _new_lease(self, path: str, request: Json, key: str | None) -> Json:
        # A token identifies its user, but adoption finds processes by login name, so it always needs one.
        if request.get("user") is None and (path == "/adopt" or not self._transport.token):
            request["user"] = _login_name()
        # Every retry sends the same key, so a lost reply cannot cause a second grant.
        headers = {"Idempotency-Key": key or secrets.token_hex(16)}
        return self._transport.call("POST", path, request, headers=headers).body

    def _all_pages(self, kind: str, filters: dict[str, str | None]) -> list[Json]:
        page = self._call("GET", f"/{kind}", query=filters)
        items: list[Json] = page[kind]
        while page.get("next"):
            page = self._call("GET", page["next"])
            items += page[kind]
        return items

    def _call(
        self, method: str, path: str, body: Json | None = None, query: Mapping[str, str | None] | None = None
    ) -> Json:
        return self._transport.call(method, path, body, query).body


def _login_name() -> str:
    with suppress(OSError, KeyError):
        return getpass.getuser()
    return "anonymous"


def _time(moment: datetime | str) -> str:
    """Returns a time in RFC 3339. A datetime with no zone is on this machine's clock."""
    return moment if isinstance(moment, str) else moment.astimezone().isoformat()


def _segment(name: str) -> str:
    return quote(name, safe="", errors="replace")
