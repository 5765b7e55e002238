"""What is held for the first blocked job, and who may go before it."""

from promalloc.model.units import GIB
from promalloc.site.demo import Process
from tests.support.cluster import node, nodes_of, reasons


def hold_of(cluster, lease):
    return cluster.get(f"/leases/{lease['lease']}")["queue"]["hold"]


def test_a_gang_starts_although_small_jobs_stream_in(make_cluster):
    """Scenario: freed GPUs are held for it, and only jobs that end in time jump ahead."""
    cluster = make_cluster(node("a", gpus=8), node("b", gpus=8))
    running = [cluster.grant(gpus=1, max_runtime="2h", ttl="2h") for _ in range(16)]
    gang = cluster.queue(gpus=8, workers=2, ttl="1d")
    assert sorted(gang["queue"]["hold"]["nodes"]) == ["a", "b"]
    for lease in running[:-1]:
        cluster.release(lease)
        cluster.scrape()
        for too_long in ({}, {"max_runtime": "3h"}):
            refusal = cluster.refusal("busy", gpus=1, **too_long)
            assert "held" in reasons(refusal)
            assert gang["lease"] in refusal["detail"]
        cluster.release(cluster.grant(gpus=1, max_runtime="30m"), stopped=True)
    behind = cluster.queue(gpus=1)
    assert "held for the waiting lease" in behind["queue"]["blocked_by"]["detail"]
    cluster.release(running[-1], stopped=True)
    cluster.wait(0)
    assert (cluster.state_of(gang), cluster.state_of(behind)) == ("active", "queued")


def test_a_queued_job_that_ends_in_time_jumps_ahead_too(make_cluster):
    cluster = make_cluster(
        node("a", gpus=2), rules="version: 1\nrules: [{name: c, when: {job: t}, max_runtime: 5m}]"
    )
    cluster.grant(gpus=1, max_runtime="1h")
    short_lived = cluster.grant(gpus=1, max_runtime="10m")
    waiting = [cluster.queue(gpus=2), cluster.queue(gpus=1, max_runtime="2h"), cluster.queue(gpus=1, job="t")]
    cluster.release(short_lived, stopped=True)
    cluster.wait(0)
    assert [cluster.state_of(each) for each in waiting] == ["queued", "queued", "active"]


def test_nobody_jumps_ahead_while_the_start_is_unknown(make_cluster):
    cluster = make_cluster(node("a", gpus=2))
    cluster.grant(gpus=1)
    cluster.grant(cpus=1, max_runtime="9h")  # not in the way, so it says nothing of the start
    assert cluster.queue(gpus=2)["queue"]["hold"]["starts_by"] is None
    cluster.refusal("busy", gpus=1, max_runtime="1s")
    cluster.refusal("busy", gpus=0.5, dry_run=True)
    cluster.grant(gpus=1, priority=1)


def test_only_what_the_job_needs_is_held(make_cluster):
    cluster = make_cluster(node("a", gpus=2, cpus=16), node("b", gpus=1, cpus=2))
    cluster.grant(gpus=1, cpus=4, select={"node": "a"})
    cluster.queue(gpus=2, cpus=10)
    assert nodes_of(cluster.grant(gpus=1)) == ["b"]
    cluster.refusal("busy", cpus=7)
    cluster.grant(cpus=6)


def test_cores_and_shares_are_held_as_gpus_are(make_cluster):
    cluster = make_cluster(node("a", gpus=1, cpus=8))
    first = cluster.grant(gpus=0.5, cpus=4)
    waiting = cluster.queue(gpus=0.75, cpus=6)
    cluster.refusal("busy", gpus=0.3)
    cluster.refusal("busy", cpus=3)
    cluster.release(first, stopped=True)
    cluster.wait(0)
    assert cluster.state_of(waiting) == "active"


def test_the_hold_is_where_the_job_can_start_soonest(make_cluster):
    cluster = make_cluster(*(node(name, gpus=2) for name in "abc"))
    on = {
        name: [cluster.grant(gpus=1, select={"node": name}, max_runtime=limit) for limit in limits]
        for name, limits in {"a": ("5m", "9h"), "b": ("1h", "2h"), "c": ("5m", None)}.items()
    }
    waiting = cluster.queue(gpus=2)
    assert waiting["queue"]["hold"]["nodes"] == ["b"]
    cluster.release(on["c"][1], stopped=True)
    cluster.wait(1)
    assert hold_of(cluster, waiting)["nodes"] == ["c"]


def test_with_no_max_runtime_the_emptiest_node_is_held(make_cluster):
    cluster = make_cluster(node("a", gpus=4), node("b", gpus=4))
    for name in "aaab":
        cluster.grant(gpus=1, select={"node": name})
    assert cluster.queue(gpus=4)["queue"]["hold"]["nodes"] == ["b"]


def test_a_hand_started_job_in_the_way_idles_nothing(make_cluster):
    cluster = make_cluster(node("a", gpus=4))
    cluster.grant(gpus=1)
    waiting = cluster.queue(gpus=4)
    assert hold_of(cluster, waiting)
    cluster.nodes["a"].gpus[3].processes.append(Process("bo", 10 * GIB))
    cluster.scrape()
    assert hold_of(cluster, waiting) is None
    next_in_line = cluster.queue(gpus=3)
    assert hold_of(cluster, next_in_line)
    cluster.release(next_in_line)
    cluster.grant(gpus=2)


