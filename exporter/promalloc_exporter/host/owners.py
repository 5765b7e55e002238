"""Attributes each process to a user and a lease."""

import pwd
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from promalloc_exporter.host.processes import ProcessInfo

# Any user can invent lease ids, and each id adds series to Prometheus, so their number is limited.
MAX_LEASES_PER_USER = 256
MAX_LEASES = 1024
MAX_USERS = 1024
RETRY_NAME_SECONDS = 60.0


class ProcessOwner(NamedTuple):
    """The user and lease that a process counts towards. `lease` is empty for an untagged process."""

    user: str
    lease: str


UNKNOWN_OWNER = ProcessOwner("", "")


def find_owners(processes: Mapping[int, ProcessInfo]) -> dict[int, ProcessOwner]:
    """Returns the owner of each process, by pid. The lease is the nearest tag on it or an ancestor.

    Beyond the limits on leases and users, the newest processes count as untagged, so the allocator sees them
    as use outside any lease.
    """
    owners = {}
    inherited: dict[int, str] = {}
    leases: set[ProcessOwner] = set()
    leases_of_user: Counter[str] = Counter()
    for process in sorted(processes.values(), key=lambda process: (process.started, process.pid)):
        lease = inherited[process.pid] = _nearest_tag(process, processes, inherited)
        owner = ProcessOwner(user_name(process.uid), lease)
        if owner.user not in leases_of_user and len(leases_of_user) >= MAX_USERS:
            owners[process.pid] = UNKNOWN_OWNER
            continue
        lease_count = leases_of_user.setdefault(owner.user, 0)
        if lease and owner not in leases:
            if lease_count < MAX_LEASES_PER_USER and len(leases) < MAX_LEASES:
                leases.add(owner)
                leases_of_user[owner.user] += 1
            else:
                owner = ProcessOwner(owner.user, "")
        owners[process.pid] = owner
    return owners


def self_and_ancestors(process: ProcessInfo, processes: Mapping[int, ProcessInfo]) -> Iterator[ProcessInfo]:
    """Yields the process, and then its ancestors from the nearest."""
    for _ in processes:  # bounded, because a pid reused during the scan can create a cycle
        yield process
        parent = processes.get(process.parent)
        if parent is None or parent.started > process.started:
            return
        process = parent


def with_descendants(pids: set[int], processes: Mapping[int, ProcessInfo]) -> set[int]:
    """Returns those of the pids that are in `processes`, and all of their descendants."""
    children = defaultdict(list)
    for process in processes.values():
        children[process.parent].append(process.pid)
    found: set[int] = set()
    generation = pids & processes.keys()
    while generation:
        found |= generation
        generation = {child for pid in generation for child in children[pid]} - found
    return found


def _nearest_tag(
    process: ProcessInfo, processes: Mapping[int, ProcessInfo], inherited: Mapping[int, str]
) -> str:
    for ancestor in self_and_ancestors(process, processes):
        if ancestor.lease_tag or ancestor.pid in inherited:
            return ancestor.lease_tag or inherited[ancestor.pid]
    return ""


def user_name(uid: int) -> str:
    """Returns the user's name, or the number while it has none. A lookup may go to a directory server."""
    return _name_or_number(uid, time.monotonic() // RETRY_NAME_SECONDS)


@lru_cache(maxsize=4096)
def _name_or_number(uid: int, _period: float) -> str:
    # A failed lookup is cached for only one `_period`: the directory server may have been down, and a user
    # with no name cannot be matched with a lease.
    try:
        return _name(uid)
    except KeyError:
        return str(uid)


@lru_cache(maxsize=4096)
def _name(uid: int) -> str:
    return pwd.getpwuid(uid).pw_name
