"""A system clock that jumps, is set for good, or is wrong at the start does no lasting harm."""

from contextlib import closing
from datetime import datetime

import pytest
from pytest import approx

from promalloc.rules.file import RulesFile
from promalloc.service.clock import SteadyClock
from promalloc.service.service import Service
from promalloc.store.store import Store
from promalloc.web.app import create_app
from tests.support.cluster import START, Cluster, node
from tests.support.exporter import Metrics

MINUTE, HOUR, DAY = 60, 3600, 86_400
JUMPS = {"a day ahead": DAY, "a day back": -DAY, "a year ahead": 365 * DAY, "back to 1970": DAY - START}
each_jump = pytest.mark.parametrize("jump", JUMPS.values(), ids=JUMPS)


class Machine(Cluster):
    """A cluster whose allocator has the real SteadyClock, on a system clock that is wrong by `error`."""

    def __init__(self, directory):
        self.elapsed = self.error = self.suspended = 0.0
        super().__init__(directory, [node("a", 4)])

    @property
    def now(self):
        return self.clock()

    @now.setter
    def now(self, later):
        if hasattr(self, "clock"):
            self.elapsed += later - self.clock()

    @property
    def true_time(self):
        return START + self.elapsed

    def start_over(self):
        self._targets = {}

    def run(self, seconds, step=15):
        """Time passes, and the allocator does all of its periodic work."""
        for _ in range(max(1, seconds // step)):
            self.elapsed += min(seconds, step)
            self.run_loops("clock")
            self.scrape(after=0)
            self.run_loops("usage")
            self.run_loops("pruning")

    def boot(self, error):
        self.error = error
        self.restart()
        self.run(1)

    def seconds_left(self, lease):
        """Returns how long the lease has left, as a user with a right clock reads its deadline."""
        deadline = self.get(f"/leases/{lease['lease']}")["expires_at"]
        return datetime.fromisoformat(deadline).timestamp() - self.true_time

    def renew(self, lease):
        return self.http.post(f"/leases/{lease['lease']}/renew", json={}).status_code

    def gpu_seconds(self):
        return self.get("/usage")["total"]["granted_gpu_hours"] * HOUR

    def warnings(self):
        found = self.get("/-/ready")["warnings"]
        steady = Metrics(self.http.get("/metrics").text).value("promalloc_allocator_clock_steady")
        assert steady == (not found) and all(each.startswith("clock") for each in found)
        return " ".join(found)

    def make_service(self, error=lambda: 0):
        clock = SteadyClock(
            lambda: self.true_time + error(), lambda: self.elapsed, lambda: self.elapsed - self.suspended
        )
        return Service(Store(self.database), RulesFile(self.rules_file), self, clock)

    def _open(self):
        self.start_over()
        self.service = self.make_service(lambda: self.error)
        self.clock, self.http = self.service.ledger.clock, create_app(self.service).test_client()


@pytest.fixture
def machine(tmp_path):
    with closing(Machine(tmp_path)) as machine:
        machine.run(15)
        yield machine


@pytest.fixture
def lease(machine):
    """Two GPUs for 12 hours, granted a minute ago. Another lease has ended before, and may not be pruned."""
    ended = machine.grant(cpus=1)
    machine.release(ended)
    lease = machine.grant(gpus=2, ttl="12h", max_runtime="13h")
    machine.granted_at = machine.elapsed
    machine.run(MINUTE)
    yield lease
    assert machine.state_of(ended) == "released"


def assert_unharmed(machine, lease):
    age = machine.elapsed - machine.granted_at
    assert machine.state_of(lease) == "active"
    assert machine.seconds_left(lease) - machine.error == approx(12 * HOUR - age, abs=2)
    assert machine.gpu_seconds() == approx(2 * age, abs=5)
    new = machine.grant(gpus=2, ttl="10m")
    assert machine.seconds_left(new) - machine.error == approx(10 * MINUTE, abs=2)
    machine.release(new)
    machine.run(15)
    assert sorted(machine.gpus("a"))[:2] == ["free", "free"]
    assert machine.renew(lease) == 200


@each_jump
def test_a_jump_of_four_seconds_changes_nothing(machine, lease, jump, caplog):
    machine.error = jump
    machine.run(2, step=1)
    assert "has jumped" in machine.warnings() and "has jumped" in caplog.text
    machine.release(machine.grant(gpus=2), stopped=False)
    machine.run(2, step=1)
    machine.error = 0
    machine.run(15)
    assert "right again" in machine.warnings()
    machine.boot(error=0)
    assert_unharmed(machine, lease)


@each_jump
def test_a_lasting_change_is_followed_and_so_is_its_undoing(machine, lease, jump):
    for machine.error in (jump, 0):
        machine.run(2 * MINUTE)
        assert machine.now == approx(machine.true_time + machine.error)
        assert "has followed" in machine.warnings()
        assert machine.state_of(lease) == "active"
        assert machine.gpu_seconds() == approx(2 * (machine.elapsed - machine.granted_at), abs=5)
    assert_unharmed(machine, lease)
    machine.run(11 * MINUTE, step=MINUTE)
    assert machine.warnings() == ""


@each_jump
def test_deadlines_and_time_limits_are_kept_after_a_lasting_change(machine, jump):
    short, limited = machine.grant(gpus=1, ttl="5m"), machine.grant(gpus=1, ttl="1h", max_runtime="5m")
    machine.error = jump
    machine.run(4 * MINUTE)
    assert [machine.state_of(each) for each in (short, limited)] == ["active", "active"]
    machine.run(3 * MINUTE)
    assert [machine.state_of(each) for each in (short, limited)] == ["expired", "expired"]


@each_jump
@pytest.mark.parametrize("wrong_for", [4, 5 * MINUTE])
def test_a_clock_that_is_wrong_at_the_start_and_then_corrected(machine, lease, jump, wrong_for):
    if jump > 0 and wrong_for > MINUTE:  # by then its max_runtime is taken to be over
        machine.start(lease)
    machine.boot(error=jump)
    meanwhile = machine.grant(cpus=1, ttl="1h")
    machine.run(wrong_for)
    machine.error = 0
    machine.run(1)
    assert machine.now == approx(machine.true_time)
    assert machine.seconds_left(meanwhile) == approx(HOUR - wrong_for, abs=3)
    assert "has followed" in machine.warnings()
    assert machine.state_of(lease) == "active"
    assert machine.gpu_seconds() == approx(2 * (machine.elapsed - machine.granted_at), abs=5)
    assert 11.8 * HOUR < machine.seconds_left(lease) <= 12 * HOUR
    assert machine.renew(lease) == 200


def test_a_database_with_times_in_the_future_is_repaired(machine):
    old = machine.grant(gpus=1, ttl="12h")
    granted_at = machine.elapsed
    machine.boot(error=DAY)
    machine.run(2 * MINUTE)
    machine.release(old)
    machine.release(machine.grant(gpus=1))
    abandoned = machine.grant(gpus=1, ttl="3m")
    assert machine.gpu_seconds() > DAY

    machine.boot(error=0)
    machine.run(15)
    assert sorted(machine.gpus("a")).count("free") == 3
    assert "times in the future" in machine.warnings()
    machine.run(6 * MINUTE)
    assert machine.state_of(abandoned) == "expired"
    assert machine.gpu_seconds() < 2 * (machine.elapsed - granted_at)
    machine.boot(error=0)
    machine.run(15)
    assert (machine.gpus("a"), machine.warnings()) == (["free"] * 4, "")


def test_a_long_outage_only_delays_deadlines_by_a_minute(machine):
    lease = machine.grant(gpus=1, ttl="1h", max_runtime="1h")
    machine.elapsed += DAY
    machine.boot(error=0)
    assert (machine.state_of(lease), machine.warnings()) == ("active", "")
    assert machine.renew(lease) == 503
    machine.run(75)
    assert machine.state_of(lease) == "expired"


def test_after_a_suspend_old_readings_are_stale_and_leases_get_time_to_renew(machine):
    lease = machine.grant(gpus=1, ttl="5m")
    machine.service.reaper.expect_steady_calls()
    machine.elapsed += DAY
    machine.suspended += DAY
    machine.refusal("telemetry_stale", gpus=1)
    machine.run(4, step=1)
    assert "suspended for 1d" in machine.warnings()
    assert machine.state_of(lease) == "active" and machine.renew(lease) == 200


@pytest.mark.parametrize("error", [3, -3])
def test_a_small_correction_is_made_gradually_with_no_warning(machine, error):
    machine.error, readings = error, []
    for _ in range(40):
        machine.elapsed += 1
        machine.run_loops("clock")
        readings.append(machine.now)
    assert readings == sorted(readings) and readings[-1] == approx(machine.true_time + error, abs=0.01)
    machine.run(1)
    assert machine.warnings() == ""


@pytest.mark.parametrize("jump", [DAY, -DAY])
def test_two_allocators_that_see_one_change_move_each_lease_once(machine, lease, jump):
    blocker = machine.grant(gpus=2, ttl="1h")
    first, second = (machine.queue(gpus=2, ttl="1h") for _ in range(2))
    other = machine.make_service(lambda: machine.error)
    with closing(other):
        machine.error = jump
        for _ in range(6):
            machine.run(15)
            other.ledger.catch_up()
            other.keep_time()
        assert other.ledger.clock() == approx(machine.now)
        other.allocator.release(first["lease"])
    machine.release(blocker)
    machine.run(30)
    assert [machine.state_of(each) for each in (first, second)] == ["cancelled", "active"]
    age = machine.elapsed - machine.granted_at
    assert machine.seconds_left(lease) - jump == approx(12 * HOUR - age, abs=2)


def test_an_allocator_whose_clock_is_behind_leaves_anothers_leases_alone(machine, lease):
    behind = machine.make_service(lambda: -DAY)
    with closing(behind.store):
        for _ in range(12):
            machine.run(15)
            behind.keep_time()
        assert "another allocator" in behind.clock_warning
    assert_unharmed(machine, lease)
