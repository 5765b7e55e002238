"""Generates a site's systemd user units, which run without root."""

import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from promalloc.model.addresses import as_ip
from promalloc.site import layout
from promalloc.site.layout import WEB_USER, Ports, Site, SiteError
from promalloc_exporter.access import PRIVATE_SUBNETS
from promalloc_exporter.names import DEFAULT_PORT

ALLOCATOR_UNIT = f"{layout.UNITS}/promalloc.service"
UNIT_OF = {name: f"{layout.UNITS}/promalloc-{name}.service" for name in Ports._fields}
# The upstream name of each program, then the name that Debian gives it.
_PROMETHEUS = ("prometheus",)
_ALERTMANAGER = ("alertmanager", "prometheus-alertmanager")


def units(site: Site) -> dict[str, str]:
    """Returns the text of each unit, keyed by its path in the site's directory."""
    here, data = site.directory, site.directory / layout.DATA
    python = [sys.executable, "-P", "-m"]  # -P keeps the home directory off the import path
    exporter = [*python, "promalloc_exporter"]
    allocator = [
        *(*python, "promalloc", "serve"),
        f"--prometheus={site.prometheus_url}",
        f"--rules={here / layout.RULES}",
        f"--db={here / layout.DATABASE}",
        f"--listen={site.listen}",
    ]
    web = []
    if site.is_loopback:
        # The exporter announces from its listening address, so it needs the allocator's IP version.
        own_host = "[::1]" if ":" in site.host else "127.0.0.1"
        exporter += [f"--announce={site.url}", f"--listen={own_host}:{site.ports.exporter}"]
    else:
        exporter += exporter_flags(site, here / layout.NODE_PEM, here / layout.NODE_TOKEN)
        allocator += [
            f"--tokens={here / layout.TOKENS}",
            f"--tls-cert={here / layout.ALLOCATOR_PEM}",
            f"--tls-key={here / layout.ALLOCATOR_PEM}",
        ]
    if site.has_web_password:
        allocator += [
            f"--prometheus-user={WEB_USER}",
            f"--prometheus-password-file={here / layout.WEB_PASSWORD}",
        ]
        web.append(f"--web.config.file={here / layout.WEB_CONFIG}")
    prometheus = [
        _find(_PROMETHEUS) or _PROMETHEUS[0],
        f"--config.file={here / layout.PROMETHEUS_CONFIG}",
        f"--storage.tsdb.path={data / 'prometheus'}",
        f"--web.listen-address=127.0.0.1:{site.ports.prometheus}",
        *web,
    ]
    alertmanager = [
        _find(_ALERTMANAGER) or _ALERTMANAGER[0],
        f"--config.file={here / layout.ALERTMANAGER / 'alertmanager.yml'}",
        f"--storage.path={data / 'alertmanager'}",
        f"--web.listen-address=127.0.0.1:{site.ports.alertmanager}",
        "--cluster.listen-address=",  # otherwise it listens for peers on every interface
        *web,
    ]
    own = {
        UNIT_OF["exporter"]: _unit("promalloc's exporter", exporter),
        ALLOCATOR_UNIT: _unit("promalloc's allocator", allocator),
    }
    monitoring = {
        UNIT_OF["prometheus"]: _unit("Prometheus for promalloc", prometheus, True),
        UNIT_OF["alertmanager"]: _unit("Alertmanager for promalloc", alertmanager, True),
    }
    return own if site.own_prometheus else own | monitoring


def exporter_flags(site: Site, pem: Path, token: Path) -> list[str]:
    """Returns the exporter's flags for joining a TLS site, given the node's certificate and token files."""
    flags = [
        f"--announce={site.url}",
        *(f"--{flag}={token}" for flag in ("token-file", "scrape-token-file")),
        *(f"--{flag}={pem}" for flag in ("tls-cert", "tls-key", "ca-file")),
    ]
    ip = as_ip(site.public_host)
    if ip and not any(ip in subnet for subnet in PRIVATE_SUBNETS):  # exporters allow only those by default
        flags.append(f"--allow={ip}")
    if ip and ip.version == 6:  # a node is scraped at the address that it announces from
        flags.append(f"--listen=[::]:{site.ports.exporter}")
    elif site.ports.exporter != DEFAULT_PORT:
        flags.append(f"--listen=0.0.0.0:{site.ports.exporter}")
    return flags


def existing_ports(directory: Path) -> dict[str, int]:
    """Returns the port of each program that the site already has a unit for."""
    ports = {}
    for name, unit in UNIT_OF.items():
        if flags := existing_flags(directory, unit):
            port = (flags.get("--listen") or flags.get("--web.listen-address", "")).rpartition(":")[2]
            ports[name] = int(port) if re.fullmatch("[0-9]{1,5}", port) else getattr(Ports(), name)
    return ports


def site_of_token_file(path: Path) -> Site | None:
    """Returns the site that a token file belongs to, if that serves other machines over TLS."""
    directory = path.absolute().parent.parent
    flags = existing_flags(directory)
    host, _, port = flags.get("--listen", "").rpartition(":")
    if path.absolute() != directory / layout.TOKENS or "--tls-cert" not in flags or not port.isdecimal():
        return None
    with suppress(SiteError):
        return Site(directory, host.strip("[]") or "0.0.0.0", int(port))
    return None


def existing_flags(directory: Path, name: str = ALLOCATOR_UNIT) -> dict[str, str]:
    """Returns the flags in one of the site's existing units. A value is cut at its first space."""
    try:
        unit = (directory / name).read_text(errors="replace")
    except OSError:
        return {}
    settings = re.sub(r"(?m)^\s*[#;].*", "", unit)
    return dict(re.findall(r'(?<![^\s"])(--[a-z.-]+)(?:=|\s+(?!-))?([^\s"]*)', settings))


def missing_programs() -> list[str]:
    """Returns the programs that the units need and that are not on the PATH."""
    return [names[0] for names in (_PROMETHEUS, _ALERTMANAGER) if not _find(names)]


def _find(names: Sequence[str]) -> str | None:
    return next((str(Path(found).absolute()) for found in map(shutil.which, names) if found), None)


def _unit(description: str, command: Sequence[str], reloads: bool = False) -> str:
    reload = "ExecReload=kill -HUP $MAINPID\n" if reloads else ""
    return f"""\
[Unit]
Description={description}
StartLimitIntervalSec=0

[Service]
ExecStart={command_line(command)}
{reload}Restart=always
RestartSec=5

[Install]
WantedBy=default.target
"""


def command_line(command: Sequence[str]) -> str:
    """Quotes a command for systemd's ExecStart."""
    # systemd refuses quotes in a program's path, and has other rules for a $ there.
    if not re.fullmatch(r"[\w/][\w/.+-]*", command[0], re.ASCII):
        command = ["/bin/sh", "-c", 'exec "$0" "$@"', *command]
    return " ".join(map(_quoted, command))


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w/.:=+-]+", word, re.ASCII):
        return word
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return '"' + escaped.replace("%", "%%").replace("$", "$$") + '"'
