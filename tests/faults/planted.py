"""Faults that the checker must catch. The product has no switch for any of them.

`python -m tests.faults.planted NAME serve ...` is an allocator with one step taken out.
"""

import sys
from contextlib import contextmanager
from unittest.mock import patch

import psycopg

from tests.faults.site import rules

_WITHOUT = {
    "no-catch-up": lambda: _replace("promalloc.store.transaction.Transaction.changes_since", _no_changes),
    "no-keys": lambda: _replace("promalloc.service.allocator._keyed", lambda key, asked: None),
}
_DELETE_A_ROW = "DELETE FROM leases WHERE id = (SELECT min(id) FROM leases WHERE state = 'active')"
# The kind of violation that each must cause.
CAUGHT_AS = {
    "no-catch-up": "over_capacity",
    "no-quotas": "over_quota",
    "no-keys": "key_reused",
    "deleted-row": "lost",
}


@contextmanager
def in_the_allocators(name, rig):
    """Allocators that start inside the block have the fault."""
    if name == "no-quotas":
        rig.allocators[0].rules_file.write_text(rules([]))
    if name in _WITHOUT:
        with patch("tests.support.allocator.COMMAND", (sys.executable, "-m", __name__, name)):
            yield
    else:
        yield


def in_the_database(name, rig):
    if name == "deleted-row":
        with psycopg.connect(rig.database, autocommit=True) as connection:
            connection.execute(_DELETE_A_ROW)


def _replace(target, by):
    patch(target, by).start()


def _no_changes(transaction, revision):
    from promalloc.store.transaction import Changes

    return Changes([], {})


if __name__ == "__main__":
    from promalloc.cli.main import main

    _WITHOUT[sys.argv[1]]()
    main(sys.argv[2:], prog_name="promalloc")
