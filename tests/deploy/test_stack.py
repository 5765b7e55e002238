import socket

import requests

from tests.deploy.compose import option, services
from tests.deploy.stack import Stack
from tests.support.waiting import wait_until


def ask_prometheus(stack: Stack, path: str, **parameters: str) -> dict:
    url = stack.with_free_ports(f"http://127.0.0.1:9090/api/v1/{path}")
    with requests.Session() as http:
        http.trust_env = False
        try:
            reply = http.get(url, params=parameters, timeout=10)
        except requests.ConnectionError:
            return {}
    return reply.json()["data"] if reply.ok else {}


def test_the_compose_commands_scrape_this_host_and_load_the_alert(tmp_path):
    stack = Stack(tmp_path)
    with stack.running("exporter"), stack.running("prometheus"):
        query = 'promalloc_node_info{job="promalloc"}'
        (node,) = wait_until(lambda: ask_prometheus(stack, "query", query=query).get("result"), 60)
        groups = ask_prometheus(stack, "rules")["groups"]
        targets = ask_prometheus(stack, "targets")["activeTargets"]

    assert node["metric"]["node"] == socket.gethostname()
    assert "PromallocNodeDown" in [rule["name"] for group in groups for rule in group["rules"]]
    assert {target["labels"]["job"]: target["labels"]["instance"] for target in targets} == {
        "promalloc": stack.with_free_ports(option(services()["exporter"], "--listen")),
        "promalloc-allocator": stack.with_free_ports(option(services()["allocator"], "--listen")),
    }
