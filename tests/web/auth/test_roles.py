"""Every route against every caller."""

import logging

import pytest

from promalloc.site.demo import Process
from promalloc.web.app import ROUTES
from promalloc.web.auth.token_file import read_tokens
from tests.web.auth.guarded import promalloc

CALLERS = ("nobody", "forger", "viewer", "node", "teammate", "owner", "admin")
# ANN is a lease of the owner's, and BOOKED a reservation of theirs.
# A status that is not 401 or 403 is the route's own answer.
TABLE = """
                                      nobody forger viewer node teammate owner admin
GET    /                                 200    200    200  200      200   200   200
GET    /page/assets/page.js              200    200    200  200      200   200   200
GET    /-/healthy                        200    200    200  200      200   200   200
GET    /-/ready                          200    200    200  200      200   200   200
GET    /openapi.json                     200    200    200  200      200   200   200
GET    /page/map                         401    401    200  403      200   200   200
GET    /page/queue                       401    401    200  403      200   200   200
GET    /page/leases                      401    401    200  403      200   200   200
GET    /page/leases/ANN                  401    401    200  403      200   200   200
GET    /page/timeline                    401    401    200  403      200   200   200
GET    /page/trouble                     401    401    200  403      200   200   200
GET    /page/usage                       401    401    200  403      200   200   200
GET    /trouble                          401    401    200  403      200   200   200
GET    /metrics                          401    401    200  403      200   200   200
GET    /targets                          401    401    200  403      200   200   200
GET    /usage                            401    401    200  403      200   200   200
GET    /waste                            401    401    200  403      200   200   200
GET    /whoami                           401    401    200  200      200   200   200
GET    /tokens                           401    401    403  403      403   403   200
POST   /tokens                           401    401    403  403      403   403   201
DELETE /tokens/eve                       401    401    403  403      403   403   200
POST   /rules/check                      401    401    403  403      403   403   200
POST   /rules/diff                       401    401    403  403      403   403   200
GET    /cluster                          401    401    200  403      200   200   200
GET    /events                           401    401    200  403      200   200   200
GET    /nodes                            401    401    200  403      200   200   200
GET    /nodes/a                          401    401    200  403      200   200   200
GET    /newcomers                        401    401    200  403      200   200   200
GET    /leases                           401    401    200  403      200   200   200
GET    /leases/ANN                       401    401    200  403      200   200   200
GET    /leases/ANN/launch/env            401    401    200  403      200   200   200
GET    /queue                            401    401    200  403      200   200   200
GET    /reservations                     401    401    200  403      200   200   200
GET    /reservations/BOOKED              401    401    200  403      200   200   200
POST   /reservations                     401    401    403  403      201   201   201
DELETE /reservations/BOOKED              401    401    403  403      403   200   200
POST   /allocate                         401    401    403  403      201   201   201
POST   /adopt                            401    401    403  403      409   201   201
POST   /leases/ANN/renew                 401    401    403  403      403   200   200
DELETE /leases/ANN/members/worker-1      401    401    403  403      403   200   200
DELETE /leases/ANN                       401    401    403  403      403   200   200
POST   /nodes/a/drain                    401    401    403  403      403   403   200
DELETE /nodes/a/drain                    401    401    403  403      403   403   200
DELETE /nodes/a                          401    401    403  403      403   403   409
POST   /announce                         401    401    403  200      403   403   200
POST   /newcomers/new/accept             401    401    403  403      403   403   200
POST   /newcomers/new/reject             401    401    403  403      403   403   200
"""
ROWS = {
    f"{method} {path}": dict(zip(CALLERS, map(int, statuses), strict=True))
    for method, path, *statuses in map(str.split, TABLE.strip().splitlines()[1:])
}
BODIES = {
    "POST /allocate": {"gpus": 1},
    "POST /adopt": {"user": "ann"},
    "POST /announce": {"node": "other", "port": 2},
    "POST /tokens": {"id": "a" * 10, "sha256": "b" * 64, "user": "eve"},
    "POST /rules/check": {"rules": "version: 1"},
    "POST /rules/diff": {"rules": "version: 1"},
}


def test_the_table_has_every_route(guarded):
    routes = guarded.app.url_map
    served = {(rule.endpoint, each) for rule in routes.iter_rules() for each in rule.methods}
    rows = [route.split() for route in ROWS]
    listed = {(routes.bind("").match(path, method)[0], method) for method, path in rows}
    assert {each for each in served if each[1] not in ("HEAD", "OPTIONS")} == listed
    assert sorted(route.name for route in ROUTES) == sorted({endpoint for endpoint, _ in served})


