"""POST /allocate skips Flask's routing, and nothing else."""

import pytest

from promalloc.web.app import create_app
from promalloc.web.auth.access_control import AccessControl
from promalloc.web.auth.keyring import Keyring
from promalloc.web.auth.rates import RateLimiter
from tests.support.cluster import node
from tests.support.hooks import hookable_app
from tests.web.auth.guarded import bearer, write_tokens

DRY = b'{"gpus": 1, "dry_run": true}'


@pytest.mark.parametrize(
    ("status", "caller", "headers", "body"),
    [
        (200, "owner", {}, DRY),
        (200, "owner", {"Content-Type": "Application/Vnd.Jobs+JSON ; charset=utf-8"}, DRY),
        (401, None, {}, DRY),
        (403, "viewer", {}, DRY),
        (403, "owner", {"Host": "rebound.test"}, DRY),
        (403, "owner", {"Sec-Fetch-Site": "cross-site"}, DRY),
        (400, "owner", {"Idempotency-Key": "k" * 256}, DRY),
        (413, "owner", {}, DRY + b" " * 70_000),
        (415, "owner", {"Content-Type": "text/plain; x=application/json"}, DRY),
        (415, "owner", {"Content-Type": "application/jsonp"}, DRY),
        (422, "owner", {}, b'{"gpus": 2}'),
    ],
    ids=lambda value: str(value)[:40],
)
def test_it_answers_as_the_flask_route_does(make_cluster, tmp_path, status, caller, headers, body):
    service, secrets = make_cluster(node("a", 1)).service, write_tokens(tmp_path / "tokens")
    headers = {"Content-Type": "application/json"} | bearer(secrets.get(caller)) | headers
    quick, routed = (
        make(service, AccessControl(Keyring(tmp_path / "tokens")))
        .test_client()
        .post("/allocate", data=body, headers=headers)
        for make in (create_app, hookable_app)
    )
    assert quick.status_code == status
    assert (quick.status, dict(quick.headers), quick.json) == (
        routed.status,
        dict(routed.headers),
        routed.json,
    )


def test_it_counts_once_against_the_rate_limit(make_cluster):
    gate = AccessControl(limiter=RateLimiter(1, lambda: 0))
    http = create_app(make_cluster(node("a", 4)).service, gate).test_client()
    assert [http.post("/allocate", json={"gpus": 1}).status_code for _ in range(3)] == [201, 201, 429]
