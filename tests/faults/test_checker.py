"""The checker on small made-up histories: each wrong one has a right twin."""

import subprocess
import sys
from datetime import UTC, datetime

import pytest

from tests.faults.checker import check
from tests.support.tools import REPOSITORY

GIB = 1 << 30
NODE = {"cpus": 8, "memory": 32 * GIB}
SITE = {
    "nodes": {name: NODE | {"cards": {f"{name}{index}": 40 * GIB for index in range(2)}} for name in "ab"},
    "quotas": [
        {"team": "small", "gpus": 1, "cpus": 4, "memory": 8 * GIB},
        {"user": "small", "gpus": 1, "cpus": 4, "memory": 8 * GIB},
    ],
}


def timestamp(moment):
    return datetime.fromtimestamp(moment, UTC).isoformat().replace("+00:00", "Z")


def member(node="a", card=None, share=1, vram=0, cpus=0, memory=0, ports=(), rank=0):
    gpus = [{"uuid": card, "share": share, "vram_bytes": vram * GIB or None}] if card else []
    amounts = {"cpus": cpus, "memory_bytes": memory * GIB, "gpus": gpus, "ports": list(ports)}
    return {"id": f"worker-{rank}", "node": node, **amounts}


class History:
    """Each call lasts one second. A lease's key is its id, and its first deadline is 100."""

    def __init__(self):
        self.calls, self.views, self.requests = [], {}, {}

    def ask(self, at, lease, *members, status=201, user="anyone", team="any", key=None, **asked):
        key, first = key or lease, members[0] if members else member()
        request = {"job": key, "user": user, "team": team, "workers": len(members) or 1}
        request |= {"cpus": first["cpus"], "memory": f"{first['memory_bytes'] // GIB}GiB"}
        for gpu in first["gpus"]:
            request |= (
                {"vram": f"{gpu['vram_bytes'] // GIB}GiB"} if gpu["vram_bytes"] else {"gpus": gpu["share"]}
            )
        self.views[lease] = {"lease": lease, "job": key, "user": user, "team": team, "members": list(members)}
        self.views[lease] |= {"state": "active" if members else "queued", "expires_at": timestamp(100)}
        self._add(at, lease, status, op="allocate", key=key, request=request | asked)

    def call(self, at, op, lease, status=200, member=None, **changes):
        """`changes` happen to the lease, whether or not the answer comes."""
        self.views[lease] = self.views[lease] | changes
        self._add(at, lease, status, op=op, lease=lease, member=member)

    def release(self, at, lease, status=200):
        self.call(at, "release", lease, status, state="released")

    def expire(self, at, lease):
        self.call(at, "read", lease, state="expired", ended_at=timestamp(at))

    def kinds(self, at=50):
        self._add(at, None, 200, op="list")
        return {violation.kind for violation in check(self.calls, SITE)[0]}

    def _add(self, at, about, status, **facts):
        reply = self.views[about] if about else {"leases": list(self.views.values())}
        reply = reply if status in (200, 201, 202) else {}
        self.calls.append({"start": at, "end": at + 1, "status": status, "reply": reply, **facts})


@pytest.fixture
def history():
    return History()


@pytest.mark.parametrize(
    ("first", "fits", "too_much"),
    [
        (member(card="a0"), member(card="a1"), member(card="a0")),
        (member(card="a0"), member(card="a1", share=0.1), member(card="a0", share=0.001)),
        (member(card="a0", share=0.7), member(card="a0", share=0.3), member(card="a0", share=0.301)),
        (member("a", "a0", 0.1, vram=30), member("a", "a0", 0.1, vram=10), member("a", "a0", 0.1, vram=11)),
        (member(cpus=7.5), member(cpus=0.5), member(cpus=0.501)),
        (member(memory=30), member(memory=2), member(memory=3)),
        (member(ports=[1, 2]), member("b", ports=[2]), member(ports=[2, 3])),
        (member(), member(card="a0"), member(card="b0")),
    ],
)
def test_nothing_is_held_beyond_capacity(first, fits, too_much):
    for second, kinds in ((fits, set()), (too_much, {"over_capacity"})):
        history = History()
        history.ask(0, "x", first)
        history.ask(10, "y", second)
        assert history.kinds() == kinds


