"""Tests the checker on small made-up histories. Most pair a faulty history with a similar, correct one."""

import subprocess
import sys
from datetime import UTC, datetime

import pytest

from tests.faults.checker import check
from tests.faults.checker.events import check_events
from tests.faults.checker.history import LeaseHistory, Observation
from tests.support.tools import REPOSITORY

GIB = 1 << 30
NODE = {"cpus": 8, "memory": 32 * GIB}
SITE = {
    "nodes": {name: NODE | {"gpus": {f"{name}{index}": 40 * GIB for index in range(2)}} for name in "ab"},
    "min_runtime": 10,
    "quotas": [
        {"team": "small", "gpus": 1, "cpus": 4, "memory": 8 * GIB},
        {"user": "small", "gpus": 1, "cpus": 4, "memory": 8 * GIB},
    ],
}


def timestamp(moment):
    return datetime.fromtimestamp(moment, UTC).isoformat().replace("+00:00", "Z")


def member(node="a", gpu=None, share=1, vram=0, cpus=0, memory=0, ports=(), rank=0):
    gpus = [{"uuid": gpu, "share": share, "vram_bytes": vram * GIB or None}] if gpu else []
    amounts = {"cpus": cpus, "memory_bytes": memory * GIB, "gpus": gpus, "ports": list(ports)}
    return {"id": f"worker-{rank}", "node": node, **amounts}


class History:
    """Each call lasts one second. A lease's key is its id, and its first deadline is 100."""

    def __init__(self):
        self.calls, self.views, self.outages = [], {}, []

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
        """Adds a call about a lease. `changes` are made to the lease even if the call fails."""
        self.views[lease] = self.views[lease] | changes
        self._add(at, lease, status, op=op, lease=lease, member=member)

    def release(self, at, lease, status=200):
        self.call(at, "release", lease, status, state="released")

    def expire(self, at, lease):
        self.call(at, "read", lease, state="expired", ended_at=timestamp(at))

    def reserve(self, at, name, start, end, gpu="a0", key=None):
        reply = {"reservation": name, "start": timestamp(start), "end": timestamp(end), "gpus": [gpu]}
        self.add_call(at, 201, op="reserve", key=key or name, reply=reply)

    def kinds(self, at=50):
        self._add(at, None, 200, op="list")
        return {violation.kind for violation in check(self.calls, SITE, self.outages)[0]}

    def _add(self, at, about, status, **facts):
        reply = self.views[about] if about else {"leases": list(self.views.values())}
        reply = reply if status in (200, 201, 202) else {}
        self.add_call(at, status, reply=reply, **facts)

    def add_call(self, at, status, seconds=1, **facts):
        call = {"client": "c0", "server": 0, "start": at, "end": at + seconds, "status": status, "reply": {}}
        self.calls.append(call | facts)

    def freeze(self, start, end):
        self.outages.append({"server": "postgres", "start": start, "end": end, "frozen": (start, end)})


@pytest.fixture
def history():
    return History()


