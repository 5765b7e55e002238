"""Learns which of the runner's leases have been told to leave, with one call for all of a user's tasks."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from promalloc.client.errors import PromallocError
from promalloc.runner.task.lease import TaskLease


def look_for_notices(leases: Iterable[TaskLease]) -> None:
    groups: dict[object, dict[str, TaskLease]] = defaultdict(dict)
    for each in leases:
        if each.id and each.reply and each.reply["preemptible"] and each.stop_at is None:
            groups[each.client.urls, each.reply["user"]][each.id] = each
    for by_id in groups.values():
        any_one = next(iter(by_id.values()))
        assert any_one.reply
        with suppress(PromallocError):  # a renewal brings the notice too
            for noticed in any_one.client.leases(user=any_one.reply["user"], preempted="true"):
                if lease := by_id.get(noticed["lease"]):
                    lease.take_notice(noticed)
