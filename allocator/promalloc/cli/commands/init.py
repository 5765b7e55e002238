"""The `init` command, which writes the configuration of a permanent installation (a site)."""

from collections.abc import Iterator
from pathlib import Path
from shlex import quote
from urllib.parse import urlsplit

import click

from promalloc.cli.option_types import (
    DEFAULT_LISTEN,
    certificate_name,
    listen_address,
    prometheus_url,
    with_options,
)
from promalloc.model.addresses import is_loopback
from promalloc.site import layout
from promalloc.site.layout import Ports, Site, SiteError


@click.command()
@click.argument("directory", metavar="DIR")
@click.option(
    "--listen",
    type=listen_address,
    metavar="HOST:PORT",
    help="The address that the allocator will listen on. Unless it is loopback, the site gets tokens, "
    "its own CA and TLS. "
    f"[default: the address of the existing site in DIR, or {DEFAULT_LISTEN}]",
)
@click.option(
    "--name",
    "names",
    type=certificate_name,
    multiple=True,
    metavar="NAME|IP",
    help="An extra name or address for the allocator's certificate, such as a DNS alias. May be repeated.",
)
@click.option(
    "--prometheus",
    "own_prometheus",
    type=prometheus_url,
    metavar="URL",
    help="Use this existing Prometheus. The site then runs no Prometheus or Alertmanager of its own.",
)
@with_options(
    *(
        click.option(
            f"--{name}-port",
            name,
            type=click.IntRange(1, 65535),
            metavar="PORT",
            help=f"The port of the site's {name}. [default: {port}]",
        )
        for name, port in Ports()._asdict().items()
    )
)
def init(
    directory: str,
    listen: tuple[str, int] | None,
    names: tuple[str, ...],
    own_prometheus: str | None,
    **ports: int | None,
) -> None:
    """Write a site's rules, alerts, dashboards, settings, certificates and systemd units into DIR.

    Existing files are never changed, except that new tokens are added to the token file.
    """
    from promalloc.site.credentials import add_credentials
    from promalloc.site.files import FileStatus, add_file, add_private_folder, configs
    from promalloc.site.next_steps import next_steps
    from promalloc.site.ports import choose_ports
    from promalloc.site.units import ALLOCATOR_UNIT, existing_flags, units

    if not directory:  # usually an unset shell variable
        raise click.UsageError("DIR is empty: name a directory, or . for this one")
    path = Path(directory).absolute()
    listen = listen or listen_address(existing_flags(path).get("--listen", DEFAULT_LISTEN))
    given = {name: port for name, port in ports.items() if port}
    own_prometheus = _own_prometheus(path, own_prometheus, given)
    statuses = {}
    try:
        site, about_ports = choose_ports(Site(path, *listen, names, own_prometheus=own_prometheus), given)
        for name, text in (configs(site) | units(site)).items():
            statuses[name] = status = add_file(site.directory / name, text)
            click.echo(f"{status.value:8}{name}")
        add_private_folder(site.directory / layout.DATA)
        for name, status in () if site.is_loopback else add_credentials(site):
            click.echo(f"{status.value:8}{name}")
    except SiteError as error:
        raise click.ClickException(str(error)) from None
    if FileStatus.KEPT in statuses.values():
        click.echo(
            "\nA kept file differs from the new version. To replace it, move it away and run this again."
        )
    for text in (
        *about_ports,
        *_warnings(site, has_custom_unit=statuses[ALLOCATOR_UNIT] is FileStatus.KEPT),
        next_steps(site),
    ):
        click.echo(f"\n{text}")


def _own_prometheus(directory: Path, url: str | None, ports: dict[str, int]) -> str | None:
    """Returns the URL of the operator's own Prometheus: as given, or as the site already has it."""
    from promalloc.site.units import existing_flags

    if url and "@" in urlsplit(url).netloc:
        raise click.UsageError(
            "leave the login out of --prometheus, since the URL goes on a command line that others can see. "
            "Add --prometheus-user and --prometheus-password-file to the allocator's unit afterwards"
        )
    if url and ports.keys() - {"exporter"}:
        raise click.UsageError(
            "with --prometheus the site runs no Prometheus or Alertmanager: give them no port"
        )
    existing = existing_flags(directory).get("--prometheus")
    return url or (existing if existing and (directory / layout.PROMETHEUS_ADDITIONS).exists() else None)


def _warnings(site: Site, has_custom_unit: bool) -> Iterator[str]:
    """Yields what the operator should fix or know before starting the site.

    `has_custom_unit` means that the operator edited the allocator's unit, which may then use another --db.
    """
    from promalloc.cli.running import state_directory
    from promalloc.site.credentials import certificate_warnings
    from promalloc.site.units import missing_programs

    if (
        site.own_prometheus
        and site.is_loopback
        and not is_loopback(urlsplit(site.own_prometheus).hostname or "")
    ):
        yield (
            f"The site listens on loopback, so {site.own_prometheus} can scrape it only from this machine. "
            f"If it is on another, use a new DIR and add --listen 0.0.0.0:{site.port}."
        )
    for program in () if site.own_prometheus else missing_programs():
        yield f"{program} is not on the PATH: install it, delete its unit and run this again."
    if site.lacks_network:
        yield (
            f"{site.public_host} is on loopback, so other nodes cannot reach {site.url}. Connect this "
            "machine to its network, and run this again with --listen set to its address there."
        )
    if not site.is_loopback:
        yield from certificate_warnings(site)
    earlier, own = state_directory() / "leases.db", site.directory / layout.DATABASE
    if earlier.is_file() and not own.exists() and not has_custom_unit:
        yield (
            "`promalloc up` or `serve` has kept leases on this machine. "
            "To keep them, run this before you start the site:\n"
            f"     promalloc db copy --from {quote(str(earlier))} --to {quote(str(own))}"
        )
