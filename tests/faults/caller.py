"""One client's HTTP: it fails over, retries, and records every attempt."""

import http.client
import json
import time

from tests.faults.checker.history import is_definite
from tests.faults.recorder import essentials

_PAUSE = 0.2  # once every allocator has failed, or none can grant


class Caller:
    def __init__(self, name, addresses, recorder, chance, finished):
        self._name, self._recorder, self._chance, self._finished = name, recorder, chance, finished
        self._connections = [http.client.HTTPConnection(address, timeout=30) for address in addresses]

    def close(self):
        for connection in self._connections:
            connection.close()

    def call(self, method, path, **facts):
        """Starts at any allocator, and tries each in turn until one answers or the run is over."""
        while True:
            for server in self._servers():
                call = self._receive(self._send(server, method, path, facts))
                if is_definite(call):
                    return call
            # While no allocator has readings, the client has leases to look after.
            if self._finished.wait(_PAUSE) or call["reply"].get("code") == "telemetry_stale":
                return call

    def race(self, method, path, **facts):
        """The same call to two allocators at once."""
        for sent in [self._send(server, method, path, facts) for server in self._servers()[:2]]:
            self._receive(sent)

    def hang_up(self, method, path, **facts):
        """A call whose answer is not waited for, so that it races the retry."""
        self._receive(self._send(self._servers()[0], method, path, facts) | {"error": "hung up"})

    def _servers(self):
        return self._chance.sample(range(len(self._connections)), len(self._connections))

    def _send(self, server, method, path, facts):
        call = {"client": self._name, "server": server, "path": path, **facts, "start": time.time()}
        headers, body = {}, None
        if "request" in facts:
            headers = {"Content-Type": "application/json", "Idempotency-Key": facts["key"]}
            body = json.dumps(facts["request"]).encode()
        try:
            self._connections[server].request(method, path, body, headers)
        except OSError as error:
            call["error"] = type(error).__name__
        return call

    def _receive(self, call):
        connection = self._connections[call["server"]]
        call |= {"status": None, "reply": {}}
        if "error" not in call:
            try:
                response = connection.getresponse()
                body = response.read()
                # A server that is killed among the headers can leave what looks like an empty reply.
                if body:
                    call |= {"status": response.status, "reply": essentials(json.loads(body))}
            except (OSError, http.client.HTTPException) as error:
                call["error"] = type(error).__name__
        call["end"] = time.time()
        if call["status"] is None:
            connection.close()
        self._recorder.record(call)
        return call
