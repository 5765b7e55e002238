"""Granted hours are exact, and used hours are only what was measured."""

from collections import Counter
from contextlib import closing
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from pytest import approx
from sqlalchemy import delete, select

from promalloc.cluster.usage.gpu_time import UtilizationReadings, sum_gpu_time
from promalloc.model.lease import GpuGrant, Member, Returned, granted
from promalloc.model.periods import DAY
from promalloc.model.request import Request
from promalloc.model.units import GIB
from promalloc.rules.file import RulesFile
from promalloc.service.service import Service
from promalloc.service.upkeep.meter import CLOCK_SKEW, READING_SPAN
from promalloc.site.demo import Process
from promalloc.store import tables, usage
from promalloc.store.store import Store
from tests.support.cluster import START, node

HOUR = 3600


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(node("a", 4), node("b", 4))


def hours(cluster, query="by=user", kind="granted"):
    reply = cluster.get(f"/usage?{query}")
    return {
        "/".join(row[name] or "" for name in reply["by"]): row[f"{kind}_gpu_hours"] for row in reply["usage"]
    }


def stored_seconds(cluster):
    with cluster.service.store.reading() as connection:
        return sum(connection.scalars(select(tables.gpu_time.c.granted)))


def minutes_pass(cluster, minutes):
    for _ in range(minutes):
        cluster.scrape(after=59.999)
        cluster.run_loops("usage")


def gpu_of(cluster, lease):
    [member] = lease["members"]
    return cluster.nodes[member["node"]].gpus[member["gpus"][0]["index"]]


def second_allocator(cluster, behind=0):
    store = Store(cluster.database)
    service = Service(store, RulesFile(cluster.rules_file), cluster, lambda: cluster.now - behind)
    return service, closing(service)


def test_shares_returned_members_and_short_leases_are_exact(cluster):
    cluster.run_loops("usage")
    gang = cluster.grant(gpus=2, workers=2, user="gang", ttl="1d")
    cluster.grant(gpus=0.25, user="share", ttl="1d")
    cluster.grant(cpus=1, user="no GPU", ttl="1d")
    short = cluster.grant(gpus=1, user="short")
    cluster.now += 36
    cluster.release(short)
    cluster.now += HOUR - 36
    assert cluster.http.delete(f"/leases/{gang['lease']}/members/worker-1").status_code == 200
    cluster.now += HOUR
    for _ in range(2):
        assert hours(cluster) == {"gang": 6, "share": 0.5, "short": 0.01}
        cluster.run_loops("usage")


def test_a_job_that_has_just_ended_shows(cluster):
    cluster.run_loops("usage")
    lease = cluster.grant(gpus=4, user="ada")
    cluster.now += 9
    cluster.release(lease)
    assert hours(cluster) == {"ada": 0.01}


def test_time_in_the_queue_is_not_counted(cluster):
    first = cluster.grant(gpus=4, workers=2, user="first", ttl="1d")
    queued = [cluster.ask(gpus=1, user=user, wait=True, ttl="1d").json for user in ("next", "gave up")]
    cluster.now += HOUR
    cluster.release(queued[1])
    cluster.release(first, stopped=True)
    cluster.scrape(after=0)
    assert cluster.state_of(queued[0]) == "active"
    cluster.now += HOUR
    cluster.run_loops("usage")
    assert hours(cluster) == approx({"first": 8, "next": 1}, abs=1e-5)


def test_periods_split_at_midnight_in_utc(cluster):
    cluster.grant(gpus=1, user="ada", team="red", ttl="30d")  # on Friday 15 January 2027, at 08:00
    cluster.grant(gpus=2, user="bob", ttl="30d")
    cluster.now += 10 * DAY
    cluster.run_loops("usage")
    cluster.now += 7 * DAY
    assert hours(cluster, "") == {"ada/red": 408, "bob/": 816}
    assert hours(cluster, "by=team&period=month&team=red") == {"2027-01/red": 400, "2027-02/red": 8}
    assert hours(cluster, "by=none&period=year") == {"2027": 1224}
    weeks = {"2027-W02": 64, "2027-W03": 168, "2027-W04": 168, "2027-W05": 8}
    assert hours(cluster, "by=none&period=Week&user=ada") == weeks
    days = {"2027-01-15": 48, "2027-01-16": 72}
    assert hours(cluster, "by=none&period=day&until=2027-01-16") == approx(days, abs=1e-5)
    assert hours(cluster, "by=user&since=2027-01-24&until=2027-01-26") == {"ada": 72, "bob": 144}


def test_history_is_counted_at_the_first_start_and_outlasts_its_leases(cluster):
    lease = cluster.grant(gpus=2, user="ada", ttl="30d")
    cluster.now += 3 * DAY
    cluster.release(lease)
    cluster.now += 3 * DAY
    cluster.restart()
    cluster.run_loops("usage")
    with cluster.service.store.write() as transaction:
        transaction.connection.execute(delete(tables.leases))
    cluster.restart()
    cluster.run_loops("usage")
    assert hours(cluster) == {"ada": 144}


