from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from promalloc.cli.option_types import exporter_addresses, header, listen_address, prometheus_url

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _allocator_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--listen",
            type=listen_address,
            default="127.0.0.1:10836",
            show_default=True,
            metavar="HOST:PORT",
            help="Where to serve the API.",
        ),
        click.option(
            "--db", metavar="PATH", help="The lease database. [default: ~/.local/state/promalloc/leases.db]"
        ),
        click.option(
            "--rules", type=_FILE, help="The rules file; edits need no restart. [default: the shipped one]"
        ),
    ):
        command = option(command)
    return command


@click.command(context_settings={"allow_extra_args": True})
@click.option("--prometheus", type=prometheus_url, metavar="URL", help="Read the nodes from this Prometheus.")
@click.option(
    "--scrape",
    multiple=True,
    is_flag=False,
    flag_value="",
    metavar="[HOST:PORT...]",
    help="Read these exporters, and accepted newcomers, with no Prometheus.",
)
@click.option("--mdns", is_flag=True, help="Listen on the LAN for exporters that were started with --mdns.")
@_allocator_options
@click.option("--prometheus-user", "user", metavar="NAME", help="For basic auth.")
@click.option("--prometheus-password-file", "password_file", type=_FILE, help="For basic auth.")
@click.option("--prometheus-token-file", "token_file", type=_FILE, help="A bearer token; it may rotate.")
@click.option("--prometheus-ca-file", "ca_file", type=_FILE, help="The CA of its TLS certificate.")
@click.option(
    "--prometheus-header",
    "headers",
    type=header,
    multiple=True,
    metavar="'NAME: VALUE'",
    help="May be repeated.",
)
@click.pass_context
def serve(
    context: click.Context,
    /,
    prometheus: str | None,
    scrape: tuple[str, ...],
    mdns: bool,
    rules: Path | None,
    db: str | None,
    listen: tuple[str, int],
    **access: Any,
) -> None:
    """Run the allocator."""
    if context.args and not scrape:
        raise click.UsageError("there is a value with no option before it")
    exporters = exporter_addresses((*scrape, *context.args))
    if bool(prometheus) == bool(scrape):
        raise click.UsageError("give either --prometheus URL or --scrape HOST:PORT")
    if scrape and any(access.values()):
        raise click.UsageError("the --prometheus-... options need --prometheus URL")
    if bool(access["user"]) != bool(access["password_file"]):
        raise click.UsageError("give --prometheus-user and --prometheus-password-file together")
    if access["user"] and access["token_file"]:
        raise click.UsageError("give basic auth or a token file, not both")
    if mdns and not find_spec("zeroconf"):
        raise click.ClickException("--mdns needs the package zeroconf: pip install 'promalloc[mdns]'")

    from promalloc.cli.running import run_serve
    from promalloc.telemetry.connection import Access

    access["headers"] = dict(access["headers"])
    run_serve(listen, rules, db, Access(prometheus, **access) if prometheus else exporters, mdns)


@click.command()
@click.option("--demo", type=click.IntRange(1, 1000), metavar="NODES", help="Simulate a mixed fleet instead.")
@_allocator_options
def up(demo: int | None, rules: Path | None, db: str | None, listen: tuple[str, int]) -> None:
    """Run this machine's exporter, Prometheus if it is installed, and the allocator."""
    from promalloc.cli.running import run_up

    run_up(listen, rules, db, demo)
