"""The commands that look ahead: the queue, reservations and maintenance."""

import json
import re
import shlex
import time

import pytest

from promalloc import Client
from promalloc.web.app import create_app
from tests.support.manual import code_blocks, command_lines, read_pages
from tests.support.waiting import wait_until


@pytest.fixture
def cluster(cluster, serve):
    """The commands read times on the real clock, so the cluster's is set to that."""
    cluster.now = time.time()
    cluster.restart()
    cluster.scrape(after=0)
    serve(create_app(cluster.service))
    return cluster


def test_the_queue_shows_each_jobs_place_reason_and_start(cluster, run):
    assert "No job is waiting" in run("queue").stdout
    cluster.grant(gpus=4, workers=2, max_runtime="2h")
    first = cluster.queue(gpus=4, workers=2, user="ann", max_runtime="1h")["lease"]
    second = cluster.queue(gpus=1, user="bob", preemptible=True)["lease"]
    cluster.wait(0)
    rows = run("queue").stdout.splitlines()
    assert re.match(rf"1 +{first} +ann .* no room +by 2h1?m? +2 x 4 GPUs, 1h$", rows[1]), rows
    assert re.match(rf"2 +{second} +bob .* no room +~(3h1?m?|2h59m) +1 GPU, preemptible$", rows[2]), rows
    assert max(map(len, run("queue", env={"COLUMNS": "80"}).stdout.splitlines()[:3])) <= 80
    assert first not in run("queue", "--user", "bob").stdout
    assert "at the latest" in run("leases", first).stdout
    assert "In the queue it would start in about" in run("allocate", "--gpus", 1, status=1).stderr


def test_the_reservations_page_works_in_order(cluster, run):
    page, name = read_pages("reference/reservations"), ""
    for line in command_lines(page):
        line = line.replace("RESERVATION", name).replace("submit", "allocate").partition(" -- ")[0]
        result = run(*shlex.split(line)[1:], status=int("allocate" in line))
        name = name or re.search(r"Reservation (\w+) is confirmed", result.stdout)[1]
        assert name in result.output
    assert re.search(r"From Tue \S+ 09:00 \S+ until Thu ", result.stdout) and "cancelled" in result.stdout
    assert [field for field in cluster.get(f"/reservations/{name}") if f"`{field}" not in page] == []
    assert "No reservations" in run("reservations").stdout


def test_a_dry_run_reserves_nothing_and_a_past_time_is_refused(cluster, run):
    assert (
        "would be reserved"
        in run("reserve", "--start", "in 1h", "--for", "1h", "--gpus", 1, "--dry-run").stdout
    )
    assert "ago: give a later one" in run("reserve", "--start", "2020-01-01", "--for", "1h", status=1).stderr
    assert cluster.get("/reservations")["reservations"] == []


def test_maintenance_is_planned_for_a_glob_and_cancelled_for_a_label(cluster, run):
    endless = cluster.grant(gpus=1)["lease"]
    plan, cancel = command_lines(read_pages("how-to/take-a-node-out").partition("## Plan")[2])[:2]
    shown = run(*shlex.split(plan)[1:]).stdout
    assert len(re.findall(r"Maintenance: from Fri \S+ 08:00 \S+ until Fri \S+ 12:00", shown)) == 2
    assert f"may still be running then: {endless}" in shown
    assert "maintenance" in run("allocate", "--gpus", 1, status=1).stderr
    run(*shlex.split(cancel, comments=True)[1:])
    run("allocate", "--gpus", 1)


def test_a_mistyped_node_or_label_drains_nothing(cluster, run):
    assert "No node is called" in run("drain", "gpu-1", "gpu-9", status=1).stderr
    assert "No such node has pool=other" in run("drain", "--select", "pool=other", status=1).stderr
    assert "one or more nodes" in run("drain", status=2).stderr
    assert cluster.get("/cluster")["free_gpus"] == 8
    assert len(json.loads(run("drain", "gpu-1", "gpu-2", "--json").stdout)["nodes"]) == 2
    assert cluster.get("/cluster")["free_gpus"] == 0


def test_the_python_example_saves_and_goes_on_after_a_preemption(cluster):
    cluster.set_rules("version: 1\nqueue: {min_runtime: 0s}")
    cluster.grant(gpus=4, select={"node": "gpu-2"})
    names, events = {}, []
    exec(
        next(each for each in code_blocks(read_pages("reference/python"), "python") if "requeue" in each),
        names,
    )

    def step(member):
        events.append(member["node"])
        if len(events) == 1:
            cluster.queue(gpus=4, user="other")
            cluster.wait(0)
            [lease] = Client().leases(preempted="true")
            wait_until(lambda: held_leases[0].preempted.is_set())
            assert 0 < held_leases[0].seconds_left <= 60 and lease["lease"] == held_leases[0].id
            cluster.release(cluster.get("/leases?node=gpu-2")["leases"][0], stopped=True)

    class Watched(Client):
        def lease(self, **request):
            held_leases.append(super().lease(**request))
            return held_leases[-1]

    held_leases, names["Client"] = [], Watched
    names["train"](step, lambda: events.append("saved"), 2)
    first, second = (cluster.get(f"/leases/{each.id}") for each in held_leases)
    assert events[:2] == ["gpu-1", "saved"] and len(events) == 3
    assert (first["end_reason"], second["state"]) == ("preempted", "released")
