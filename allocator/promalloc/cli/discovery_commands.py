import click

from promalloc.cli.calling import Answer, client_command
from promalloc.cli.output import from_now, say, table
from promalloc.client import Client, Json

_names = click.argument("names", nargs=-1, required=True, metavar="ADDRESS_OR_NODE...")


@click.command()
@client_command
def newcomers(client: Client) -> Answer:
    """List the exporters that have announced themselves."""
    return _listed(client.newcomers())


@click.command()
@_names
@client_command
def accept(client: Client, names: tuple[str, ...]) -> Answer:
    """Have newcomers scraped, so that they get work."""
    return _listed([client.accept(name) for name in names])


@click.command()
@_names
@client_command
def reject(client: Client, names: tuple[str, ...]) -> Answer:
    """Turn newcomers away, or stop scraping ones that were accepted."""
    return _listed([client.reject(name) for name in names])


def _listed(found: list[Json]) -> Answer:
    def show() -> None:
        if not found:
            say("No newcomers. An exporter becomes one with --announce URL.")
            return
        rows = ((each["address"], each["node"], each["state"], from_now(each["since"])) for each in found)
        table(("ADDRESS", "NODE", "STATE", "SINCE"), rows)

    return Answer({"newcomers": found}, show)
