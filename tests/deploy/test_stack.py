import socket
import subprocess
import sys
from contextlib import ExitStack

import requests

from tests.deploy.compose import option, services
from tests.deploy.stack import Stack
from tests.support.waiting import wait_until


def call(stack: Stack, method: str, url: str, **options) -> dict:
    """Returns the reply's JSON, or an empty dict if the call fails."""
    with requests.Session() as http:
        http.trust_env = False
        try:
            reply = http.request(method, stack.with_free_ports(url), timeout=10, **options)
        except requests.ConnectionError:
            return {}
    return reply.json() if reply.ok else {}


def ask_prometheus(stack: Stack, path: str, **parameters: str) -> dict:
    return call(stack, "GET", f"http://127.0.0.1:9090/api/v1/{path}", params=parameters).get("data", {})


def test_the_compose_commands_grant_this_host_and_load_the_alert(tmp_path):
    stack = Stack(tmp_path)
    with ExitStack() as running:
        for name in ("exporter", "prometheus", "alertmanager", "allocator"):
            running.enter_context(stack.running(name))
        allocate = "http://127.0.0.1:10836/allocate"
        lease = wait_until(lambda: call(stack, "POST", allocate, json={"memory": "1MiB"}), 90, interval=0.2)
        query = 'promalloc_allocator_leases{job="promalloc-allocator",state="active"} == 1'
        wait_until(lambda: ask_prometheus(stack, "query", query=query).get("result"), 60, what=query)
        health_check = services()["allocator"]["healthcheck"]["test"][2:]
        health = subprocess.run([sys.executable, *map(stack.with_free_ports, health_check)], check=False)
        groups = ask_prometheus(stack, "rules")["groups"]
        targets = ask_prometheus(stack, "targets")["activeTargets"]
        (told,) = wait_until(lambda: ask_prometheus(stack, "alertmanagers")["activeAlertmanagers"])
        status = wait_until(lambda: call(stack, "GET", "http://127.0.0.1:9093/api/v2/status"))

    assert (lease["head"]["node"], lease["head"]["address"]) == (socket.gethostname(), "127.0.0.1")
    assert health.returncode == 0
    assert told["url"] == stack.with_free_ports("http://127.0.0.1:9093/api/v2/alerts")
    assert status["cluster"]["status"] == "disabled"
    assert (tmp_path / "allocator/var/lib/promalloc/leases.db").exists()
    assert "PromallocNodeDown" in [rule["name"] for group in groups for rule in group["rules"]]
    assert {target["labels"]["job"]: target["labels"]["instance"] for target in targets} == {
        "promalloc": stack.with_free_ports(option(services()["exporter"], "--listen")),
        "promalloc-allocator": stack.with_free_ports(option(services()["allocator"], "--listen")),
    }
