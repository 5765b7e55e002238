from collections import defaultdict
from typing import Any, BinaryIO

import click

from promalloc.cli.calling import Answer, client_command
from promalloc.cli.lease_tables import show_lease, show_leases, show_state
from promalloc.cli.request_file import number, read_request
from promalloc.client import Client


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise click.BadParameter("write KEY=VALUE, such as pool=training")
    return key.strip().casefold(), value


@click.command()
@click.argument("request", type=click.File("rb"), required=False, metavar="[FILE]")
@click.option("--gpus", type=number, metavar="N", help="Whole cards, or a share of one below 1.")
@click.option("--vram", metavar="SIZE", help="Memory to reserve on a shared card, such as 20GiB.")
@click.option("--cpus", type=number, metavar="N", help="Cores.")
@click.option("--memory", metavar="SIZE", help="RAM, such as 64GiB.")
@click.option("--disk", metavar="SIZE", help="Free disk needed; it is not reserved.")
@click.option("--gpu-model", multiple=True, metavar="MODEL", help="An allowed model; may be repeated.")
@click.option("--min-gpu-memory", metavar="SIZE", help="Least card size.")
@click.option("--workers", type=int, metavar="N", help="How many, each on its own node. [default: 1]")
@click.option(
    "--select", type=_label, multiple=True, metavar="KEY=VALUE", help="A label needed; may be repeated."
)
@click.option("--job", metavar="NAME", help="A name to know the lease by.")
@click.option("--user", metavar="NAME", help="[default: your login name]")
@click.option("--team", metavar="NAME", help="For rules to test.")
@click.option("--priority", type=int, metavar="N", help="For rules to test.")
@click.option("--ttl", metavar="TIME", help="Time allowed between renewals. [default: 1h]")
@click.option("--max-runtime", metavar="TIME", help="Time after which it cannot be renewed.")
@click.option("--dry-run", is_flag=True, default=None, help="Decide and explain, but hold nothing.")
@click.option("--idempotency-key", metavar="KEY", help="Repeating a key gives the same lease again.")
@client_command
def allocate(
    client: Client, request: BinaryIO | None, select: tuple[tuple[str, str], ...], **flags: Any
) -> Answer:
    """Ask for workers, all or nothing. Resources are per worker.

    FILE is a request in JSON or YAML, or - for standard input. Flags override its fields.
    """
    labels = defaultdict(list)
    for key, value in select:
        labels[key].append(value)
    given = {
        name: value for name, value in {**flags, "select": labels}.items() if value not in (None, (), {})
    }
    lease = client.allocate(**(read_request(request) if request else {}) | given)
    # A repeated key can give a lease that has ended since, and a script must not start work on that.
    return Answer(lease, lambda: show_lease(lease), failed=bool(lease.get("ended_at")))


@click.command()
@click.argument("lease")
@click.option("--ttl", metavar="TIME", help="Replaces the lease's ttl.")
@client_command
def renew(client: Client, lease: str, ttl: str | None) -> Answer:
    """Move a lease's deadline to one ttl from now."""
    reply = client.renew(lease, ttl)
    return Answer(reply, lambda: show_state(reply))


@click.command()
@click.argument("lease")
@click.option("--stopped", is_flag=True, help="The job has ended, so its cards need not settle.")
@client_command
def release(client: Client, lease: str, stopped: bool) -> Answer:
    """End a lease. This stops no process."""
    reply = client.release(lease, stopped)
    return Answer(reply, lambda: show_state(reply))


@click.command()
@click.argument("lease", required=False)
@click.option("--state", metavar="STATES", help="With commas between, or all. [default: active,orphaned]")
@click.option("--user", metavar="NAME")
@click.option("--team", metavar="NAME")
@click.option("--job", metavar="NAME")
@click.option("--node", metavar="NAME")
@client_command
def leases(client: Client, lease: str | None, **filters: str | None) -> Answer:
    """List leases, or show one."""
    if lease:
        reply = client.get_lease(lease)
        return Answer(reply, lambda: show_lease(reply))
    found = client.leases(**filters)
    return Answer({"leases": found}, lambda: show_leases(found))
