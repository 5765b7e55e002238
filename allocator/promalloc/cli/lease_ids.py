"""Finds the leases that a user means by the start of an id, or by a job's name."""

from promalloc.cli.output import abbreviated
from promalloc.client.api import Client
from promalloc.client.errors import PromallocError
from promalloc.model.units import quoted

_ID_LENGTH = 10


def full_lease_id(client: Client, given: str) -> str:
    """Returns the id itself, or that of the only one of the user's live leases that starts with it."""
    if not 0 < len(given) < _ID_LENGTH:
        return given
    found = [each["lease"] for each in client.own_leases() if each["lease"].startswith(given.lower())]
    if len(found) > 1:
        raise PromallocError(f"{quoted(given)} could mean {abbreviated(found)}: give more of the id.")
    return str(found[0]) if found else given


def leases_of_job(client: Client, job: str) -> list[str]:
    """Returns the ids of the user's own live leases with this job name. Others may use the same name."""
    if found := [each["lease"] for each in client.own_leases(job=job)]:
        return found
    raise PromallocError(f"You have no live lease with the job name {quoted(job)}: see `promalloc leases`.")
