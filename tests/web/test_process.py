"""A real `promalloc serve` under resource limits and signals, beside clients that hold connections open."""

import resource
import signal
import socket
from contextlib import ExitStack

import psutil
import pytest

from promalloc.site.demo import simulated_exporters
from tests.support.allocator import Allocator
from tests.support.cluster import node

STALLED_BODY = b"POST /allocate HTTP/1.1\r\nContent-Length: 9\r\n\r\nabc"


@pytest.fixture(scope="module")
def exporter():
    with simulated_exporters([node("a", gpus=1, address="127.0.0.1")]) as targets:
        yield targets[0]


def connect(stack, allocator, sent):
    host, port = allocator.address.split(":")
    client = stack.enter_context(socket.create_connection((host, int(port)), timeout=30))
    client.sendall(sent)
    return client


@pytest.mark.parametrize("limit", [f"--as={4 * 10**9}", "--nofile=256:", "--nofile=256"])
def test_renewals_are_served_beside_idle_and_stalled_connections(tmp_path, exporter, limit):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with (
        Allocator(tmp_path, "--scrape", exporter, inside=["prlimit", limit]) as allocator,
        ExitStack() as stack,
    ):
        allocator.wait_for_nodes(1)
        renew_url = allocator.grant(gpus=1)["renew_url"]
        for sent in (b"", STALLED_BODY):
            for _ in range(450):
                connect(stack, allocator, sent)
            assert [allocator.call("POST", renew_url).status_code for _ in range(3)] == [200] * 3
        assert allocator.stop() == 0
        assert "Traceback" not in allocator.log and "ERROR" not in allocator.log


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_one_process_serves_and_stops_cleanly_beside_a_long_poll(tmp_path, exporter, how):
    with Allocator(tmp_path, "--scrape", exporter) as allocator, ExitStack() as stack:
        allocator.wait_for_nodes(1)
        allocator.grant(gpus=1)
        queued = allocator.grant(gpus=1, wait=True)["lease"]
        connect(stack, allocator, f"GET /leases/{queued}?wait=60 HTTP/1.1\r\n\r\n".encode())
        connect(stack, allocator, STALLED_BODY)
        assert allocator.get("/cluster")["queued"] == 1
        assert psutil.Process(allocator.process.pid).children() == []
        assert allocator.stop(how) == 0
        assert "Traceback" not in allocator.log and "/cluster" not in allocator.log
