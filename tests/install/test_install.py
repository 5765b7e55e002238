"""Each way to install, outside the checkout. The builds fetch hatchling from the package index."""

import subprocess
import sys
from contextlib import suppress

import pytest
import requests

from tests.cli.up import running_up
from tests.support.ports import free_port
from tests.support.waiting import wait_until


def wheel(source, folder):
    """Built from the source archive, so that one is checked too."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder / "dist", source], check=True)
    [built] = folder.glob("dist/*.whl")
    return built


def git_url(source, folder):
    return f"git+{source.as_uri()}"


def python(programs, code):
    return subprocess.check_output([programs / "python", "-I", "-c", code], text=True).strip()


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_up_works_when_installed(source, install, tmp_path, origin):
    programs, packages = install(origin(source, tmp_path))
    for name in ("promalloc", "promalloc_exporter"):
        assert python(programs, f"import {name}; print({name}.__path__[0])") == str(packages / name)
    with running_up(tmp_path, command=[programs / "promalloc"]) as up:
        assert up.shown("Rules") == str(packages / "promalloc_data/rules/default.yaml")
        assert up.try_request().get("state") == "active"
        assert f"  {programs}/promalloc nodes" in up.output
        assert "1 of 1 node ready" in up.try_printed("nodes --url")
    for shipped in (
        "grafana/dashboards/fleet.json",
        "deploy/prometheus/prometheus.yml",
        "rules/examples/lab.yaml",
    ):
        assert (packages / "promalloc_data" / shipped).read_bytes() == (source / shipped).read_bytes()


def test_the_exporter_installs_alone(source, install, tmp_path):
    programs, packages = install(source / "exporter")
    assert [program.name for program in programs.glob("promalloc*")] == ["promalloc-exporter"]
    assert not (packages / "promalloc").exists()
    names = python(programs, "import importlib.metadata as m; print(*(d.name for d in m.distributions()))")
    expected = {"promalloc-exporter", "nvidia-ml-py", "prometheus-client", "psutil"}
    assert set(names.replace("_", "-").split()) == expected

    address = f"127.0.0.1:{free_port()}"
    options = ["--listen", address, "--node", "alone", "--state-dir", tmp_path / "state"]
    with subprocess.Popen([programs / "promalloc-exporter", *options], cwd=tmp_path) as exporter:

        def serves_its_node():
            assert exporter.poll() is None
            with suppress(requests.ConnectionError), requests.Session() as http:
                http.trust_env = False
                return 'node="alone"' in http.get(f"http://{address}/metrics", timeout=30).text

        try:
            wait_until(serves_its_node, 60)
        finally:
            exporter.kill()
