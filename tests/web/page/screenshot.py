"""Makes docs/status-page.png from a real demo. Run as `python -m tests.web.page.screenshot`."""

import subprocess
import tempfile

import requests

from tests.support.allocator import COMMAND
from tests.support.browser import chromium
from tests.support.ports import free_port
from tests.support.tools import REPOSITORY
from tests.support.waiting import wait_until

LEFT_IDLE = {"gpus": 2, "gpu_model": "L40S", "user": "user-4", "job": "notebook"}
LEASES = (
    {"gpus": 8, "workers": 2, "gpu_model": "H100", "cpus": 64, "user": "user-1", "job": "pretrain"},
    {"gpus": 3, "select": {"node": "demo-02-a100"}, "cpus": 24, "user": "user-2", "job": "tune"},
    {"gpus": 0.5, "select": {"node": "demo-04-desk"}, "user": "user-3", "job": "embed"},
    {"gpus": 0.25, "select": {"node": "demo-04-desk"}, "user": "user-5", "job": "demo"},
    {"gpus": 1, "gpu_model": "3g.20gb", "user": "user-3", "job": "serve"},
    {"cpus": 48, "memory": "128GiB", "select": {"node": "demo-05-cpu"}, "user": "user-2", "job": "tokenize"},
)


def stage(url):
    http = requests.Session()
    http.trust_env = False

    def call(method, path, body=None):
        reply = http.request(method, url + path, json=body, timeout=30)
        reply.raise_for_status()
        return reply.json()

    def is_ready():
        try:
            return call("GET", "/cluster")["ready_nodes"] == 20
        except requests.ConnectionError:
            return False

    wait_until(is_ready, 120)
    call("POST", "/allocate", LEFT_IDLE)
    wait_until(lambda: call("GET", "/page/board")["gpu_states"]["idle"], 400, interval=2)
    call("POST", "/nodes/demo-10-h100/drain", {"reason": "new fans"})
    call("POST", "/nodes/demo-12-a100/drain", {"gpu": 5, "reason": "runs hot"})
    for request in LEASES:
        call("POST", "/allocate", request)


def main():
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as scratch:
        demo = subprocess.Popen(
            [*COMMAND, "up", "--demo", "20", "--listen", address, "--db", f"{scratch}/db"]
        )
        try:
            stage(f"http://{address}")
            with chromium() as browser:
                page = browser.new_page(viewport={"width": 1280, "height": 820})
                page.goto(f"http://{address}/")
                page.wait_for_selector("article")
                page.screenshot(path=REPOSITORY / "docs/status-page.png")
        finally:
            demo.terminate()
            demo.wait()


if __name__ == "__main__":
    main()