@pytest.mark.parametrize("caller", CALLERS)
def test_each_caller_gets_what_the_table_says_and_no_token_shows(guarded, caller, caplog):
    caplog.set_level(logging.DEBUG, "promalloc")
    cluster = guarded.cluster
    cluster.nodes["b"].gpus[7].processes.append(Process("ann", 2**32))
    cluster.scrape()
    lease = cluster.grant(gpus=1, workers=2, user="ann", team="vision")["lease"]
    booked = cluster.reserve(86400, "1h", gpus=1, user="ann", team="vision")["reservation"]
    cluster.http.post("/announce", json={"node": "new", "port": 1})
    bodies = BODIES | {"POST /reservations": {"gpus": 1, "start": cluster.time_in(86400), "duration": "1h"}}

    def state():
        return cluster.service.store.revision(), cluster.get("/newcomers")

    statuses, shown = {}, ""
    for route in ROWS:
        before, call = state(), route.replace("ANN", lease).replace("BOOKED", booked)
        reply = guarded.call(caller, call, bodies.get(route))
        statuses[route] = reply.status_code
        shown += f"{reply.headers}{reply.text}"
        if reply.status_code in (401, 403):
            assert reply.json["code"] == {401: "unauthenticated", 403: "denied"}[reply.status_code]
            assert ("WWW-Authenticate" in reply.headers) == (reply.status_code == 401)
            assert state() == before
        if route.startswith("GET"):
            head = guarded.call(caller, call.replace("GET", "HEAD"))
            assert head.status_code == reply.status_code
    assert statuses == {route: row[caller] for route, row in ROWS.items()}
    secrets = [each[-48:] for each in guarded.secrets.values() if each]
    hashes = [token.sha256 for token in read_tokens(guarded.token_file)]
    assert [each for each in secrets + hashes if each in shown + caplog.text] == []


def test_a_route_with_no_roles_is_closed_even_to_an_admin(guarded):
    guarded.app.get("/new")(lambda: "open")
    assert [guarded.call(each, "GET /new").status_code for each in ("nobody", "admin")] == [401, 403]


def test_only_a_known_caller_learns_that_a_route_or_lease_is_missing(guarded):
    for route, status in (("GET /no", 404), ("PUT /leases", 405), ("DELETE /leases/no", 404)):
        assert [guarded.call(each, route).status_code for each in ("nobody", "owner")] == [401, status]


def test_the_token_decides_user_and_team_and_an_admin_may_act_for_others(guarded):
    def holder(caller, **named):
        lease = guarded.call(caller, "POST /allocate", {"gpus": 1, **named}).json
        return lease["user"], lease["team"]

    assert holder("owner") == holder("owner", user="bob", team="VISION") == ("ann", "vision")
    assert holder("admin") == holder("admin", user="ops") == ("ops", "infra")
    assert holder("admin", user="bob", team="speech") == ("bob", "speech")


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("POST /allocate", {"gpus": 1}),
        ("POST /allocate", {"gpus": 1, "dry_run": True}),
        ("POST /allocate", {"gpus": 8, "workers": 2, "wait": True}),
        ("POST /adopt", {"user": "ann"}),
    ],
)
def test_a_team_that_is_not_the_tokens_is_refused(guarded, route, body):
    guarded.cluster.nodes["b"].gpus[7].processes.append(Process("ann", 2**32))
    guarded.cluster.scrape()
    made = promalloc("tokens", "create", "ann", "--tokens", guarded.token_file)
    guarded.secrets["no team"] = made.stdout.strip()
    for caller, reason in (("owner", "is for the team 'vision'"), ("no team", "has no team")):
        reply = guarded.call(caller, route, body | {"team": "nlp"})
        assert (reply.status_code, reply.json["code"]) == (403, "denied")
        assert "'nlp'" in reply.json["detail"] and reason in reply.json["detail"]
    assert guarded.cluster.get("/leases?state=all")["leases"] == []
    assert guarded.call("owner", route, body | {"team": "Vision"}).status_code < 300


def test_rules_suggestions_and_idempotency_keys_follow_the_token(guarded):
    suggestion = guarded.call("owner", "POST /allocate", {"gpus": 9, "user": "login"}).json["suggestion"]
    key = {"Idempotency-Key": "k"}
    first = guarded.call("owner", "POST /allocate", suggestion, key).json
    second = guarded.call("teammate", "POST /allocate", suggestion, key).json
    assert (first["user"], second["user"]) == ("ann", "bob") and first["lease"] != second["lease"]
    guarded.cluster.set_rules("version: 1\nrules: [{name: r, when: {user: bob}, deny: not bob}]")
    for dry_run in (True, False):
        asked = {"cpus": 1, "user": "ann", "dry_run": dry_run}
        assert "not bob" in guarded.call("teammate", "POST /allocate", asked).json["detail"]


def test_queued_and_ended_leases_have_an_owner_too(guarded):
    held = guarded.call("owner", "POST /allocate", {"gpus": 8, "workers": 2}).json
    queued = guarded.call("owner", "POST /allocate", {"gpus": 8, "wait": True}).json
    assert queued["state"] == "queued"
    guarded.cluster.release(held)
    for lease in (queued, held):
        route = f"DELETE /leases/{lease['lease']}?stopped=true"
        assert [guarded.call(each, route).status_code for each in ("teammate", "owner")] == [403, 200]


def test_readiness_gives_its_causes_to_readers_alone(guarded):
    def told(words):
        return [each for each in CALLERS if words in guarded.call(each, "GET /-/ready").text]

    readers = ["viewer", "teammate", "owner", "admin"]
    assert told("simulated nodes") == readers
    guarded.cluster.outage = "prometheus.internal is down"
    guarded.cluster.scrape(after=600)
    assert told("prometheus.internal") == readers
    guarded.cluster.service.ledger._failure = "db.internal is down"
    assert told("db.internal") == readers
    assert told("store_unavailable") == list(CALLERS)
