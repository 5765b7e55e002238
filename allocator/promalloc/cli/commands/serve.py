"""The options of `serve` and `up`, the two commands that run an allocator."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from promalloc.cli import option_types
from promalloc.web.auth.rates import DEFAULT_RATE

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


_allocator_options = option_types.with_options(
    click.option(
        "--listen",
        type=option_types.listen_address,
        default=option_types.DEFAULT_LISTEN,
        show_default=True,
        metavar="HOST:PORT",
        help="The address to serve the API on. Unless it is loopback, give --tokens and --tls-cert too.",
    ),
    click.option(
        "--db",
        metavar="PATH|URL",
        help="The lease database: an SQLite file, or postgresql://USER@HOST/NAME. "
        "[default: ~/.local/state/promalloc/leases.db]",
    ),
    click.option(
        "--rules",
        type=_FILE,
        help="The rules file. It is reloaded when it changes. [default: the built-in rules]",
    ),
    click.option(
        "--tokens",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Require a token from this file. See `promalloc tokens`.",
    ),
    click.option("--no-auth", is_flag=True, help="Give full access to anyone who can connect."),
    click.option(
        "--allow-host",
        type=option_types.host_name,
        multiple=True,
        metavar="NAME",
        help="An extra host name that clients may use for this allocator. May be repeated.",
    ),
    click.option(
        "--rate-limit",
        type=click.IntRange(0, 10**9),
        default=DEFAULT_RATE,
        show_default=True,
        metavar="N",
        help="Requests per second for each user, or for each address without a token. 0 means no limit.",
    ),
    click.option("--tls-cert", type=_FILE, help="Serve HTTPS with this certificate chain, in PEM format."),
    click.option("--tls-key", type=_FILE, help="The certificate's private key. It may be the same file."),
    click.option(
        "--plain-http",
        is_flag=True,
        help="Accept tokens over plain HTTP from other machines, such as behind a TLS proxy or in a VPN.",
    ),
)


@click.command(context_settings={"allow_extra_args": True})
@click.option(
    "--prometheus",
    type=option_types.prometheus_url,
    metavar="URL",
    help="Read the nodes from this Prometheus.",
)
@click.option(
    "--scrape",
    multiple=True,
    is_flag=False,
    flag_value="",
    metavar="[[https://]HOST:PORT...]",
    help="Scrape these exporters and the accepted newcomers directly, without Prometheus.",
)
@click.option(
    "--scrape-token-file",
    type=_FILE,
    help="With --scrape: a file with the bearer token for the exporters. It is reread at each scrape.",
)
@click.option("--mdns", is_flag=True, help="Listen on the LAN for exporters that were started with --mdns.")
@_allocator_options
@click.option("--prometheus-user", "user", metavar="NAME", help="The user for basic auth with Prometheus.")
@click.option("--prometheus-password-file", "password_file", type=_FILE, help="That user's password.")
@click.option(
    "--prometheus-token-file",
    "token_file",
    type=_FILE,
    help="A bearer token for Prometheus. It is reread at each query.",
)
@click.option(
    "--prometheus-ca-file", "ca_file", type=_FILE, help="The CA that signed Prometheus's certificate."
)
@click.option(
    "--prometheus-header",
    "headers",
    type=option_types.header,
    multiple=True,
    metavar="'NAME: VALUE'",
    help="An HTTP header to send to Prometheus. May be repeated.",
)
@click.pass_context
def serve(
    context: click.Context,
    /,
    prometheus: str | None,
    scrape: tuple[str, ...],
    scrape_token_file: Path | None,
    mdns: bool,
    rules: Path | None,
    db: str | None,
    listen: tuple[str, int],
    **access: Any,
) -> None:
    """Run the allocator."""
    from promalloc.cli.guard import GuardOptions

    guard = GuardOptions(*map(access.pop, GuardOptions._fields))
    if context.args and not scrape:
        raise click.UsageError("there is a value with no option before it")
    exporters = option_types.exporter_addresses((*scrape, *context.args))
    if bool(prometheus) == bool(scrape):
        raise click.UsageError("give either --prometheus URL or --scrape HOST:PORT")
    if scrape and any(access.values()):
        raise click.UsageError("the --prometheus-... options need --prometheus URL")
    if scrape_token_file and not scrape:
        raise click.UsageError(
            "--scrape-token-file goes with --scrape. With Prometheus, put the token in its scrape job"
        )
    if bool(access["user"]) != bool(access["password_file"]):
        raise click.UsageError("give --prometheus-user and --prometheus-password-file together")
    if access["user"] and access["token_file"]:
        raise click.UsageError("give basic auth or a token file, not both")
    if mdns and not find_spec("zeroconf"):
        raise click.ClickException(
            "--mdns needs the package zeroconf: in the checkout, run pip install '.[mdns]'"
        )

    from promalloc.cli.running import run_serve
    from promalloc.telemetry.prometheus_api import PrometheusAccess

    access["headers"] = dict(access["headers"])
    telemetry = PrometheusAccess(prometheus, **access) if prometheus else exporters
    run_serve(listen, rules, db, telemetry, scrape_token_file, mdns, guard)


@click.command()
@click.option(
    "--demo",
    type=click.IntRange(1, 1000),
    metavar="NODES",
    help="Simulate this many nodes, instead of using this machine.",
)
@_allocator_options
def up(demo: int | None, rules: Path | None, db: str | None, listen: tuple[str, int], **guard: Any) -> None:
    """Run this machine's exporter, Prometheus if it is installed, and the allocator."""
    from promalloc.cli.guard import GuardOptions
    from promalloc.cli.running import run_up

    run_up(listen, rules, db, demo, GuardOptions(**guard))