def test_two_allocators_that_count_at_once_count_once(cluster, monkeypatch):
    cluster.grant(gpus=1, user="ada", ttl="1d")
    cluster.now += HOUR
    other, closed = second_allocator(cluster)
    real = usage.ended_after

    def let_the_other_in(*arguments):
        monkeypatch.undo()
        other.meter.count()
        return real(*arguments)

    with closed:
        monkeypatch.setattr(usage, "ended_after", let_the_other_in)
        cluster.run_loops("usage")
    assert stored_seconds(cluster) == approx(HOUR - CLOCK_SKEW)
    assert hours(cluster) == {"ada": 1}


def test_an_end_dated_by_a_clock_that_is_behind_is_exact(cluster):
    lease = cluster.grant(gpus=1, user="ada", ttl="1d")
    cluster.now += HOUR + 5
    cluster.run_loops("usage")
    other, closed = second_allocator(cluster, behind=5)
    with closed:
        other.allocator.release(lease["lease"])
        other.meter.count()
    assert hours(cluster) == {"ada": 1}


def test_use_is_the_measured_utilization(cluster):
    busy, _ = cluster.grant(gpus=1, user="busy"), cluster.grant(gpus=1, user="idle")
    cluster.start(busy)
    gpu_of(cluster, busy).utilization = 0.8
    minutes_pass(cluster, 6)
    assert hours(cluster, kind="measured") == {"busy": 0.1, "idle": 0.1}
    assert hours(cluster, kind="used") == {"busy": 0.08, "idle": 0}


@pytest.mark.parametrize("gpus", [1, 0.5])
@pytest.mark.parametrize("intruder", [Process("bob", GIB), Process("ada", GIB, "another-lease")])
def test_an_intruders_work_is_never_the_holders_use(cluster, gpus, intruder):
    lease = cluster.grant(gpus=gpus, user="ada")
    gpu = gpu_of(cluster, lease)
    gpu.processes.append(intruder)
    gpu.utilization = 0.9
    minutes_pass(cluster, 6)
    assert hours(cluster, kind="used")["ada"] == 0
    cluster.start(lease)
    minutes_pass(cluster, 6)
    assert hours(cluster, kind="used")["ada"] == 0
    assert hours(cluster, kind="measured")["ada"] == approx(gpus * 0.1, abs=0.01)


def test_time_with_no_reading_is_not_zero_use(cluster):
    lease = cluster.grant(gpus=1, user="ada", ttl="1d")
    gpu_of(cluster, lease).utilization = 1
    cluster.frozen = {"a", "b"}
    minutes_pass(cluster, 6)
    [row] = cluster.get("/usage")["usage"]
    assert [row[name] for name in ("measured_gpu_hours", "used_gpu_hours", "utilization")] == [0, None, None]
    cluster.frozen = set()
    cluster.scrape(after=HOUR)  # as after an outage of the allocator
    cluster.run_loops("usage")
    [row] = cluster.get("/usage")["usage"]
    assert (row["granted_gpu_hours"], row["utilization"]) == (approx(1.1), 1)
    assert row["measured_gpu_hours"] == approx(READING_SPAN / HOUR, abs=1e-6)


@pytest.mark.parametrize(
    ("login", "used"),
    [("b", {"a": 0.02, "b": 0.04, "c": 0}), ("root", {"a": 0.012, "b": 0.024, "c": 0.024})],
)
def test_a_shared_gpu_is_split_by_share_among_those_that_may_have_used_it(make_cluster, login, used):
    cluster = make_cluster(node("a", 1))
    leases = [
        cluster.grant(gpus=share, user=user) for user, share in zip("abc", (0.2, 0.4, 0.4), strict=True)
    ]
    cluster.start(leases[0])
    cluster.start(leases[1] | {"user": login}, tagged=False)
    gpu_of(cluster, leases[0]).utilization = 0.6
    minutes_pass(cluster, 6)
    assert hours(cluster, kind="used") == used


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ("by=month", "by"),
        ("by=none,user", "by"),
        ("period=hour", "period"),
        ("since=2027-02-30", "since"),
        ("since=7d", "since"),
        ("since=2027-02-02&until=2027-02-01", "until"),
        ("user=", "user"),
    ],
)
def test_a_bad_query_names_its_field(cluster, query, field):
    assert [each["field"] for each in cluster.http.get(f"/usage?{query}").json["errors"]] == [field]


_HOURS = st.integers(0, 100)


@given(st.lists(st.tuples(_HOURS, _HOURS, _HOURS, st.integers(1, 1000)), max_size=5), st.sets(_HOURS))
def test_any_windows_add_up_to_an_hour_by_hour_count(lives, cuts):
    leases, expected, found = [], Counter(), Counter()
    for *moments, share in lives:
        begin, given_back, end = sorted(int(START) + hour * HOUR for hour in moments)
        member = Member("worker-0", "worker", 0, "a", "", gpus=(GpuGrant("GPU-1", 0, "H100", share, 0),))
        lease = granted("id", Request(), (member,), begin)
        leases.append(replace(lease, ended_at=end, returned=(Returned(member, given_back),)))
        for moment in [*range(begin, given_back, HOUR), *range(begin, end, HOUR)]:
            expected[moment // DAY] += share * HOUR / 1000
    edges = [0, *sorted(START + cut * HOUR + 0.5 for cut in cuts), 2 * START]
    for start, end in pairwise(edges):
        for account, time in sum_gpu_time(leases, start, end, UtilizationReadings(0, {})).items():
            found[account.day] += time.granted
    assert found == approx(expected)
