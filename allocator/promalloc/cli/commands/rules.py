"""The `rules` commands."""

from pathlib import Path

import click


@click.group()
def rules() -> None:
    """Work with rules files."""


@rules.command()
@click.argument("file", type=click.Path(path_type=Path))
def check(file: Path) -> None:
    """Check a rules file. Prints FILE:LINE: message for each problem, and exits 1 if there is any."""
    from promalloc.model.units import counted, printable, quoted
    from promalloc.rules.document import RulesError
    from promalloc.rules.file import RulesFile, problem_lines
    from promalloc.rules.promql import parser_objection

    try:
        policy = RulesFile(file).policy
    except RulesError as error:
        click.echo("\n".join(problem_lines(file, error.problems)))
        raise SystemExit(1) from None
    for name, signal in policy.signals.items():
        if objection := parser_objection(signal.query):
            click.echo(
                f"{file}: warning: the query of signal {quoted(name)} is not standard PromQL "
                f"({printable(objection)}). Check that your server accepts it.",
                err=True,
            )
    click.echo(
        f"{file} is valid: {counted(len(policy.rules), 'rule')}, {counted(len(policy.signals), 'signal')}"
    )
