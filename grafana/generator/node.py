"""Builds the dashboard of one node and its GPUs."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from grafana.generator.panels import (
    Panel,
    build_dashboard,
    graph,
    label_table,
    node_variable,
    problem_count,
    stacked_graph,
    stat_panel,
)
from grafana.generator.queries import per_gpu, per_lease, per_node, per_user
from promalloc_exporter import names


def node() -> Dashboard:
    rows = {"Machine": _machine(), "GPUs": _gpus(), "Host": _host(), "Usage": _usage()}
    return build_dashboard("node", node_variable(), rows)


def _total(reading: str) -> str:
    return f"sum({per_node(reading)})"


def _machine() -> list[Panel]:
    gpus, faults = per_gpu(names.GPU_INFO), per_gpu(names.GPU_FAULT)
    return [
        stat_panel("Uptime", f"time() - max({per_node(names.BOOT_TIME)})", "s"),
        stat_panel("Cores", _total(names.CPU_CORES)),
        stat_panel("RAM", _total(names.MEMORY_TOTAL), "bytes"),
        stat_panel("Healthy GPUs", _total(names.GPU_HEALTHY)).no_value("No readings"),
        problem_count("Unhealthy GPUs", _total(f"1 - {names.GPU_HEALTHY}")).no_value("No readings"),
        problem_count("Failing collectors", _total(f"1 - {names.COLLECTOR_SUCCESS}")),
        label_table("Installed GPUs", gpus, ["index", "model", "uuid"], when_empty="No NVIDIA GPU was found"),
        label_table("GPU faults", faults, ["index", "uuid", "reason"], when_empty="No faults reported"),
    ]


def _gpus() -> list[Panel]:
    legend, memory = "GPU {{index}}", f"{names.GPU_MEMORY_USED} / {names.GPU_MEMORY_TOTAL}"
    return [
        graph("GPU utilization", per_gpu(names.GPU_UTILIZATION), legend, "percentunit").span(6),
        graph("GPU memory in use", per_gpu(memory), legend, "percentunit").span(6),
        graph("GPU temperature", per_gpu(names.GPU_TEMPERATURE), legend, "celsius").span(6),
        graph("Compute processes", per_gpu(names.GPU_COMPUTE_PROCESSES), legend).span(6),
    ]


def _host() -> list[Panel]:
    cpu = f"{names.CPU_USED} / {names.CPU_CORES}"
    memory = f"1 - {names.MEMORY_AVAILABLE} / {names.MEMORY_TOTAL}"
    return [
        graph("CPU in use", per_node(cpu), "{{node}}", "percentunit"),
        graph("RAM in use", per_node(memory), "{{node}}", "percentunit"),
        graph("Free disk", per_node(names.DISK_FREE), "{{node}}", "bytes"),
    ]


def _usage() -> list[Panel]:
    return [
        stacked_graph("Node's GPU memory by user", per_user(names.USAGE_GPU_MEMORY), "{{user}}", "bytes"),
        stacked_graph("Node's GPU memory by lease", per_lease(names.USAGE_GPU_MEMORY), "{{lease}}", "bytes"),
        stacked_graph("Node's RAM by user", per_user(names.USAGE_MEMORY), "{{user}}", "bytes"),
    ]
