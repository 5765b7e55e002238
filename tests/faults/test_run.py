"""The short form of the fault run, on the real servers."""

import pytest

from tests.faults import mix
from tests.faults.run import fault_run


@pytest.mark.timeout(600)
def test_nothing_is_granted_twice_or_lost_while_servers_are_killed(tmp_path):
    verdict = fault_run(tmp_path, operations=1000, seed=1)
    assert verdict.violations == []
    assert verdict.complaints == [], verdict.figures
    assert verdict.figures["outages"] == {"allocator kill": 3, "postgres kill": 1, "prometheus kill": 1}


def test_the_checker_catches_allocators_that_do_not_catch_up_on_each_other(tmp_path):
    verdict = fault_run(tmp_path, operations=200, seed=1, plant="no-catch-up")
    assert "over_capacity" in {violation.kind for violation in verdict.violations}


def test_a_run_of_failures_does_not_pass():
    call = {"op": "allocate", "key": "k", "start": 0, "end": 1}
    calls = [call | {"status": 503, "reply": {"code": "store_unavailable"}}] * 1000
    calls.append(call | {"status": 500, "reply": {"code": "internal_error"}})
    figures = mix.mix_of(calls) | {"events": mix.events_of(calls), "outages": {}}
    assert {
        "Too few operations: 0 of 1000",
        "Too few granted at once: 0 of 30",
        "Too few started from the queue: 0 of 2",
        "Too few outages: 0 of 5",
    } <= set(mix.shortfalls(figures, operations=1000, outages=5))
    assert mix.surprises(calls) == {"allocate 500 internal_error": 1}
