"""The commands that list, drain, accept and forget nodes."""

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime

import click

from promalloc.cli.client_command import CommandResult, client_command
from promalloc.cli.option_types import with_options
from promalloc.cli.output import abbreviated, from_now, say, short_model, table
from promalloc.cli.times import parse_time, shown_time
from promalloc.client.api import Client
from promalloc.client.errors import Json, PromallocError
from promalloc.model.units import GIB, counted, format_size, quoted


@click.command()
@click.argument("node", required=False)
@click.option("--state", metavar="STATES", help="Comma-separated states to list, such as down,stale.")
@client_command
def nodes(client: Client, node: str | None, state: str | None) -> CommandResult:
    """List nodes, or show one with its GPUs."""
    if node:
        return CommandResult(client.get_node(node), show_node)
    return CommandResult({"nodes": client.nodes(state=state)}, show_nodes)


_drain_options = with_options(
    click.argument("given", nargs=-1, metavar="[NODE]..."),
    click.option(
        "--select",
        multiple=True,
        metavar="KEY=VALUE",
        help="Only the nodes with this label. May be repeated.",
    ),
    click.option("--gpu", metavar="INDEX", help="Only this GPU, by its index or UUID."),
)


@click.command()
@_drain_options
@click.option("--reason", metavar="TEXT", help="A note that is shown with the node or GPU.")
@click.option(
    "--at", type=parse_time, metavar="TIME", help="Begin at this time, such as 'fri 08:00', and not now."
)
@click.option("--for", "duration", metavar="DURATION", help="End after this time, such as 4h.")
@client_command
def drain(
    client: Client,
    given: tuple[str, ...],
    select: tuple[str, ...],
    gpu: str | None,
    reason: str | None,
    at: datetime | None,
    duration: str | None,
) -> CommandResult:
    """Stop placing new jobs on nodes, or on one GPU. Existing leases continue.

    A NODE may be a glob in quotes, such as 'gpu-*'.
    """
    return _for_each_node(
        client, given, select, gpu, lambda node: client.drain(node, reason, gpu, at, duration)
    )


@click.command()
@_drain_options
@client_command
def undrain(
    client: Client, given: tuple[str, ...], select: tuple[str, ...], gpu: str | None
) -> CommandResult:
    """Put drained nodes, or a GPU, back in service. If a node is not drained, cancel its planned drains."""
    return _for_each_node(client, given, select, gpu, lambda node: client.undrain(node, gpu))


def _for_each_node(
    client: Client,
    given: Sequence[str],
    select: Sequence[str],
    gpu: str | None,
    change: Callable[[str], Json],
) -> CommandResult:
    show = show_node_state if gpu is None else show_node
    if len(given) == 1 and not select and not set(given[0]) & set("*?["):
        return CommandResult(change(given[0]), show)

    def show_all(page: Json) -> None:
        for node in page["nodes"]:
            show(node)

    return CommandResult({"nodes": list(map(change, _named_nodes(client, given, select)))}, show_all)


def _named_nodes(client: Client, given: Sequence[str], select: Sequence[str]) -> list[str]:
    """Returns the nodes that match any name or glob and every label. A mistyped name changes no node."""
    if not (given or select) or not all("=" in each for each in select):
        raise click.UsageError("Give one or more nodes, or a label as in --select rack=r2.")
    labels, names = {node["name"]: node["labels"] for node in client.nodes()}, []
    for pattern in given or ["*"]:
        if not (found := [pattern] if pattern in labels else fnmatch.filter(labels, pattern)):
            raise PromallocError(f"No node is called {quoted(pattern)}: see `promalloc nodes`.")
        names += found
    wanted = defaultdict(set)
    for key, _, value in (each.casefold().partition("=") for each in select):
        wanted[key.strip()].add(value.strip())
    for key, values in wanted.items():
        names = [name for name in names if labels[name].get(key, "").casefold() in values]
    if not names:
        raise PromallocError(
            f"No such node has {', '.join(select)}: `promalloc nodes NODE` shows its labels."
        )
    return list(dict.fromkeys(names))


@click.command()
@click.argument("node")
@client_command
def forget(client: Client, node: str) -> CommandResult:
    """Remove a lost node, which is no longer a scrape target, from the list of nodes."""
    return CommandResult(client.forget(node), lambda _: say(f"Node {node} is forgotten."))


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
    for kind, name in (node["owner"] or {}).items():
        say(f"Owner: {kind} {name}. Others' jobs must be preemptible.")
    for gpu in node["missing_gpus"]:
        say(f"Missing: GPU {gpu['index']} ({gpu['uuid']}), which the node no longer lists.", "yellow")
    if node["reservations"]:
        say(f"Reservations: {abbreviated(node['reservations'])}.")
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
    for each in node["maintenance"]:
        end = shown_time(each["end"]) if each["end"] else "it is undrained"
        say(f"Maintenance: from {shown_time(each['start'])} until {end}.")
        if each["leases_in_the_way"]:
            say(
                f"These leases may still be running then: {abbreviated(each['leases_in_the_way'])}.", "yellow"
            )


def _node_row(node: Json) -> tuple[object, ...]:
    gpus = [gpu for gpu in node["gpus"] if gpu["state"] != "split"]
    models = dict.fromkeys(short_model(gpu["model"]) for gpu in node["gpus"] if not gpu["parent"])
    states = Counter(gpu["state"] for gpu in gpus if gpu["state"] != "free")
    states += Counter(missing=len(node["missing_gpus"]))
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
