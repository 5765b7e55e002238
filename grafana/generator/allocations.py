"""Builds the allocations dashboard: the leases, their measured use, and the outcomes of requests."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from grafana.generator.panels import (
    Panel,
    build_dashboard,
    graph,
    label_table,
    multi_node_variable,
    ranked_table,
    stacked_graph,
)
from grafana.generator.queries import by_state, per_lease, per_user
from promalloc_exporter import names


def allocations() -> Dashboard:
    return build_dashboard(
        "allocations",
        multi_node_variable(),
        {"Leases": _leases(), "Requests": _requests(), "Measured usage": _usage()},
    )


def _leases() -> list[Panel]:
    granted = "max by (user) (promalloc_allocator_granted_gpus)"
    idle = "max by (lease, user) (promalloc_allocator_lease_idle_seconds)"
    over = "max by (lease, user, resource) (promalloc_allocator_lease_overuse_ratio)"
    return [
        stacked_graph("Leases by state", by_state("leases"), "{{state}}")
        .description("An orphaned lease is past its deadline, but its processes are still running.")
        .span(12),
        stacked_graph("GPUs granted by user", granted, "{{user}}").span(12),
        ranked_table("Idle leases", idle, "idle for", "s", when_empty="None"),
        ranked_table("Leases using more than granted", over, "used / granted", "short", when_empty="None"),
        label_table(
            "Leases in trouble",
            "promalloc_allocator_lease_trouble",
            ["lease", "user", "problem"],
            when_empty="None",
        ).span(24),
    ]


def _requests() -> list[Panel]:
    requests = "sum by (code) (rate(promalloc_allocator_requests_total[$__rate_interval]))"
    buckets = "sum by (le) (rate(promalloc_allocator_request_duration_seconds_bucket[$__rate_interval]))"
    return [
        stacked_graph("Requests by outcome", requests, "{{code}}", "reqps").span(12),
        graph("Request latency", f"histogram_quantile(0.99, {buckets})", "99th percentile", "s").span(12),
    ]


def _usage() -> list[Panel]:
    def largest(metric: str) -> str:
        return f"topk(20, {per_lease(metric)})"

    return [
        stacked_graph("GPU memory by user", per_user(names.USAGE_GPU_MEMORY), "{{user}}", "bytes"),
        stacked_graph("CPU cores by user", per_user(names.USAGE_CPU), "{{user}}"),
        stacked_graph("RAM by user", per_user(names.USAGE_MEMORY), "{{user}}", "bytes"),
        graph("GPU memory of the largest leases", largest(names.USAGE_GPU_MEMORY), "{{lease}}", "bytes"),
        graph("CPU cores of the largest leases", largest(names.USAGE_CPU), "{{lease}}"),
        graph("RAM of the largest leases", largest(names.USAGE_MEMORY), "{{lease}}", "bytes"),
    ]
