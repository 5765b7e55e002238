"""Adapts the packaged rules, alerts, dashboards and settings to a site, and writes its files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from promalloc.rules.loader import rules_schema
from promalloc.site import layout
from promalloc.site.layout import WEB_USER, Site, SiteError
from promalloc.store.private_files import make_private_folder, private

TARGETS_REFRESH = "10s"
_SCHEMA_LINE = f"# yaml-language-server: $schema={layout.RULES_SCHEMA}\n"


def configs(site: Site) -> dict[str, str]:
    """Returns the text of each configuration file, keyed by its path in the site's directory."""
    alerts = _read_shipped_files("rules/prometheus", "*.yml", layout.ALERTS)
    providers = _read_shipped_files(
        "grafana/provisioning/dashboards", "*", f"{layout.PROVISIONING}/dashboards"
    )
    datasources = _read_shipped_files("grafana/provisioning/datasources", "*", layout.DATASOURCES)
    shipped = _read(_shipped_path("deploy/prometheus/prometheus.yml"))
    monitoring = (
        {layout.PROMETHEUS_ADDITIONS: prometheus_additions(site)}
        if site.own_prometheus
        else {
            layout.PROMETHEUS_CONFIG: _prometheus(shipped, site),
            **_read_shipped_files("deploy/alertmanager", "*", layout.ALERTMANAGER),
        }
    )
    return {
        layout.RULES: _SCHEMA_LINE + _read(_shipped_path("rules/default.yaml")),
        layout.RULES_SCHEMA: json.dumps(rules_schema(), indent=2) + "\n",
        **monitoring,
        **{name: text for name, text in alerts.items() if "groups" in yaml.safe_load(text)},  # not the tests
        **_read_shipped_files("grafana/dashboards", "*", layout.DASHBOARDS),
        **_read_shipped_files("grafana/provisioning", "*", layout.PROVISIONING),
        **{name: _dashboard_providers(text, site) for name, text in providers.items()},
        **{name: _datasources(text, site) for name, text in datasources.items()},
    }


def prometheus_additions(site: Site) -> str:
    """Returns what the operator's own Prometheus needs. That may run on another machine."""
    config = yaml.safe_load(_read(_shipped_path("deploy/prometheus/prometheus.yml")))
    jobs = _scrape_jobs(config, site, urlsplit(site.url).netloc, site.directory)
    intervals = {key: value for key, value in config["global"].items() if key.startswith("scrape_")}
    rule_files = [f"{site.directory / layout.ALERTS}/*.yml"]
    return _dump({"rule_files": rule_files, "scrape_configs": [job | intervals | job for job in jobs]})


def _shipped_path(name: str) -> Path:
    top, _, rest = name.partition("/")  # promalloc_data is a namespace package, so it has no single path
    return Path(str(files("promalloc_data") / top), rest)


def _read_shipped_files(folder: str, pattern: str, destination: str) -> dict[str, str]:
    """Returns the text of the packaged files that match, keyed by their paths under `destination`."""
    source = _shipped_path(folder)
    found = sorted(path for path in source.rglob(pattern) if path.is_file() and not path.name.startswith("."))
    return {f"{destination}/{path.relative_to(source)}": _read(path) for path in found}


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _prometheus(shipped: str, site: Site) -> str:
    """Returns the site's prometheus.yml. It keeps the packaged intervals and job names, which alerts need."""
    config = yaml.safe_load(shipped)
    alertmanager: dict[str, Any] = {"static_configs": [{"targets": [f"127.0.0.1:{site.ports.alertmanager}"]}]}
    if site.has_web_password:
        alertmanager["basic_auth"] = {"username": WEB_USER, "password_file": layout.WEB_PASSWORD}
    config["rule_files"], config["alerting"] = [f"{layout.ALERTS}/*.yml"], {"alertmanagers": [alertmanager]}
    config["scrape_configs"] = _scrape_jobs(config, site, site.local_address, Path())
    return f"# Scrapes the nodes that the allocator has accepted.\n{_dump(config)}"


