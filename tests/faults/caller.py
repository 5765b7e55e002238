"""Sends one client's calls over HTTP. It fails over between allocators, and records every attempt."""

import http.client
import json
import time

from tests.faults.checker.history import is_definite
from tests.faults.recorder import checked_fields

TIMEOUT = 20
_RETRY_PAUSE = 0.2  # after every allocator has failed


def allocation(request):
    """Returns the call that asks for a lease. The request's `job` is also its Idempotency-Key."""
    return {
        "op": "allocate",
        "method": "POST",
        "path": "/allocate",
        "key": request["job"],
        "request": request,
    }


def dry_run(request):
    return {"op": "dry_run", "method": "POST", "path": "/allocate", "request": request | {"dry_run": True}}


def reservation(request):
    """Returns the call that asks for a reservation. The request's `job` is also its Idempotency-Key."""
    return allocation(request) | {"op": "reserve", "path": "/reservations"}


def cancellation(name):
    return {"op": "unreserve", "method": "DELETE", "path": f"/reservations/{name}", "reservation": name}


def renewal(lease):
    return {"op": "renew", "method": "POST", "path": f"/leases/{lease}/renew", "lease": lease}


def release(lease, stopped=True):
    return {"op": "release", "method": "DELETE", "path": f"/leases/{lease}{_query(stopped)}", "lease": lease}


def member_release(lease, member, stopped):
    path = f"/leases/{lease}/members/{member}{_query(stopped)}"
    return {"op": "give_back", "method": "DELETE", "path": path, "lease": lease, "member": member}


def read(op, path, **facts):
    return {"op": op, "method": "GET", "path": path, **facts}


def _query(stopped):
    return "?stopped=true" if stopped else ""


class Caller:
    """Keeps one connection to each allocator. A call is a dict, to which its answer and times are added."""

    def __init__(self, name, addresses, recorder, random, finished):
        self._name, self._recorder, self._random, self._finished = name, recorder, random, finished
        self._connections = [http.client.HTTPConnection(address, timeout=TIMEOUT) for address in addresses]

    def close(self):
        for connection in self._connections:
            connection.close()

    def call(self, call):
        """Tries each allocator in random order, again and again, until one answers or the run is over."""
        while True:
            for server in self.shuffled_servers():
                attempt = self.call_one(server, call)
                if is_definite(attempt):
                    return attempt
            # Stale telemetry can last a while, and the client has leases to renew meanwhile.
            if self._finished.wait(_RETRY_PAUSE) or attempt["reply"].get("code") == "telemetry_stale":
                return attempt

    def call_one(self, server, call):
        """Makes a single attempt, on the allocator with this number."""
        return self._receive(self._send(server, call))

    def race(self, *calls):
        """Sends each call to a different allocator, and only then reads the answers."""
        sent = [
            self._send(server, call) for server, call in zip(self.shuffled_servers(), calls, strict=False)
        ]
        return [self._receive(attempt) for attempt in sent]

    def hang_up(self, call):
        """Sends a call and closes the connection, so that the call races its retry."""
        self._receive(self._send(self.shuffled_servers()[0], call) | {"error": "hung up"})

    def shuffled_servers(self):
        return self._random.sample(range(len(self._connections)), len(self._connections))

    def _send(self, server, call):
        attempt = {"client": self._name, "server": server, **call, "start": time.time()}
        headers, body = {}, None
        if "request" in call:
            headers, body = {"Content-Type": "application/json"}, json.dumps(call["request"]).encode()
        if "key" in call:
            headers["Idempotency-Key"] = call["key"]
        try:
            self._connections[server].request(call["method"], call["path"], body, headers)
        except OSError as error:
            attempt["error"] = type(error).__name__
        return attempt

    def _receive(self, attempt):
        connection = self._connections[attempt["server"]]
        attempt |= {"status": None, "reply": {}}
        if "error" not in attempt:
            try:
                response = connection.getresponse()
                # A server that is killed while it sends the headers can leave what looks like an empty reply.
                if body := response.read():
                    is_json = "json" in response.getheader("Content-Type", "")
                    reply = json.loads(body) if is_json else {}
                    attempt |= {"status": response.status, "reply": checked_fields(reply)}
            except (OSError, http.client.HTTPException) as error:
                attempt["error"] = type(error).__name__
        attempt["end"] = time.time()
        if attempt["status"] is None:
            connection.close()
        self._recorder.record(attempt)
        return attempt
