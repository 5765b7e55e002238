"""systemd user units, which need no root."""

import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from promalloc.site import layout
from promalloc.site.layout import Site

# Each program's own name first, then Debian's.
_PROMETHEUS = ("prometheus",)
_ALERTMANAGER = ("alertmanager", "prometheus-alertmanager")


def units(site: Site) -> dict[str, str]:
    """Each unit's text, by its path in the site's directory."""
    here, data = site.directory, site.directory / layout.DATA
    python = [sys.executable, "-P", "-m"]  # -P keeps the home directory off the import path
    exporter = [*python, "promalloc_exporter", f"--announce={site.url}"]
    allocator = [
        *(*python, "promalloc", "serve"),
        f"--prometheus=http://{layout.PROMETHEUS_ADDRESS}",
        f"--rules={here / layout.RULES}",
        f"--db={data / 'leases.db'}",
        f"--listen={site.listen}",
    ]
    if site.is_loopback:
        exporter.append(f"--listen={layout.LOCAL_EXPORTER_ADDRESS}")
    else:
        exporter.append(f"--token-file={here / layout.NODE_TOKEN}")
        allocator.append(f"--tokens={here / layout.TOKENS}")
    prometheus = [
        _find(_PROMETHEUS) or _PROMETHEUS[0],
        f"--config.file={here / layout.PROMETHEUS_CONFIG}",
        f"--storage.tsdb.path={data / 'prometheus'}",
        f"--web.listen-address={layout.PROMETHEUS_ADDRESS}",
    ]
    alertmanager = [
        _find(_ALERTMANAGER) or _ALERTMANAGER[0],
        f"--config.file={here / layout.ALERTMANAGER / 'alertmanager.yml'}",
        f"--storage.path={data / 'alertmanager'}",
        f"--web.listen-address={layout.ALERTMANAGER_ADDRESS}",
        "--cluster.listen-address=",  # or it listens for peers on every interface
    ]
    return {
        f"{layout.UNITS}/promalloc-exporter.service": _unit("promalloc's exporter", exporter),
        f"{layout.UNITS}/promalloc.service": _unit("promalloc's allocator", allocator),
        f"{layout.UNITS}/promalloc-prometheus.service": _unit("Prometheus for promalloc", prometheus, True),
        f"{layout.UNITS}/promalloc-alertmanager.service": _unit(
            "Alertmanager for promalloc", alertmanager, True
        ),
    }


def missing_programs() -> list[str]:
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
    # systemd refuses quotes in a program's path, and has other rules for a $ there.
    if not re.fullmatch(r"[\w/][\w/.+-]*", command[0], re.ASCII):
        command = ["/bin/sh", "-c", 'exec "$0" "$@"', *command]
    return " ".join(map(_quoted, command))


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w/.:=+-]+", word, re.ASCII):
        return word
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return '"' + escaped.replace("%", "%%").replace("$", "$$") + '"'
