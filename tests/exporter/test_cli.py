"""Tests the exporter's flags, error messages and HTTP routes."""

import argparse
import gzip
import os
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promalloc_exporter import __version__, names, options
from promalloc_exporter.server import scrape_budget
from tests.support.exporter import COMMAND, Metrics

REPOSITORY = Path(__file__).parents[2]


def run(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=30)


def test_flag_values_reach_the_metrics_unchanged(start_exporter, tmp_path):
    awkward = 'a "b" \\n {c=d} é'
    flags = ["--node", awkward, "--address", "10.0.0.7", "--label", "rack=r1", "--label", f"note={awkward}"]
    metrics = start_exporter(None, *flags, "--disk", str(tmp_path)).scrape()
    identity = {"node": awkward, "address": "10.0.0.7", "arch": os.uname().machine, "version": __version__}
    assert metrics.series(names.NODE_INFO) == [(identity, 1)]
    assert [labels for labels, _ in metrics.series(names.NODE_LABEL)] == [
        {"key": "rack", "value": "r1"},
        {"key": "note", "value": awkward},
    ]
    disk = os.statvfs(tmp_path)
    assert metrics.value(names.DISK_TOTAL) == disk.f_blocks * disk.f_frsize


def test_a_failing_collector_loses_only_its_own_series(start_exporter, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    exporter = start_exporter("consumer", "--disk", str(scratch))
    scratch.rmdir()
    metrics = exporter.scrape()
    assert [name for name, ok in metrics.by("collector", names.COLLECTOR_SUCCESS).items() if not ok] == [
        "disk"
    ]
    assert metrics.value(names.DISK_FREE) is None
    scratch.mkdir()
    assert exporter.scrape().value(names.DISK_FREE) > 0


def test_http_routes_compression_and_careless_clients(start_exporter):
    exporter = start_exporter(None)
    address = ("127.0.0.1", exporter.port)
    for request in (b"GET /metrics HTTP/1.1\r\n\r\n", b"\xff\x00 nonsense\r\n\r\n", b"") * 30:
        with socket.create_connection(address) as hasty:
            hasty.sendall(request)
    with socket.create_connection(address):  # silent
        response, body = exporter.get("/metrics?x=1", {"Accept-Encoding": "gzip"})
    assert response.getheader("Content-Type") == "text/plain; version=0.0.4; charset=utf-8"
    assert Metrics(gzip.decompress(body).decode()).value(names.NODE_INFO, address="127.0.0.1") == 1
    assert [exporter.get(path)[0].status for path in ("/", "/-/healthy", "/nope")] == [200, 200, 404]
    assert "Traceback" not in exporter.log


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["--listen", "10835"], "HOST:PORT"),
        (["--listen", "127.0.0.1:70000"], "HOST:PORT"),
        (["--listen", "::1:80"], "[::]"),
        (["--address", "10.0.0.1:22"], "no port"),
        (["--address", "10.0.0.256"], "IP address"),
        (["--node", ""], "printable"),
        (["--node", "a\nb"], "printable"),
        (["--node", "a\udcff"], "printable"),
        (["--label", "rack"], "KEY=VALUE"),
        (["--label", "=r1"], "KEY=VALUE"),
        (["--label", "a=1", "--label", "a=2"], "twice"),
        (["--disk", "/no/such/path"], "a path that exists"),
        (["--resident", ""], "file or directory"),
        (["--fault-xids", "79;48"], "48,79"),
        (["--limits", "none"], "container"),
        (["--announce", "ftp://head"], "http://"),
        (["--announce", "http://head:port"], "http://"),
        (["--announce", "http://head/a b"], "http://"),
        (["--announce", ""], "http://"),
        (["--ca-file", "ca.pem", "--announce", "head:10836"], "https://"),
        (["--helper", "a,b"], "one program"),
        (["--helper", "*"], "one program"),
        (["--allow", "10.0.0.0/33"], "subnet"),
        (["--mdns", "--node", "é" * 126], "250 bytes"),
        (["--reason", "repair"], "withdraw"),
        (["--reason", "a\nb", "withdraw"], "printable"),
        (["withdrew"], "rejoin"),
        (["--offline"], "rejoin"),
        (["--clear-fault", "all", "rejoin"], "two commands"),
        (["--lisen", "x"], "--help"),
    ],
)
def test_a_bad_flag_gives_one_line_with_a_hint(capsys, arguments, hint):
    with pytest.raises(SystemExit) as stop:
        options.parse_options(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2
    assert arguments[0] in line and hint in line


def test_a_port_in_use_gives_one_line_with_a_hint(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"127.0.0.1:{taken.getsockname()[1]}"
        result = run("--listen", endpoint, "--state-dir", str(tmp_path))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert endpoint in line and "--listen" in line


def test_clearing_in_the_wrong_directory_says_so(tmp_path):
    result = run("--clear-fault", "all", "--state-dir", str(tmp_path))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert str(tmp_path) in line and "--state-dir" in line


def test_defaults(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    defaults = options.parse_options([])
    assert (defaults.listen, defaults.node) == (("0.0.0.0", 10835), socket.gethostname())
    assert defaults.state_dir == Path("/state/promalloc-exporter", socket.gethostname())
    assert (defaults.announce, defaults.mdns) == (None, False)
    assert {48, 79} <= defaults.fault_xids and not {13, 31, 43, 45, 68} & defaults.fault_xids


def test_importing_starts_nothing_and_needs_only_the_light_install():
    code = """
import sys, threading
before = set(sys.modules)
import promalloc_exporter.__main__, pynvml
assert threading.active_count() == 1 and pynvml.nvmlLib is None
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    imported = subprocess.run(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert set(imported.split()) == {"promalloc_exporter", "prometheus_client", "psutil", "pynvml"}

    light, full = (
        tomllib.loads((REPOSITORY / folder / "pyproject.toml").read_text())["project"]
        for folder in ("exporter", ".")
    )
    assert len(light["dependencies"]) == 3 and set(light["dependencies"]) <= set(full["dependencies"])
    assert light["optional-dependencies"]["mdns"] == full["optional-dependencies"]["mdns"]
    assert light["scripts"].items() <= full["scripts"].items()


@given(st.ip_addresses(), st.integers(0, 65535))
def test_any_address_and_port_can_be_listened_on(address, port):
    host = f"[{address}]" if address.version == 6 else address
    assert options.parse_listen(f"{host}:{port}") == (str(address), port)


@given(st.text() | st.text("0123456789a.:[]=,% "))
def test_any_text_is_parsed_or_refused_in_one_line(text):
    for parse in (
        options.parse_listen,
        options.parse_address,
        options.parse_allocator_url,
        options.parse_label,
        options.parse_subnet,
        options.parse_xids,
    ):
        try:
            assert parse(text) is not None
        except argparse.ArgumentTypeError as error:
            assert str(error).isprintable()


@given(st.none() | st.text() | st.floats().map(str))
def test_any_timeout_header_gives_a_usable_deadline(header):
    assert 0.1 <= scrape_budget(header) <= 3


def test_the_deadline_is_half_the_timeout_and_at_most_three_seconds():
    assert [scrape_budget(header) for header in ("1", "4.5", "10", None)] == [0.5, 2.25, 3, 3]
