"""An allocator and a node, in two network namespaces that reach only each other. test_mdns.py runs this."""

import queue
import sys
from pathlib import Path

from promalloc.telemetry import mdns
from tests.support.allocator import Allocator
from tests.support.exporter import COMMAND, Exporter
from tests.support.namespaces import second_host, shell, start_loopback
from tests.support.nvml import scenario_text
from tests.support.waiting import wait_until

HEAD, NODE, PORT = "198.51.100.1", "198.51.100.2", 10835
NAME = 'dgx.1 "é"'


def newcomers(allocator):
    return [
        (each["address"], each["node"], each["state"]) for each in allocator.get("/newcomers")["newcomers"]
    ]


def main(directory):
    start_loopback()
    holder, on_node = second_host()
    exporter = Exporter(
        directory, scenario_text("dgx-h100"), ["--mdns", "--node", NAME, "--listen", f":{PORT}"]
    )
    exporter.command = [*on_node, *COMMAND]
    heard = queue.SimpleQueue()
    mdns.REPEAT_SECONDS = mdns.NETWORK_CHECK_SECONDS = 0.05
    with mdns.browsing(lambda *found: heard.put(found)):
        exporter.start()  # as at boot, both start before the network
        shell(f"ip link add name cable up type veth peer name eth0 netns {holder.pid}")
        shell(f"ip address add {HEAD}/24 dev cable")
        shell(f"ip link set lo up; ip address add {NODE}/24 dev eth0; ip link set eth0 up", *on_node)
        assert [heard.get(timeout=60) for _ in range(5)] == [(NAME, NODE, PORT)] * 5, "it is heard again"

    # This one starts later, so it has to ask.
    with Allocator(directory / "allocator", "--scrape", "--mdns") as allocator:
        assert wait_until(lambda: newcomers(allocator), 60) == [(f"{NODE}:{PORT}", NAME, "pending")]
        assert allocator.get("/targets") == [] and allocator.get("/nodes")["nodes"] == []
        assert allocator.call("POST", f"/newcomers/{NODE}:{PORT}/accept", json={}).ok
        allocator.wait_for_nodes(ready=1)
        (member,) = allocator.grant(gpus=1)["members"]
        assert (member["node"], member["address"]) == (NAME, NODE)

        assert (exporter.stop(), allocator.stop()) == (0, 0)
        assert "Traceback" not in exporter.log + allocator.log, exporter.log + allocator.log


if __name__ == "__main__":
    main(Path(sys.argv[1]))
