from pathlib import Path

import click

from promalloc.cli.option_types import listen_address


@click.command()
@click.argument("directory", metavar="DIR")
@click.option(
    "--listen",
    type=listen_address,
    default="127.0.0.1:10836",
    show_default=True,
    metavar="HOST:PORT",
    help="Where the allocator will serve. Other machines must reach it to join, and then need tokens.",
)
def init(directory: str, listen: tuple[str, int]) -> None:
    """Write a site's rules, alerts, dashboards, settings and systemd units into DIR.

    A file that is already there is never changed, except that new tokens are added to the token file.
    """
    from promalloc.site.configs import configs
    from promalloc.site.credentials import add_tokens
    from promalloc.site.layout import Site, SiteError
    from promalloc.site.next_steps import next_steps
    from promalloc.site.units import missing_programs, units
    from promalloc.site.writing import Outcome, add_file

    if not directory:  # an unset shell variable
        raise click.UsageError("DIR is empty: name a directory, or . for this one")
    outcomes = set()
    try:
        site = Site(Path(directory).absolute(), *listen)
        for name, text in (configs(site) | units(site)).items():
            outcomes.add(outcome := add_file(site.directory / name, text))
            click.echo(f"{outcome.value:8}{name}")
        for name, outcome in () if site.is_loopback else add_tokens(site):
            click.echo(f"{outcome.value:8}{name}")
    except SiteError as error:
        raise click.ClickException(str(error)) from None
    if Outcome.KEPT in outcomes:
        click.echo("\nA kept file differs from the new one. To get that, move yours away and run this again.")
    for program in missing_programs():
        click.echo(f"\n{program} is not on the PATH: install it, delete its unit and run this again.")
    if site.lacks_network:
        click.echo(
            f"\nThis machine has no network address now, so other nodes cannot reach {site.url}: "
            "once it has one, give them that instead."
        )
    click.echo(f"\n{next_steps(site)}")
