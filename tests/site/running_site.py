"""Runs the commands of a site's units, on their own ports. test_init.py runs this in a namespace."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import requests

from promalloc_exporter.cli import main as exporter_command
from tests.access.guarded import bearer, promalloc
from tests.site.unit_files import command_of
from tests.support.namespaces import shell, start_loopback
from tests.support.nvml import nvml_environment, scenario_text
from tests.support.tools import TOOLS, tool
from tests.support.waiting import wait_until

PROMETHEUS, ALERTMANAGER = (f"http://127.0.0.1:{port}" for port in (9090, 9093))
http = requests.Session()
http.trust_env = False


def get(url):
    with suppress(requests.ConnectionError):
        reply = http.get(url, timeout=30)
        return reply.json() if reply.ok else {}
    return {}


def healthy_jobs():
    targets = get(f"{PROMETHEUS}/api/v1/targets")["data"]["activeTargets"]
    return {target["labels"]["job"] for target in targets if target["health"] == "up"}


def show_debians_templates():
    """Its Alertmanager reads them from /usr/share, even where the package is only unpacked."""
    assert os.getpid() == 1, "this needs a mount namespace of its own"
    program = tool("prometheus-alertmanager").resolve()
    if program.is_relative_to(TOOLS.resolve()) and (share := program.parents[1] / "share").is_dir():
        subprocess.run(["mount", "--bind", share, "/usr/share"], check=True)


def main(site, home, host):
    start_loopback()
    shell(f"ip address add {host}/32 dev lo")
    allocator = f"http://{host}:10836"
    if (token_file := site / "secrets/tokens.jsonl").exists():
        made = promalloc("tokens", "create", "ops", "--role", "admin", "--tokens", token_file)
        http.headers.update(bearer(made.stdout.strip()))
        bare = promalloc("serve", "--scrape", "--listen", f"{host}:10836", "--db", home / "unused.db")
        assert bare.exit_code == 1 and "--no-auth" in bare.output
    show_debians_templates()
    (home / "scenario.txt").write_text(scenario_text("dgx-h100"))
    os.environ |= nvml_environment(home / "scenario.txt") | {"XDG_STATE_HOME": str(home)}

    def start(*names):
        for name in names:
            subprocess.Popen(command_of((site / "systemd" / f"{name}.service").read_text()), cwd=home)

    start("promalloc", "promalloc-alertmanager")
    wait_until(lambda: get(f"{allocator}/newcomers"), 60)
    start("promalloc-exporter")
    (newcomer,) = wait_until(lambda: get(f"{allocator}/newcomers")["newcomers"], 60)
    assert http.post(f"{allocator}/newcomers/{newcomer['node']}/accept", json={}).ok
    start("promalloc-prometheus")  # last, which saves waiting for its next look at /targets

    wait_until(lambda: get(f"{allocator}/cluster")["ready_nodes"], 60, interval=0.2)
    assert http.post(f"{allocator}/allocate", json={"gpus": 1}).status_code == 201
    wait_until(lambda: healthy_jobs() >= {"promalloc", "promalloc-allocator"})
    assert get(f"{PROMETHEUS}/api/v1/rules")["data"]["groups"]
    (alertmanager,) = get(f"{PROMETHEUS}/api/v1/alertmanagers")["data"]["activeAlertmanagers"]
    assert alertmanager["url"].startswith(ALERTMANAGER)
    assert get(f"{ALERTMANAGER}/api/v2/status")["cluster"]["status"] == "disabled"
    anonymous = http.get(f"{allocator}/leases", headers={"Authorization": None})
    assert anonymous.status_code == (401 if token_file.exists() else 200)
    assert exporter_command(["withdraw"]) == 0, "the unit's state directory is the default one"


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), sys.argv[3])
