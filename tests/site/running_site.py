"""Makes a site with `init`, and runs the commands of its units. test_init.py runs this in a namespace."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import requests

from promalloc_exporter.cli import main as exporter_command
from tests.site.unit_files import command_of
from tests.support.manual import code_blocks, read_pages
from tests.support.namespaces import second_host, shell, start_loopback
from tests.support.nvml import nvml_environment, scenario_text
from tests.support.sshd import Logins
from tests.support.tools import tool
from tests.support.waiting import wait_until

PROMETHEUS, ALERTMANAGER = (f"http://127.0.0.1:{port}" for port in (9090, 9093))
HEAD, NODE = "198.51.100.1", "203.0.113.2"  # neither is private, and they share no subnet
http = requests.Session()
http.trust_env = False


def get(url, **options):
    with suppress(requests.ConnectionError):
        reply = http.get(url, timeout=30, **options)
        return reply.json() if reply.ok else {}
    return {}


def typed(commands, directory):
    """Runs commands as someone would at a shell, and returns what they print."""
    done = subprocess.run(["sh", "-ec", commands], cwd=directory, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, commands + done.stdout + done.stderr
    return done.stdout


def show_debians_templates():
    """Its Alertmanager reads them from /usr/share, even where the package is only unpacked."""
    program = tool("prometheus-alertmanager").resolve()
    if ((share := program.parents[1] / "share") / "prometheus/alertmanager").is_dir():
        subprocess.run(["mount", "--bind", share, "/usr/share"], check=True)


def with_gpus(home):
    idle = re.sub(r"(?m)^gpu\.(\[01\]|[01])\.(?!pci_bus).*", "", scenario_text("dgx-h100"))
    (home / "scenario.txt").write_text(idle)
    return os.environ | nvml_environment(home / "scenario.txt")


def start(site, *names, env=None):
    for name in names:
        subprocess.Popen(command_of((site / "systemd" / f"{name}.service").read_text()), env=env, cwd="/")


def start_prometheus(site):
    """It is started last, which saves waiting for its next look at /targets."""
    config = site / "prometheus.yml"
    config.write_text(re.sub(r"scrape_interval: \w+", "scrape_interval: 2s", config.read_text()))
    start(site, "promalloc-prometheus")


def check_monitoring(targets, auth=None):
    def health():
        found = get(f"{PROMETHEUS}/api/v1/targets", auth=auth)["data"]["activeTargets"]
        return {target["scrapeUrl"]: target["health"] for target in found}

    wait_until(lambda: health() == dict.fromkeys(targets, "up"))
    assert get(f"{PROMETHEUS}/api/v1/rules", auth=auth)["data"]["groups"]
    (alertmanager,) = get(f"{PROMETHEUS}/api/v1/alertmanagers", auth=auth)["data"]["activeAlertmanagers"]
    assert alertmanager["url"].startswith(ALERTMANAGER)
    assert get(f"{ALERTMANAGER}/api/v2/status", auth=auth)["cluster"]["status"] == "disabled"


def on_loopback(home):
    site, allocator = home / "site", "http://127.0.0.1:10836"
    typed("promalloc init site", home)
    start(site, "promalloc", "promalloc-alertmanager")
    wait_until(lambda: get(f"{allocator}/newcomers"), 60)
    start(site, "promalloc-exporter", env=with_gpus(home))
    wait_until(lambda: get(f"{allocator}/newcomers")["newcomers"], 60)
    assert http.post(f"{allocator}/newcomers/head/accept", json={}).ok
    start_prometheus(site)

    wait_until(lambda: get(f"{allocator}/cluster")["ready_nodes"], 60, interval=0.2)
    assert http.post(f"{allocator}/allocate", json={"gpus": 1}).status_code == 201
    check_monitoring([f"{allocator}/metrics", "http://127.0.0.1:10835/metrics"])
    assert exporter_command(["withdraw"]) == 0, "the unit's state directory is the default one"


def connect_node(home):
    holder, on_node = second_host()
    shell(f"ip link add name cable up type veth peer name eth0 netns {holder.pid}")
    shell(f"ip address add {HEAD}/24 dev cable; ip route add {NODE} dev cable")
    shell(f"ip link set lo up; ip address add {NODE}/24 dev eth0; ip link set eth0 up", *on_node)
    shell(f"ip route add {HEAD} dev eth0", *on_node)
    (home / "hosts").write_text(f"127.0.0.1 localhost\n{HEAD} head\n{NODE} gpu-1\n")
    subprocess.run(["mount", "--bind", home / "hosts", "/etc/hosts"], check=True)
    return holder, on_node


def as_in_the_guide(home):
    """The head has no GPU. The node has only the files that `init` says to copy."""
    guide = read_pages("operator-guide")

    def step(command):
        (block,) = [each for each in code_blocks(guide, "sh") if f"promalloc {command}" in each]
        return block

    _holder, on_node = connect_node(home)
    site, node, laptop = home / "site", home / "node", Path(os.environ["HOME"])
    printed = typed(step("init"), home)
    (site / "alerts/firing.yml").write_text(
        "groups: [{name: a, interval: 1s, rules: [{alert: A, expr: up}]}]"
    )
    http.verify, allocator = str(site / "ca.pem"), f"https://{HEAD}:10836"
    start(site, "promalloc", "promalloc-alertmanager")
    wait_until(lambda: get(f"{allocator}/-/healthy"), 60)
    start(site, "promalloc-exporter")

    node.mkdir()
    for name in re.search(r"Copy (\S+) and (\S+) to every other node", printed).groups():
        shutil.copy(site / name, node)
    joining = [*shlex.split(re.search(r"promalloc-exporter --.*", printed)[0]), "--node=gpu-1"]
    subprocess.Popen([*on_node, *joining], cwd=node, env=with_gpus(node) | {"XDG_STATE_HOME": str(node)})
    as_admin = "\n".join(re.findall(r"(?m)^ +(export .*)", printed))
    viewer = {"Authorization": f"Bearer {(site / 'secrets/prometheus.token').read_text().strip()}"}
    wait_until(lambda: len(get(f"{allocator}/newcomers", headers=viewer)["newcomers"]) == 2, 60)
    typed(f"{as_admin}\n{step('accept')}", home)
    start_prometheus(site)
    wait_until(lambda: get(f"{allocator}/cluster", headers=viewer)["ready_nodes"] == 2, 60, interval=0.2)
    assert "gpu-1" in typed(step('tokens create "$USER"') + "promalloc nodes", home)

    typed(step('tokens create "$USER"') + step("tokens create ann"), home)
    shutil.copy(home / "ann.login.yaml", laptop)
    (laptop / "train.py").write_text("import os\nprint('on', os.environ['CUDA_VISIBLE_DEVICES'], 'by ssh')")
    logins = Logins(laptop)
    os.environ["PROMALLOC_SSH"] = str(logins.client)
    with logins.serving(NODE, on_node):
        output = typed(step("run --wait"), laptop)
    assert "on 0,1,2,3,4,5,6,7 by ssh" in output and "vision" in output, output
    (lease,) = get(f"{allocator}/leases?state=all", headers=viewer)["leases"]
    assert (lease["user"], lease["state"], lease["members"][0]["address"]) == ("ann", "released", NODE)

    password = ("promalloc", (site / "secrets/web.password").read_text().strip())
    exporters = [f"https://{host}:10835/metrics" for host in (HEAD, NODE)]
    check_monitoring([*exporters, "https://127.0.0.1:10836/metrics"], password)
    wait_until(lambda: get(f"{ALERTMANAGER}/api/v2/alerts", auth=password))
    for url in (f"{allocator}/leases", f"{PROMETHEUS}/api/v1/targets", f"{ALERTMANAGER}/api/v2/alerts"):
        assert http.get(url, timeout=30).status_code == 401, url
    assert [http.get(url, verify=False, timeout=30).status_code for url in exporters] == [401, 401]


def main(steps, home, laptop):
    assert os.getpid() == 1, "this needs namespaces of its own"
    start_loopback()
    socket.sethostname("head")
    show_debians_templates()
    laptop.mkdir()
    os.environ |= {"HOME": str(laptop), "USER": "ops", "XDG_STATE_HOME": str(home)}
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    {"on loopback": on_loopback, "as in the guide": as_in_the_guide}[steps](home)
    assert {path.name for path in (home / "site/data").iterdir()} >= {
        "leases.db",
        "prometheus",
        "alertmanager",
    }


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
