"""The commands that list, drain, accept and forget nodes."""

from collections import Counter

import click

from promalloc.cli.client_command import CommandResult, client_command
from promalloc.cli.output import from_now, say, short_model, table
from promalloc.client.api import Client
from promalloc.client.errors import Json
from promalloc.model.units import GIB, counted, format_size


@click.command()
@click.argument("node", required=False)
@click.option("--state", metavar="STATES", help="Comma-separated states to list, such as down,stale.")
@client_command
def nodes(client: Client, node: str | None, state: str | None) -> CommandResult:
    """List nodes, or show one with its GPUs."""
    if node:
        return CommandResult(client.get_node(node), show_node)
    return CommandResult({"nodes": client.nodes(state=state)}, show_nodes)


_gpu_option = click.option("--gpu", metavar="INDEX", help="Only this GPU, by its index or UUID.")


@click.command()
@click.argument("node")
@_gpu_option
@click.option("--reason", metavar="TEXT", help="A note that is shown with the node or GPU.")
@client_command
def drain(client: Client, node: str, gpu: str | None, reason: str | None) -> CommandResult:
    """Stop placing new jobs on a node, or on one GPU. Existing leases continue."""
    return CommandResult(client.drain(node, reason, gpu), show_node_state if gpu is None else show_node)


@click.command()
@click.argument("node")
@_gpu_option
@client_command
def undrain(client: Client, node: str, gpu: str | None) -> CommandResult:
    """Put a drained node, or GPU, back in service."""
    return CommandResult(client.undrain(node, gpu), show_node_state if gpu is None else show_node)


@click.command()
@click.argument("node")
@client_command
def forget(client: Client, node: str) -> CommandResult:
    """Remove a lost node, which is no longer a scrape target, from the list of nodes."""
    return CommandResult(client.forget(node), lambda _: say(f"Node {node} is forgotten."))


@click.command()
@click.argument("node", required=False)
@client_command
def events(client: Client, node: str | None) -> CommandResult:
    """List the latest changes to nodes and GPUs."""
    return CommandResult({"events": client.events(node=node)}, show_events)


_names = click.argument("names", nargs=-1, required=True, metavar="ADDRESS_OR_NODE...")


@click.command()
@client_command
def newcomers(client: Client) -> CommandResult:
    """List the exporters that have announced themselves."""
    return CommandResult({"newcomers": client.newcomers()}, show_newcomers)


@click.command()
@_names
@client_command
def accept(client: Client, names: tuple[str, ...]) -> CommandResult:
    """Accept newcomers as nodes, so that they are scraped and get jobs."""
    return CommandResult({"newcomers": [client.accept(name) for name in names]}, show_newcomers)


@click.command()
@_names
@client_command
def reject(client: Client, names: tuple[str, ...]) -> CommandResult:
    """Reject newcomers, or stop scraping ones that were accepted."""
    return CommandResult({"newcomers": [client.reject(name) for name in names]}, show_newcomers)


def show_newcomers(page: Json) -> None:
    if not (newcomers := page["newcomers"]):
        say("No newcomers. To add one, start an exporter with --announce URL.")
        return
    rows = ((each["address"], each["node"], each["state"], from_now(each["since"])) for each in newcomers)
    table(("ADDRESS", "NODE", "STATE", "SINCE"), rows)


def show_nodes(page: Json) -> None:
    if not (nodes := page["nodes"]):
        say("No nodes. If you expected some, /-/ready says why.")
        return
    table(
        ("NODE", "STATE", "MODEL", "GPUS", "CPUS", "RAM GiB", "NOTE"),
        map(_node_row, nodes),
        optional=("CPUS", "RAM GiB"),
    )
    ready, free = sum(node["state"] == "ready" for node in nodes), sum(node["free_gpus"] for node in nodes)
    say()
    say(f"Shown as free/total. {ready} of {counted(len(nodes), 'node')} ready, {counted(free, 'GPU')} free.")


def show_node(node: Json) -> None:
    show_node_state(node)
    say(f"Address: {node['address'] or '-'}. Last seen: {from_now(node['last_seen']) or 'never'}.")
    say(f"Labels: {', '.join(f'{key}={value}' for key, value in node['labels'].items()) or '-'}")
    memory = f"{format_size(node['free_memory_bytes'])} of {format_size(node['memory_bytes'])} of RAM"
    say(f"Free: {node['free_cpus']:g} of {node['cpus']:g} cores, {memory}.")
    if node["gpus"]:
        say()
        table(
            ("GPU", "MODEL", "STATE", "USED", "FREE", "LOAD", "TEMP", "NOTE"),
            map(_gpu_row, node["gpus"]),
            optional=("TEMP", "USED"),
        )


def show_node_state(node: Json) -> None:
    reason = f" ({node['reason']})" if node["reason"] else ""
    say(f"Node {node['name']} is {node['state']}{reason}.", "bold")


def show_events(page: Json) -> None:
    if not (events := page["events"]):
        say("No changes since the allocator started.")
        return
    rows = (
        (e["time"], e["node"], e["gpu"] or e["kind"], e["before"], e["after"], e["reason"]) for e in events
    )
    table(("TIME", "NODE", "WHAT", "FROM", "TO", "REASON"), rows)


def _node_row(node: Json) -> tuple[object, ...]:
    gpus = [gpu for gpu in node["gpus"] if gpu["state"] != "split"]
    models = dict.fromkeys(short_model(gpu["model"]) for gpu in node["gpus"] if not gpu["parent"])
    states = Counter(gpu["state"] for gpu in gpus if gpu["state"] != "free")
    return (
        node["name"],
        node["state"],
        ", ".join(models) + (" (MIG)" if len(gpus) < len(node["gpus"]) else ""),
        f"{node['free_gpus']}/{len(gpus)}" if gpus else None,
        f"{int(node['free_cpus'] * 10) / 10:g}/{node['cpus']:g}",
        f"{node['free_memory_bytes'] // GIB}/{node['memory_bytes'] // GIB}",
        node["reason"] or ", ".join(f"{count} {state}" for state, count in states.items()),
    )


def _gpu_row(gpu: Json) -> tuple[object, ...]:
    drain = gpu.get("drain_reason")
    return (
        gpu["index"],
        short_model(gpu["model"]),
        gpu["state"],
        None if gpu["used_bytes"] is None else format_size(gpu["used_bytes"]),
        format_size(gpu["free_vram_bytes"]),
        None if gpu["utilization"] is None else f"{gpu['utilization']:.0%}",
        None if gpu["temperature"] is None else f"{gpu['temperature']:g}C",
        ", ".join(
            gpu["faults"] + gpu["leases"] + ([] if drain is None else [f"drained: {drain or 'no reason'}"])
        ),
    )
