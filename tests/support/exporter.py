"""Runs a real exporter on loopback, on the fake NVML.

with running_exporter("dgx-h100", "--node", "dgx-1", lines=["seed=7"]) as exporter:
    exporter.append("gpu.3.*=!gpu_lost")
    assert exporter.scrape().value("promalloc_gpu_healthy", uuid=exporter.uuid(3)) == 0
"""

import http.client
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.nvml import nvml_environment, scenario_text

COMMAND = (sys.executable, "-m", "promalloc_exporter")
TIMEOUT = 30.0


class Metrics:
    """The parsed samples of one scrape."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def series(self, name: str, /, **labels: str) -> list[tuple[dict[str, str], float]]:
        """Returns the labels and value of each series that has at least these labels."""
        return [
            (s.labels, s.value) for s in self.samples if s.name == name and labels.items() <= s.labels.items()
        ]

    def value(self, name: str, /, **labels: str) -> float | None:
        """Returns the value of the one matching series, or None if there is none."""
        found = self.series(name, **labels)
        assert len(found) <= 1, f"{name} {labels} matches {found}"
        return found[0][1] if found else None

    def by(self, label: str, name: str, /, **labels: str) -> dict[str, float]:
        """Returns the values of the matching series, keyed by one label."""
        return {found[label]: value for found, value in self.series(name, **labels)}


class Exporter:
    def __init__(self, directory: Path, scenario: str, arguments: Sequence[str]) -> None:
        self.state_dir = directory / "state"
        self.scenario_file = directory / "scenario.txt"
        self.scenario_file.write_text(scenario)
        self.command: Sequence[str] = COMMAND
        self.arguments = list(arguments)
        self.port = 0
        self.process: subprocess.Popen[bytes] | None = None
        self._log_file = directory / "exporter.log"

    @property
    def target(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def url(self) -> str:
        return f"http://{self.target}/metrics"

    @property
    def pid(self) -> int:
        assert self.process, "the exporter is not running"
        return self.process.pid

    @property
    def log(self) -> str:
        """Returns all that the exporter has printed since it last started."""
        return self._log_file.read_text()

    def start(self) -> None:
        """Returns once it serves and watches for Xids. A later start takes the same port and state."""
        assert self.process is None, "the exporter is already running"
        flags = ["--listen", self.target, "--state-dir", str(self.state_dir), *self.arguments]
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [*self.command, *flags],
                env=os.environ | nvml_environment(self.scenario_file),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + TIMEOUT
        while not (serving := re.search(r":(\d+)/metrics\n", self.log)):
            assert self.process.poll() is None and time.monotonic() < deadline, f"no start:\n{self.log}"
            time.sleep(0.02)
        self.port = int(serving[1])

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int | None:
        """Returns its exit status, or None if it was not running."""
        if self.process is None:
            return None
        self.process.send_signal(how)
        status = self.process.wait(TIMEOUT)
        self.process = None
        return status

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

    def append(self, *lines: str) -> None:
        """Changes the scenario in one step; the next scrape sees it. See fake_nvml/README.md."""
        draft = self.scenario_file.with_suffix(".new")
        draft.write_text("\n".join([self.scenario_file.read_text(), *lines, ""]))
        draft.replace(self.scenario_file)

    def uuid(self, index: int) -> str:
        """Returns the UUID that the fake NVML gives the GPU at this index."""
        seeds = re.findall(r"(?m)^seed=(\d+)", self.scenario_file.read_text())
        return f"GPU-{int(seeds[-1]) if seeds else 0:08x}-fa4e-4000-8000-00000000{index:02x}00"

    def get(
        self, path: str, headers: Mapping[str, str] | None = None, timeout: float = TIMEOUT
    ) -> tuple[http.client.HTTPResponse, bytes]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)) as connection:
            connection.request("GET", path, headers=headers or {})
            response = connection.getresponse()
            return response, response.read()

    def scrape(self, timeout: float = 10) -> Metrics:
        """Tells the exporter the timeout and gives up after it, as Prometheus does."""
        response, body = self.get("/metrics", {"X-Prometheus-Scrape-Timeout-Seconds": str(timeout)}, timeout)
        assert response.status == 200, body
        return Metrics(body.decode())

    def scrape_until(self, condition: Callable[[Metrics], object]) -> Metrics:
        deadline = time.monotonic() + TIMEOUT
        while not condition(metrics := self.scrape()):
            assert time.monotonic() < deadline, f"the condition never held:\n{metrics.text}\n{self.log}"
            time.sleep(0.05)
        return metrics

    def clear_fault(self, target: str) -> subprocess.CompletedProcess[str]:
        command = [*COMMAND, "--state-dir", str(self.state_dir), "--clear-fault", target]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)


@contextmanager
def running_exporter(
    scenario: str | None, *arguments: str, lines: Sequence[str] = (), command: Sequence[str] = COMMAND
) -> Iterator[Exporter]:
    """`scenario` names a file in fake_nvml/scenarios, or is None for a machine without a GPU.

    `lines` are added to it before the start. Give each node of a fleet its own `seed=N` and `--node`.
    """
    text = "\n".join([scenario_text(scenario) if scenario else "", *lines, ""])
    with tempfile.TemporaryDirectory(prefix="promalloc-exporter-") as directory:
        exporter = Exporter(Path(directory), text, arguments)
        exporter.command = command
        try:
            exporter.start()
            yield exporter
        finally:
            exporter.kill()
