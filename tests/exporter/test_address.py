from hypothesis import given
from hypothesis import strategies as st

from promalloc_exporter.host import address

ROUTES = """\
Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT
wlan0\t00000000\t0101A8C0\t0003\t0\t0\t600\t00000000\t0\t0\t0
tun0\t00000000\t0100080A\t0003\t0\t0\t0\t00000080\t0\t0\t0
eth0\t00000000\t0100000A\t0003\t0\t0\t100\t00000000\t0\t0\t0
docker0\t000011AC\t00000000\t0001\t0\t0\t0\t0000FFFF\t0\t0\t0
"""


def test_the_default_route_with_the_lowest_metric_gives_the_address():
    interfaces = {"lo": ["127.0.0.1"], "docker0": ["172.17.0.1"], "eth0": ["2001:db8::1", "10.0.0.5"]}
    assert address.best_address(interfaces, address.default_interface(ROUTES)) == "10.0.0.5"


def test_without_a_default_route_any_real_address_beats_loopback():
    unreachable = {"lo": ["127.0.0.1", "::1"], "eth0": ["fe80::1%eth0", "169.254.0.9"]}
    assert address.best_address(unreachable, None) == "127.0.0.1"
    assert address.best_address(unreachable | {"ib0": ["2001:db8::1"]}, None) == "2001:db8::1"


def test_a_local_address_is_found_without_a_socket_or_dns_lookup(monkeypatch):
    for name in ("socket", "getaddrinfo", "gethostbyname"):
        monkeypatch.delattr(address.socket, name)
    own = {entry.address for entries in address.psutil.net_if_addrs().values() for entry in entries}
    assert address.default_address("0.0.0.0") in own
    assert address.default_address("10.1.2.3") == "10.1.2.3"


@given(st.integers(0, len(ROUTES)), st.text(max_size=20))
def test_a_damaged_route_table_never_raises(position, junk):
    routes = ROUTES[:position] + junk + ROUTES[position:]
    assert address.default_interface(routes) in (None, *routes.split())
