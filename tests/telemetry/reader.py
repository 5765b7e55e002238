"""The allocator in this process, on real telemetry. It reads only when the test says so."""

import json
import time

from promalloc.rules.file import RulesFile
from promalloc.service.service import Service
from promalloc.store.store import Store
from promalloc.telemetry.direct import DirectSource
from promalloc.telemetry.prometheus import PrometheusSource
from promalloc.telemetry.prometheus_api import PrometheusAccess, PrometheusClient
from promalloc.web.app import create_app
from tests.support.exporter import Metrics
from tests.support.waiting import wait_until


def rules_for(job="promalloc", more="", **telemetry):
    """Returns rules with no wait after an outage, since a busy machine misses a scrape now and then."""
    settings = {"selector": f'job="{job}"', "steady_for": "0s", **telemetry}
    return f"version: 1\ntelemetry: {json.dumps(settings)}\n{more}"


class Reader:
    """`telemetry` is a Prometheus's URL, or a list of exporters. `skew` is added to the allocator's clock."""

    def __init__(self, directory, telemetry, rules, skew=0.0, token_file=None):
        directory.mkdir()
        self.skew = skew
        self._directory = directory
        self._token_file = token_file
        self._telemetry = telemetry
        (directory / "rules.yaml").write_text(rules)
        self._open()

    def clock(self):
        return time.time() + self.skew

    def close(self):
        self.service.close()

    def restart(self):
        self.close()
        self._open()

    def refresh(self):
        self.service.refresher.refresh()

    def until(self, condition):
        """Reads until the condition holds. It then stops, so the state stays as the condition saw it."""

        def holds():
            self.refresh()
            return condition()

        try:
            return wait_until(holds, 60, interval=0.1)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.readiness()}\n{self.nodes()}") from None

    def until_states(self, **states):
        self.until(lambda: self.states() == states)

    def until_newer_scrape(self, name):
        """Reads until the node is ready on a scrape that began after this call."""
        now = self.clock()
        self.until(lambda: (self.sampled_at(name) or 0) > now and self.states()[name] == "ready")

    def sampled_at(self, name):
        return self.service.refresher.last_seen(name)

    def nodes(self):
        return {node["name"]: node for node in self.http.get("/nodes").json["nodes"]}

    def states(self):
        return {name: node["state"] for name, node in self.nodes().items()}

    def gpus(self, name):
        return [gpu["state"] for gpu in self.nodes().get(name, {"gpus": []})["gpus"]]

    def readiness(self):
        return self.http.get("/-/ready").json

    def metric(self, name):
        return Metrics(self.http.get("/metrics").text).value(f"promalloc_allocator_{name}")

    def dry_run(self, **request):
        """Returns the reply to a dry run."""
        return self.http.post("/allocate", json={**request, "dry_run": True}).json

    def _open(self):
        store = Store(self._directory / "leases.db")
        known = {spec.instance for spec, _ in store.inventory()}
        if isinstance(self._telemetry, str):
            source = PrometheusSource(PrometheusClient(PrometheusAccess(self._telemetry)), self.clock, known)
        else:
            source = DirectSource(self._telemetry, self.clock, known, token_file=self._token_file)
        self.service = Service(store, RulesFile(self._directory / "rules.yaml"), source, self.clock)
        self.http = create_app(self.service).test_client()
