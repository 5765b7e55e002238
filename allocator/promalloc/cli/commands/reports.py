"""The commands that tell who did, used and wasted what."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial

import click

from promalloc.cli.client_command import CommandResult, client_command
from promalloc.cli.lease_ids import full_lease_id
from promalloc.cli.output import abbreviated, from_now, say, short_model, table
from promalloc.cli.times import parse_past_time
from promalloc.client.api import Client
from promalloc.client.errors import Json
from promalloc.model.units import counted

_LATEST_EVENTS = 100
_FIGURES = {  # each with its heading and its format
    "granted_gpu_hours": ("GRANTED", ".3f"),
    "measured_gpu_hours": ("MEASURED", ".3f"),
    "used_gpu_hours": ("USED", ".3f"),
    "utilization": ("UTILIZATION", ".0%"),
    "hand_started_gpu_hours": ("BY HAND", ".3f"),
    "idle_gpu_hours": ("IDLE", ".3f"),
    "unavailable_gpu_hours": ("UNAVAILABLE", ".3f"),
    "fleet_gpu_hours": ("FLEET", ".3f"),
    "cost": ("COST", ".2f"),
    "hand_started_cost": ("BY HAND COST", ".2f"),
}
_ALWAYS_SHOWN = 4  # of the figures; a table has the others only if a row has some
_EVENT_COLUMNS = (
    "id",
    "time",
    "kind",
    "action",
    "actor",
    "subject",
    "node",
    "gpu",
    "user",
    "team",
    "before",
    "after",
    "reason",
)
_WASTE_COLUMNS = (
    "kind",
    "user",
    "team",
    "lease",
    "job",
    "nodes",
    "gpus",
    "since",
    "gpu_hours",
    "detail",
    "reclaim_at",
)
_Show = Callable[[Json], None]

_csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")


@click.command()
@click.option(
    "--by",
    metavar="NAMES",
    help="Group by these comma-separated names: user, team, gpu_model, or none. [default: user,team]",
)
@click.option("--period", metavar="PERIOD", help="Also group them by day, week, month or year.")
@click.option("--since", metavar="DAY", help="The first day, in UTC, such as 2027-01-01.")
@click.option("--until", metavar="DAY", help="The last day, in UTC.")
@click.option("--user", metavar="NAME", help="Count only this user's hours.")
@click.option("--team", metavar="NAME", help="Count only this team's leases.")
@_csv_option
@client_command
def usage(client: Client, as_csv: bool, **query: str | None) -> CommandResult:
    """Show the GPU-hours that were granted, used, taken by hand, idle and unavailable, and their cost."""
    show = _chosen(as_csv, _show_usage, lambda report: _show_csv([*report["by"], *_FIGURES], "usage", report))
    return CommandResult(client.usage(**query), show)


@click.command()
@click.option("--kind", metavar="KINDS", help="Comma-separated: parked, idle, overuse, intruder or overtime.")
@click.option("--user", metavar="NAME", help="List only what this user wastes.")
@click.option("--team", metavar="NAME", help="List only what this team's leases waste.")
@click.option("--limit", metavar="N", help="List the N costliest. [default: 1000]")
@_csv_option
@client_command
def waste(client: Client, as_csv: bool, **query: str | None) -> CommandResult:
    """List parked GPUs, idle leases, overuse, intruders and jobs past their time, with the GPU-hours lost."""
    show = _chosen(as_csv, _show_waste, partial(_show_csv, _WASTE_COLUMNS, "waste"))
    return CommandResult(client.waste(**query), show)


@click.command()
@click.argument("node", required=False)
@click.option("--kind", metavar="KINDS", help="Comma-separated kinds, such as lease,drain.")
@click.option("--action", metavar="ACTION", help="Only this action, such as released.")
@click.option("--lease", metavar="ID", help="Only this lease's events.")
@click.option("--reservation", metavar="ID", help="Only this reservation's events.")
@click.option("--actor", metavar="NAME", help="Only what this user did.")
@click.option("--user", metavar="NAME", help="Only about this user's leases, reservations and tokens.")
@click.option("--team", metavar="NAME", help="The same for a team.")
@click.option(
    "--since", type=parse_past_time, metavar="TIME", help="From this time on, such as 2d or 2027-01-31."
)
@click.option("--until", type=parse_past_time, metavar="TIME", help="Only before this time.")
@click.option(
    "--last",
    type=click.IntRange(1),
    metavar="N",
    help=f"Only the latest N. [default: {_LATEST_EVENTS} in a table without --since, and otherwise all]",
)
@_csv_option
@client_command
def events(
    client: Client,
    as_csv: bool,
    last: int | None,
    since: datetime | None,
    until: datetime | None,
    lease: str | None,
    **filters: str | None,
) -> CommandResult:
    """List who changed what, when and why: leases, reservations, drains, nodes, tokens and rules."""
    show = _chosen(as_csv, _show_events, partial(_show_csv, _EVENT_COLUMNS, "events"))
    is_cut = not (last or since or as_csv or click.get_current_context().params["as_json"])
    lease = lease and full_lease_id(client, lease)
    found = client.events(_LATEST_EVENTS if is_cut else last, since, until, lease=lease, **filters)
    if is_cut and len(found) == _LATEST_EVENTS:
        say(f"These are the latest {_LATEST_EVENTS}. For more, give --last or --since.", err=True)
    return CommandResult({"events": found}, show)


def _chosen(as_csv: bool, show_table: _Show, show_csv: _Show) -> _Show:
    if as_csv and click.get_current_context().params["as_json"]:
        raise click.UsageError("Give --csv or --json, not both.")
    return show_csv if as_csv else show_table


def _show_csv(columns: Sequence[str], key: str, report: Json) -> None:
    from promalloc.csv_files import as_csv  # it loads YAML, which most commands do without

    cells = ((row[name] for name in columns) for row in report[key])
    rows = ((" ".join(cell) if isinstance(cell, list) else cell for cell in row) for row in cells)
    click.echo(as_csv(columns, rows), nl=False)


def _show_usage(report: Json) -> None:
    by, total = report["by"], report["total"]
    figures = [
        name
        for at, name in enumerate(_FIGURES)
        if at < _ALWAYS_SHOWN or any(row[name] for row in report["usage"])
    ]

    def cells(row: Json) -> list[str | None]:
        return [None if row[name] is None else format(row[name], _FIGURES[name][1]) for name in figures]

    def names(row: Json) -> list[str | None]:
        return [short_model(row[name] or "") if name == "gpu_model" else row[name] for name in by]

    rows = [[*names(row), *cells(row)] for row in report["usage"]]
    if rows[1:]:
        rows.append(["(total)", *[" "] * len(by[1:]), *cells(total)])
    if rows:
        table(
            [*(each.upper().removeprefix("GPU_") for each in by), *(_FIGURES[name][0] for name in figures)],
            rows,
        )
        say("In GPU-hours. USED and UTILIZATION cover only the MEASURED part of GRANTED.", err=True)
    else:
        say("No GPU time was granted.")
    if total["fleet_gpu_hours"]:
        parts = ("granted", "hand_started", "idle", "unavailable")
        shares = ", ".join(f"{total[f'{each}_gpu_hours']:.3f} {each.replace('_', '-')}" for each in parts)
        say(f"The fleet had {total['fleet_gpu_hours']:.3f} GPU-hours: {shares}.", err=True)
    if report["unpriced"]:
        say(f"The rules have no price for {abbreviated(report['unpriced'])}.", "yellow", err=True)


def _show_waste(report: Json) -> None:
    if not report["waste"]:
        say("Nothing is being wasted.")
        return
    headings = ("KIND", "USER", "LEASE", "NODES", "GPUS", "FOR", "GPU-HOURS", "DETAIL")
    table(headings, map(_waste_row, report["waste"]), optional=("NODES", "FOR"))
    say()
    say(f"{counted(report['count'], 'case')}, with {report['gpu_hours']:.2f} GPU-hours lost so far.")


def _waste_row(case: Json) -> tuple[object, ...]:
    detail, ahead = case["detail"], from_now(case["reclaim_at"])
    if ahead and case["reclaim_is_trial"]:
        detail += f"; trial: it would {'have been' if ahead.endswith('ago') else 'be'} taken back {ahead}"
    elif ahead:
        detail += f"; it is taken back {'now' if ahead.endswith('ago') else ahead}"
    lasted = (from_now(case["since"]) or "").removesuffix(" ago")
    amounts = f"{case['gpus']:g}", lasted, f"{case['gpu_hours']:.2f}"
    return case["kind"], case["user"], case["lease"], abbreviated(case["nodes"], 2), *amounts, detail


def _show_events(page: Json) -> None:
    if page["events"]:
        table(
            ("TIME", "ACTOR", "WHAT", "CHANGE", "USER", "REASON"),
            map(_event_row, page["events"]),
            optional=("USER",),
        )
    else:
        say("No events.")


def _event_row(event: Json) -> tuple[object, ...]:
    kind, is_of_node = event["kind"], event["kind"] in ("drain", "node", "gpu", "reboot", "newcomer")
    names = (
        (event["node"], event["gpu"])
        if is_of_node
        else (event["after"] if kind == "rules" else event["subject"],)
    )
    change = (
        " -> ".join(filter(None, (event["before"], event["after"])))
        if event["action"] == "changed"
        else event["action"]
    )
    return (
        event["time"],
        event["actor"],
        " ".join(filter(None, (kind, *names))),
        change,
        event["user"],
        event["reason"],
    )
