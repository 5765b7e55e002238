"""A real VictoriaMetrics on a loopback port, which scrapes its targets itself."""

import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import requests
import yaml

from tests.support.ports import free_port
from tests.support.prometheus import Target
from tests.support.tools import tool
from tests.support.waiting import wait_until


@contextmanager
def victoria_metrics(directory: Path, targets: Iterable[Target]) -> Iterator[str]:
    """Yields its URL once it answers. Every flag that bears on queries has its default."""
    jobs: dict[str, list[object]] = {}
    for target in targets:
        jobs.setdefault(target.job, []).append({"targets": [target.address], "labels": {**target.labels}})
    config = {
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [{"job_name": job, "static_configs": groups} for job, groups in jobs.items()],
    }
    (directory / "scrape.yml").write_text(yaml.safe_dump(config))
    address, log_file = f"127.0.0.1:{free_port()}", directory / "victoria.log"
    command = [
        str(tool("victoria-metrics")),
        f"-httpListenAddr={address}",
        f"-storageDataPath={directory / 'data'}",
        f"-promscrape.config={directory / 'scrape.yml'}",
    ]
    with log_file.open("wb") as log, requests.Session() as http:
        http.trust_env = False
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

        def answers() -> bool:
            assert process.poll() is None, f"VictoriaMetrics exited:\n{log_file.read_text()[-2000:]}"
            try:
                return http.get(f"http://{address}/health", timeout=5).ok
            except (requests.ConnectionError, requests.Timeout):
                return False

        try:
            wait_until(answers, 60, what="VictoriaMetrics to answer")
            yield f"http://{address}"
        finally:
            process.kill()
            process.wait()
