"""Third-party exporters, through a real Prometheus and by `--scrape`, with the real node_exporter."""

import re
import socket
import subprocess
from contextlib import contextmanager

import psutil
import pytest
import yaml

from promalloc import server
from promalloc.site.demo import simulated_exporters
from promalloc.web.http_server import serving
from tests.support.cluster import indices, node
from tests.support.ports import free_port
from tests.support.prometheus import Prometheus, Target
from tests.support.tools import REPOSITORY, tool
from tests.telemetry.other_exporters import Dcgm, NodeExporter, NvidiaSmi
from tests.telemetry.reader import rules_for

PAGE = (REPOSITORY / "docs/how-to/use-other-exporters.md").read_text()
RULES, SCRAPE_CONFIG, SIGNAL = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
REAL = socket.gethostname()
DCGM, SMI = Dcgm("real", 2), NvidiaSmi("desk", 2)


@pytest.fixture(scope="module")
def node_exporter():
    address = f"127.0.0.1:{free_port()}"
    collectors = ("cpu", "meminfo", "uname", "stat", "time", "loadavg", "filesystem")
    flags = ["--collector.disable-defaults", *(f"--collector.{each}" for each in collectors)]
    command = [tool("prometheus-node-exporter"), f"--web.listen-address={address}", *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        yield address
        process.kill()


@pytest.fixture(scope="module")
def addresses():
    with simulated_exporters([DCGM, SMI, NodeExporter("desk"), node("ours", 1)]) as served:
        yield served


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, node_exporter, addresses):
    dcgm, smi, desk, ours = addresses
    targets = [
        Target(node_exporter, job="node"),
        Target.simulated(dcgm, "dcgm", instance="127.0.0.1:9400", gpu="h100", pod="scraped"),
        Target.simulated(smi, "smi", instance="127.0.0.3:9835", name="by-target"),
        Target.simulated(desk, "node", instance="127.0.0.3:9100"),
        Target.simulated(ours),
    ]
    with Prometheus(tmp_path_factory.mktemp("prometheus"), targets) as running:
        running.wait_for("count(count_over_time(up[1m]) > 1) == 5", 60)
        yield running


@contextmanager
def serving_metrics(exporter):
    def application(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/plain")])
        return [exporter.exposition().encode()]

    listener = server.listen("127.0.0.1", 0)
    with serving(application, listener):
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def mixed(more=""):
    return rules_for(more=more, selector='job=~".+"', sources=["promalloc", "dcgm", "nvidia-smi"])


def test_three_kinds_of_node_make_one_fleet(prometheus, make_reader):
    reader = make_reader(prometheus.url, mixed())
    reader.until_states(**{REAL: "ready", "desk": "ready", "ours": "ready"})
    real = reader.nodes()[REAL]
    assert (real["cpus"], real["memory_bytes"]) == (psutil.cpu_count(), psutil.virtual_memory().total)
    assert reader.service.status.node(REAL).sample.booted_at == pytest.approx(psutil.boot_time(), abs=2)
    assert reader.dry_run(gpus=2, gpu_model="H100")["head"]["node"] == REAL
    assert reader.dry_run(gpus=2, gpu_model="RTX 4090", disk="99GiB")["head"]["node"] == "desk"
    assert len(reader.dry_run(gpus=1, workers=3, mix_models=True)["members"]) == 3

    DCGM.up = False
    try:
        reader.until(lambda: reader.states()[REAL] == "down")
        assert "127.0.0.1:9400" in reader.nodes()[REAL]["reason"]
        assert reader.dry_run(gpus=2, gpu_model="H100")["code"] == "busy"
    finally:
        DCGM.up = True
    reader.until(lambda: reader.gpus(REAL) == ["free", "free"])


def test_signals_find_the_gpus_of_either_exporter(prometheus, make_reader):
    DCGM.gpus[0]["POWER_USAGE"], DCGM.gpus[1]["POWER_USAGE"] = 300, 70
    SMI.gpus[0]["power_draw_watts"], SMI.gpus[1]["power_draw_watts"] = 300, 20
    prometheus.wait_for("count(DCGM_FI_DEV_POWER_USAGE) and count(nvidia_smi_power_draw_watts)")
    reader = make_reader(prometheus.url, mixed(SIGNAL))
    request = {"gpus": 1, "workers": 2, "mix_models": True}
    placed = reader.until(lambda: "members" in (reply := reader.dry_run(**request)) and reply)
    assert [indices(placed, member) for member in (0, 1)] == [[1], [1]]


def test_the_manuals_rules_read_dcgm_and_its_scrape_config_is_valid(prometheus, make_reader, tmp_path):
    rules = yaml.safe_load(RULES)
    rules["telemetry"]["steady_for"] = "0s"
    reader = make_reader(prometheus.url, yaml.safe_dump(rules))
    reader.until_states(**{REAL: "ready", "desk": "provisioning"})
    (tmp_path / "prometheus.yml").write_text(SCRAPE_CONFIG)
    subprocess.run([tool("promtool"), "check", "config", tmp_path / "prometheus.yml"], check=True)


def test_a_source_can_be_turned_on_without_a_restart(prometheus, make_reader):
    reader = make_reader(prometheus.url, rules_for(selector='instance=~"127.0.0.3.*"'))
    reader.until(lambda: "telemetry.sources" in str(reader.nodes().get("127.0.0.3:9835")))
    reader.service.refresher.rules.path.write_text(
        rules_for(selector='instance=~"127.0.0.3.*"', sources=["nvidia-smi"])
    )
    reader.until(lambda: reader.service.refresher.follow_rules() or reader.states() == {"desk": "ready"})


def test_only_the_pod_that_the_exporter_names_is_a_sign_of_use(prometheus, make_reader):
    reader = make_reader(prometheus.url, mixed())
    DCGM.labels, DCGM.names = {0: {"pod": "trainer"}, 1: {"pod": ""}}, ["new"]
    try:
        prometheus.wait_for('DCGM_FI_DEV_FB_USED_BYTES{exported_pod="trainer",pod="scraped"}')
        reader.until(lambda: reader.gpus(REAL) == ["foreign", "free"])
    finally:
        DCGM.labels, DCGM.names = {}, ["old"]
    reader.until(lambda: reader.gpus(REAL) == ["free", "free"])


def test_third_party_exporters_can_be_scraped_with_no_prometheus(node_exporter, make_reader):
    with serving_metrics(Dcgm("direct", 1)) as address:
        reader = make_reader([node_exporter, address], rules_for(sources=["dcgm"]))
        reader.until(lambda: reader.gpus(REAL) == ["free"])
    assert reader.states() == {REAL: "ready"}
