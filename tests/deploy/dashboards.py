"""The committed dashboards, as Grafana would query them."""

import json
from typing import Any

from tests.support.tools import REPOSITORY

BOARDS = [json.loads(file.read_text()) for file in sorted((REPOSITORY / "grafana/dashboards").glob("*.json"))]
PANELS: list[dict[str, Any]] = [
    panel for board in BOARDS for panel in board["panels"] if panel["type"] != "row"
]


def expression(panel: dict[str, Any], node: str = ".*") -> str:
    """The panel's query, with Grafana's variables filled in."""
    (target,) = panel["targets"]
    filled: str = target["expr"]
    for variable, value in {"$node": node, "$__rate_interval": "1m", "$__range": "1m"}.items():
        filled = filled.replace(variable, value)
    return filled