@pytest.mark.parametrize("owner", ["team", "user"])
@pytest.mark.parametrize(
    ("fits", "too_much"),
    [
        (member("b", "b0", 0.5), member("b", "b0", 0.501)),
        (member("b", cpus=2), member("b", cpus=2.5)),
        (member("b", memory=4), member("b", memory=5)),
    ],
)
def test_nothing_is_held_beyond_a_quota(owner, fits, too_much):
    for second, name, kinds in (
        (fits, "small", set()),
        (too_much, "big", set()),
        (too_much, "small", {"over_quota"}),
    ):
        history = History()
        history.ask(0, "x", member(card="a0", share=0.5, cpus=2, memory=4), **{owner: "small"})
        history.ask(10, "y", second, **{owner: name})
        assert history.kinds() == kinds


@pytest.mark.parametrize("status", [200, 503, None])
@pytest.mark.parametrize(("released_at", "kinds"), [(10.9, set()), (11.1, {"over_capacity"})])
def test_a_gpu_may_be_free_from_the_start_of_a_release(history, status, released_at, kinds):
    history.ask(0, "x", member(card="a0"))
    history.ask(10, "y", member(card="a0"))
    history.release(released_at, "x", status)
    assert history.kinds() == kinds


def test_a_lease_that_is_seen_after_a_failed_release_was_held_all_along(history):
    history.ask(0, "x", member(card="a0"))
    history.call(5, "release", "x", None)
    history.ask(10, "y", member(card="a0"))
    assert history.kinds() == {"over_capacity"}


@pytest.mark.parametrize(("granted_at", "kinds"), [(100, set()), (98, {"over_capacity"})])
def test_an_abandoned_lease_is_held_until_its_deadline(history, granted_at, kinds):
    history.ask(0, "x", member(card="a0"))
    history.ask(granted_at, "y", member(card="a0"))
    history.expire(110, "x")
    assert history.kinds(at=120) == kinds


@pytest.mark.parametrize(("node", "kinds"), [("b", set()), ("a", {"over_capacity"})])
def test_giving_a_member_back_frees_only_that_member(history, node, kinds):
    kept = member("a", "a0")
    history.ask(0, "x", kept, member("b", "b0", rank=1))
    history.call(5, "give_back", "x", member="worker-1", members=[kept])
    history.ask(10, "y", member(node, f"{node}0"))
    assert history.kinds() == kinds


@pytest.mark.parametrize(("card", "kinds"), [("a1", set()), ("a0", {"over_capacity"})])
def test_a_start_from_the_queue_counts_as_a_grant(history, card, kinds):
    history.ask(0, "x", member(card="a0"))
    history.ask(2, "y", status=202, gpus=1)
    history.call(10, "poll", "y", state="active", members=[member(card=card)])
    assert history.kinds() == kinds


@pytest.mark.parametrize("first_status", [201, None])
@pytest.mark.parametrize(("second", "status", "kinds"), [("x", 200, set()), ("y", 201, {"key_reused"})])
def test_a_key_makes_one_lease(history, first_status, second, status, kinds):
    history.ask(0, "x", member(), status=first_status, key="k")
    history.ask(10, second, member(), status=status, key="k")
    assert history.kinds() == kinds


@pytest.mark.parametrize(("refused_at", "kinds"), [(0, set()), (10, {"lost"})])
def test_a_key_that_made_a_lease_is_not_refused(history, refused_at, kinds):
    history.ask(5, "x", member())
    history.ask(refused_at, "x", member(), status=409)
    assert history.kinds() == kinds


@pytest.mark.parametrize(("status", "kinds"), [(None, set()), (503, set()), (409, {"unaccounted"})])
def test_only_an_unanswered_call_explains_a_lease_that_no_client_knows(history, status, kinds):
    history.ask(0, "x", member(), status=status)
    assert history.kinds() == kinds


def test_a_lease_that_nobody_asked_for_is_unaccounted(history):
    history.ask(0, "x", member())
    history.calls.clear()
    assert history.kinds() == {"unaccounted"}


