"""Multicast is sent only inside the namespaces of mdns_lan.py."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from zeroconf import ServiceInfo

from promalloc.telemetry.mdns import exporter_of
from promalloc_exporter.mdns import service_info
from promalloc_exporter.names import MDNS_SERVICE
from tests.support.namespaces import UNSHARE, run_isolated


def test_an_exporter_is_heard_accepted_and_granted(tmp_path):
    run_isolated("tests.telemetry.mdns_lan", tmp_path)


@settings(max_examples=30)
@given(
    st.text(min_size=1, max_size=60).filter(str.isprintable), st.sampled_from(["192.0.2.7", "2001:db8::7"])
)
def test_any_name_arrives_unchanged(node, ip):
    sent = service_info(node, ip, 10835)
    received = ServiceInfo(MDNS_SERVICE, sent.name, sent.port, properties=sent.text, parsed_addresses=[ip])
    assert exporter_of(received) == (node, ip, 10835)


def test_two_machines_with_one_name_are_two_services():
    assert service_info("ws", "192.0.2.7", 10835).name != service_info("ws", "192.0.2.8", 10835).name


@pytest.mark.parametrize(
    "change",
    [
        {"properties": {}},
        {"properties": {"node": b"\xff"}},
        {"properties": {"node": "a\nb"}},
        {"port": 0},
        {"parsed_addresses": []},
        {"parsed_addresses": ["127.0.0.1", "0.0.0.0", "224.0.0.9", "fe80::1", "::ffff:127.0.0.1"]},
    ],
)
def test_a_record_that_is_not_an_exporters_is_dropped(change):
    fields = {"port": 10835, "properties": {"node": "ws"}, "parsed_addresses": ["192.0.2.7"]}
    assert exporter_of(ServiceInfo(MDNS_SERVICE, f"ws.{MDNS_SERVICE}", **fields))
    assert exporter_of(ServiceInfo(MDNS_SERVICE, f"ws.{MDNS_SERVICE}", **fields | change)) is None


@pytest.mark.parametrize(
    ("preparation", "hint"),
    [("sys.modules['zeroconf'] = None", "exporter[mdns]"), ("pass", "--listen another")],
)
def test_an_exporter_that_cannot_be_heard_says_why(tmp_path, preparation, hint):
    code = f"import sys; {preparation}; from promalloc_exporter.cli import main; sys.exit(main())"
    flags = ["--mdns", "--listen", "127.0.0.1:0", "--state-dir", tmp_path]
    with_loopback = ["sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$0" "$@"']
    command = [*UNSHARE, *with_loopback, sys.executable, "-c", code, *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and hint in line
