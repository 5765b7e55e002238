import click

from promalloc.cli.calling import Answer, client_command
from promalloc.cli.node_tables import show_node, show_nodes, show_standing
from promalloc.client import Client


@click.command()
@click.argument("node", required=False)
@click.option("--state", metavar="STATES", help="With commas between, such as down,stale.")
@client_command
def nodes(client: Client, node: str | None, state: str | None) -> Answer:
    """List nodes, or show one with its cards."""
    if node:
        reply = client.get_node(node)
        return Answer(reply, lambda: show_node(reply))
    found = client.nodes(state=state)
    return Answer({"nodes": found}, lambda: show_nodes(found))


@click.command()
@click.argument("node")
@click.option("--reason", metavar="TEXT", help="Shown wherever the node is.")
@client_command
def drain(client: Client, node: str, reason: str | None) -> Answer:
    """Give a node no new work. It keeps its leases."""
    reply = client.drain(node, reason)
    return Answer(reply, lambda: show_standing(reply))


@click.command()
@click.argument("node")
@client_command
def undrain(client: Client, node: str) -> Answer:
    """Put a drained node back in service."""
    reply = client.undrain(node)
    return Answer(reply, lambda: show_standing(reply))
