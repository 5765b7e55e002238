"""Builds the dashboard of how the cluster is shared: waits, fairness, preemptions, reservations and waste."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from grafana.generator.panels import (
    Panel,
    build_dashboard,
    graph,
    problem_count,
    ranked_table,
    stacked_graph,
    stat_panel,
)
from grafana.generator.queries import by_state


def sharing() -> Dashboard:
    rows = {
        "Waits": _waits(),
        "Fairness": _fairness(),
        "Preemptions and reservations": _promises(),
        "Waste": _waste(),
    }
    return build_dashboard("sharing", None, rows).time("now-24h", "now")


def _by(labels: str, metric: str) -> str:
    """Returns a query for one of the allocator's gauges, of which every allocator reports the same."""
    return f"max by ({labels}) (promalloc_allocator_{metric})"


def _of_teams(query: str) -> str:
    return f'label_replace({query}, "team", "no team", "team", "")'


def _waits() -> list[Panel]:
    def quantile(share: float) -> str:
        buckets = "increase(promalloc_allocator_wait_seconds_bucket[$__range])"
        return f"histogram_quantile({share}, sum by (le) ({buckets}))"

    longest, started = (
        "max(promalloc_allocator_longest_wait_seconds)",
        "Of the jobs that started from the queue in this time range.",
    )
    return [
        stat_panel("Waiting jobs", 'max(promalloc_allocator_leases{state="queued"})').span(6),
        stat_panel("Longest wait now", longest, "s").span(6),
        stat_panel("Median wait", quantile(0.5), "s").description(started).span(6),
        stat_panel("95th percentile of waits", quantile(0.95), "s").description(started).span(6),
        graph("Longest wait", longest, "oldest waiting job", "s").span(12),
        stacked_graph("GPUs that are set aside", by_state('gpus{state=~"held|reserved|kept"}'), "{{state}}")
        .description(
            "They are unused, but are for a waiting job, a reservation, or the jobs that the rules name."
        )
        .span(12),
    ]


def _fairness() -> list[Panel]:
    asked = _by("user, team", "queued_gpus")
    return [
        stacked_graph("GPUs held by team", _of_teams(_by("team", "team_gpus")), "{{team}}"),
        stacked_graph("GPUs waited for by team", _of_teams(f"sum by (team) ({asked})"), "{{team}}"),
        graph("Past use by team", _of_teams(_by("team", "team_past_gpus")), "{{team}}").description(
            "The mean of a team's GPUs, in which older times weigh less. It orders the queue."
        ),
        ranked_table(
            "Longest wait by user",
            _by("user, team", "user_wait_seconds"),
            "waiting for",
            "s",
            when_empty="Nobody waits",
        ),
        ranked_table("GPUs waited for by user", asked, "GPUs", "short", when_empty="Nobody waits"),
    ]


def _promises() -> list[Panel]:
    preemptions = "sum(increase(promalloc_allocator_preemptions_total[{}]))"
    return [
        stat_panel("Preemptions", f"round({preemptions.format('$__range')})").span(6),
        stat_panel("Leases that are leaving", "max(promalloc_allocator_preempting_leases)").span(6),
        stat_panel("GPU-hours reserved", "max(promalloc_allocator_reserved_gpu_seconds) / 3600").span(6),
        problem_count("Reservations at risk", 'max(promalloc_allocator_reservations{state="at_risk"})').span(
            6
        ),
        graph("Preemptions in the hour before", preemptions.format("1h"), "leases").span(12),
        stacked_graph("Reservations by state", by_state("reservations"), "{{state}}").span(12),
    ]


def _waste() -> list[Panel]:
    wasted = _by("kind, user", "wasted_gpus")
    return [
        stacked_graph("Wasted GPUs by kind", f"sum by (kind) ({wasted})", "{{kind}}").span(12),
        stacked_graph("Wasted GPUs by user", f"sum by (user) ({wasted})", "{{user}}").span(12),
        ranked_table(
            "Cases of waste",
            _by("kind, user, lease", "waste_seconds"),
            "lasted",
            "s",
            when_empty="None",
        ).span(24),
    ]
