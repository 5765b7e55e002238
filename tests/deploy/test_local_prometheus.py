import socket

import requests
import yaml

from promalloc.site import programs
from tests.support.tools import tool
from tests.support.waiting import wait_until


def test_the_prometheus_that_up_starts_is_pointed_at_the_allocator(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, requests.Session() as http:
        http.trust_env = False
        with programs.prometheus(str(tool("prometheus")), tmp_path, [], False, listener) as running:
            reply = wait_until(lambda: http.get(f"http://{running.address}/api/v1/status/config", timeout=10))
        jobs = {
            job["job_name"]: job for job in yaml.safe_load(reply.json()["data"]["yaml"])["scrape_configs"]
        }
        (group,) = jobs["promalloc-allocator"]["static_configs"]
        assert group["targets"] == [f"127.0.0.1:{listener.getsockname()[1]}"]
