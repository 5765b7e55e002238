import socket
from contextlib import ExitStack

import pytest

from promalloc.service.nodes import prober
from promalloc_exporter.names import DEFAULT_PORT
from tests.support.cluster import node, nodes_of

SILENT = "127.83.5.1"


@pytest.fixture
def silent_host(monkeypatch):
    """A listener whose queue is full, so that the kernel drops what comes, as a firewall would."""
    monkeypatch.setattr(prober, "TIMEOUT", 0.5)
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server((SILENT, DEFAULT_PORT), backlog=0))
        stack.enter_context(socket.create_connection(listener.getsockname()))
        yield stack


def probed(cluster, name="a"):
    cluster.run_loops("probes")
    return cluster.get(f"/nodes/{name}")


def test_a_node_that_does_not_answer_gets_no_work_until_it_does(make_cluster, silent_host):
    cluster = make_cluster(node("a", 2, address=SILENT), node("b", 2))
    lease, shown = cluster.grant(gpus=1), probed(cluster)
    assert shown["state"] == "unreachable" and f"{SILENT} does not answer on port 10835" in shown["reason"]
    assert (nodes_of(cluster.grant(gpus=1)), cluster.state_of(lease)) == (["b"], "active")
    silent_host.close()  # a refused connection is an answer
    cluster.scrape()
    assert probed(cluster)["state"] == "ready"


@pytest.mark.parametrize(
    ("setting", "others", "state"),
    [
        ("auto", 49, "unreachable"),
        ("auto", 50, "ready"),
        ("Enabled", 50, "unreachable"),
        ("disabled", 0, "ready"),
    ],
)
def test_auto_probes_up_to_fifty_nodes(make_cluster, silent_host, setting, others, state):
    nodes = [node("a", address=SILENT), *(node(f"n{number}") for number in range(others))]
    assert (
        probed(make_cluster(*nodes, rules=f"version: 1\ntelemetry: {{probe: {setting}}}"))["state"] == state
    )


def test_an_address_that_is_no_name_is_unreachable(make_cluster):
    assert "does not resolve" in probed(make_cluster(node("a", address="a..b")))["reason"]


@pytest.mark.parametrize("address", ["169.254.7.7", "::ffff:169.254.7.7"])
def test_a_link_local_address_is_never_contacted(make_cluster, monkeypatch, address):
    cluster, tried = make_cluster(node("a", address=address)), []
    monkeypatch.setattr(socket.socket, "connect", lambda _, endpoint: tried.append(endpoint))
    assert (probed(cluster)["state"], tried) == ("ready", [])
