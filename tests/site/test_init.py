"""`promalloc init`, checked by the programs that read what it writes."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from promalloc.cli.main import main
from promalloc.site.units import command_line
from promalloc.store.store import Store
from promalloc_exporter.options import parse_options
from tests.site.unit_files import command_of
from tests.store.samples import add, lease
from tests.support.manual import command_lines, read_pages
from tests.support.namespaces import UNSHARE, run_isolated
from tests.support.tools import tool

AWKWARD = """é %h $HOME ${USER} "a" 'b'; #c: d"""
MANUAL = read_pages("operator-guide", "how-to/renew-certificates", "how-to/switch-a-site-to-tls")


def promalloc(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def init(*arguments):
    result = promalloc("init", *arguments)
    assert result.exit_code == 0, result.output
    return result.output


def contents(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@pytest.fixture
def site(tmp_path, monkeypatch):
    for name in ("prometheus", "prometheus-alertmanager"):
        monkeypatch.setenv("PATH", str(tool(name).parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    assert "not on the PATH" not in init(AWKWARD)
    return tmp_path / AWKWARD


@pytest.mark.parametrize("steps", ["on loopback", "as in the guide"])
def test_the_units_run_a_site_that_grants(site, tmp_path, steps):
    """Beyond loopback it has a second host, speaks TLS, and runs a job."""
    shutil.rmtree(site)
    site.mkdir()
    run_isolated("tests.site.running_site", steps, site, tmp_path / "laptop")


@pytest.mark.parametrize("host", ["127.0.0.1", "192.0.2.1"])
def test_each_program_accepts_its_files(site, host):
    shutil.rmtree(site)
    init(site, "--listen", f"{host}:10836")

    def check(*command):
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert re.search(
        r"[1-9]\d* rules found", check(tool("promtool"), "check", "config", site / "prometheus.yml")
    )
    assert "SUCCESS" in check(tool("amtool"), "check-config", site / "alertmanager/alertmanager.yml")
    assert promalloc("rules", "check", site / "rules.yaml").exit_code == 0


def test_grafana_is_pointed_at_every_dashboard(site):
    (config,) = (site / "grafana/provisioning/dashboards").iterdir()
    (provider,) = yaml.safe_load(config.read_text())["providers"]
    path = provider["options"]["path"]
    assert "$" not in path.replace("$$", "")
    shipped = contents(Path(str(files("promalloc_data") / "grafana"), "dashboards"))
    assert shipped and contents(Path(path.replace("$$", "$"))) == shipped


def test_a_second_run_adds_what_is_missing_and_changes_nothing(site, tmp_path):
    (site / "rules.yaml").write_text("mine")
    (site / "prometheus.yml").unlink()
    (site / "prometheus.yml").symlink_to(tmp_path / "elsewhere")
    before = contents(site)
    (site / "systemd/promalloc.service").unlink()
    output = init(site)
    assert contents(site) == before and not (tmp_path / "elsewhere").exists()
    assert re.findall(r"(?m)^(kept|written) +(.*)", output) == [
        ("kept", "rules.yaml"),
        ("kept", "prometheus.yml"),
        ("written", "systemd/promalloc.service"),
    ]


@pytest.mark.parametrize(
    ("listen", "local"),
    [("192.0.2.1:8000", "192.0.2.1:8000"), ("0.0.0.0:8000", "127.0.0.1:8000"), ("[::]:8000", "[::1]:8000")],
)
def test_listen_reaches_prometheus_the_allocator_and_the_nodes(tmp_path, listen, local):
    output = init(tmp_path, "--listen", listen)
    jobs = {
        job["job_name"]: job
        for job in yaml.safe_load((tmp_path / "prometheus.yml").read_text())["scrape_configs"]
    }
    assert jobs["promalloc"]["http_sd_configs"][0]["url"] == f"https://{local}/targets"
    assert jobs["promalloc-allocator"]["static_configs"] == [{"targets": [local]}]
    assert f"--listen={listen}" in command_of((tmp_path / "systemd/promalloc.service").read_text())
    (flags,) = re.findall(r"promalloc-exporter ('?--.*)", output)
    node = parse_options(shlex.split(flags))
    assert node.announce.port == 8000 and node.announce.hostname not in ("0.0.0.0", "::")
    assert (":" in node.announce.hostname) == (node.listen[0] == "::") == listen.startswith("[")


@pytest.mark.parametrize(
    ("host", "meant"),
    [
        ("LOCALHOST", "localhost"),
        ("localhost.", "localhost"),
        ("[::1%lo]", "[::1]"),
        ("[0:0:0:0:0:0:0:1]", "[::1]"),
        ("[::ffff:127.0.0.1]", "127.0.0.1"),
        ("127.1", "127.0.0.1"),
        ("127.0.0.9", "127.0.0.9"),
    ],
)
def test_loopback_is_known_in_every_spelling(tmp_path, host, meant):
    assert "listens on loopback" in init(tmp_path, "--listen", f"{host}:8000")
    assert not (tmp_path / "secrets").exists()
    assert f"--listen={meant}:8000" in command_of((tmp_path / "systemd/promalloc.service").read_text())
    assert f"url: http://{meant}:8000/targets" in (tmp_path / "prometheus.yml").read_text()
    exporter = command_of((tmp_path / "systemd/promalloc-exporter.service").read_text())
    assert exporter[-1] == f"--listen={'[::1]' if meant == '[::1]' else '127.0.0.1'}:10835"


@pytest.mark.parametrize(
    ("listen", "warns"), [("0.0.0.0:8000", True), ("127.0.0.1:8000", False), ("192.0.2.1:8000", False)]
)
def test_a_machine_with_no_network_is_told_that_nodes_cannot_reach_it(tmp_path, listen, warns):
    command = [*UNSHARE, sys.executable, "-m", "promalloc", "init", tmp_path, "--listen", listen]
    output = subprocess.check_output(command, text=True)
    assert ("other nodes cannot reach https://127.0.0.1:8000" in output) == warns


def test_a_site_beyond_loopback_gets_private_tokens_once(tmp_path):
    output = init(tmp_path, "--listen", "192.0.2.1:8000")
    first = contents(tmp_path)
    assert "pma_" not in output + init(tmp_path, "--listen", "192.0.2.1:8000") and contents(tmp_path) == first
    assert sorted(name for name, content in first.items() if b"pma_" in content) == [
        "secrets/node.token",
        "secrets/prometheus.token",
    ]
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "secrets").iterdir()} == {0o600}
    password = first["secrets/web.password"].strip()
    assert password.decode() not in output and sum(password in each for each in first.values()) == 1


def test_a_plain_http_site_loses_nothing_and_is_told_how_to_switch(tmp_path, monkeypatch):
    """Its units and Prometheus's settings are those of a site with tokens and no TLS."""
    init(tmp_path)
    unit, tokens = tmp_path / "systemd/promalloc.service", tmp_path / "secrets/tokens.jsonl"
    unit.write_text(unit.read_text().replace("127.0.0.1:10836", f"192.0.2.1:8000 --tokens={tokens}"))
    for user, role, name in (("nodes", "node", "node"), ("prometheus", "viewer", "prometheus")):
        made = promalloc("tokens", "create", user, "--role", role, "--tokens", tokens)
        (tmp_path / f"secrets/{name}.token").write_text(made.stdout)
    (tmp_path / "data/leases.db").write_text("leases")
    (tmp_path / "data").chmod(0o755)
    before = contents(tmp_path)

    output = init(tmp_path)
    assert contents(tmp_path).items() >= before.items()
    assert "will not start" in output and "add --plain-http" in output
    assert (tmp_path / "data").stat().st_mode & 0o777 == 0o700

    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    steps = re.search(r"(?s)     cd .*?promalloc init [^\n]*", output)[0]
    assert "--announce=https://192.0.2.1:8000" in subprocess.check_output(["sh", "-ec", steps], text=True)
    assert "--tls-cert" in unit.read_text() and "scheme: https" in (tmp_path / "prometheus.yml").read_text()
    after = contents(tmp_path)
    assert set(before.values()) <= set(after.values())
    assert all(after[name] == before[name] for name in before if name.startswith(("data", "secrets")))


def test_the_leases_of_an_earlier_allocator_can_be_brought_along(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with closing(Store(tmp_path / "promalloc/leases.db")) as store:
        add(store, lease("running"))
    (command,) = re.findall(r"promalloc (db copy .*)", init(tmp_path / "site"))
    assert promalloc(*shlex.split(command)).exit_code == 0
    with closing(Store(tmp_path / "site/data/leases.db")) as store:
        assert store.lease("running")
    assert "db copy" not in init(tmp_path / "site")


def test_a_program_with_an_awkward_path_is_run(tmp_path):
    program = tmp_path / f"{AWKWARD}=1"
    program.write_text('#!/bin/sh\nprintf "%s|" "$@"')
    program.chmod(0o755)
    command = command_of(f"ExecStart={command_line([str(program), AWKWARD, 'x'])}")
    assert subprocess.check_output(command, text=True) == f"{AWKWARD}|x|"


def test_missing_programs_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert re.findall(r"(\w+) is not on the PATH", init(tmp_path)) == ["prometheus", "alertmanager"]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ([""], "name a directory"),
        (["file"], "in the way"),
        (["file/site"], "in the way"),
        (["x" * 300], "another DIR"),
        (["a[1]"], "choose a directory"),
        (["a\nb"], "printable"),
        (["site", "--listen", "127.0.0.1:0"], "above 0"),
        (["site", "--name", "head"], "give --listen"),
        (["site", "--listen", "192.0.2.1:1", "--name", "https://head"], "give a host name"),
        (["site", "--listen", "192.0.2.1:1", "--name", "*.example.org"], "give a host name"),
        (["site", "--listen", "[1::2::3]:1"], "give a host name"),
    ],
)
def test_bad_input_writes_nothing_and_says_how_to_fix_it(tmp_path, monkeypatch, arguments, hint):
    monkeypatch.chdir(tmp_path)
    Path("file").write_text("mine")
    result = promalloc("init", *arguments)
    assert result.exit_code != 0 and hint in result.output
    assert contents(tmp_path) == {"file": b"mine"}


def test_the_manual_names_every_file_and_real_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    examples = command_lines(MANUAL, "promalloc init")
    output = "".join(init(*shlex.split(each, comments=True)[2:]) for each in examples)
    documented = re.findall(r"(?m)^\| `([^`]+)` \|", read_pages("reference/site"))
    assert [name for name in contents(tmp_path / "site") if not name.startswith(tuple(documented))] == []
    for line in re.findall(r"(?m)^ *promalloc (?!init)([^#\n]*)", MANUAL + output):
        name, *arguments = shlex.split(line)
        main.get_command(None, name).make_context(name, arguments)
    for line in re.findall(r"(?m)^promalloc-exporter ([^#\n]*)", MANUAL.replace("\\\n", "")):
        assert parse_options(shlex.split(line)).announce


def test_beside_an_existing_prometheus_it_says_what_to_add_and_runs_none(tmp_path):
    output = init(tmp_path / "site", "--prometheus", "http://127.0.0.1:9091", "--exporter-port", "20835")
    files_made = contents(tmp_path / "site")
    assert "add-to-prometheus.yml" in output
    assert sorted(name for name in files_made if name.startswith("systemd")) == [
        "systemd/promalloc-exporter.service",
        "systemd/promalloc.service",
    ]
    assert b"http://127.0.0.1:9091" in files_made["systemd/promalloc.service"]
    assert b":20835" in files_made["systemd/promalloc-exporter.service"]
    assert b"$schema=" in files_made["rules.yaml"].splitlines()[0]
    subprocess.run(
        [tool("promtool"), "check", "config", tmp_path / "site/add-to-prometheus.yml"], check=True, timeout=60
    )
    init(tmp_path / "site")
    assert contents(tmp_path / "site") == files_made


def test_a_port_that_is_in_use_is_noticed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use, so the allocator" in init(
            tmp_path / "a", "--listen", f"127.0.0.1:{port}"
        )
        assert f"Port {port} is in use, so the prometheus" in init(tmp_path / "b", "--prometheus-port", port)
