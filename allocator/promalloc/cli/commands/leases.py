"""The commands that create, renew, release and list leases."""

import re
from typing import Any, BinaryIO

import click

from promalloc.cli.client_command import CommandResult, client_command, wait_arguments
from promalloc.cli.errors import show_problem
from promalloc.cli.lease_ids import full_lease_id, leases_of_job
from promalloc.cli.lease_output import show_lease, show_leases, show_state
from promalloc.cli.request.options import adopt_options, fields_from_flags, request_body, request_options
from promalloc.client.api import Client
from promalloc.client.errors import Json, Refused


@click.command()
@click.argument("request", type=click.File("rb"), required=False, metavar="[FILE]")
@request_options
@click.option("--dry-run", is_flag=True, default=None, help="Show the placement, but reserve nothing.")
@click.option("--idempotency-key", metavar="KEY", help="A retry with the same key gets the same lease.")
@client_command
def allocate(
    client: Client, request: BinaryIO | None, wait_timeout: float | None, **flags: Any
) -> CommandResult:
    """Request a lease for one or more workers. Resources are per worker, and all are granted or none.

    FILE is a request in JSON or YAML, or - for standard input. Flags override its fields.
    """
    with wait_arguments(request_body(request, **flags), wait_timeout) as arguments:
        lease = client.allocate(**arguments)
    # A repeated key can give a lease that is queued or has ended, and a script must not start work on that.
    failed = bool(lease.get("ended_at")) or lease["state"] == "queued"
    return CommandResult(lease, show_lease, failed)


def _indices(text: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", text.replace(" ", "")):
        raise click.BadParameter("write comma-separated GPU indices, such as 0,1")
    return [int(index) for index in text.replace(" ", "").split(",")]


@click.command()
@click.option("--node", "nodes", multiple=True, metavar="NAME", help="Only on this node. May be repeated.")
@click.option("--cards", type=_indices, metavar="INDICES", help="Only these GPUs of --node, such as 0,1.")
@adopt_options
@client_command
def adopt(client: Client, nodes: tuple[str, ...], **flags: Any) -> CommandResult:
    """Create a lease for the GPUs that your processes already use without one."""
    return CommandResult(client.adopt(nodes=nodes or None, **fields_from_flags(flags)), show_lease)


@click.command()
@click.argument("lease")
@click.option("--ttl", metavar="TIME", help="A new ttl for the lease.")
@click.option("--max-runtime", metavar="TIME", help="A longer time limit, counted from the grant.")
@client_command
def renew(client: Client, lease: str, ttl: str | None, max_runtime: str | None) -> CommandResult:
    """Renew a lease, so that it expires one ttl from now."""
    return CommandResult(client.renew(full_lease_id(client, lease), ttl, max_runtime), show_state)


@click.command()
@click.argument("given", nargs=-1, metavar="[LEASE]...")
@click.option("--job", metavar="NAME", help="Release all of your leases that have this job name.")
@click.option("--member", metavar="ID", help="Release only this member, such as worker-1.")
@click.option("--stopped", is_flag=True, help="The job has exited, so its GPUs can be reused at once.")
@click.option("--reason", metavar="TEXT", help="Why, for the lease's holder and for the events.")
@client_command
def release(
    client: Client,
    given: tuple[str, ...],
    job: str | None,
    member: str | None,
    stopped: bool,
    reason: str | None,
) -> CommandResult:
    """End leases, cancel queued ones, or release one member. This does not stop the job's processes.

    The start of an id is enough, if only one of your live leases starts that way.
    """
    is_single = len(given) == 1 and job is None
    if not (given or job) or (member is not None and not is_single):
        raise click.UsageError("Give one or more leases, or --job NAME. With --member, give one lease.")
    ids = [full_lease_id(client, each) for each in given] + (leases_of_job(client, job) if job else [])
    if member is not None:
        return CommandResult(client.release_member(ids[0], member, stopped), show_lease)
    if is_single:
        return CommandResult(client.release(ids[0], stopped, reason=reason), show_state)
    released = []
    for each in dict.fromkeys(ids):
        try:
            released.append(client.release(each, stopped, reason=reason))
        except Refused as refusal:
            show_problem(refusal.problem, None)
    return CommandResult({"leases": released}, _show_states, failed=len(released) < len(set(ids)))


def _show_states(page: Json) -> None:
    for lease in page["leases"]:
        show_state(lease)


@click.command()
@click.argument("lease", required=False)
@click.option("--state", metavar="STATES", help="Comma-separated states to list, or all. [default: live]")
@click.option("--user", metavar="NAME", help="List only this user's leases.")
@click.option("--team", metavar="NAME", help="List only this team's leases.")
@click.option("--job", metavar="NAME", help="List only the leases with this job name.")
@click.option("--node", metavar="NAME", help="List only the leases on this node.")
@client_command
def leases(client: Client, lease: str | None, **filters: str | None) -> CommandResult:
    """List leases, or show one."""
    if lease:
        return CommandResult(client.get_lease(full_lease_id(client, lease)), show_lease)
    return CommandResult({"leases": client.leases(**filters)}, show_leases)
