import pytest

from promalloc.service.nodes import newcomers
from tests.support.cluster import node


def announce(cluster, host, port=10835, name="new", **headers):
    body = {"node": name, "port": port}
    return cluster.http.post("/announce", json=body, environ_base={"REMOTE_ADDR": host}, headers=headers)


def states(cluster):
    return {each["address"]: each["state"] for each in cluster.get("/newcomers")["newcomers"]}


def test_only_what_an_operator_accepts_is_a_target_and_decisions_last(make_cluster):
    cluster = make_cluster(node("a"))
    for host, name in (("10.0.0.1", "one"), ("2001:db8::2", "two"), ("::ffff:10.0.0.3", "three")):
        assert (
            announce(cluster, host, name=name, **{"X-Forwarded-For": "10.9.9.9"}).json["state"] == "pending"
        )
    assert cluster.get("/targets") == []
    for path in ("one/accept", "[2001:db8::2]:10835/accept", "three/reject", "one/accept"):
        assert cluster.http.post(f"/newcomers/{path}").status_code == 200
    assert [each["after"] for each in cluster.get("/events?node=one")["events"]] == ["pending", "accepted"]
    cluster.restart()
    assert announce(cluster, "10.0.0.3").json["state"] == "rejected"
    assert cluster.get("/targets") == [{"targets": ["10.0.0.1:10835", "[2001:db8::2]:10835"], "labels": {}}]
    cluster.http.post("/newcomers/two/reject")
    assert cluster.get("/targets")[0]["targets"] == ["10.0.0.1:10835"]


def test_a_name_that_two_give_is_not_enough(make_cluster):
    cluster = make_cluster()
    announce(cluster, "10.0.0.1"), announce(cluster, "10.0.0.2")
    assert "10.0.0.1:10835, 10.0.0.2:10835" in cluster.http.post("/newcomers/new/accept").json["detail"]
    assert cluster.http.post("/newcomers/10.0.0.3:10835/accept").status_code == 404
    assert cluster.get("/targets") == []


def test_a_subnet_is_accepted_in_advance_but_not_over_a_rejection(make_cluster):
    cluster = make_cluster()
    announce(cluster, "10.0.0.9")
    cluster.http.post("/newcomers/new/reject")
    cluster.set_rules("version: 1\ndiscovery: {accept: [10.0.0.0/24, '2001:db8::/32']}")
    answers = [
        announce(cluster, host).json["state"] for host in ("10.0.0.1", "2001:db8::1", "10.0.1.1", "10.0.0.9")
    ]
    assert answers == ["accepted", "accepted", "pending", "rejected"]


def test_one_host_cannot_fill_the_list_or_the_targets(make_cluster):
    cluster = make_cluster(rules="version: 1\ndiscovery: {accept: 10.0.0.1}")
    replies = [announce(cluster, "10.0.0.1", port).json for port in range(1, 18)]
    assert [each.get("state") or each["code"] for each in replies] == [
        *["accepted"] * 8,
        *["pending"] * 8,
        "rate_limited",
    ]
    assert announce(cluster, "10.0.0.10").json["state"] == "pending"


def test_the_waiting_list_is_capped_and_the_silent_leave_it(make_cluster, monkeypatch):
    monkeypatch.setattr(newcomers, "MAX_WAITING", 2)
    cluster = make_cluster()
    replies = [announce(cluster, f"10.0.0.{number}") for number in (1, 2, 3)]
    assert [each.status_code for each in replies] == [200, 200, 429] and replies[2].headers["Retry-After"]
    cluster.wait(400)
    assert announce(cluster, "10.0.0.2").status_code == 200
    cluster.wait(400)
    announce(cluster, "10.0.0.3")
    assert states(cluster) == {"10.0.0.2:10835": "pending", "10.0.0.3:10835": "pending"}


@pytest.mark.parametrize(
    ("host", "port", "name"),
    [("169.254.7.7", 80, "a"), ("10.0.0.1", 0, "a"), ("10.0.0.1", "80", "a"), ("10.0.0.1", 80, "a\nb")],
)
def test_a_bad_announcement_is_refused(make_cluster, host, port, name):
    cluster = make_cluster()
    assert (announce(cluster, host, port, name).status_code, states(cluster)) == (400, {})
