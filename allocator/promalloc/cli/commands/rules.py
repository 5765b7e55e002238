"""The `rules` commands, which try a rules file before it goes into force."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from promalloc.cli.client_command import CommandResult, client_command
from promalloc.cli.errors import reporting_api_errors
from promalloc.cli.output import abbreviated, say, table
from promalloc.client.api import Client
from promalloc.client.errors import Json
from promalloc.model.units import counted, printable

if TYPE_CHECKING:
    from promalloc.model.policy import Policy
    from promalloc.rules.reader import Reader

_path = click.Path(path_type=Path)
_CHANGE_WORDS = {
    "denied": "would be denied",
    "waits": "would have waited",
    "capped": "would be capped",
    "preemptible": "would be preemptible",
    "moved": "would be placed elsewhere",
    "changed": "would get other terms",
}


@click.group()
def rules() -> None:
    """Check, test and compare rules files. None of these commands changes anything."""


@rules.command()
@click.argument("file", type=_path)
@click.option(
    "--url", metavar="URL", help="Also check the file's names against this allocator, and run its signals."
)
@click.option("--strict", is_flag=True, help="Exit with 1 if there is a warning.")
def check(file: Path, url: str | None, strict: bool) -> None:
    """Check a rules file. Prints FILE:LINE: message for each problem, and exits 1 if there is any."""
    from promalloc.rules.reader import Reader
    from promalloc.rules.review.logic import located, logic_warnings

    text, policy = _load(file, reader := Reader())
    warnings: list[tuple[int, str]] = list(located(logic_warnings(policy), reader))
    if url is not None:
        with reporting_api_errors():
            warnings = [(each["line"], each["message"]) for each in Client(url).check_rules(text)]
    for line, message in warnings:
        say(f"{file}:{line}: warning: {message}", "yellow", err=True)
    contents = f"{counted(len(policy.rules), 'rule')}, {counted(len(policy.signals), 'signal')}"
    beside = f", with {counted(len(warnings), 'warning')}" if warnings else ""
    click.echo(f"{file} is valid: {contents}{beside}")
    if strict and warnings:
        raise SystemExit(1)


@rules.command()
@click.argument("file", type=_path)
@click.argument("tests", type=_path, metavar="TESTS.yaml")
def test(file: Path, tests: Path) -> None:
    """Check that each request in TESTS.yaml gets what that file says it must. It needs no allocator."""
    from promalloc.cli.rule_test_file import read_rule_tests
    from promalloc.simulation.rule_tests import failures_of

    policy, failed = _load(file)[1], 0
    with _reporting_problems(tests):
        fleet, cases = read_rule_tests(_read(tests), policy)
    for case in cases:
        failures = failures_of(case, fleet, policy)
        failed += bool(failures)
        say(f"{'FAILED' if failures else 'ok':8}{case.name}", "red" if failures else "")
        for failure in failures:
            say(f"        {tests}:{case.line}: {failure}")
    say(f"{len(cases) - failed} of {counted(len(cases), 'test')} passed.", "bold")
    if failed:
        raise SystemExit(1)


@rules.command()
@click.argument("file", type=_path)
@click.option(
    "--since", default="7d", show_default=True, metavar="DURATION", help="Try the requests of this period."
)
@client_command
def diff(client: Client, file: Path, since: str) -> CommandResult:
    """Show what FILE would change: who loses or gains which nodes now, and how past requests would fare."""
    return CommandResult(client.diff_rules(_load(file)[0], since), lambda found: _show_diff(found, since))


@rules.command()
def schema() -> None:
    """Print the JSON Schema of the rules file, with which an editor completes and checks its keys."""
    from promalloc.rules.loader import rules_schema

    click.echo(json.dumps(rules_schema(), indent=2))


def _load(file: Path, reader: "Reader | None" = None) -> tuple[str, "Policy"]:
    """Returns a rules file's text and its policy, or prints its problems and exits."""
    from promalloc.rules.document import as_text
    from promalloc.rules.loader import load_policy

    with _reporting_problems(file):
        policy = load_policy(content := _read(file), reader)
    return as_text(content), policy


def _read(file: Path) -> bytes:
    from promalloc.rules.document import RulesError
    from promalloc.rules.file import read_content

    if not isinstance(content := read_content(file), bytes):
        raise RulesError([content])
    return content


@contextmanager
def _reporting_problems(file: Path) -> Iterator[None]:
    from promalloc.rules.document import RulesError
    from promalloc.rules.file import problem_lines

    try:
        yield
    except RulesError as error:
        click.echo("\n".join(map(printable, problem_lines(file, error.problems))))
        raise SystemExit(1) from None


def _show_diff(found: Json, since: str) -> None:
    if not found["sections"]:
        say("These are the rules that are in force.")
        return
    say(f"What differs from the rules in force: {', '.join(found['sections'])}.")
    say()
    say("Nodes now", "bold")
    for each in found["nodes"]:
        nodes = f"{counted(len(each['nodes']), 'node')} ({abbreviated(each['nodes'])})"
        what = (
            f"{counted(len(each['gpus']), 'GPU')} on {nodes}"
            if each["job"] == "gpu"
            else f"{nodes}, for jobs with no GPU"
        )
        say(f"{'Lost' if each['change'] == 'loses' else 'Gained'} for {abbreviated(each['who'], 6)}: {what}.")
        for reason in each["reasons"]:
            say(f"  {'Because' if each['change'] == 'loses' else 'No longer'}: {reason}")
    if not found["nodes"]:
        say("Nobody loses or gains a node or a GPU.")
    say()
    say(f"Requests of the last {since}", "bold")
    if found["requests"]:
        table(
            ("COUNT", "CHANGE", "USERS", "LATEST", "DETAIL"),
            map(_request_row, found["requests"]),
            optional=("LATEST",),
        )
    say(f"{found['affected_requests']} of {counted(found['examined_requests'], 'request')} would differ.")
    if left := found["stored_requests"] - found["examined_requests"]:
        say(f"There was no time for the last {left}: give a shorter --since.", "yellow")


def _request_row(change: Json) -> tuple[object, ...]:
    users = abbreviated(list(change["users"]), 3)
    return change["count"], _CHANGE_WORDS[change["change"]], users, change["leases"][0], change["detail"]
