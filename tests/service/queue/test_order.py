"""Who is next: priorities, teams, users and their past use. And when they are told that they may start."""

from datetime import datetime

import pytest
from msgspec.structs import replace

from promalloc.model.request import Request
from promalloc.model.token import Role
from promalloc.web.auth.access_control import with_caller_identity
from tests.support.cluster import node
from tests.support.waiting import wait_until

HOUR = 3600


def order(cluster):
    return [each["job"] for each in cluster.get("/queue")["leases"]]


def wait_of(cluster, reply):
    return reply["estimated_start"] and round(
        datetime.fromisoformat(reply["estimated_start"]).timestamp() - cluster.now, -1
    )


def estimate(cluster, lease):
    cluster.run_loops("estimates")
    return wait_of(cluster, cluster.get(f"/leases/{lease['lease']}")["queue"])


def test_a_teammate_is_next_behind_a_sweep(make_cluster):
    cluster = make_cluster(node("a", gpus=8))
    sweep = [cluster.ask(gpus=1, user="ann", team="t", wait=True).json for _ in range(40)]
    other = cluster.queue(gpus=1, user="bo", team="t")
    assert other["queue"]["position"] == 1
    cluster.release(sweep[0], stopped=True)
    cluster.wait(0)
    assert (cluster.state_of(other), cluster.state_of(sweep[8])) == ("active", "queued")


@pytest.mark.parametrize("restarts", [False, True])
def test_past_use_counts_and_fades(make_cluster, restarts):
    cluster = make_cluster(node("a", gpus=4), rules="version: 1\nqueue: {half_life: 2d}")
    for user, gpus, days_after in (("long-ago", 4, 8), ("lately", 1, 0)):
        lease = cluster.grant(gpus=gpus, user=user, ttl="1d")
        cluster.scrape(after=HOUR)
        cluster.release(lease, stopped=True)
        cluster.scrape(after=days_after * 24 * HOUR + 60)
    cluster.grant(gpus=4, user="blocker")
    for user in ("lately", "long-ago", "never"):
        cluster.queue(gpus=1, user=user, job=user)
    if restarts:
        cluster.restart()
        cluster.run_loops("past use")
    assert order(cluster) == ["never", "long-ago", "lately"]


def test_a_users_priority_orders_only_their_own_jobs_unless_a_rule_allows_more(make_cluster):
    rules = "version: 1\nrules: [{name: staff, when: {team: staff}, max_priority: 100}]"
    cluster = make_cluster(node("a", gpus=1), rules=rules)
    cluster.grant(gpus=1)

    class Token:
        role = Role.USER

    for job, Token.user, Token.team, priority in (
        ("ann", "ann", "t", None),
        ("bo-later", "bo", "t", None),
        ("bo-first", "bo", "t", 1_000_000),
        ("polite", "cy", "t", -1),
        ("staff", "di", "staff", 100),
        ("staff-too", "ed", "staff", 1_000_000),
    ):
        request = with_caller_identity(Request(gpus=1000, priority=priority), Token)
        cluster.service.allocator.allocate(replace(request, job=job), wait=True)
    cluster.queue(gpus=1, priority=101, job="admin")
    assert order(cluster) == ["admin", "staff", "staff-too", "ann", "bo-first", "bo-later", "polite"]


def test_estimates_come_from_time_limits(make_cluster):
    cluster = make_cluster(node("a", gpus=2))
    for limit in ("1h", "3h"):
        cluster.grant(gpus=1, max_runtime=limit)
    assert wait_of(cluster, cluster.refusal("busy", gpus=2)) == 3 * HOUR
    waiting = [
        cluster.queue(gpus=1, max_runtime="30m"),
        cluster.queue(gpus=2, max_runtime="1h"),
        cluster.queue(gpus=2),
    ]
    assert [estimate(cluster, each) for each in waiting] == [HOUR, 3 * HOUR, 4 * HOUR]
    assert wait_of(cluster, cluster.refusal("busy", gpus=1)) is None  # the last job has no known end
    assert wait_of(cluster, cluster.refusal("busy", gpus=2, priority=1)) == 3 * HOUR


def test_estimates_come_from_the_users_like_jobs(make_cluster):
    cluster = make_cluster(node("a", gpus=1))
    for user, minutes in (("ann", 20), ("bo", 50), ("ann", 20)):
        lease = cluster.grant(gpus=1, user=user)
        cluster.scrape(after=60 * minutes)
        cluster.release(lease, stopped=True)
    cluster.grant(gpus=1, user="ann")
    cluster.scrape(after=300)
    waiting = [
        cluster.queue(gpus=1, user="cy"),
        cluster.queue(gpus=1, user="bo"),
        cluster.queue(gpus=1, user="bo"),
    ]
    assert [estimate(cluster, each) // 60 for each in waiting] == [15, 35, 85]


def test_estimates_allow_for_quotas_and_for_a_long_queue(make_cluster):
    cluster = make_cluster(node("a", gpus=8), rules="version: 1\nquotas: [{user: ann, gpus: 2}]")
    waiting = [cluster.ask(gpus=1, user="ann", max_runtime="1h", wait=True).json for _ in range(5)][2:]
    assert [estimate(cluster, each) for each in waiting] == [HOUR, HOUR, 2 * HOUR]
    cluster = make_cluster(node("a", gpus=1))
    last = [cluster.ask(gpus=1, max_runtime="1m", wait=True).json for _ in range(251)][-1]
    wait_until(lambda: estimate(cluster, last))
    assert estimate(cluster, last) == pytest.approx(250 * 60, rel=0.05)
