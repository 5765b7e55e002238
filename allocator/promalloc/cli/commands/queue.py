"""The commands that look ahead: the queue, and reservations."""

from datetime import datetime
from typing import Any, BinaryIO

import click

from promalloc.cli.client_command import CommandResult, client_command
from promalloc.cli.output import abbreviated, from_now, say, table
from promalloc.cli.request.options import LEASE_TERMS, request_body, reserve_options
from promalloc.cli.times import parse_time, shown_time
from promalloc.client.api import Client
from promalloc.client.errors import Json
from promalloc.model.units import counted

_REASONS = {
    "busy": "no room",
    "over_quota": "quota",
    "never_fits": "never fits",
    "telemetry_stale": "no readings",
}


@click.command()
@click.option("--user", metavar="NAME", help="Show only this user's jobs.")
@click.option(
    "--limit",
    type=click.IntRange(1, 10_000),
    default=1000,
    metavar="N",
    help="Look at the first N. [default: 1000]",
)
@client_command
def queue(client: Client, user: str | None, limit: int) -> CommandResult:
    """List the waiting jobs in order, with why each waits and when it may start."""
    return CommandResult(
        {"leases": [each for each in client.queue(limit) if user in (None, each["user"])]}, _show_queue
    )


@click.command()
@click.argument("request", type=click.File("rb"), required=False, metavar="[FILE]")
@click.option(
    "--start",
    type=parse_time,
    required=True,
    metavar="TIME",
    help="When, such as 'tue 09:00', tomorrow or 'in 2h'.",
)
@click.option("--for", "duration", required=True, metavar="DURATION", help="For how long, such as 2d.")
@reserve_options
@click.option("--dry-run", is_flag=True, help="Show what would be reserved, and reserve nothing.")
@client_command
def reserve(
    client: Client, request: BinaryIO | None, start: datetime, duration: str, dry_run: bool, **flags: Any
) -> CommandResult:
    """Book GPUs for a later time. FILE is a request in JSON or YAML, and flags override its fields."""
    fields = request_body(request, **flags) | {"dry_run": dry_run or None}
    booked: Json = {name: value for name, value in fields.items() if name not in LEASE_TERMS}
    return CommandResult(client.reserve(start, duration, **booked), _show_reservation)


@click.command()
@click.argument("reservation", required=False)
@client_command
def reservations(client: Client, reservation: str | None) -> CommandResult:
    """List the reservations that have not ended, or show one."""
    if reservation:
        return CommandResult(client.get_reservation(reservation), _show_reservation)
    return CommandResult({"reservations": client.reservations()}, _show_reservations)


@click.command()
@click.argument("reservation")
@client_command
def unreserve(client: Client, reservation: str) -> CommandResult:
    """Cancel a reservation. Jobs that are running in it go on."""
    return CommandResult(client.cancel_reservation(reservation), _show_reservation)


def _show_queue(page: Json) -> None:
    if not (leases := [each for each in page["leases"] if each["queue"]]):
        say("No job is waiting.")
        return
    headings = ("#", "LEASE", "USER", "JOB", "WAITED", "REASON", "STARTS", "REQUEST")
    table(headings, map(_queue_row, leases), optional=("JOB",))
    say()
    say('"by" is a promise, and "~" an estimate. `promalloc leases LEASE` gives the whole reason.')


def _queue_row(lease: Json) -> tuple[object, ...]:
    place = lease["queue"]
    code, promise = (place["blocked_by"] or {}).get("code"), (place["hold"] or {}).get("starts_by")
    ahead = (from_now(promise or place["estimated_start"]) or "").removeprefix("in ")
    starts = "now" if ahead.endswith("ago") else ahead and f"{'by ' if promise else '~'}{ahead}"
    waited = (from_now(lease["queued_at"]) or "").removesuffix(" ago")
    reason = _REASONS.get(code or "", code)
    return (
        place["position"],
        lease["lease"],
        lease["user"],
        lease["job"],
        waited,
        reason,
        starts,
        _described(place["request"]),
    )


def _described(request: Json) -> str:
    """Describes a request in a few words, such as "2 x 8 GPUs H100, 4h"."""
    if groups := request.get("groups"):
        shape = " + ".join(map(_amounts, groups))
    else:
        shape = f"{_amounts(request['total'])} in all" if "total" in request else _amounts(request)
    priority = request.get("priority") and f"priority {request['priority']}"
    extras = request.get("max_runtime"), priority, request.get("preemptible") and "preemptible"
    return ", ".join(filter(None, (shape, *extras)))


def _amounts(fields: Json) -> str:
    gpus = (
        counted(fields["gpus"], "GPU")
        if fields.get("gpus")
        else fields.get("vram") and f"{fields['vram']} of a GPU"
    )
    one = gpus or (
        counted(fields["cpus"], "core") if fields.get("cpus") else fields.get("memory") or "a node"
    )
    workers = f"{fields['workers']} x " if fields.get("workers", 1) > 1 else ""
    return f"{workers}{one} {'/'.join(fields.get('gpu_model', ()))}".strip()


def _show_reservations(page: Json) -> None:
    if not page["reservations"]:
        say("No reservations. `promalloc reserve` makes one.")
        return
    rows = (
        (
            each["reservation"],
            "at risk" if each["problem"] else each["state"],
            each["user"],
            shown_time(each["start"]),
            shown_time(each["end"]),
            _described(each["request"]),
        )
        for each in page["reservations"]
    )
    table(("ID", "STATE", "USER", "FROM", "UNTIL", "REQUEST"), rows, optional=("UNTIL",))


def _show_reservation(found: Json) -> None:
    name, why = found["reservation"], f": {found['end_reason']}" if found["end_reason"] else ""
    state = "has ended" if found["ended_at"] else f"is {found['state']}"
    say(f"Reservation {name} {state}{why}." if name else "Dry run: this would be reserved.", "bold")
    say(f"From {shown_time(found['start'])} until {shown_time(found['end'])}.")
    nodes = list(dict.fromkeys(member["node"] for member in found["members"]))
    say(f"It has {_described(found['request'])}, on {abbreviated(nodes)}.")
    if name and not found["ended_at"]:
        if found["problem"]:
            say(f"It is at risk, as {found['problem']}, and there is no room to move it to.", "yellow")
        say(f"Give your jobs --reservation {name}. It is given up if it is unused for 30 minutes.")
