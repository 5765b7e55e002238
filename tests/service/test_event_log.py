"""The event log: who changed what, shared by all allocators."""

from contextlib import closing

import pytest

from promalloc.rules.file import RulesFile
from promalloc.service.service import Service
from promalloc.store.errors import StoreError
from promalloc.store.store import Store
from promalloc.store.transaction import Transaction
from tests.support.cluster import node, run_loops
from tests.web.auth.guarded import Guarded


@pytest.fixture
def guarded(make_cluster, tmp_path):
    return Guarded(make_cluster(node("a", gpus=8), node("b", gpus=8)), tmp_path / "tokens")


def story(cluster, query):
    return [(each["action"], each["actor"]) for each in cluster.get(f"/events?{query}")["events"]]


def test_a_lease_s_life_is_told_with_who_did_each_step(guarded):
    cluster, call = guarded.cluster, guarded.call
    first = call("teammate", "POST /allocate", {"gpus": 8}).json["lease"]
    name = call("owner", "POST /allocate", {"gpus": 8, "workers": 2, "wait": True, "max_runtime": "3h"}).json[
        "lease"
    ]
    call("teammate", f"DELETE /leases/{first}?stopped=true")
    call("teammate", "POST /allocate", {"cpus": 1})  # whose call serves the queue first
    for body in ({}, {"max_runtime": "4h"}):
        call("owner", f"POST /leases/{name}/renew", body)
    cluster.start(cluster.get(f"/leases/{name}"))
    cluster.scrape(after=3700)
    call("owner", f"POST /leases/{name}/renew")
    for _ in range(2):
        call("owner", f"DELETE /leases/{name}/members/worker-1")
        ended = call("admin", f"DELETE /leases/{name}?reason=fire%20drill").json
    cluster.restart()
    assert story(cluster, f"lease={name}") == [
        *(("queued", "ann"), ("granted", None), ("extended", "ann"), ("orphaned", None)),
        *(("renewed", "ann"), ("member_released", "ann"), ("released", "ops")),
    ]
    [last] = cluster.get("/events?actor=ops&user=ann&team=vision")["events"]
    assert (ended["end_reason"], last["lease"]) == ("ops ended it: fire drill", name)
    assert last["reason"].startswith("ops ended it: fire drill; it had 8 GPUs on ")


def test_drains_reservations_newcomers_and_edits_have_events(guarded):
    cluster, call = guarded.cluster, guarded.call
    for route in ("POST /nodes/a/drain", "POST /nodes/a/drain", "DELETE /nodes/a/drain"):
        call("admin", route)
    call("admin", "POST /nodes/a/drain", {"at": cluster.time_in(10), "duration": "1m"})
    booked = call("owner", "POST /reservations", {"gpus": 1, "start": cluster.time_in(600), "duration": "1h"})
    call("admin", f"DELETE /reservations/{booked.json['reservation']}")
    call("node", "POST /announce", {"node": "<b>", "port": 1})
    call("admin", "POST /newcomers/<b>/accept")
    for text in ("version: 2", "version: 1\nquotas: [{team: visoin, gpus: 1}]"):
        cluster.set_rules(text)
        cluster.scrape(after=40)
    assert story(cluster, "kind=drain") == [
        *(("drained", "ops"), ("undrained", "ops"), ("booked", "ops"), ("begun", None), ("ended", None))
    ]
    assert story(cluster, "kind=reservation") == [("booked", "ann"), ("ended", "ops")]
    assert story(cluster, "node=<b>") == [("announced", None), ("accepted", "ops")]
    edits = cluster.get("/events?kind=rules")["events"]
    assert [each["action"] for each in edits] == ["loaded", "rejected", "loaded"]
    assert edits[-1]["reason"].endswith("quotas changed, with 1 warning")


def test_a_change_whose_event_cannot_be_stored_is_not_made(make_cluster, monkeypatch):
    cluster = make_cluster(node("a", gpus=1))

    def fail(*_):
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(Transaction, "record", fail)
        assert cluster.ask(gpus=1).status_code == 503
    assert cluster.get("/leases?state=all")["leases"] == []


def test_what_two_allocators_both_notice_is_stored_once(make_cluster):
    cluster = make_cluster(node("a", gpus=1))
    with closing(
        Service(Store(cluster.database), RulesFile(cluster.rules_file), cluster, lambda: cluster.now)
    ) as other:
        for change in ({}, {"up": False}, {"up": True, "booted_at": 1.75e9}):
            vars(cluster.nodes["a"]).update(change)
            cluster.scrape()
            run_loops(other, "telemetry", "rule events", "events")
    found = [each["after"] or each["kind"] for each in cluster.get("/events")["events"]]
    assert found[1:] == ["down", "reboot", "flapping"]


def test_a_restart_repeats_nothing_and_notices_what_changed_meanwhile(make_cluster):
    cluster = make_cluster(node("a", gpus=1), node("b", gpus=1))
    for each in cluster.nodes.values():
        each.gpus[0].fault = "xid_48"
    cluster.scrape()
    seen = cluster.get("/events")["events"][-1]["id"]
    cluster.nodes["b"].gpus[0].fault = None
    cluster.restart()
    cluster.scrape()
    found = cluster.get(f"/events?after={seen}")["events"]
    assert [(each["gpu"], each["before"], each["after"]) for each in found] == [
        ("GPU-b-0", "faulty", "usable")
    ]


def test_pages_lead_forwards_and_backwards_and_old_events_are_pruned(make_cluster):
    cluster = make_cluster(node("a"), rules="version: 1\nretention: {events: 2d, leases: forever}")
    names = []
    for _ in range(5):
        cluster.scrape(after=86400)
        names.append(cluster.release(cluster.grant(cpus=1))["lease"])

    def pages(path):
        while path:
            page = cluster.get(path)
            yield [names.index(each["lease"]) for each in page["events"]]
            path = page["next"]

    granted = "/events?action=granted&limit=2"
    assert list(pages(granted)) == [[0, 1], [2, 3], [4]]
    assert list(pages(f"{granted}&newest=true")) == [[3, 4], [1, 2], [0]]
    assert list(pages(f"{granted}&since={cluster.time_in(-90000)}&until={cluster.time_in(-10)}")) == [[3]]
    cluster.run_loops("usage", "pruning")
    assert list(pages(granted)) == [[3, 4]]
    cluster.now += 400 * 86400
    cluster.run_loops("usage", "pruning")
    assert len(cluster.get("/leases?state=all")["leases"]) == 5
