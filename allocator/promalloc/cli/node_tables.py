from collections import Counter

from promalloc.cli.output import from_now, say, short_model, table
from promalloc.client import Json
from promalloc.model.units import GIB, counted, format_size


def show_nodes(nodes: list[Json]) -> None:
    if not nodes:
        say("No nodes. If there should be some, /-/ready says why.")
        return
    table(("NODE", "STATE", "MODEL", "GPUS", "CPUS", "RAM GiB", "NOTE"), map(_node_row, nodes))
    ready, free = sum(node["state"] == "ready" for node in nodes), sum(node["free_gpus"] for node in nodes)
    say()
    say(f"Shown as free/total. {ready} of {counted(len(nodes), 'node')} ready, {counted(free, 'GPU')} free.")


def show_node(node: Json) -> None:
    show_standing(node)
    say(f"Address: {node['address'] or '-'}. Last seen: {from_now(node['last_seen']) or 'never'}.")
    say(f"Labels: {', '.join(f'{key}={value}' for key, value in node['labels'].items()) or '-'}")
    memory = f"{format_size(node['free_memory_bytes'])} of {format_size(node['memory_bytes'])} of RAM"
    say(f"Free: {node['free_cpus']:g} of {node['cpus']:g} cores, {memory}.")
    if node["gpus"]:
        say()
        table(("GPU", "MODEL", "STATE", "USED", "FREE", "LOAD", "TEMP", "NOTE"), map(_gpu_row, node["gpus"]))


def show_standing(node: Json) -> None:
    say(
        f"Node {node['name']} is {node['state']}" + (f" ({node['reason']})." if node["reason"] else "."),
        "bold",
    )


def show_events(events: list[Json]) -> None:
    if not events:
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
