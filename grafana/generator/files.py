"""Renders the dashboards as JSON."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from grafana.generator.allocations import allocations
from grafana.generator.fleet import fleet
from grafana.generator.node import node
from grafana.generator.sharing import sharing

OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / "dashboards"


def render() -> dict[str, str]:
    """Returns each dashboard's JSON, by file name."""
    encoder = JSONEncoder(sort_keys=True, indent=2)
    return {
        f"{make.__name__}.json": encoder.encode(make().build()) + "\n"
        for make in (fleet, node, allocations, sharing)
    }
