"""Short fault runs, on the real servers."""

import pytest

from tests.faults import figures
from tests.faults.planted import settings_for
from tests.faults.run import Settings, fault_run


@pytest.mark.timeout(600)
def test_every_promise_is_kept_while_servers_are_killed_and_postgres_is_frozen(tmp_path):
    verdict = fault_run(tmp_path, Settings(operations=1000))
    assert verdict.violations == []
    assert verdict.problems == [], verdict.figures
    assert verdict.figures["outages"] == {
        "allocator kill": 3,
        "postgres kill": 1,
        "prometheus kill": 1,
        "postgres freeze": 1,
    }


@pytest.mark.timeout(600)
def test_every_promise_is_kept_while_sqlite_is_locked(tmp_path):
    verdict = fault_run(tmp_path, Settings(operations=400, database="sqlite", restarts=False))
    assert verdict.violations == []
    assert verdict.problems == [], verdict.figures
    assert verdict.figures["outages"] == {"sqlite freeze": 1}


def test_the_checker_catches_allocators_that_ignore_each_others_writes(tmp_path):
    verdict = fault_run(tmp_path, Settings(operations=200, **settings_for("no-catch-up")))
    assert "over_capacity" in {violation.kind for violation in verdict.violations}


def test_a_run_in_which_every_call_fails_does_not_pass():
    call = {"client": "c0", "op": "allocate", "key": "k", "start": 0, "end": 1}
    calls = [call | {"status": 503, "reply": {"code": "store_unavailable"}}] * 1000
    calls.append(call | {"status": 500, "reply": {"code": "internal_error"}})
    assert {
        "Too few operations: 0 of 1000",
        "Too few granted at once: 0 of 30",
        "Too few started from the queue: 0 of 2",
        "Too few outages: 0 of 6",
    } <= set(figures.shortfalls(figures.summarize(calls, []), operations=1000, outages=6, restarts=5))
    assert figures.unexpected(calls) == {"allocate 500 internal_error": 1}
