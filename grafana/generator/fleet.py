"""Builds the fleet dashboard. No graph has a line for every node, so it stays readable at any size."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from grafana.generator.panels import (
    Panel,
    build_dashboard,
    graph,
    label_table,
    multi_node_variable,
    problem_count,
    ranked_table,
    stacked_graph,
    stat_panel,
    status_panel,
)
from grafana.generator.queries import NODE_FILTER, by_state, per_gpu, per_node
from promalloc_exporter import names


def fleet() -> Dashboard:
    rows = {"Whole cluster": _cluster(), "Problems": _problems(), "Load": _load(), "Allocator": _allocator()}
    return build_dashboard("fleet", multi_node_variable(), rows)


def _cluster() -> list[Panel]:
    in_leases = by_state('gpus{state=~"leased|shared"}')
    return [
        stat_panel("Ready nodes", 'max(promalloc_allocator_nodes{state="ready"})'),
        problem_count("Silent nodes", "max(promalloc_allocator_silent_nodes)").description(
            "Nodes that are lost, down or stale. Drained nodes are not counted."
        ),
        stat_panel("Free GPUs", 'max(promalloc_allocator_gpus{state="free"})'),
        stat_panel("Leased GPUs", f"sum({in_leases})").description(
            "GPUs that are leased, either whole or in part."
        ),
        problem_count("Faulty GPUs", 'max(promalloc_allocator_gpus{state="faulty"})'),
        stat_panel("Active leases", 'max(promalloc_allocator_leases{state="active"})'),
        stacked_graph("Nodes by state", by_state("nodes"), "{{state}}")
        .description("Only ready nodes get work.")
        .span(12),
        stacked_graph("GPUs by state", by_state("gpus"), "{{state}}")
        .description(
            "A foreign GPU is in use outside any lease, and a held one is set aside for a waiting job. "
            "A settling GPU's lease has ended, but no scrape has shown it idle yet."
        )
        .span(12),
    ]


def _problems() -> list[Panel]:
    nodes, gpus = (f"promalloc_allocator_{each}_trouble{{{NODE_FILTER}}}" for each in ("node", "gpu"))
    return [
        label_table("Node problems", nodes, ["node", "problem"], when_empty="None"),
        label_table("GPU problems", gpus, ["node", "index", "uuid", "problem", "reason"], when_empty="None"),
    ]


def _load() -> list[Panel]:
    def share(used: str, total: str) -> str:
        return f"sum({per_node(used)}) / sum({per_node(total)})"

    load = f"avg by (model) ({per_gpu(names.GPU_UTILIZATION)})"
    vram = share(names.GPU_MEMORY_USED, names.GPU_MEMORY_TOTAL)
    memory = f"1 - {share(names.MEMORY_AVAILABLE, names.MEMORY_TOTAL)}"
    hottest = f"topk(10, max by (node, index) ({per_gpu(names.GPU_TEMPERATURE)}))"
    fullest = f"topk(10, max by (node) ({per_node(f'1 - {names.DISK_FREE} / {names.DISK_TOTAL}')}))"
    return [
        graph("GPU utilization by model", load, "{{model}}", "percentunit").span(6),
        graph("Total GPU memory in use", vram, "used", "percentunit").span(6),
        graph("Total CPU in use", share(names.CPU_USED, names.CPU_CORES), "used", "percentunit").span(6),
        graph("Total RAM in use", memory, "used", "percentunit").span(6),
        ranked_table("Hottest GPUs", hottest, "temperature", "celsius", when_empty="No GPUs"),
        ranked_table("Fullest disks", fullest, "used", "percentunit", when_empty="No readings"),
    ]


def _allocator() -> list[Panel]:
    rejected = "ceil(sum(increase(promalloc_allocator_rules_reload_failures_total[$__range])))"
    return [
        status_panel("Telemetry", "min(promalloc_allocator_telemetry_up)", good="Up", bad="Down"),
        stat_panel("Telemetry age", "max(promalloc_allocator_telemetry_age_seconds)", "s"),
        problem_count("Failing signals", "max(promalloc_allocator_failing_signals)"),
        status_panel("Database", "min(promalloc_allocator_store_up)", good="Writable", bad="Unwritable"),
        status_panel(
            "Rules file", "min(promalloc_allocator_rules_valid)", good="Valid", bad="Rejected"
        ).description("While the file is rejected, the last valid rules stay in use."),
        stat_panel("Rejected rule edits", rejected),
    ]
