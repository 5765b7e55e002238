"""The committed dashboards, as Grafana would query them."""

import json
import re
from typing import Any

from tests.support.tools import REPOSITORY

BOARDS = [json.loads(file.read_text()) for file in sorted((REPOSITORY / "grafana/dashboards").glob("*.json"))]
PANELS: list[dict[str, Any]] = [
    panel | {"board": board["uid"]} for board in BOARDS for panel in board["panels"] if panel["type"] != "row"
]


def expression(panel: dict[str, Any], node: str | None = None) -> str:
    """The panel's query, with Grafana's variables filled in. No `node` is "All"."""
    (target,) = panel["targets"]
    pattern = ".*" if node is None else re.sub(r"[][\\/^$*+?.(){}|]", r"\\\g<0>", node)
    values = {"$__rate_interval": "1m", "$__range": "1m", "${node:regex}": pattern}
    return re.sub(r"\$(\w+|{.*?})", lambda variable: values[variable[0]], target["expr"])
