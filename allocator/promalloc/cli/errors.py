"""Prints the client's errors and the allocator's refusals."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import click

from promalloc.cli.output import from_now, say, table
from promalloc.client.errors import Json, PromallocError, Refused, describe_problem
from promalloc.model.units import printable


@contextmanager
def reporting_api_errors(as_json: bool = False) -> Iterator[None]:
    """Prints a refusal or another error of the client, and exits with status 1."""
    try:
        yield
    except Refused as refusal:
        if as_json:
            click.echo(json.dumps(refusal.problem, indent=2))
        else:
            show_problem(refusal.problem, refusal.retry_after)
        raise SystemExit(1) from None
    except PromallocError as error:
        raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from None


def show_problem(problem: Json, retry_after: float | None) -> None:
    """Prints a refusal, with the nodes that came closest and a request that would fit."""
    say(f"Refused ({problem['code']}): {describe_problem(problem)}", "red", err=True)
    if problem.get("nearest"):
        say(err=True)
        rows = [
            (m["node"], "maybe" if m["waiting_helps"] else "never", m["reason"], m["detail"])
            for m in problem["nearest"]
        ]
        table(("NODE", "LATER", "REASON", "DETAIL"), rows, err=True)
        say(err=True)
    if problem.get("suggestion"):
        from promalloc.cli.request.suggestion import suggestion_lines  # only a request needs this module

        for line in suggestion_lines(problem["suggestion"], click.get_current_context()):
            say(line, err=True)
    if problem.get("estimated_start"):
        ahead = from_now(problem["estimated_start"]) or ""
        when = "soon" if ahead.endswith("ago") else ahead.replace("in ", "in about ")
        say(f"In the queue it would start {when}.", err=True)
    elif retry_after:
        say(f"Try again in {retry_after:g} s.", err=True)
    if problem["code"] in ("busy", "over_quota") and "wait" in click.get_current_context().params:
        say("Add --wait to queue for it.", err=True)
