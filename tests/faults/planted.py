"""Plants bugs that the checker must catch. They are patched in from outside: the product has no such switch.

`python -m tests.faults.planted NAME serve ...` runs an allocator that has the named bug.
"""

import sqlite3
import sys
import time
from contextlib import closing, contextmanager
from unittest.mock import patch

import psycopg
from msgspec.structs import replace

from promalloc.service.writer import WRITE_TIMEOUT, Writer
from promalloc.store.errors import StoreError
from promalloc.store.transaction import Changes
from promalloc.telemetry.limited_http import in_background
from tests.faults.site import rules

# The kind of violation that each bug must cause.
CAUGHT_AS = {
    "no-catch-up": "over_capacity",
    "no-quotas": "over_quota",
    "no-keys": "key_reused",
    "deleted-row": "lost",
    "newcomers-first": "jumped_queue",
    "stale-bookings": "double_booked",
    "late-writes": "late_write",
    "always-ready": "still_ready",
}
_NEED_A_FREEZE = ("late-writes", "always-ready")
_DELETE_A_ROW = "DELETE FROM leases WHERE id = (SELECT min(id) FROM leases WHERE state = 'active')"


def settings_for(name):
    """Returns a run's settings for this bug. Needless outages are left out, so that it is the only cause."""
    return {"plant": name, "restarts": False, "freezes": name in _NEED_A_FREEZE} if name else {}


@contextmanager
def in_the_allocators(name, servers):
    """Gives the bug to the allocators that start inside the block."""
    if name == "no-quotas":
        servers.allocators[0].rules_file.write_text(rules([]))
    if name in _PATCHES:
        with patch("tests.support.allocator.COMMAND", (sys.executable, "-m", __name__, name)):
            yield
    else:
        yield


def in_the_database(name, servers):
    if name == "deleted-row":
        connect = psycopg.connect if servers.postgres else sqlite3.connect
        with closing(connect(servers.database)) as connection:
            connection.execute(_DELETE_A_ROW)
            connection.commit()


def _skip_the_queue(scheduler, command, user):
    return scheduler._ledger.write(command, user)


def _write_however_late(writer, command, caller="", urgent=False, deadline=0, run=Writer.run):
    """Fails the call at its deadline, but leaves the command in the writer's queue."""
    result = in_background(lambda: run(writer, command, caller, urgent, time.monotonic() + 3600))
    try:
        return result.result(deadline - time.monotonic() if deadline else WRITE_TIMEOUT)
    except TimeoutError:
        raise StoreError("the change was not written in time") from None


def _confirm_unchecked(admission, wanted, placement):
    return replace(wanted, members=placement.members)


_PATCHES = {
    "stale-bookings": ("promalloc.service.bookings.confirm_reservation", _confirm_unchecked),
    "no-catch-up": ("promalloc.store.transaction.Transaction.changes_since", lambda *_: Changes([], {})),
    "no-keys": ("promalloc.service.allocator._keyed", lambda key, asked: None),
    "newcomers-first": ("promalloc.service.queue.scheduler.QueueScheduler.after_queue_head", _skip_the_queue),
    "late-writes": ("promalloc.service.writer.Writer.run", _write_however_late),
    "always-ready": ("promalloc.service.ledger.Ledger.store_problem", None),
}

if __name__ == "__main__":
    from promalloc.cli.main import main

    with patch(*_PATCHES[sys.argv[1]]):
        main(sys.argv[2:], prog_name="promalloc")
