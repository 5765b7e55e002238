"""Builds the panels and variables that the dashboards share."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Literal

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from grafana.generator.queries import SELECTABLE_NODES

Panel = stat.Panel | table.Panel | timeseries.Panel
Unit = Literal["short", "bytes", "celsius", "percentunit", "reqps", "s"]

# A variable, so that the dashboards work with a data source of any name.
DATA_SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")


def node_variable() -> dashboard.QueryVariable:
    """Returns the dashboard variable that selects one node."""
    return (
        dashboard.QueryVariable("node")
        .label("Node")
        .datasource(DATA_SOURCE)
        .query(f"label_values({SELECTABLE_NODES}, node)")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )


def multi_node_variable() -> dashboard.QueryVariable:
    """Returns the dashboard variable that selects any number of nodes, and all of them by default."""
    everything = model.VariableOption(text="All", value="$__all")
    return node_variable().multi(True).include_all(True).all_value(".*").current(everything)


def build_dashboard(
    name: str, nodes: dashboard.QueryVariable | None, rows: Mapping[str, Sequence[Panel]]
) -> dashboard.Dashboard:
    """Returns a dashboard with the given panels under each row heading."""
    others = dashboard.DashboardLink("promalloc").type(model.DashboardLinkType.DASHBOARDS).tags(["promalloc"])
    built = (
        dashboard.Dashboard(f"promalloc: {name}")
        .uid(f"promalloc-{name}")
        .link(others.keep_time(True))
        .tags(["promalloc"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    if nodes:
        built.with_variable(nodes)
    ids = count(1)
    for heading, panels in rows.items():
        built.with_row(dashboard.Row(heading).id(next(ids)))
        for panel in panels:
            built.with_panel(panel.id(next(ids)).datasource(DATA_SOURCE))
    return built


def _query(expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id("A").datasource(DATA_SOURCE).expr(expression)


def _colors(base: str, from_one: str) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(color=base), model.Threshold(value=1, color=from_one)]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def stat_panel(title: str, expression: str, unit: Unit = "short") -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .with_target(_query(expression).instant())
        .unit(unit)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(options.BigValueGraphMode.NONE)
        .thresholds(_colors("text", "text"))
        .span(4)
        .height(4)
    )


def problem_count(title: str, expression: str) -> stat.Panel:
    """Returns a number that is green at zero, and red from one up."""
    return stat_panel(title, expression).thresholds(_colors("green", "red"))


def status_panel(title: str, expression: str, *, good: str, bad: str) -> stat.Panel:
    """Returns a panel that shows `good` in green for 1, and `bad` in red for 0."""
    words = {"0": model.ValueMappingResult(text=bad), "1": model.ValueMappingResult(text=good)}
    return stat_panel(title, expression).thresholds(_colors("red", "green")).mappings([model.ValueMap(words)])


def graph(title: str, expression: str, legend: str, unit: Unit = "short") -> timeseries.Panel:
    legend_options = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(options.LegendDisplayMode.LIST)
        .placement(options.LegendPlacement.BOTTOM)
    )
    panel = (
        timeseries.Panel()
        .title(title)
        .with_target(_query(expression).range().legend_format(legend))
        .unit(unit)
        .min(0)
        .legend(legend_options)
        .span(8)
        .height(8)
    )
    return panel.max(1) if unit == "percentunit" else panel


def stacked_graph(title: str, expression: str, legend: str, unit: Unit = "short") -> timeseries.Panel:
    stacking = common.StackingConfig().mode(options.StackingMode.NORMAL)
    return graph(title, expression, legend, unit).stacking(stacking).fill_opacity(40)


def ranked_table(title: str, expression: str, value: str, unit: Unit, *, when_empty: str) -> table.Panel:
    """Returns a table with the labels and value of each series, highest value first."""
    layout = {"excludeByName": {"Time": True}, "renameByName": {"Value": value}}
    return _table(title, f"sort_desc({expression})", layout, when_empty).unit(unit)


def label_table(title: str, expression: str, columns: Sequence[str], *, when_empty: str) -> table.Panel:
    """Returns a table with a row for each series, and a column for each of the given labels."""
    layout = {
        "excludeByName": {"Time": True, "Value": True},
        "indexByName": {column: place for place, column in enumerate(columns)},
    }
    return _table(title, f"group by ({', '.join(columns)}) ({expression})", layout, when_empty)


def _table(title: str, expression: str, layout: Mapping[str, object], when_empty: str) -> table.Panel:
    return (
        table.Panel()
        .title(title)
        .with_target(_query(expression).instant().format(PromQueryFormat.TABLE))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=layout))
        .no_value(when_empty)
        .span(12)
        .height(6)
    )
