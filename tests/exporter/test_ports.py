"""Tests the series that lists the job ports in use."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promalloc_exporter import names
from promalloc_exporter.collectors.ports import PortsCollector
from promalloc_exporter.port_ranges import MAX_LABEL, port_ranges
from promalloc_exporter.scraper import Scraper
from tests.support.exporter import Metrics

HEADING = "  sl  local_address rem_address   st tx_queue rx_queue tr tm->when retrnsmt   uid  timeout inode\n"


def rows(*ports, address="0100007F", state="0A"):
    rest = "00000000:00000000 00:00000000 00000000  1000        0 111314 1"
    return "".join(f"   0: {address}:{port:04X} {'0' * len(address)}:0000 {state} {rest}\n" for port in ports)


def scrape(directory, **tables):
    for name, text in tables.items():
        (directory / name).write_text(HEADING + text)
    metrics = Metrics(Scraper([PortsCollector(directory)]).scrape().decode())
    return list(metrics.by("ports", names.LISTENING_PORTS_INFO)), metrics.value(names.COLLECTOR_SUCCESS)


def expand(label):
    ranges = [part.split("-") for part in label.split(",")]
    return [port for ends in ranges for port in range(int(ends[0]), int(ends[-1]) + 1)]


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_the_port_of_a_real_listener_is_reported(start_exporter, listen, host):
    exporter = start_exporter(None)
    port = listen(host).getsockname()[1]
    ((labels, value),) = exporter.scrape().series(names.LISTENING_PORTS_INFO)
    assert port in expand(labels["ports"]) and value == 1


def test_ipv4_and_ipv6_listeners_make_one_series(tmp_path):
    tcp = rows(29600, 22, 29499, 29501, 29500, 29500, 32768)
    tcp6 = rows(29503, 29502, 29500, 32767, address="0" * 32)
    assert scrape(tmp_path, tcp=tcp, tcp6=tcp6) == (["29500-29503,29600,32767"], 1)


def test_the_series_is_absent_without_a_listener_in_range(tmp_path):
    assert scrape(tmp_path, tcp=rows(22), tcp6="") == ([], 1)


def test_reading_stops_at_the_first_connection(tmp_path):
    tcp = rows(29500) + rows(29600, state="01") + rows(29700) + "unread\n"
    assert scrape(tmp_path, tcp=tcp, tcp6="") == (["29500"], 1)


@pytest.mark.parametrize(
    ("tables", "works"),
    [({"tcp": rows(29500)}, 1), ({"tcp6": rows(29500)}, 0), ({"tcp": "garbled\n", "tcp6": rows(29500)}, 0)],
)
def test_either_socket_table_is_read_alone_but_only_ipv6_may_be_missing(tmp_path, tables, works):
    assert scrape(tmp_path, **tables) == (["29500"], works)


def test_a_label_that_just_fits_is_exact_and_a_longer_one_merges_the_closest():
    ports = range(29500, 31160, 10)
    assert port_ranges(set(ports)) == ",".join(map(str, ports))
    merged = port_ranges({*ports, 29504, 29507})
    assert merged.startswith("29500-29510,29520,") and merged.count("-") == 1


@settings(deadline=None)
@given(st.randoms(use_true_random=True), st.integers(1, len(names.JOB_PORTS)))
def test_any_ports_fit_and_only_the_narrowest_gaps_are_closed(random, count):
    ports = sorted(random.sample(names.JOB_PORTS, count))
    label = port_ranges(set(ports))
    busy = expand(label)
    covered = set(busy)
    assert len(label) <= MAX_LABEL
    assert busy == sorted(covered) and covered >= set(ports)
    assert (busy[0], busy[-1]) == (ports[0], ports[-1])
    closed, kept = [], []
    for below, above in pairwise(ports):
        if above - below > 1:
            (closed if below + 1 in covered else kept).append(above - below)
    if closed:
        assert max(closed) <= min(kept) and len(label) > MAX_LABEL - len(",29500-29501")
