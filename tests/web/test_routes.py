"""Lists, totals, drains, health and metrics."""

import subprocess
from unittest.mock import Mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from promalloc.model.units import GIB
from promalloc.service.errors import ApiError
from promalloc.site.demo import Process
from promalloc.store.errors import StoreError
from tests.support.cluster import node
from tests.support.tools import tool


def pages(cluster, kind, key, query):
    found, path = [], f"/{kind}?{query}"
    while path:
        page = cluster.get(path)
        found.append([each[key] for each in page[kind]])
        path = page["next"]
    return found


def test_leases_are_filtered_and_paged(make_cluster):
    cluster = make_cluster(node("a"), node("a%"))
    ended = cluster.grant(job="j0", user="u1", select={"node": "a"})
    for job, user, name in (("j1", "u1", "a"), ("j2", "u2", "a%"), ("j3", "u1", "a"), ("j4", "u1", "a")):
        cluster.grant(job=job, user=user, select={"node": name})
    cluster.release(ended)
    assert pages(cluster, "leases", "job", "") == [["j1", "j2", "j3", "j4"]]
    assert pages(cluster, "leases", "job", "user=u1&limit=2") == [["j1", "j3"], ["j4"]]
    assert pages(cluster, "leases", "job", "state=released") == [["j0"]]
    assert pages(cluster, "leases", "job", "node=a%25&state=all") == [["j2"]]


def test_nodes_are_filtered_and_paged(make_cluster):
    cluster = make_cluster(*(node(name) for name in "dcba"))
    cluster.nodes["b"].up = False
    cluster.scrape()
    assert pages(cluster, "nodes", "name", "state=ready&limit=2") == [["a", "c"], ["d"]]
    down = cluster.get("/nodes/b")
    assert (down["state"], down["last_seen"], down["free_cpus"]) == ("down", "2027-01-15T08:00:00Z", 0)


def test_the_totals_count_as_free_only_what_could_be_granted(make_cluster):
    cluster = make_cluster(node("a", 4), node("b", 4))
    cluster.grant(gpus=1, cpus=4, select={"node": "a"})
    cluster.nodes["a"].gpus[3].processes.append(Process("u1", GIB))
    cluster.nodes["b"].up = False
    cluster.scrape()
    totals = cluster.get("/cluster")
    assert [totals[key] for key in ("nodes", "ready_nodes", "gpus", "free_gpus")] == [2, 1, 8, 2]
    assert (totals["free_cpus"], totals["leases"]) == (60, 1)
    states = {state: count for state, count in totals["gpu_states"].items() if count}
    assert states == {"free": 2, "leased": 1, "foreign": 1, "unknown": 4}


def test_a_drain_keeps_leases_and_outlasts_a_restart(make_cluster):
    cluster = make_cluster(node("rack 1/<a>", 2))
    path = "/nodes/rack%201%2F%3Ca%3E"
    lease = cluster.grant(gpus=1)
    assert cluster.http.post(f"{path}/drain", json={"reason": "fans"}).json["state"] == "draining"
    cluster.restart()
    cluster.refusal("busy", gpus=1)
    cluster.release(lease)
    shown = cluster.get(path)
    assert (shown["state"], shown["drained"], shown["reason"]) == ("maintenance", True, "drained: fans")
    assert cluster.http.delete(f"{path}/drain").json["state"] == "ready"


def test_it_is_healthy_but_not_ready_without_telemetry(make_cluster):
    cluster = make_cluster(node("a"))
    assert cluster.get("/-/ready")["warnings"] == []
    cluster.outage = "Prometheus answered 401"
    cluster.scrape()
    assert cluster.get("/-/ready")["warnings"] == ["Prometheus answered 401"]
    cluster.scrape(after=60)
    reply = cluster.http.get("/-/ready")
    assert (reply.status_code, reply.json["code"]) == (503, "telemetry_stale")
    assert "answered 401" in reply.json["detail"]
    assert cluster.get("/-/healthy")["status"] == "healthy"


def test_metrics_count_outcomes_and_pass_promtool(make_cluster):
    cluster = make_cluster(node("a", 1))
    for gpus in (1, 1, 1, 2, -1):
        cluster.ask(gpus=gpus)
    text = cluster.http.get("/metrics").text
    values = {
        (sample.name.removeprefix("promalloc_allocator_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    outcomes = [
        values["requests_total", code] for code in ("granted", "busy", "never_fits", "invalid_request")
    ]
    assert outcomes == [1, 2, 1, 1]
    assert values["gpus", "leased"] == values["leases", "active"] == values["nodes", "ready"] == 1
    check = subprocess.run([tool("promtool"), "check", "metrics"], input=text, text=True, capture_output=True)
    assert check.returncode == 0, check.stderr


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (ApiError("rate_limited", "Too many large requests."), 429, "rate_limited"),
        (StoreError("the disk is full"), 503, "store_unavailable"),
    ],
)
@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("allocate", "/allocate", {"gpus": 1}),
        ("dry_run", "/allocate", {"gpus": 1, "dry_run": True}),
        ("adopt", "/adopt", {"user": "u1"}),
    ],
)
def test_a_temporary_failure_of_the_service_says_when_to_retry(
    make_cluster, monkeypatch, method, path, body, error, status, code
):
    cluster = make_cluster(node("a", 1))
    monkeypatch.setattr(cluster.service.allocator, method, Mock(side_effect=error))
    reply = cluster.http.post(path, json=body)
    assert (reply.status_code, reply.json["code"]) == (status, code)
    assert 1 <= int(reply.headers["Retry-After"]) <= 5
    assert (
        code in cluster.get("/openapi.json")["paths"][path]["post"]["responses"][str(status)]["description"]
    )
