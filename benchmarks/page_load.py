"""Times the status page on 5,000 nodes of 8 GPUs, in a real Chromium.

Run as `python -m benchmarks.page_load`. The fleet is simulated in memory, so no CPU time goes to scrapes.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.rig import Caller, machine, scratch
from promalloc import server
from promalloc.model.hardware import GpuSpec, NodeSpec
from promalloc.model.policy import Policy, TelemetrySettings
from promalloc.model.snapshot import GpuSample, NodeSample, Report, Snapshot
from promalloc.model.units import GIB, MILLI
from promalloc.rules.file import RulesFile
from promalloc.service.service import Service
from promalloc.store.store import Store
from promalloc.telemetry.source import SignalTrial
from promalloc.web.app import create_app
from promalloc.web.http_server import serving
from tests.support.browser import chromium

NODES, LEASES, GPUS_PER_LEASE = 5000, 5000, 4
ROUNDS = 9
QUERIES = ("", "card=idle&page=10", "q=user-7+job-10")
# Resolves once the map has changed and the next frame is drawn, with the time since the start.
TURN_PAGE = """() => new Promise((done) => {
  const start = performance.now();
  const drawn = () => requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
  new MutationObserver(drawn).observe(document.getElementById("map"), { childList: true });
  document.getElementById("next").click();
})"""
NEXT_FRAME = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


class _StillFleet:
    """A telemetry source of idle nodes. Its `now` is also the service's clock."""

    description = "nodes in memory"
    pause = 15.0

    def __init__(self) -> None:
        self.now = time.time()
        self.signal_problems: Mapping[str, str] = {}
        self._specs = [_spec(number) for number in range(NODES)]

    def read(self, policy: Policy, on_part: object = None) -> Snapshot:
        unused = GpuSample(healthy=True, used=0, processes=0, utilization=0, temperature=35)
        samples = (
            NodeSample(self.now, 0, GIB, {gpu.uuid: unused for gpu in each.gpus}) for each in self._specs
        )
        pairs = zip(self._specs, samples, strict=True)
        return Snapshot(tuple(Report(spec, sample, True, self.now, self.pause) for spec, sample in pairs))

    def try_signals(self, queries: object, reports: object) -> SignalTrial:
        return SignalTrial({}, {})

    def start_over(self) -> None:
        """Does nothing, since it keeps nothing between reads."""


def _spec(number: int) -> NodeSpec:
    gpus = tuple(
        GpuSpec(f"GPU-{number:08x}-0000-4000-8000-{index:012x}", index, "NVIDIA H100", 80 * GIB, 79 * GIB)
        for index in range(8)
    )
    name = f"node-{number:05}"
    return NodeSpec(name, name, "127.0.0.1", cpus=64 * MILLI, memory=512 * GIB, gpus=gpus)


def main() -> None:
    print(f"{NODES} nodes x 8 GPUs, {LEASES} idle leases of {GPUS_PER_LEASE} GPUs; {machine()}")
    with scratch() as directory, closing(Store(directory / "leases.db")) as store:
        fleet, listener = _StillFleet(), server.listen("127.0.0.1", 0)
        service = Service(store, _rules(directory), fleet, lambda: fleet.now)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        service.refresher.refresh()
        with serving(create_app(service), listener):
            caller = Caller(address)
            for number in range(LEASES):
                request = {"gpus": GPUS_PER_LEASE, "user": f"user-{number % 50}", "job": f"job-{number}"}
                caller.call("POST", "/allocate", request)
            fleet.now += TelemetrySettings().warm_up + 1
            service.refresher.refresh()
            _time_replies(caller)
            _time_browser(f"http://{address}/")


def _rules(directory: Path) -> RulesFile:
    (directory / "rules.yaml").write_text("version: 1")
    return RulesFile(directory / "rules.yaml")


def _time_replies(caller: Caller) -> None:
    first = caller.call("GET", "/page/board")
    idle = first.json["gpu_states"]["idle"]
    print(f"first reply, which finds {idle} idle GPUs: {first.milliseconds:.0f} ms")
    for query in QUERIES:
        times = [caller.call("GET", f"/page/board?{query}").milliseconds for _ in range(ROUNDS)]
        print(f"reply to ?{query}: median {median(times):.0f} ms")


def _time_browser(url: str) -> None:
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1920, "height": 1080})

        def load() -> None:
            page.goto(url)
            page.wait_for_selector("article")
            page.evaluate(NEXT_FRAME)

        print(f"Chromium {browser.version}, load until the map is drawn: median {_median_ms(load):.0f} ms")
        elements = page.evaluate("document.querySelectorAll('*').length")
        size = len(page.request.get(f"{url}page/board").body())
        print(
            f"next page until drawn: median {median(page.evaluate(TURN_PAGE) for _ in range(ROUNDS)):.0f} ms"
        )
        print(f"{elements} elements; {size / 1000:.0f} kB for each refresh")


def _median_ms(action: Callable[[], None]) -> float:
    times = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        action()
        times.append((time.perf_counter() - started) * 1000)
    return median(times)


if __name__ == "__main__":
    main()