@pytest.mark.parametrize(
    ("first", "fits", "too_much"),
    [
        (member(gpu="a0"), member(gpu="a1"), member(gpu="a0")),
        (member(gpu="a0"), member(gpu="a1", share=0.1), member(gpu="a0", share=0.001)),
        (member(gpu="a0", share=0.7), member(gpu="a0", share=0.3), member(gpu="a0", share=0.301)),
        (member("a", "a0", 0.1, vram=30), member("a", "a0", 0.1, vram=10), member("a", "a0", 0.1, vram=11)),
        (member(cpus=7.5), member(cpus=0.5), member(cpus=0.501)),
        (member(memory=30), member(memory=2), member(memory=3)),
        (member(ports=[1, 2]), member("b", ports=[2]), member(ports=[2, 3])),
        (member(), member(gpu="a0"), member(gpu="b0")),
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
        history.ask(0, "x", member(gpu="a0", share=0.5, cpus=2, memory=4), **{owner: "small"})
        history.ask(10, "y", second, **{owner: name})
        assert history.kinds() == kinds


@pytest.mark.parametrize("status", [200, 503, None])
@pytest.mark.parametrize(("released_at", "kinds"), [(10.9, set()), (11.1, {"over_capacity"})])
def test_a_gpu_may_be_free_from_the_start_of_a_release(history, status, released_at, kinds):
    history.ask(0, "x", member(gpu="a0"))
    history.ask(10, "y", member(gpu="a0"))
    history.release(released_at, "x", status)
    assert history.kinds() == kinds


def test_a_lease_that_is_seen_after_a_failed_release_was_held_all_along(history):
    history.ask(0, "x", member(gpu="a0"))
    history.call(5, "release", "x", None)
    history.ask(10, "y", member(gpu="a0"))
    assert history.kinds() == {"over_capacity"}


@pytest.mark.parametrize(("granted_at", "kinds"), [(100, set()), (98, {"over_capacity"})])
def test_an_abandoned_lease_is_held_until_its_deadline(history, granted_at, kinds):
    history.ask(0, "x", member(gpu="a0"))
    history.ask(granted_at, "y", member(gpu="a0"))
    history.expire(110, "x")
    assert history.kinds(at=120) == kinds


@pytest.mark.parametrize(("node", "kinds"), [("b", set()), ("a", {"over_capacity"})])
def test_giving_a_member_back_frees_only_that_member(history, node, kinds):
    kept = member("a", "a0")
    history.ask(0, "x", kept, member("b", "b0", rank=1))
    history.call(5, "give_back", "x", member="worker-1", members=[kept])
    history.ask(10, "y", member(node, f"{node}0"))
    assert history.kinds() == kinds


@pytest.mark.parametrize(("gpu", "kinds"), [("a1", set()), ("a0", {"over_capacity"})])
def test_a_start_from_the_queue_counts_as_a_grant(history, gpu, kinds):
    history.ask(0, "x", member(gpu="a0"))
    history.ask(2, "y", status=202, gpus=1)
    history.call(10, "poll", "y", state="active", members=[member(gpu=gpu)])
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
    history.ask(0, "x", member(gpu="a0", cpus=2), cpus=3)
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


@pytest.mark.parametrize(
    ("op", "at", "kinds"),
    [("renew", 10.5, set()), ("renew", 12, {"came_back"}), ("read", 15, set()), ("read", 17, {"came_back"})],
)
def test_an_ended_lease_stays_ended_though_reads_may_lag(history, op, at, kinds):
    history.ask(0, "x", member())
    history.call(at, op, "x")
    history.release(10, "x")
    assert history.kinds() == kinds


@pytest.mark.parametrize(("frozen_at", "kinds"), [(12, set()), (17, {"came_back"})])
def test_reads_lag_for_as_long_as_the_database_is_away(history, frozen_at, kinds):
    history.ask(0, "x", member())
    history.call(30, "read", "x")
    history.release(10, "x")
    history.freeze(frozen_at, 40)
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


def waiting_job_and_newcomer(history, waiting=None, new=None, granted_at=10):
    """Adds a job of priority 1 that waits from 1 until it is cancelled at 20, and a grant of one GPU."""
    history.ask(0, "waiting", status=202, **{"gpus": 1, "priority": 1} | (waiting or {}))
    history.ask(granted_at, "new", member(gpu="a0"), **new or {})
    history.call(20, "release", "waiting", state="cancelled")


@pytest.mark.parametrize(
    ("waiting", "new", "kinds"),
    [
        ({}, {}, {"jumped_queue"}),
        ({}, {"priority": 2}, set()),
        ({}, {"priority": 1}, {"jumped_queue"}),
        ({}, {"priority": 1, "team": "other"}, set()),
        ({}, {"team": "other"}, {"jumped_queue"}),
        ({"gpus": 2}, {}, set()),
        ({"cpus": 1}, {}, set()),
        ({"memory": "1GiB"}, {}, set()),
        ({"workers": 2}, {}, set()),
        ({"select": {"pool": "other"}}, {}, set()),
        ({"team": "small"}, {}, set()),
        ({"user": "small"}, {}, set()),
        ({"team": "small"}, {"team": "small"}, {"jumped_queue"}),
        ({"max_runtime": "1h"}, {"max_runtime": "10m"}, set()),
        ({"max_runtime": "10m"}, {"max_runtime": "1h"}, {"jumped_queue"}),
    ],
)
def test_a_new_request_passes_only_a_job_that_ranks_lower_or_may_not_fit(history, waiting, new, kinds):
    waiting_job_and_newcomer(history, waiting, new)
    assert history.kinds() == kinds


@pytest.mark.parametrize("granted_at", [0.5, 19.5])
def test_a_grant_that_overlaps_either_end_of_the_wait_is_in_order(history, granted_at):
    waiting_job_and_newcomer(history, granted_at=granted_at)
    assert history.kinds() == set()


@pytest.mark.parametrize(("granted_at", "kinds"), [(90, {"jumped_queue"}), (101, set())])
def test_a_job_that_is_overdue_for_renewal_may_be_passed(history, granted_at, kinds):
    history.ask(0, "waiting", status=202, gpus=1, priority=1)
    history.ask(granted_at, "new", member(gpu="a0"))
    history.call(110, "renew", "waiting", expires_at=timestamp(200))
    assert history.kinds(at=120) == kinds


@pytest.mark.parametrize("op", ["metrics", "nodes", "dry_run"])
@pytest.mark.parametrize(
    ("status", "seconds", "kinds"),
    [(200, 1, set()), (200, 9, {"read_failed"}), (503, 1, {"read_failed"}), (None, 1, {"read_failed"})],
)
def test_reads_are_answered_during_a_freeze(history, op, status, seconds, kinds):
    history.freeze(10, 40)
    history.add_call(12, status, seconds, op=op)
    assert history.kinds() == kinds


@pytest.mark.parametrize(("stale_at", "kinds"), [(12, set()), (20, {"read_failed"})])
def test_telemetry_does_not_stay_stale_during_a_freeze(history, stale_at, kinds):
    history.freeze(10, 40)
    for at in (12, 20):
        status, reply = (503, {"code": "telemetry_stale"}) if at == stale_at else (200, {})
        history.add_call(at, status, op="dry_run", reply=reply)
    assert history.kinds() == kinds


@pytest.mark.parametrize(
    ("at", "status", "kinds"), [(11, 200, set()), (19, 503, set()), (19, 200, {"still_ready"})]
)
def test_an_allocator_soon_says_that_it_is_not_ready_during_a_freeze(history, at, status, kinds):
    history.freeze(10, 40)
    history.add_call(at, status, op="ready", reply={"code": "store_unavailable"} if status == 503 else {})
    assert history.kinds() == kinds


@pytest.mark.parametrize(("seconds", "kinds"), [(10.5, set()), (20, {"write_hung"}), (100, {"write_hung"})])
def test_a_write_fails_by_its_deadline_during_a_freeze(history, seconds, kinds):
    history.freeze(10, 40)
    history.add_call(12, 503, seconds, op="allocate", key="k")
    assert history.kinds() == kinds


@pytest.mark.parametrize("write", ["allocate", "renew", "release"])
@pytest.mark.parametrize(
    ("at", "status", "kinds"),
    [(20, 503, {"late_write"}), (20, None, set()), (10.5, 503, set()), (39.5, 503, set())],
)
def test_only_a_commit_that_may_have_been_sent_takes_effect_after_it_failed(
    history, write, at, status, kinds
):
    history.freeze(10, 40)
    if write == "allocate":
        history.ask(at, "x", member(), status=status)
    else:
        history.ask(0, "x", member())
        changes = {"expires_at": timestamp(120)} if write == "renew" else {"state": "released"}
        history.call(at, write, "x", status, **changes)
    assert history.kinds() == kinds


@pytest.mark.parametrize(("status", "kinds"), [(201, set()), (200, {"late_write"})])
def test_the_retry_of_a_request_that_failed_in_a_freeze_makes_the_lease(history, status, kinds):
    history.freeze(10, 40)
    history.ask(20, "x", member(), status=503)
    history.ask(45, "x", member(), status=status)
    assert history.kinds() == kinds


@pytest.mark.parametrize(
    ("seconds", "outages", "kinds"),
    [(2, [], set()), (10, [], {"stalled"}), (10, [{"server": "postgres", "start": 8, "end": 9}], set())],
)
def test_a_renewal_runs_into_its_deadline_only_in_an_outage(history, seconds, outages, kinds):
    history.ask(0, "x", member())
    history.outages = outages
    history.add_call(5, 503, seconds, op="renew", lease="x")
    assert history.kinds() == kinds


def test_the_checker_and_the_clients_share_no_code_with_the_product():
    script = "import sys, tests.faults.checker.__main__, tests.faults.clients; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True).split()
    assert "tests.faults.checker.lifecycle" in modules
    assert not [name for name in modules if name.startswith("promalloc")]


@pytest.mark.parametrize(
    ("preemptible", "notices", "kinds"),
    [
        (True, [20, 20], set()),
        (False, [20], {"preempted_unfairly"}),
        (True, [5], {"preempted_unfairly"}),
        (True, [20, 30], {"notice_changed"}),
        (True, [20, None], {"notice_changed"}),
    ],
)
def test_a_notice_needs_consent_comes_after_min_runtime_and_stands(history, preemptible, notices, kinds):
    history.ask(0, "x", member(gpu="a0"), preemptible=preemptible)
    for turn, at in enumerate(notices, 1):
        history.call(2 * turn, "renew", "x", granted_at=timestamp(0), preempt_at=at and timestamp(at))
    assert history.kinds() == kinds


@pytest.mark.parametrize(
    ("second", "cancelled_at", "kinds"),
    [
        ({"start": 25, "end": 40}, None, {"double_booked"}),
        ({"start": 25, "end": 40}, 10, {"double_booked"}),
        ({"start": 25, "end": 40}, 2, set()),
        ({"start": 30, "end": 40}, None, set()),
        ({"start": 25, "end": 40, "gpu": "a1"}, None, set()),
        ({"start": 30, "end": 40, "key": "first"}, None, {"key_reused"}),
    ],
)
def test_one_time_on_a_gpu_is_reserved_once(history, second, cancelled_at, kinds):
    history.reserve(0, "first", 20, 30)
    history.reserve(4, "second", **second)
    if cancelled_at:
        history.add_call(cancelled_at, 200, op="unreserve", reservation="first")
    assert history.kinds() == kinds


@pytest.mark.parametrize(
    ("asked", "kinds"),
    [({}, {"reservation_broken"}), ({"preemptible": True}, set()), ({"reservation": "first"}, set())],
)
def test_a_reserved_gpu_goes_to_no_lease_that_would_stay(history, asked, kinds):
    history.reserve(0, "first", 20, 30)
    history.ask(2, "x", member(gpu="a0"), **asked)
    history.release(5, "x")
    history.add_call(10, 200, op="unreserve", reservation="first")
    assert history.kinds() == kinds


def test_a_reservation_that_cannot_be_cancelled_is_lost(history):
    history.add_call(10, 404, op="unreserve", reservation="first")
    assert history.kinds() == {"lost"}


@pytest.mark.parametrize(
    ("steps", "kinds"),
    [
        ("queued granted released", []),
        ("queued released", ["events"]),
        ("queued granted granted released", ["events"]),
        ("queued granted preempted released", ["events"]),
        ("queued granted", ["events"]),
    ],
)
def test_each_change_must_have_exactly_one_event(steps, kinds):
    view = {"state": "released", "members": [], "granted_at": "then", "preempt_at": None}
    histories = {"x": LeaseHistory("x", observations=[Observation(0, 1, view)], listed=True)}
    states = [None, *({"granted": "active", "preempted": "active"}.get(each, each) for each in steps.split())]
    events = [
        {"lease": "x", "action": action, "before": before, "after": after, "reason": None}
        for action, before, after in zip(steps.split(), states, states[1:], strict=False)
    ]
    assert sorted({each.kind for each in check_events(events, histories)}) == kinds
    assert "stray_event" in [each.kind for each in check_events(events, {})]
