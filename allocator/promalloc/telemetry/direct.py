"""Scrapes the exporters directly, for a few machines with no Prometheus."""

import os
import ssl
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from promalloc.model.policy import Policy, SignalQuery
from promalloc.model.snapshot import Report, Signal, Snapshot
from promalloc.telemetry.limited_http import (
    CONNECT_TIMEOUT,
    BadReply,
    LimitedSession,
    bearer,
    check_ca_file,
    describe_failure,
    in_background,
    read_body,
    read_secret,
)
from promalloc.telemetry.scrape import METRICS, Scrape
from promalloc.telemetry.source import Clock, OnPart, SignalTrial, TelemetryError
from promalloc.telemetry.target import Target
from promalloc.telemetry.third_party.join import Joiner
from promalloc.telemetry.third_party.registry import all_metrics

INTERVAL = 2.0
TIMEOUT = 8
HTTPS = "https://"
MAX_BYTES = 8 * 1024 * 1024
_FORBIDDEN = "answered 403, forbidden: start the exporter with --allow and this allocator's address or subnet"
_NEEDS_TOKEN = "answered 401, and asks for a token: give the allocator that token with --scrape-token-file"
_WRONG_TOKEN = (
    "answered 401, and refuses the token: the allocator's --scrape-token-file must hold the exporter's token"
)


class DirectSource:
    """Reads snapshots by scraping each exporter in a thread of its own."""

    def __init__(
        self,
        addresses: Sequence[str],
        clock: Clock,
        known_instances: Collection[str],
        discovered: Callable[[], Iterable[str]] = tuple,
        token_file: Path | None = None,
    ) -> None:
        """Prepares to scrape `addresses`, and the accepted nodes that `discovered` returns.

        Each scrape sends the token in `token_file`, if there is one.
        """
        self.description = "the exporters, with no Prometheus"
        self.pause = INTERVAL
        self.signal_problems: Mapping[str, str] = {}
        self._clock = clock
        self._token_file = token_file
        self._addresses, self._discovered, self._known_instances = addresses, discovered, known_instances
        self._targets: dict[str, Target] = {}
        self._running: dict[str, tuple[float, Future[Scrape | str]]] = {}
        self._joiner = Joiner(known_instances)
        self._sources: Sequence[str] = ()

    def read(self, policy: Policy, on_part: OnPart | None = None) -> Snapshot:
        """Scrapes the exporters. A slow scrape is collected by a later read, so it delays no other."""
        self.pause = min(INTERVAL, policy.telemetry.max_age(None) / 4)
        signals, self.signal_problems = self.try_signals(policy.signals, ())
        if self._sources != policy.telemetry.sources:
            self._sources, self._targets, self._running = policy.telemetry.sources, {}, {}
        wanted = all_metrics(self._sources)
        self._targets = {
            address: self._targets.get(address) or self._new_target(address)
            for address in (*self._addresses, *self._discovered())
        }
        self._collect()
        token = read_secret(self._token_file) if self._token_file else None
        for address in self._targets.keys() - self._running.keys():
            self._running[address] = self._clock(), in_background(partial(_scrape, address, wanted, token))
        wait([result for _, result in self._running.values()], timeout=self.pause / 2)
        self._collect()
        reports = self._joiner.reports(self._targets.values(), policy.telemetry)
        return Snapshot(
            reports if any(report.scraped_at > 0 for report in reports) else (), signals, not self._targets
        )

    def try_signals(self, queries: Mapping[str, SignalQuery], reports: Sequence[Report]) -> SignalTrial:
        """Gives each signal its `missing` value, since only Prometheus can run a query."""
        signals = {name: Signal({}, default=signal.missing) for name, signal in queries.items()}
        return SignalTrial(signals, dict.fromkeys(queries, "PromQL needs --prometheus"))

    def start_over(self) -> None:
        self._targets, self._running, self._joiner = {}, {}, Joiner(self._known_instances)

    def _new_target(self, address: str) -> Target:
        instance = address.removeprefix(HTTPS)  # so that a node stays the same node once it has TLS
        return Target({"job": "promalloc", "instance": instance}, instance in self._known_instances)

    def _collect(self) -> None:
        """Gives the results of the finished scrapes to their targets."""
        for address, (started, result) in list(self._running.items()):
            if result.done():
                del self._running[address]
                target, scrape = self._targets.get(address), result.result()
                if target is None:
                    continue
                if isinstance(scrape, str):
                    target.record_scrape(started, started, False, f"its exporter at {address} {scrape}")
                else:
                    target.record_scrape(started, started, True)
                    target.ingest(scrape)


def _scrape(address: str, wanted: Collection[str], token: str | None) -> Scrape | str:
    """Returns an exporter's series, or why it gave none."""
    try:
        return _fetch(address, wanted, token)
    except OSError as error:
        return describe_failure(error, ca_option="the variable SSL_CERT_FILE")
    except TelemetryError as error:
        return f"cannot be verified, since SSL_CERT_FILE is wrong: {error}"
    except BadReply as error:
        return str(error)
    except Exception:  # the parser has no error type of its own
        return "does not serve the Prometheus text format"


def _fetch(address: str, wanted: Collection[str], token: str | None) -> Scrape | str:
    with LimitedSession() as http:
        if address.startswith(HTTPS):
            http.verify = _trust_store()
        url = f"{address if address.startswith(HTTPS) else 'http://' + address}/metrics"
        headers = {"X-Prometheus-Scrape-Timeout-Seconds": str(TIMEOUT), "Accept": "text/plain"}
        if token:
            headers["Authorization"] = bearer(token)
        with http.get(url, headers=headers, timeout=(CONNECT_TIMEOUT, TIMEOUT)) as reply:
            if reply.status_code != 200:
                refusals = {401: _WRONG_TOKEN if token else _NEEDS_TOKEN, 403: _FORBIDDEN}
                return refusals.get(reply.status_code, f"answered {reply.status_code}")
            return parse_scrape(read_body(reply, MAX_BYTES).decode(), wanted)


def _trust_store() -> str | bool:
    """Returns the system's CA store, where a site installs its own CA. `requests` would use certifi's."""
    if named := os.environ.get("SSL_CERT_FILE"):
        check_ca_file(Path(named))
    paths = ssl.get_default_verify_paths()
    return paths.cafile or paths.capath or True


def parse_scrape(text: str, wanted: Collection[str] = METRICS) -> Scrape:
    """Parses the wanted metrics out of the Prometheus text format."""
    lines = (line for line in text.split("\n") if line.partition("{")[0].partition(" ")[0] in wanted)
    scrape = Scrape()
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            scrape.add(sample.name, sample.labels, sample.value)
    return scrape
