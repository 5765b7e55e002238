import click

from promalloc.cli.calling import Answer, client_command
from promalloc.cli.node_tables import show_events, show_node, show_nodes, show_standing
from promalloc.cli.output import say
from promalloc.client import Client


@click.command()
@click.argument("node", required=False)
@click.option("--state", metavar="STATES", help="With commas between, such as down,stale.")
@client_command
def nodes(client: Client, node: str | None, state: str | None) -> Answer:
    """List nodes, or show one with its GPUs."""
    if node:
        reply = client.get_node(node)
        return Answer(reply, lambda: show_node(reply))
    found = client.nodes(state=state)
    return Answer({"nodes": found}, lambda: show_nodes(found))


_gpu_option = click.option("--gpu", metavar="INDEX", help="Only this GPU, by its index or UUID.")


@click.command()
@click.argument("node")
@_gpu_option
@click.option("--reason", metavar="TEXT", help="Shown wherever the node or GPU is.")
@client_command
def drain(client: Client, node: str, gpu: str | None, reason: str | None) -> Answer:
    """Give a node, or one GPU, no new work. It keeps its leases."""
    reply = client.drain(node, reason, gpu)
    return Answer(reply, lambda: show_standing(reply) if gpu is None else show_node(reply))


@click.command()
@click.argument("node")
@_gpu_option
@client_command
def undrain(client: Client, node: str, gpu: str | None) -> Answer:
    """Put a drained node, or GPU, back in service."""
    reply = client.undrain(node, gpu)
    return Answer(reply, lambda: show_standing(reply) if gpu is None else show_node(reply))


@click.command()
@click.argument("node")
@client_command
def forget(client: Client, node: str) -> Answer:
    """Forget a lost node: one that is no longer a scrape target."""
    return Answer(client.forget(node), lambda: say(f"Node {node} is forgotten."))


@click.command()
@click.argument("node", required=False)
@client_command
def events(client: Client, node: str | None) -> Answer:
    """List the latest changes to nodes and GPUs."""
    found = client.events(node=node)
    return Answer({"events": found}, lambda: show_events(found))
