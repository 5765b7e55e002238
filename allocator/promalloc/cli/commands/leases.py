import re
from typing import Any, BinaryIO

import click

from promalloc.cli.client_command import CommandResult, client_command, wait_arguments
from promalloc.cli.lease_output import show_lease, show_leases, show_state
from promalloc.cli.request.options import adopt_options, fields_from_flags, request_body, request_options
from promalloc.client import Client


@click.command()
@click.argument("request", type=click.File("rb"), required=False, metavar="[FILE]")
@request_options
@click.option("--dry-run", is_flag=True, default=None, help="Decide and explain, but hold nothing.")
@click.option("--idempotency-key", metavar="KEY", help="Repeating a key gives the same lease again.")
@client_command
def allocate(
    client: Client, request: BinaryIO | None, wait_timeout: float | None, **flags: Any
) -> CommandResult:
    """Ask for workers, all or nothing. Resources are per worker.

    FILE is a request in JSON or YAML, or - for standard input. Flags override its fields.
    """
    with wait_arguments(request_body(request, **flags), wait_timeout) as arguments:
        lease = client.allocate(**arguments)
    # A repeated key can give a lease that is queued or has ended, and a script must not start work on that.
    failed = bool(lease.get("ended_at")) or lease["state"] == "queued"
    return CommandResult(lease, lambda: show_lease(lease), failed)


def _indices(text: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", text.replace(" ", "")):
        raise click.BadParameter("write indices with commas between, such as 0,1")
    return [int(index) for index in text.replace(" ", "").split(",")]


@click.command()
@click.option("--node", "nodes", multiple=True, metavar="NAME", help="Only here; may be repeated.")
@click.option("--cards", type=_indices, metavar="INDICES", help="Only these, such as 0,1; needs --node.")
@adopt_options
@client_command
def adopt(client: Client, nodes: tuple[str, ...], **flags: Any) -> CommandResult:
    """Turn the GPUs that you took by hand into a lease."""
    lease = client.adopt(nodes=nodes or None, **fields_from_flags(flags))
    return CommandResult(lease, lambda: show_lease(lease))


@click.command()
@click.argument("lease")
@click.option("--ttl", metavar="TIME", help="Replaces the lease's ttl.")
@client_command
def renew(client: Client, lease: str, ttl: str | None) -> CommandResult:
    """Move a lease's deadline to one ttl from now."""
    reply = client.renew(lease, ttl)
    return CommandResult(reply, lambda: show_state(reply))


@click.command()
@click.argument("lease")
@click.option("--member", metavar="ID", help="Give back only this member, such as worker-1.")
@click.option("--stopped", is_flag=True, help="The job has ended, so its GPUs need not settle.")
@client_command
def release(client: Client, lease: str, member: str | None, stopped: bool) -> CommandResult:
    """End a lease, cancel a queued one, or give back one member. This stops no process."""
    if member is not None:
        rest = client.release_member(lease, member, stopped)
        return CommandResult(rest, lambda: show_lease(rest))
    reply = client.release(lease, stopped)
    return CommandResult(reply, lambda: show_state(reply))


@click.command()
@click.argument("lease", required=False)
@click.option("--state", metavar="STATES", help="With commas between, or all. [default: live]")
@click.option("--user", metavar="NAME")
@click.option("--team", metavar="NAME")
@click.option("--job", metavar="NAME")
@click.option("--node", metavar="NAME")
@client_command
def leases(client: Client, lease: str | None, **filters: str | None) -> CommandResult:
    """List leases, or show one."""
    if lease:
        reply = client.get_lease(lease)
        return CommandResult(reply, lambda: show_lease(reply))
    found = client.leases(**filters)
    return CommandResult({"leases": found}, lambda: show_leases(found))