@pytest.mark.parametrize(("members", "status"), [([member()], 201), ([], 202)])
@pytest.mark.parametrize("how", ["unlisted", "not found", "renewal undone"])
def test_an_answered_lease_is_never_lost(history, members, status, how):
    history.ask(0, "x", *members, status=status)
    history.call(5, "renew", "x", expires_at=timestamp(105))
    if how == "unlisted":
        del history.views["x"]
    elif how == "not found":
        history.call(10, "read", "x", 404)
    else:
        history.views["x"] = history.views["x"] | {"expires_at": timestamp(100)}
    assert history.kinds() == {"lost"}


def test_a_grant_is_what_was_asked_for(history):
    history.ask(0, "x", member(card="a0", cpus=2), cpus=3)
    assert history.kinds() == {"not_as_asked"}


@pytest.mark.parametrize(
    "members",
    [
        [member("a", "a1"), member("b", "b0", rank=1)],
        [member("a", "a0", ports=[1]), member("b", "b0", rank=1)],
        [member("a", "a0")],
    ],
)
def test_members_do_not_change_unasked(history, members):
    history.ask(0, "x", member("a", "a0"), member("b", "b0", rank=1))
    history.call(10, "read", "x", members=members)
    assert history.kinds() == {"changed"}


@pytest.mark.parametrize(("port", "kinds"), [(2, set()), (1, {"over_capacity"})])
def test_a_new_leader_gains_a_free_port(history, port, kinds):
    history.ask(0, "y", member("b", ports=[1]))
    history.ask(0, "x", member("a", ports=[1]), member("b", rank=1))
    history.call(10, "give_back", "x", member="worker-0", members=[member("b", rank=1, ports=[port])])
    assert history.kinds() == kinds


@pytest.mark.parametrize(
    ("renewal", "expired_at", "kinds"),
    [(200, 120, set()), (200, 119, {"ended_early"}), (None, 100, set()), (None, 99, {"ended_early"})],
)
def test_a_lease_lasts_until_its_answered_deadline(history, renewal, expired_at, kinds):
    history.ask(0, "x", member())
    history.call(20, "renew", "x", renewal, expires_at=timestamp(120))
    history.expire(expired_at, "x")
    assert history.kinds(at=200) == kinds


@pytest.mark.parametrize(("status", "state"), [(200, "released"), (200, "cancelled"), (410, "released")])
@pytest.mark.parametrize(("released_at", "kinds"), [(5, set()), (20, {"ended_early"})])
def test_only_its_holder_releases_a_lease(history, status, state, released_at, kinds):
    history.ask(0, "x", member())
    history.call(released_at, "release", "x", None)
    history.call(10, "renew", "x", status, state=state)
    assert history.kinds() == kinds


@pytest.mark.parametrize(("read_at", "kinds"), [(10.5, set()), (12, {"came_back"})])
def test_an_ended_lease_stays_ended(history, read_at, kinds):
    history.ask(0, "x", member())
    history.call(read_at, "read", "x")
    history.release(10, "x")
    assert history.kinds() == kinds


def test_a_lease_is_not_live_after_a_410(history):
    history.ask(0, "x", member())
    history.call(110, "renew", "x", 410)
    assert history.kinds(at=120) == {"came_back"}


def test_a_member_that_was_given_back_stays_away(history):
    members = [member("a"), member("b", rank=1)]
    history.ask(0, "x", *members)
    history.call(10, "give_back", "x", member="worker-1", members=members[:1])
    history.call(20, "read", "x", members=members)
    assert history.kinds() == {"came_back"}


def test_an_answered_release_ends_the_lease(history):
    history.ask(0, "x", member())
    history.call(10, "release", "x")
    assert history.kinds() == {"came_back"}


def test_a_granted_lease_does_not_go_back_to_the_queue(history):
    history.ask(0, "x", member())
    history.call(10, "read", "x", state="queued", members=[])
    assert history.kinds() == {"came_back", "lost"}


def test_the_checker_and_the_clients_share_no_code_with_the_product():
    script = "import sys, tests.faults.checker.__main__, tests.faults.client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True).split()
    assert "tests.faults.checker.life" in modules
    assert not [name for name in modules if name.startswith("promalloc")]