def _scrape_jobs(shipped: dict[str, Any], site: Site, address: str, folder: Path) -> list[dict[str, Any]]:
    """Returns the jobs for the nodes and the allocator at `address`, with the site's files in `folder`."""
    by_name = {job["job_name"]: job for job in shipped["scrape_configs"]}
    nodes, allocator = by_name["promalloc"], by_name["promalloc-allocator"]
    nodes.pop("file_sd_configs", None)
    nodes["http_sd_configs"] = [
        {"url": f"{site.scheme}://{address}/targets", "refresh_interval": TARGETS_REFRESH}
    ]
    allocator["static_configs"] = [{"targets": [address]}]
    if site.is_loopback:
        return [nodes, allocator]
    for caller, token, expected in (
        (nodes["http_sd_configs"][0], layout.PROMETHEUS_TOKEN, {}),
        (allocator, layout.PROMETHEUS_TOKEN, {}),
        # Checking the name means that the token is sent only to real nodes, which have it already.
        (nodes, layout.NODE_TOKEN, {"server_name": layout.NODE_NAME}),
    ):
        # In Prometheus 2.42, http_sd has no default for the type.
        caller["authorization"] = {"type": "Bearer", "credentials_file": str(folder / token)}
        caller["tls_config"] = {"ca_file": str(folder / layout.CA_CERTIFICATE), **expected}
    return [job | {"scheme": "https"} for job in (nodes, allocator)]


def _datasources(shipped: str, site: Site) -> str:
    """Returns Grafana's data sources. A password comes from its environment, as others may read this file."""
    config = yaml.safe_load(shipped)
    for source in config["datasources"]:
        source["url"] = site.prometheus_url.replace("$", "$$")
        if site.has_web_password:
            password = {"basicAuthPassword": f"${layout.PASSWORD_VARIABLE}"}
            source |= {"basicAuth": True, "basicAuthUser": WEB_USER, "secureJsonData": password}
    return shipped if config == yaml.safe_load(shipped) else _dump(config)


def _dashboard_providers(shipped: str, site: Site) -> str:
    config = yaml.safe_load(shipped)
    for provider in config["providers"]:
        # Grafana reads a single $ as a variable.
        provider["options"]["path"] = str(site.directory / layout.DASHBOARDS).replace("$", "$$")
    return _dump(config)


def _dump(config: object) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True, width=4096)


class FileStatus(Enum):
    WRITTEN = "written"
    SAME = "same"  # it already existed, and is what we would write
    KEPT = "kept"  # it already existed with other content


def add_file(path: Path, text: str, secret: bool = False) -> FileStatus:
    """Creates a file unless it exists. An existing file is never changed."""
    content = text.encode(errors="surrogateescape")
    with _as_site_error(path, path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        return _create(path, content, secret)


def add_private_folder(path: Path) -> None:
    with _as_site_error(path, path):
        make_private_folder(path)


@contextmanager
def _as_site_error(path: Path, folder: Path) -> Iterator[None]:
    """Turns a failure to write into a SiteError with advice."""
    try:
        yield
    except (FileExistsError, NotADirectoryError):
        raise SiteError(
            f"cannot make the directory {folder}: a file is in the way. Move it, or choose another DIR"
        ) from None
    except OSError as error:
        raise SiteError(
            f"cannot write {path}: {error.strerror}. Fix that and run this again, or choose another DIR"
        ) from None


def _create(path: Path, content: bytes, secret: bool) -> FileStatus:
    try:
        file = open(path, "xb", opener=private if secret else None)  # noqa: SIM115
    except FileExistsError:
        return FileStatus.SAME if _has_content(path, content) else FileStatus.KEPT
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()  # or the next run would mistake the partial file for the user's edit
        raise
    return FileStatus.WRITTEN


def _has_content(path: Path, content: bytes) -> bool:
    try:
        return path.is_file() and path.read_bytes() == content
    except OSError:
        return False