def test_nothing_is_held_beside_a_node_or_gpu_that_gets_no_work(make_cluster):
    cluster = make_cluster(node("a", gpus=2), node("b", gpus=2))
    cluster.grant(gpus=2, select={"node": "b"})
    waiting = cluster.queue(gpus=2, workers=2)
    for drain in ({}, {"gpu": 1}):
        cluster.http.post("/nodes/b/drain", json=drain)
        cluster.wait(1)
        cluster.grant(gpus=1, dry_run=True)
        assert hold_of(cluster, waiting) is None
        cluster.http.delete("/nodes/b/drain", query_string=drain)
        cluster.wait(1)
        cluster.refusal("busy", gpus=1)


def test_a_running_job_that_cannot_be_told_apart_is_no_reason_to_drop_the_hold(make_cluster):
    cluster = make_cluster(node("a", gpus=2))
    cluster.start(cluster.grant(gpus=1), vram=20 * GIB, tagged=False)
    cluster.scrape()
    assert cluster.queue(gpus=2)["queue"]["hold"]


def test_a_promised_start_is_kept_however_long_the_wait_and_whoever_comes(make_cluster):
    cluster = make_cluster(node("a", gpus=2), rules="version: 1\nqueue: {hold_for: 10s}")
    running = cluster.grant(gpus=1, max_runtime="5h", ttl="1d")
    big = cluster.queue(gpus=2, ttl="1d")
    assert big["queue"]["hold"]["starts_by"] == "2027-01-15T13:00:34Z"
    others = [cluster.queue(gpus=1, max_runtime="3d", ttl="1d", priority=each) for each in (-1, 100)]
    cluster.scrape(after=5 * 3600 - 30)
    cluster.restart()
    assert cluster.http.post(running["renew_url"], json={"max_runtime": "6h"}).json["code"] == "busy"
    for _ in range(4):
        cluster.scrape()
    assert [cluster.state_of(each) for each in (big, *others)] == ["active", "queued", "queued"]


def test_an_endless_lease_idles_gpus_for_one_hold_however_many_wait_and_whatever_they_do(make_cluster):
    cluster = make_cluster(node("a", gpus=2), rules="version: 1\nqueue: {hold_for: 10m}")
    running = cluster.grant(gpus=1)
    big, small = [cluster.queue(gpus=2) for _ in range(10)], cluster.queue(gpus=1)
    cluster.scrape(after=200)
    cluster.release(big.pop(0))
    cluster.scrape(after=0)
    cluster.scrape(after=200)
    urgent = cluster.queue(gpus=2, priority=1)
    cluster.restart()
    cluster.scrape(after=190)
    assert (hold_of(cluster, big[0]), bool(hold_of(cluster, urgent))) == (None, True)
    assert cluster.state_of(small) == "queued"
    cluster.wait(11)
    assert cluster.state_of(small) == "active" and not any(hold_of(cluster, each) for each in (*big, urgent))
    for lease in (running, small):
        cluster.release(lease, stopped=True)
    cluster.wait(0)
    assert cluster.state_of(urgent) == "active"


def test_a_stream_of_jobs_that_outlast_a_hold_cannot_starve_the_first_in_line(make_cluster):
    cluster = make_cluster(node("a", gpus=2), rules="version: 1\nqueue: {hold_for: 1m}")
    running = {0: cluster.grant(gpus=1)}  # by the minute of its start; each runs for seven
    big = cluster.queue(gpus=2, ttl="1d")
    for minute in range(1, 60):
        cluster.scrape(after=60)
        if minute - 7 in running:
            cluster.release(running.pop(minute - 7), stopped=True)
        if (reply := cluster.ask(gpus=1)).status_code == 201:
            running[minute] = reply.json
    assert cluster.state_of(big) == "active"


def test_a_job_that_waits_for_its_quota_is_not_overtaken_for_ever(make_cluster):
    cluster = make_cluster(node("a", gpus=8), rules="version: 1\nquotas: [{team: x, gpus: 2}]")
    first, second = (cluster.grant(gpus=1, team="x", max_runtime="3h", ttl="1d") for _ in range(2))
    big = cluster.queue(gpus=2, team="x", priority=100, ttl="1d")
    cluster.release(first, stopped=True)
    cluster.scrape(after=2 * 3600)
    assert big["lease"] in cluster.refusal("over_quota", gpus=1, team="x")["detail"]
    cluster.release(cluster.grant(gpus=1, team="x", max_runtime="30m"), stopped=True)
    cluster.grant(gpus=6, team="y")
    cluster.release(second, stopped=True)
    cluster.wait(0)
    assert cluster.state_of(big) == "active"


def test_an_endless_lease_idles_its_teams_quota_for_one_hold(make_cluster):
    cluster = make_cluster(node("a", gpus=8), rules="version: 1\nquotas: [{team: x, gpus: 2}]")
    cluster.grant(gpus=1, team="x", ttl="1d")
    *_, small = (cluster.queue(gpus=gpus, team="x", ttl="1d") for gpus in (2, 2, 2, 1))
    cluster.scrape(after=3601)
    assert cluster.state_of(small) == "active"
    cluster.release(small, stopped=True)
    cluster.grant(gpus=1, team="x")


def test_holding_can_be_turned_off(make_cluster):
    cluster = make_cluster(node("a", gpus=2), rules="version: 1\nqueue: {hold_for: 0s}")
    cluster.grant(gpus=1)
    assert cluster.queue(gpus=2)["queue"]["hold"] is None
    cluster.grant(gpus=1)


def test_a_large_fleet_is_searched_beyond_the_nodes_that_empty_first(make_cluster):
    cluster = make_cluster(*(node(f"n{number:02}", gpus=1) for number in range(70)), node("z", gpus=2))
    cluster.grant(gpus=1, select={"node": "z"})
    cluster.grant(gpus=1, workers=70, max_runtime="1h")
    assert "z" in cluster.queue(gpus=2)["queue"]["hold"]["nodes"]
