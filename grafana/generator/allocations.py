"""Who holds what, what they really use, and how requests fare."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from grafana.generator.panels import Panel, board, graph, nodes_choice, ranking, stack
from grafana.generator.queries import by_state, per_lease, per_user
from promalloc_exporter import names


def allocations() -> Dashboard:
    return board(
        "allocations", nodes_choice(), {"Leases": _leases(), "Requests": _requests(), "Measured use": _use()}
    )


def _leases() -> list[Panel]:
    granted = "max by (user) (promalloc_allocator_granted_gpus)"
    idle = "max by (lease, user) (promalloc_allocator_lease_idle_seconds)"
    over = "max by (lease, user, resource) (promalloc_allocator_lease_overuse_ratio)"
    return [
        stack("Leases by state", by_state("leases"), "{{state}}")
        .description("Orphaned: past its deadline, but its processes still run.")
        .span(12),
        stack("GPUs granted by user", granted, "{{user}}").span(12),
        ranking("Idle leases", idle, "idle for", "s", when_empty="None"),
        ranking("Use beyond a grant", over, "times the grant", "short", when_empty="None"),
    ]


def _requests() -> list[Panel]:
    requests = "sum by (code) (rate(promalloc_allocator_requests_total[$__rate_interval]))"
    buckets = "sum by (le) (rate(promalloc_allocator_request_duration_seconds_bucket[$__rate_interval]))"
    return [
        stack("Requests by outcome", requests, "{{code}}", "reqps").span(12),
        graph("Time to answer", f"histogram_quantile(0.99, {buckets})", "99th percentile", "s").span(12),
    ]


def _use() -> list[Panel]:
    def largest(metric: str) -> str:
        return f"topk(20, {per_lease(metric)})"

    return [
        stack("GPU memory by user", per_user(names.USAGE_GPU_MEMORY), "{{user}}", "bytes"),
        stack("CPU cores by user", per_user(names.USAGE_CPU), "{{user}}"),
        stack("RAM by user", per_user(names.USAGE_MEMORY), "{{user}}", "bytes"),
        graph("GPU memory of the largest leases", largest(names.USAGE_GPU_MEMORY), "{{lease}}", "bytes"),
        graph("CPU cores of the largest leases", largest(names.USAGE_CPU), "{{lease}}"),
        graph("RAM of the largest leases", largest(names.USAGE_MEMORY), "{{lease}}", "bytes"),
    ]
