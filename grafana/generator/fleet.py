"""The fleet at a glance."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from grafana.generator.panels import Panel, board, flag, graph, label_table, number, problem_count, stack
from grafana.generator.queries import per_gpu, per_lease, per_node, per_user
from promalloc_exporter import names


def fleet() -> Dashboard:
    rows = {
        "Whole cluster": _cluster(),
        "GPUs": _gpus(),
        "Hosts": _hosts(),
        "Measured use": _use(),
        "Allocator": _allocator(),
    }
    return board("promalloc-fleet", "promalloc: fleet", rows)


def _cluster() -> list[Panel]:
    # `max`, because every allocator of a cluster reports the same totals.
    nodes = "max by (state) (promalloc_allocator_nodes)"
    gpus = "max by (state) (promalloc_allocator_gpus)"
    leases = "max by (state) (promalloc_allocator_leases)"
    in_leases = 'sum(max by (state) (promalloc_allocator_gpus{state=~"leased|shared"}))'
    return [
        number("Ready nodes", 'max(promalloc_allocator_nodes{state="ready"})'),
        problem_count("Nodes down", 'sum(1 - up{job="promalloc"})'),
        number("Free GPUs", 'max(promalloc_allocator_gpus{state="free"})'),
        number("Leased GPUs", in_leases).description("Cards leased whole or in shares."),
        problem_count("Unhealthy GPUs", f"sum(1 - {names.GPU_HEALTHY})").no_value("No GPUs"),
        number("Active leases", 'max(promalloc_allocator_leases{state="active"})'),
        stack("Nodes by state", nodes, "{{state}}").description("Only ready nodes get work."),
        stack("GPUs by state", gpus, "{{state}}").description(
            "Foreign: in use outside any lease. Settling: its lease ended, and it is not yet seen clear."
        ),
        stack("Leases by state", leases, "{{state}}").description(
            "Orphaned: past its deadline, but its processes still run."
        ),
    ]


def _gpus() -> list[Panel]:
    card = "{{node}} GPU {{index}}"
    memory = f"{names.GPU_MEMORY_USED} / {names.GPU_MEMORY_TOTAL}"
    columns = ["node", "index", "uuid", "reason"]
    return [
        graph("GPU load", per_gpu(names.GPU_UTILIZATION), card, "percentunit"),
        graph("GPU memory in use", per_gpu(memory), card, "percentunit"),
        graph("GPU temperature", per_gpu(names.GPU_TEMPERATURE), card, "celsius"),
        label_table("GPU faults", per_gpu(names.GPU_FAULT), columns, when_empty="No faults reported"),
    ]


def _hosts() -> list[Panel]:
    cpu = f"{names.CPU_USED} / {names.CPU_CORES}"
    memory = f"1 - {names.MEMORY_AVAILABLE} / {names.MEMORY_TOTAL}"
    return [
        graph("CPU in use", per_node(cpu), "{{node}}", "percentunit"),
        graph("RAM in use", per_node(memory), "{{node}}", "percentunit"),
        graph("Free disk", per_node(names.DISK_FREE), "{{node}}", "bytes"),
    ]


def _use() -> list[Panel]:
    return [
        stack("GPU memory by user", per_user(names.USAGE_GPU_MEMORY), "{{user}}", "bytes"),
        stack("CPU cores by user", per_user(names.USAGE_CPU), "{{user}}"),
        stack("RAM by user", per_user(names.USAGE_MEMORY), "{{user}}", "bytes"),
        stack("GPU memory by lease", per_lease(names.USAGE_GPU_MEMORY), "{{lease}}", "bytes"),
        stack("CPU cores by lease", per_lease(names.USAGE_CPU), "{{lease}}"),
        stack("RAM by lease", per_lease(names.USAGE_MEMORY), "{{lease}}", "bytes"),
    ]


def _allocator() -> list[Panel]:
    requests = "sum by (code) (rate(promalloc_allocator_requests_total[$__rate_interval]))"
    buckets = "sum by (le) (rate(promalloc_allocator_request_duration_seconds_bucket[$__rate_interval]))"
    rejected = "ceil(sum(increase(promalloc_allocator_rules_reload_failures_total[$__range])))"
    return [
        flag("Telemetry", "min(promalloc_allocator_telemetry_up)", good="Up", bad="Down").span(6),
        number("Telemetry age", "max(promalloc_allocator_telemetry_age_seconds)", "s").span(6),
        flag("Rules file", "min(promalloc_allocator_rules_valid)", good="Valid", bad="Rejected")
        .description("While the file is rejected, the last good rules keep serving.")
        .span(6),
        number("Rejected edits of the rules", rejected).span(6),
        stack("Requests by outcome", requests, "{{code}}", "reqps").span(12),
        graph("Time to answer", f"histogram_quantile(0.99, {buckets})", "99th percentile", "s").span(12),
    ]
