"""The `usage` command, which reports GPU-hours."""

import csv
import io
import re

import click

from promalloc.cli.client_command import CommandResult, client_command
from promalloc.cli.output import say, table
from promalloc.client.api import Client
from promalloc.client.errors import Json
from promalloc.model.units import printable

_FIGURES = ("granted_gpu_hours", "measured_gpu_hours", "used_gpu_hours", "utilization")
# Matches where a formula could start. In many locales, spreadsheets also split cells at semicolons.
_FORMULA_START = re.compile(r'(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


@click.command()
@click.option(
    "--by",
    metavar="NAMES",
    help="Group by these comma-separated names: user, team, or none. [default: user,team]",
)
@click.option("--period", metavar="PERIOD", help="Also group them by day, week, month or year.")
@click.option("--since", metavar="DAY", help="The first day, in UTC, such as 2027-01-01.")
@click.option("--until", metavar="DAY", help="The last day, in UTC.")
@click.option("--user", metavar="NAME", help="Count only this user's leases.")
@click.option("--team", metavar="NAME", help="Count only this team's leases.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@client_command
def usage(client: Client, as_csv: bool, **query: str | None) -> CommandResult:
    """Show GPU-hours granted and used."""
    if as_csv and click.get_current_context().params["as_json"]:
        raise click.UsageError("Give --csv or --json, not both.")
    return CommandResult(client.usage(**query), _show_csv if as_csv else _show_table)


def _show_table(report: Json) -> None:
    if not report["usage"]:
        say("No GPU time was granted.")
        return
    by = report["by"]
    rows = [[*(row[name] for name in by), *_figures(row)] for row in report["usage"]]
    if rows[1:]:
        rows.append(["(total)", *[" "] * len(by[1:]), *_figures(report["total"])])
    table([*map(str.upper, by), "GRANTED", "MEASURED", "USED", "UTILIZATION"], rows)
    say("In GPU-hours. USED and UTILIZATION cover only the MEASURED part of GRANTED.", err=True)


def _figures(row: Json) -> list[str | None]:
    forms = zip(_FIGURES, (".3f", ".3f", ".3f", ".0%"), strict=True)
    return [None if row[name] is None else format(row[name], form) for name, form in forms]


def _show_csv(report: Json) -> None:
    """Prints the report as CSV. Names that a spreadsheet would run as formulas get a leading quote."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*report["by"], *_FIGURES])
    for row in report["usage"]:
        names = [_FORMULA_START.sub(r"\1'", printable(row[name] or "")) for name in report["by"]]
        writer.writerow([*names, *(None if row[name] is None else f"{row[name]:f}" for name in _FIGURES)])
    click.echo(text.getvalue().encode(), nl=False)  # UTF-8, whatever the locale
