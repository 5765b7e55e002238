import signal
import socket
import subprocess

import pytest

from promalloc import Client
from tests.cli.up import running_up
from tests.support.allocator import COMMAND
from tests.support.ports import free_port
from tests.support.waiting import wait_until


@pytest.mark.parametrize("prometheus", [True, False], ids=["with Prometheus", "without"])
def test_up_grants_keeps_its_leases_and_leaves_no_child(tmp_path, prometheus):
    port = free_port()
    with running_up(tmp_path, prometheus=prometheus, port=port) as up:
        client = Client(up.shown("Allocator"))
        assert up.shown("Prometheus").startswith("http://" if prometheus else "not on the PATH")
        assert up.shown("Leases") == str(tmp_path / "state/promalloc/leases.db")
        lease = up.try_request()
        assert lease.get("state") == "active", lease
        assert up.try_printed("nodes --url").splitlines()[1].split()[:2] == [lease["head"]["node"], "ready"]
        assert len(up.living_children()) == 1 + prometheus
        up.process.kill()
        wait_until(lambda: not up.living_children())

    state = tmp_path / "state/promalloc"
    for path in (state, *state.iterdir()):
        path.chmod(0o755)
    with running_up(tmp_path, prometheus=prometheus, port=port) as up:
        assert [path for path in (state, *state.iterdir()) if path.stat().st_mode & 0o077] == []
        assert [(node["state"], node["leases"]) for node in client.nodes()] == [("ready", [lease["lease"]])]
        up.process.terminate()
        assert up.process.wait(60) == 0
        assert up.children and not up.living_children()
        assert "Traceback" not in up.output


@pytest.mark.parametrize("prometheus", [True, False], ids=["with Prometheus", "without"])
def test_the_demo_is_marked_as_simulated_and_leaves_nothing(tmp_path, prometheus):
    with running_up(tmp_path, "--demo", "20", prometheus=prometheus) as up:
        assert up.shown("Nodes").startswith("20, SIMULATED")
        nodes = Client(up.shown("Allocator")).nodes()
        assert [(node["state"], node["labels"]["simulated"]) for node in nodes] == [("ready", "true")] * 20
        assert len(Client(up.shown("Allocator")).queue()) == 1
        assert {gpu["state"] for node in nodes for gpu in node["gpus"]} - {"held"} == {
            "free",
            "leased",
            "foreign",
            "faulty",
            "split",
        }
        assert len(up.try_request()["members"][0]["gpus"]) == 1
        up.process.send_signal(signal.SIGINT)
        assert up.process.wait(60) == 0
        assert not up.living_children()
    assert not (tmp_path / "state").exists()
    assert list((tmp_path / "tmp").iterdir()) == []


def test_up_stops_and_says_so_when_the_exporter_dies(tmp_path):
    with running_up(tmp_path) as up:
        up.children[0].kill()
        assert up.process.wait(60) == 1
        assert "Error: The exporter has stopped" in up.output


def test_a_taken_port_and_bad_rules_are_named(tmp_path):
    (tmp_path / "rules.yaml").write_text("version: 1\nrule: []")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [*COMMAND, "up", "--listen", f"127.0.0.1:{taken.getsockname()[1]}"]
        for more, message in [
            ((), "Choose another address with --listen"),
            (("--rules", "rules.yaml"), "rules.yaml:2: "),
        ]:
            done = subprocess.run([*command, *more], cwd=tmp_path, capture_output=True, text=True, timeout=60)
            assert done.returncode == 1
            assert done.stderr.startswith("Error: ") and message in done.stderr
