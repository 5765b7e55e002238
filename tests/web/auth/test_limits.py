"""The request rate. Bodies and fields are in tests/web/test_bad_input.py."""

from promalloc.web.app import create_app
from promalloc.web.auth.access_control import AccessControl
from promalloc.web.auth.rates import DEFAULT_RATE, MAX_CALLERS, RateLimiter
from tests.support.cluster import node
from tests.web.auth.guarded import Guarded


def test_a_flood_costs_neither_its_own_renewals_nor_anyone_else(make_cluster, tmp_path):
    cluster = make_cluster(node("a", gpus=1))
    guarded = Guarded(cluster, tmp_path / "tokens", RateLimiter(2, lambda: cluster.now))
    renewal = f"POST {cluster.grant(gpus=1, user='ann')['renew_url']}"
    for caller, answer in (("forger", 401), ("owner", 200)):
        replies = [guarded.call(caller, "GET /cluster") for _ in range(6)]
        assert [each.status_code for each in replies] == [answer] * 4 + [429] * 2
        assert (replies[-1].json["code"], replies[-1].headers["Retry-After"]) == ("rate_limited", "1")
    assert [guarded.call("owner", renewal).status_code for _ in range(5)] == [200] * 4 + [429]
    assert guarded.call("teammate", "GET /cluster").status_code == 200
    assert guarded.call("nobody", "GET /-/healthy").status_code == 200
    cluster.wait(1)
    assert [guarded.call("owner", "GET /cluster").status_code for _ in range(3)] == [200, 200, 429]


def test_without_tokens_each_address_has_its_own_limit(make_cluster):
    http = create_app(make_cluster().service, AccessControl(limiter=RateLimiter(1, lambda: 0))).test_client()
    addresses = ["127.0.0.2"] * 3 + ["127.0.0.3"]
    replies = [http.get("/cluster", environ_base={"REMOTE_ADDR": each}) for each in addresses]
    assert [each.status_code for each in replies] == [200, 200, 429, 200]


def test_the_default_never_stops_a_client_that_makes_1000_calls_a_second():
    times = (call / 1000 for call in range(20_001))
    limiter = RateLimiter(DEFAULT_RATE, lambda: next(times))
    assert not any(limiter.delay("one") for _ in range(20_000))


def test_many_callers_take_bounded_memory_and_free_no_flooder():
    limiter = RateLimiter(1, lambda: 0)
    assert [limiter.delay("flooder") for _ in range(3)] == [0, 0, 1]
    for caller in range(2 * MAX_CALLERS):
        limiter.delay(caller)
    assert len(limiter) <= MAX_CALLERS and limiter.delay("flooder") == 1
