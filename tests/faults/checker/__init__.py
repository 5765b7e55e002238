"""Judges a fault run from the clients' history and the stated site. It knows only the HTTP contract.

A call took effect, if at all, after its start; an answered one also before its end. Whatever is reported
is wrong in every order of events that the history allows.
"""

from tests.faults.checker.history import Violation, stories_of
from tests.faults.checker.keys import check_keys
from tests.faults.checker.life import check_life
from tests.faults.checker.limits import check_limits


def check(calls, site) -> tuple[list[Violation], dict[str, float]]:
    """The violations, and for each kind of limit the largest part of one that was surely held."""
    stories = stories_of(calls)
    violations, peaks = check_limits(stories.values(), site)
    violations += check_keys(calls, stories)
    for story in stories.values():
        violations += check_life(story)
    return violations, peaks
