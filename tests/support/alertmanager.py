"""A real Alertmanager on a loopback port, and a webhook for it to call."""

import json
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import yaml

from tests.support.ports import free_port
from tests.support.tools import REPOSITORY, TOOLS, tool
from tests.support.waiting import wait_until

SHIPPED = REPOSITORY / "deploy/alertmanager/alertmanager.yml"


def program() -> list[str | Path]:
    """Debian's build reads its templates from /usr/share, so an unpacked copy gets a private view of that."""
    path = tool("prometheus-alertmanager")
    if not path.is_relative_to(TOOLS):
        return [path]
    script = 'mount --bind "$0" /usr/share && exec "$@"'
    return [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        path.resolve().parents[1] / "share",
        path,
    ]


class Webhook(HTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/alerts"
        self.alerts: dict[str, dict] = {}  # by fingerprint

    def wait_for(self, name: str, timeout: float = 90) -> list[dict]:
        def named() -> list[dict]:
            return [alert for alert in list(self.alerts.values()) if alert["labels"]["alertname"] == name]

        return wait_until(named, timeout, what=name)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.alerts.update((alert["fingerprint"], alert) for alert in message["alerts"])
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments: object) -> None:
        pass


def _listens(process: subprocess.Popen[bytes], address: str) -> bool:
    assert process.poll() is None, "Alertmanager exited"
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.partition(":")[2]))) == 0


@contextmanager
def running_alertmanager(directory: Path, **route: str) -> Iterator[tuple[str, Webhook]]:
    """Yields its address. It has the shipped settings with their example switched on, and `route` on top."""
    directory.mkdir(parents=True, exist_ok=True)
    address, settings = f"127.0.0.1:{free_port()}", directory / "alertmanager.yml"
    with Webhook() as webhook:
        config = yaml.safe_load(SHIPPED.read_text().replace("    # ", "    "))
        config["receivers"][0]["webhook_configs"][0]["url"] = webhook.url
        config["route"] |= route
        settings.write_text(yaml.safe_dump(config))
        command = [
            *program(),
            f"--config.file={settings}",
            f"--storage.path={directory / 'data'}",
            f"--web.listen-address={address}",
            "--cluster.listen-address=",
        ]
        threading.Thread(target=webhook.serve_forever, args=(0.1,), daemon=True).start()
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
            try:
                wait_until(lambda: _listens(process, address), what="Alertmanager to listen")
                yield address, webhook
            finally:
                process.kill()
                webhook.shutdown()
