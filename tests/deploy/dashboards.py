"""Loads the committed dashboards, and expands their queries as Grafana would."""

import json
import re
from typing import Any

from tests.support.tools import REPOSITORY

DASHBOARDS = [
    json.loads(file.read_text()) for file in sorted((REPOSITORY / "grafana/dashboards").glob("*.json"))
]
PANELS: list[dict[str, Any]] = [
    panel | {"dashboard": dashboard["uid"]}
    for dashboard in DASHBOARDS
    for panel in dashboard["panels"]
    if panel["type"] != "row"
]


def expression(panel: dict[str, Any], node: str | None = None) -> str:
    """Returns the panel's query with Grafana's variables filled in. Without `node`, it selects all nodes."""
    (target,) = panel["targets"]
    pattern = ".*" if node is None else re.sub(r"[][\\/^$*+?.(){}|]", r"\\\g<0>", node)
    values = {"$__rate_interval": "1m", "$__range": "1m", "${node:regex}": pattern}
    return re.sub(r"\$(\w+|{.*?})", lambda variable: values[variable[0]], target["expr"])
