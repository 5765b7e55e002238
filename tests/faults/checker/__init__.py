"""Checks a fault run's history against the HTTP API's contract. It shares no code with promalloc.

A write took effect, if at all, after its start, and an answered one also before its end. A violation is
reported only if it holds in every order of events that these bounds allow.
"""

from tests.faults.checker.availability import check_freezes, check_stalls
from tests.faults.checker.events import check_events
from tests.faults.checker.history import Violation, histories_by_lease
from tests.faults.checker.keys import check_keys
from tests.faults.checker.lifecycle import check_lifecycle
from tests.faults.checker.limits import check_limits
from tests.faults.checker.order import check_order
from tests.faults.checker.timeline import check_notices, check_reservations


def check(calls, site, outages=(), events=None) -> tuple[list[Violation], dict[str, float]]:
    """Returns the violations, and the peak use of each kind of limit as a fraction of that limit."""
    histories = histories_by_lease(calls, outages)
    violations, peaks = check_limits(histories.values(), site)
    violations += check_keys(calls, histories)
    for history in histories.values():
        violations += check_lifecycle(history)
        violations += check_notices(history, site)
    violations += check_reservations(calls, histories.values())
    violations += check_order(calls, histories.values(), site)
    violations += check_freezes(calls, histories.values(), outages)
    violations += check_stalls(calls, outages)
    violations += [] if events is None else check_events(events, histories)
    return violations, peaks
