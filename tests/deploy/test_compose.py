import re
from pathlib import Path

import pytest
import yaml

from tests.deploy.compose import BASE, WITH_GPUS, Service, mount_holding, option, services
from tests.support.tools import REPOSITORY

every_combination = pytest.mark.parametrize("files", [BASE, WITH_GPUS], ids=["base", "gpus"])


def host_path(service: Service, path: str) -> Path:
    mount = mount_holding(service, path)
    assert mount["type"] == "bind"
    return Path(mount["source"], Path(path).relative_to(mount["target"]))


@every_combination
def test_mounted_paths_exist_and_are_read_only(files):
    mounts = [mount for service in services(files).values() for mount in service["volumes"]]
    binds = [mount for mount in mounts if mount["type"] == "bind"]
    assert binds
    for mount in binds:
        source = Path(mount["source"])
        # A mounted file would keep its old content after an editor saved it.
        assert source.is_dir() if source.is_relative_to(REPOSITORY) else source.exists(), source
        assert mount["read_only"]


@pytest.mark.parametrize("name", ["exporter", "allocator"])
def test_each_build_names_a_stage_of_an_existing_dockerfile(name):
    build = services()[name]["build"]
    dockerfile = Path(build["context"], build["dockerfile"]).read_text()
    assert build["target"] in re.findall(r"^FROM \S+ AS (\S+)$", dockerfile, re.MULTILINE)


def test_images_are_pinned():
    pulled = [service["image"] for service in services().values() if "image" in service]
    base = (REPOSITORY / "deploy/Dockerfile").read_text().partition("FROM ")[2].split()[0]
    assert [image for image in [*pulled, base] if not re.search(r":v?\d+\.\d+\.\d+", image)] == []


@every_combination
def test_everything_listens_on_loopback_only(files):
    stack = services(files)
    addresses = {
        "exporter": option(stack["exporter"], "--listen"),
        "prometheus": option(stack["prometheus"], "--web.listen-address"),
        "alertmanager": option(stack["alertmanager"], "--web.listen-address"),
        "allocator": option(stack["allocator"], "--listen"),
        "grafana": stack["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"],
    }
    hosts = {name: address.partition(":")[0] for name, address in addresses.items()}
    assert hosts == dict.fromkeys(stack, "127.0.0.1")
    assert option(stack["alertmanager"], "--cluster.listen-address") == ""


def test_the_exporter_sees_the_host_and_the_allocator_is_a_sidecar():
    exporter = services()["exporter"]
    assert (exporter["network_mode"], exporter["uts"], exporter["pid"]) == ("host", "host", "host")
    assert services()["prometheus"]["network_mode"] == "host"
    assert services()["allocator"]["network_mode"] == "service:prometheus"


def test_the_environment_sets_the_node_address(monkeypatch):
    monkeypatch.setenv("PROMALLOC_NODE_ADDRESS", "192.0.2.10")
    assert option(services.__wrapped__()["exporter"], "--address") == "192.0.2.10"


def test_only_the_override_asks_for_gpus():
    assert [name for name, service in services(BASE).items() if "deploy" in service] == []
    (device,) = services(WITH_GPUS)["exporter"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu", "utility"])


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("allocator", "--db"),
        ("exporter", "--state-dir"),
        ("prometheus", "--storage.tsdb.path"),
        ("alertmanager", "--storage.path"),
    ],
)
def test_state_is_kept_in_named_volumes(name, flag):
    service = services()[name]
    assert mount_holding(service, option(service, flag))["type"] == "volume"


def test_the_allocator_is_given_the_default_rules():
    allocator = services()["allocator"]
    assert host_path(allocator, option(allocator, "--rules")).samefile(REPOSITORY / "rules/default.yaml")


def test_grafana_is_pointed_at_prometheus():
    settings = host_path(services()["grafana"], "/etc/grafana/provisioning/datasources/prometheus.yml")
    (source,) = yaml.safe_load(settings.read_text())["datasources"]
    assert source["url"] == f"http://{option(services()['prometheus'], '--web.listen-address')}"


def test_grafana_opens_on_a_provisioned_dashboard():
    grafana = services()["grafana"]
    settings = host_path(grafana, "/etc/grafana/provisioning/dashboards/promalloc.yml")
    (provider,) = yaml.safe_load(settings.read_text())["providers"]
    home = host_path(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert home in host_path(grafana, provider["options"]["path"]).glob("*.json")
